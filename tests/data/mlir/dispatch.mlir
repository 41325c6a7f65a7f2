// A GPU dispatch: online_attention from a fresh state, then a division that also transposes.
#row = affine_map<(d0, d1, d2, d3, d4) -> (d0, d1)>
#launch = #iree_codegen.translation_info<pipeline = LLVMGPUVectorDistribute workgroup_size = [128, 1, 1] subgroup_size = 64>
!in = !iree_tensor_ext.dispatch.tensor<readonly:tensor<2x?x16xf16>>
hal.executable public @step_dispatch_4 {
  hal.executable.variant public @rocm target(<"rocm", "rocm-hsaco-fb">) {
    builtin.module {
      func.func @step_dispatch_4_attention() attributes {translation_info = #launch} {
        %zero = arith.constant 0.0 : f32
        %one = arith.constant 1.0 : f32
        %lowest = arith.constant -3.40282347E+38 : f32
        %scale = arith.constant 2.5e-01 : f16
        %word = hal.interface.constant.load ordinal(0) : i32
        %n = arith.index_castui %word : i32 to index
        %0 = hal.interface.binding.subspan binding(0) : !in{%n}
        %1 = hal.interface.binding.subspan binding(1) : !iree_tensor_ext.dispatch.tensor<readonly:tensor<?x?xi8>>{%n, %n}
        %2 = hal.interface.binding.subspan binding(2) : memref<?x2x16xf16>{%n}
        %x = iree_tensor_ext.dispatch.tensor.load %0, offsets = [0, 0, 0], sizes = [2, %n, 16], strides = [1, 1, 1] : !in{%n} -> tensor<2x?x16xf16>
        %bytes = iree_tensor_ext.dispatch.tensor.load %1, offsets = [0, 0], sizes = [%n, %n], strides = [1, 1] : !iree_tensor_ext.dispatch.tensor<readonly:tensor<?x?xi8>>{%n, %n} -> tensor<?x?xi8>
        %mask = arith.trunci %bytes : tensor<?x?xi8> to tensor<?x?xi1>
        %3 = tensor.empty(%n) : tensor<2x?x16xf32>
        %4 = tensor.empty(%n) : tensor<2x?xf32>
        %acc = linalg.fill ins(%zero : f32) outs(%3 : tensor<2x?x16xf32>) -> tensor<2x?x16xf32>
        %max = linalg.fill ins(%lowest : f32) outs(%4 : tensor<2x?xf32>) -> tensor<2x?xf32>
        %sum = linalg.fill ins(%zero : f32) outs(%4 : tensor<2x?xf32>) -> tensor<2x?xf32>
        %state:3 = iree_linalg_ext.online_attention {indexing_maps = [affine_map<(d0, d1, d2, d3, d4) -> (d0, d1, d2)>, affine_map<(d0, d1, d2, d3, d4) -> (d0, d3, d2)>, affine_map<(d0, d1, d2, d3, d4) -> (d0, d3, d4)>, affine_map<(d0, d1, d2, d3, d4) -> ()>, affine_map<(d0, d1, d2, d3, d4) -> (d1, d3)>, affine_map<(d0, d1, d2, d3, d4) -> (d0, d1, d4)>, #row, #row], lowering_config = #iree_gpu.lowering_config<{promote_operands = [1, 2], reduction = [0, 0, 0, 32, 0], workgroup = [1, 16, 0, 0, 8]}>} ins(%x, %x, %x, %scale, %mask : tensor<2x?x16xf16>, tensor<2x?x16xf16>, tensor<2x?x16xf16>, f16, tensor<?x?xi1>) outs(%acc, %max, %sum : tensor<2x?x16xf32>, tensor<2x?xf32>, tensor<2x?xf32>) {
        ^bb0(%score: f32):
          iree_linalg_ext.yield %score : f32
        } -> tensor<2x?x16xf32>, tensor<2x?xf32>, tensor<2x?xf32>
        %5 = tensor.empty(%n) : tensor<?x2x16xf16>
        %6 = linalg.generic {indexing_maps = [affine_map<(h, m, n) -> (h, m)>, affine_map<(h, m, n) -> (h, m, n)>, affine_map<(h, m, n) -> (m, h, n)>], iterator_types = ["parallel", "parallel", "parallel"]} ins(%state#2, %state#0 : tensor<2x?xf32>, tensor<2x?x16xf32>) outs(%5 : tensor<?x2x16xf16>) {
        ^bb0(%total: f32, %weighted: f32, %out: f16):
          %share = arith.divf %one, %total : f32
          %mean = arith.mulf %share, %weighted : f32
          %half = arith.truncf %mean : f32 to f16
          linalg.yield %half : f16
        } -> tensor<?x2x16xf16>
        iree_codegen.store_to_buffer %6, %2 : tensor<?x2x16xf16> into memref<?x2x16xf16>
        return
      }
    }
  }
}
