// A function around one op: imports, a transpose, reshapes, a computed scale and a causal mask.
#all = affine_map<(a, b, c, d) -> (a, b, c, d)>
module @wrapped {
  util.func public @main$async(%x: !hal.buffer_view, %kv: !hal.buffer_view, %wait: !hal.fence, %signal: !hal.fence) -> !hal.buffer_view attributes {iree.abi.stub} {
    %c1 = arith.constant 1 : index
    %c3 = arith.constant 3 : index
    %zero = arith.constant 0.0 : f32
    %hidden = arith.constant 0xFF800000 : f32
    %0 = hal.tensor.import wait(%wait) => %x "x" : !hal.buffer_view -> tensor<1x?x2x8xf32>{%c1}
    %1 = hal.tensor.import wait(%wait) => %kv : !hal.buffer_view -> tensor<2x?x16xf32>{%c1}
    %m = tensor.dim %0, %c1 : tensor<1x?x2x8xf32>
    %n = tensor.dim %1, %c1 : tensor<2x?x16xf32>
    %d = tensor.dim %0, %c3 : tensor<1x?x2x8xf32>
    %d-int = arith.index_cast %d : index to i64
    %d-float = arith.sitofp %d-int : i64 to f32
    %scale = math.rsqrt %d-float : f32
    %2 = tensor.empty(%m) : tensor<1x2x?x8xf32>
    %3 = linalg.transpose ins(%0 : tensor<1x?x2x8xf32>) outs(%2 : tensor<1x2x?x8xf32>) permutation = [0, 2, 1, 3]
    %q = tensor.collapse_shape %3 [[0, 1], [2], [3]] : tensor<1x2x?x8xf32> into tensor<2x?x8xf32>
    %k = tensor.extract_slice %1[0, 0, 0] [2, %n, 8] [1, 1, 1] : tensor<2x?x16xf32> to tensor<2x?x8xf32>
    %v = tensor.extract_slice %1[0, 0, 8] [2, %n, 8] [1, 1, 1] : tensor<2x?x16xf32> to tensor<2x?x8xf32>
    %past = arith.subi %n, %m : index
    %4 = tensor.empty(%m, %n) : tensor<1x2x?x?xf32>
    %5 = linalg.generic {indexing_maps = [#all], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} outs(%4 : tensor<1x2x?x?xf32>) {
    ^bb0(%unused: f32):
      %row = linalg.index 2 : index
      %column = linalg.index 3 : index
      %place = arith.addi %row, %past : index
      %later = arith.cmpi sgt, %column, %place : index
      %bias = arith.select %later, %hidden, %zero : f32
      linalg.yield %bias : f32
    } -> tensor<1x2x?x?xf32>
    %mask = tensor.collapse_shape %5 [[0, 1], [2], [3]] : tensor<1x2x?x?xf32> into tensor<2x?x?xf32>
    %6 = tensor.empty(%m) : tensor<2x?x8xf32>
    %7 = tm_tensor.attention ins(%q, %k, %v, %mask : tensor<2x?x8xf32>, tensor<2x?x8xf32>, tensor<2x?x8xf32>, tensor<2x?x?xf32>) outs(%6 : tensor<2x?x8xf32>) -> tensor<2x?x8xf32>
    %8 = tensor.expand_shape %7 [[0, 1], [2], [3]] output_shape [1, 2, %m, 8] : tensor<2x?x8xf32> into tensor<1x2x?x8xf32>
    %9 = linalg.generic {indexing_maps = [#all, affine_map<(a, b, c, d) -> (a, c, b, d)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%8 : tensor<1x2x?x8xf32>) outs(%0 : tensor<1x?x2x8xf32>) {
    ^bb0(%in: f32, %residual: f32):
      %scaled = arith.mulf %residual, %scale : f32
      %sum = arith.addf %in, %scaled : f32
      linalg.yield %sum : f32
    } -> tensor<1x?x2x8xf32>
    %10 = hal.tensor.barrier join(%9 : tensor<1x?x2x8xf32>) => %signal : !hal.fence
    %11 = hal.tensor.export %10 : tensor<1x?x2x8xf32>{%m} -> !hal.buffer_view
    util.return %11 : !hal.buffer_view
  }
}
