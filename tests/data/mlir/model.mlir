// A model: two torch ops among others, with a constant K, and a tuning spec that holds a pattern.
!q = !torch.vtensor<[1,4,?,2],f32>
!kv = !torch.vtensor<[1,2,3,2],f32>
module @model {
  func.func @forward(%x: !q, %v: !kv, %keep: !torch.vtensor<[1,3],i1>) -> (!q, !torch.vtensor<[1,4,?],f32>) {
    %none = torch.constant.none
    %true = torch.constant.bool true
    %false = torch.constant.bool false
    %float0.000000e00 = torch.constant.float 0.000000e+00
    %float7.500000e-01 = torch.constant.float 7.500000e-01
    %k = torch.vtensor.literal(dense_resource<keys.float32> : tensor<1x2x3x2xf32>) : !kv
    %0 = torch.aten.gelu %x, %none : !q, !torch.none -> !q
    %1 = torch.aten.scaled_dot_product_attention %0, %k, %v, %keep, %float0.000000e00, %false, %float7.500000e-01, %true : !q, !kv, !kv, !torch.vtensor<[1,3],i1>, !torch.float, !torch.bool, !torch.float, !torch.bool -> !q
    %2 = torch.aten.relu %1 : !q -> !q
    %3:2 = torch.operator "torch.aten._scaled_dot_product_flash_attention_for_cpu"(%2, %x, %x, %float0.000000e00, %true, %none, %none) : (!q, !q, !q, !torch.float, !torch.bool, !torch.none, !torch.none) -> (!q, !torch.vtensor<[1,4,?],f32>)
    return %3#0, %3#1 : !q, !torch.vtensor<[1,4,?],f32>
  }
  transform.named_sequence @match_attention(%root: !transform.any_op) {
    %ins, %outs = transform.iree.match.cast_compatible_dag_from_root %root {
    ^bb0(%a: tensor<?x?x?xf16>):
      %0 = iree_linalg_ext.attention ins(%a, %a, %a : tensor<?x?x?xf16>, tensor<?x?x?xf16>, tensor<?x?x?xf16>) outs(%a : tensor<?x?x?xf16>) -> tensor<?x?x?xf16>
    } : (!transform.any_op) -> (!transform.any_value, !transform.any_value)
    transform.yield
  }
}
{-#
  dialect_resources: {
    builtin: {
      keys.float32: "0x04000000000080BF000040BF000000BF000080BE000000000000803E0000003F0000403F0000803F0000A03F0000C03F0000E03F"
    }
  }
#-}
