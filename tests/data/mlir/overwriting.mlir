// As a graph library writes it: the result's storage first, then the inputs by name, in their own
// layouts. The op is in a private function, and K has more heads than V.
!q = !torch.vtensor<[1,8,?,4],f32>
!k = !torch.vtensor<[1,4,7,4],f32>
!v = !torch.vtensor<[1,2,7,4],f32>
!tokens = !torch.vtensor<[1,?,8,4],f32>
module {
  func.func private @attend(%a: !q, %b: !k, %c: !v) -> !q {
    %none = torch.constant.none
    %zero = torch.constant.float 0.0
    %no = torch.constant.bool false
    %yes = torch.constant.bool true
    %r = torch.aten.scaled_dot_product_attention %a, %b, %c, %none, %zero, %no, %none, %yes : !q, !k, !v, !torch.none, !torch.float, !torch.bool, !torch.none, !torch.bool -> !q
    return %r : !q
  }
  func.func @main(%out: !torch.tensor<[1,?,8,4],f32>, %k: !k, %q: !tokens, %v: !v) {
    %0 = torch.constant.int 0
    %1 = torch.constant.int 1
    %2 = torch.constant.int 2
    %3 = torch.constant.int 3
    %order = torch.prim.ListConstruct %0, %2, %1, %3 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
    %heads = torch.aten.permute %q, %order : !tokens, !torch.list<int> -> !q
    %mixed = func.call @attend(%heads, %k, %v) : (!q, !k, !v) -> !q
    %back = torch.aten.permute %mixed, %order : !q, !torch.list<int> -> !tokens
    torch.overwrite.tensor.contents %back overwrites %out : !tokens, !torch.tensor<[1,?,8,4],f32>
    return
  }
}
