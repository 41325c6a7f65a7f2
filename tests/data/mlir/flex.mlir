// FlexAttention with grouped heads: a soft cap and a slope for each head, in a causal window.
!f = !torch.vtensor<[],f32>
!i = !torch.vtensor<[],si32>
!b = !torch.vtensor<[],i1>
!q = !torch.vtensor<[2,4,?,8],f32>
!kv = !torch.vtensor<[2,2,?,8],f32>
!rows = !torch.vtensor<[2,4,?],f32>
func.func private @distance(%query: !i, %key: !i) -> !i {
  %one = torch.constant.int 1
  %gap = torch.aten.sub.Tensor %query, %key, %one : !i, !i, !torch.int -> !i
  return %gap : !i
}
func.func private @sloped(%score: !f, %batch: !i, %head: !i, %query: !i, %key: !i) -> !f {
  %one = torch.constant.int 1
  %cap = torch.constant.float 3.0
  %slopes = torch.vtensor.literal(dense<[0.5, 0.25, 0.125, 0.0]> : tensor<4xf32>) : !torch.vtensor<[4],f32>
  %where = torch.prim.ListConstruct %head : (!i) -> !torch.list<vtensor>
  %slope = torch.aten.index.Tensor %slopes, %where : !torch.vtensor<[4],f32>, !torch.list<vtensor> -> !f
  %bent = torch.aten.tanh %score : !f -> !f
  %capped = torch.aten.mul.Scalar %bent, %cap : !f, !torch.float -> !f
  %gap = call @distance(%query, %key) : (!i, !i) -> !i
  %cost = torch.aten.mul.Tensor %slope, %gap : !f, !i -> !f
  %new = torch.aten.sub.Tensor %capped, %cost, %one : !f, !f, !torch.int -> !f
  return %new : !f
}
func.func private @near(%batch: !i, %head: !i, %query: !i, %key: !i) -> !b {
  %width = torch.constant.int 20
  %gap = call @distance(%query, %key) : (!i, !i) -> !i
  %past = torch.aten.gt.Tensor %query, %key : !i, !i -> !b
  %close = torch.aten.lt.Scalar %gap, %width : !i, !torch.int -> !b
  %seen = torch.aten.__and__.Tensor %past, %close : !b, !b -> !b
  return %seen : !b
}
func.func @main(%q: !q, %k: !kv, %v: !kv) -> (!q, !rows, !rows) {
  %scale = torch.constant.float 0.5
  %yes = torch.constant.bool true
  %out, %lse, %max = torch.hop_flex_attention %q, %k, %v, %scale, %yes, %yes {enable_gqa = true, score_mod_fn = @sloped, mask_mod_fn = @near} : !q, !kv, !kv, !torch.float, !torch.bool, !torch.bool -> !q, !rows, !rows
  return %out, %lse, %max : !q, !rows, !rows
}
