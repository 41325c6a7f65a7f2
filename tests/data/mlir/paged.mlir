// A step of decoding: pages are gathered, the new key joins them, and the result goes to storage
// that the caller gives. The region calls a function, and the mask is packed eight to a byte.
#q = affine_map<(m, k1, k2, n) -> (m, k1)>
#k = affine_map<(m, k1, k2, n) -> (k2, k1)>
#v = affine_map<(m, k1, k2, n) -> (k2, n)>
#none = affine_map<(m, k1, k2, n) -> ()>
#keys = affine_map<(m, k1, k2, n) -> (k2)>
#out = affine_map<(m, k1, k2, n) -> (m, n)>
util.func private @wave(%score: f32, %key: index) -> f32 {
  %bent = affine.apply affine_map<(d)[] -> (d mod 3 - 1)>(%key)
  %angle = arith.sitofp %bent : index to f32
  %sine = math.sin %angle : f32
  %sum = arith.addf %score, %sine : f32
  util.return %sum : f32
}
util.func public @step(%storage: !hal.buffer_view, %pool: tensor<?x5x4xf32>, %table: tensor<3xi64>, %new: tensor<1x4xf32>, %q: tensor<2x4xf32>, %bits: tensor<2xi8>) {
  %scale = arith.constant 0.5 : f32
  %0 = tensor.empty() : tensor<3x5x4xf32>
  %pages = iree_linalg_ext.gather dimension_map = [0] ins(%pool, %table : tensor<?x5x4xf32>, tensor<3xi64>) outs(%0 : tensor<3x5x4xf32>) -> tensor<3x5x4xf32>
  %past = tensor.collapse_shape %pages [[0, 1], [2]] : tensor<3x5x4xf32> into tensor<15x4xf32>
  %all = tensor.concat dim(0) %past, %new : (tensor<15x4xf32>, tensor<1x4xf32>) -> tensor<16x4xf32>
  %mask = flow.tensor.bitcast %bits : tensor<2xi8> -> tensor<16xi1, #iree_encoding.packed_storage>
  %result = flow.dispatch.region -> (tensor<2x4xf32>) {
    %1 = tensor.empty() : tensor<2x4xf32>
    %2 = iree_linalg_ext.attention {indexing_maps = [#q, #k, #v, #none, #keys, #out], match_status = "unmatched"}
        ins(%q, %all, %all, %scale, %mask : tensor<2x4xf32>, tensor<16x4xf32>, tensor<16x4xf32>, f32, tensor<16xi1, #iree_encoding.packed_storage>) outs(%1 : tensor<2x4xf32>) {
    ^bb0(%score: f32):
      %key = iree_linalg_ext.index 2 : index
      %3 = util.call @wave(%score, %key) : (f32, index) -> f32
      iree_linalg_ext.yield %3 : f32
    } -> tensor<2x4xf32>
    flow.return %2 : tensor<2x4xf32>
  }
  %stored = hal.tensor.alias %result : tensor<2x4xf32> to %storage : !hal.buffer_view
  util.return
}
