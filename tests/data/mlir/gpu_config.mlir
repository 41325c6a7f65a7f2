// Four subgroups share 64 queries, so the 32 rows of the instruction cannot be kept.
!T = tensor<2x?x64xf16>
#tiles = #iree_gpu.lowering_config<{workgroup = [1, 64, 0, 0, 0], reduction = [0, 0, 0, 32, 0]}>
#mma = #iree_gpu.mma_schedule<intrinsic = #iree_gpu.mma_layout<MFMA_F32_32x32x8_F16>,
                              subgroup_m_count = 4, subgroup_n_count = 1>
#launch = #iree_codegen.translation_info<LLVMGPUVectorDistribute workgroup_size = [256, 1, 1]
                                         subgroup_size = 64, {mma_schedule = #mma}>

func.func @main(%q: !T, %k: !T, %v: !T) -> !T attributes {translation_info = #launch} {
  %scale = arith.constant 0.125 : f16
  %c1 = arith.constant 1 : index
  %queries = tensor.dim %q, %c1 : !T
  %empty = tensor.empty(%queries) : !T
  %out = iree_linalg_ext.attention {lowering_config = #tiles, indexing_maps = [
      affine_map<(b, m, k1, k2, n) -> (b, m, k1)>, affine_map<(b, m, k1, k2, n) -> (b, k2, k1)>,
      affine_map<(b, m, k1, k2, n) -> (b, k2, n)>, affine_map<(b, m, k1, k2, n) -> ()>,
      affine_map<(b, m, k1, k2, n) -> (b, m, n)>]}
      ins(%q, %k, %v, %scale : !T, !T, !T, f16) outs(%empty : !T) -> !T
  return %out : !T
}
