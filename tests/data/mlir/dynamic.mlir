// Cross attention with V transposed, an additive mask and a schedule for a CPU.
!half = f16
#q = affine_map<(b, m, n, k1, k2) -> (b, m, k1)>
#k = affine_map<(b, m, n, k1, k2) -> (b, k2, k1)>
#v = affine_map<(b, m, n, k1, k2) -> (b, n, k2)>
#mask = affine_map<(b, m, n, k1, k2) -> (m, k2)>
#tiles = #iree_cpu.lowering_config<distribution = [1, 48, 0, 0, 0],
    vector_common_parallel = [1, 4, 8, 0, 0], vector_reduction = [0, 0, 0, 0, 20]>

func.func @cross(%q: tensor<3x?x24x!half>, %k: tensor<3x?x24x!half>, %v: tensor<3x12x?x!half>,
                 %mask: tensor<?x?xf16>) -> tensor<3x?x12xf16> {
  %c1 = arith.constant 1 : index
  %rows = tensor.dim %q, %c1 : tensor<3x?x24xf16>
  %empty = tensor.empty(%rows) : tensor<3x?x12xf16>
  %scale = arith.constant 0x3400 : f16  // a quarter
  %out = iree_linalg_ext.attention
      <indexing_maps = [#q, #k, #v, affine_map<(b, m, n, k1, k2) -> ()>, #mask, #out]>
      {lowering_config = #tiles}
      ins(%q, %k, %v, %scale, %mask : tensor<3x?x24xf16>, tensor<3x?x24xf16>, tensor<3x12x?xf16>,
          f16, tensor<?x?xf16>) outs(%empty : tensor<3x?x12xf16>) {
  ^bb0(%score: f32):
    iree_linalg_ext.yield %score : f32
  } -> tensor<3x?x12xf16> loc("cross.py":3:1)
  return %out : tensor<3x?x12xf16>
}
#out = affine_map<(b, m, n, k1, k2) -> (b, m, n)>
