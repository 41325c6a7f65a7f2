// An op on buffers, whose result is copied out of a scratch one.
#maps = [affine_map<(b, m, k1, k2, n) -> (b, m, k1)>, affine_map<(b, m, k1, k2, n) -> (b, k2, k1)>,
         affine_map<(b, m, k1, k2, n) -> (b, k2, n)>, affine_map<(b, m, k1, k2, n) -> ()>,
         affine_map<(b, m, k1, k2, n) -> (b, m, n)>]
!m = memref<2x4x4xf32>
func.func @main(%out: !m, %k: !m, %q: !m) {
  %scale = arith.constant 0.5 : f32
  %scratch = memref.alloc() : !m
  iree_linalg_ext.attention {indexing_maps = #maps}
      ins(%q, %k, %k, %scale : !m, !m, !m, f32) outs(%scratch : !m) {
  ^bb0(%score: f32):
    iree_linalg_ext.yield %score : f32
  }
  memref.copy %scratch, %out : !m to !m
  memref.dealloc %scratch : !m
  return
}
