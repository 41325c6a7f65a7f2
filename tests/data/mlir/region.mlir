// The generic form. Its region caps the score, adds a slope per head, and hides distant keys.
"builtin.module"() ({
  "func.func"() <{function_type = (tensor<2x?x8xf32>, tensor<2x?x8xf32>, tensor<2x?x8xf32>, f32, i32) -> tensor<2x?x8xf32>, sym_name = "windowed"}> ({
  ^bb0(%q: tensor<2x?x8xf32>, %k: tensor<2x?x8xf32>, %v: tensor<2x?x8xf32>, %scale: f32, %width: i32):
    %slopes = "arith.constant"() <{value = dense<[-0.5, -0.125]> : tensor<2xf32>}> : () -> tensor<2xf32>
    %cap = "arith.constant"() <{value = 2.000000e+00 : f32}> : () -> f32
    %0 = "iree_linalg_ext.attention"(%q, %k, %v, %scale, %q) <{indexing_maps = [affine_map<(d0, d1, d2, d3, d4) -> (d0, d1, d2)>, affine_map<(d0, d1, d2, d3, d4) -> (d0, d3, d2)>, affine_map<(d0, d1, d2, d3, d4) -> (d0, d3, d4)>, affine_map<(d0, d1, d2, d3, d4) -> ()>, affine_map<(d0, d1, d2, d3, d4) -> (d0, d1, d4)>]}> ({
    ^bb0(%score: f32):
      %head = "iree_linalg_ext.index"() <{dim = 0 : i64}> : () -> index
      %row = "iree_linalg_ext.index"() <{dim = 1 : i64}> : () -> index
      %column = "iree_linalg_ext.index"() <{dim = 3 : i64}> : () -> index
      %1 = "arith.subi"(%row, %column) <{overflowFlags = #arith.overflow<none>}> : (index, index) -> index
      %distance = "arith.index_cast"(%1) : (index) -> i32
      %near = "arith.cmpi"(%distance, %width) <{predicate = 6 : i64}> : (i32, i32) -> i1
      %2 = "arith.divf"(%score, %cap) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
      %3 = "math.tanh"(%2) : (f32) -> f32
      %4 = "arith.mulf"(%3, %cap) : (f32, f32) -> f32
      %5 = "arith.sitofp"(%distance) : (i32) -> f32
      %slope = "tensor.extract"(%slopes, %head) : (tensor<2xf32>, index) -> f32
      %6 = "math.fma"(%slope, %5, %4) : (f32, f32, f32) -> f32
      %hidden = "arith.constant"() <{value = 0xFF800000 : f32}> : () -> f32
      %7 = "arith.select"(%near, %6, %hidden) : (i1, f32, f32) -> f32
      "iree_linalg_ext.yield"(%7) : (f32) -> ()
    }) : (tensor<2x?x8xf32>, tensor<2x?x8xf32>, tensor<2x?x8xf32>, f32, tensor<2x?x8xf32>) -> tensor<2x?x8xf32>
    "func.return"(%0) : (tensor<2x?x8xf32>) -> ()
  }) : () -> ()
}) : () -> ()
