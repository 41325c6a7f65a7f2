// One step of a longer softmax, with a byte mask, and the batch last in the state.
#row = affine_map<(m, k2, b, n, k1) -> (m, b)>
func.func @step(%q: tensor<2x?x8xf32>, %k: tensor<2x?x8xf32>, %v: tensor<2x?x20xf32>, %mask: tensor<?x?xi8>,
                %acc: tensor<2x?x20xf32>, %max: tensor<?x2xf32>, %sum: tensor<?x2xf32>)
    -> (tensor<2x?x20xf32>, tensor<?x2xf32>, tensor<?x2xf32>) {
  %scale = arith.constant 0.5 : f32
  %a, %m, %s = iree_linalg_ext.online_attention <indexing_maps = [
      affine_map<(m, k2, b, n, k1) -> (b, m, k1)>, affine_map<(m, k2, b, n, k1) -> (b, k2, k1)>,
      affine_map<(m, k2, b, n, k1) -> (b, k2, n)>, affine_map<(m, k2, b, n, k1) -> ()>,
      affine_map<(m, k2, b, n, k1) -> (m, k2)>, affine_map<(m, k2, b, n, k1) -> (b, m, n)>, #row, #row]>
      ins(%q, %k, %v, %scale, %mask : tensor<2x?x8xf32>, tensor<2x?x8xf32>, tensor<2x?x20xf32>, f32, tensor<?x?xi8>)
      outs(%acc, %max, %sum : tensor<2x?x20xf32>, tensor<?x2xf32>, tensor<?x2xf32>) {
  ^bb0(%score: f32):
    iree_linalg_ext.yield %score : f32
  } -> tensor<2x?x20xf32>, tensor<?x2xf32>, tensor<?x2xf32>
  return %a, %m, %s : tensor<2x?x20xf32>, tensor<?x2xf32>, tensor<?x2xf32>
}
