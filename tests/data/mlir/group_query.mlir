// ONNX Runtime's op as torch-mlir imports it, with packed Q, K and V, a cache and rotary embeddings.
!x = !torch.vtensor<[?,?,64],f32>
!cache = !torch.vtensor<[?,2,?,8],f32>
!lengths = !torch.vtensor<[?],si32>
!one = !torch.vtensor<[],si32>
!angles = !torch.vtensor<[32,3],f32>
!out = !torch.vtensor<[?,?,32],f32>
func.func @main(%x: !x, %keys: !cache, %values: !cache, %last: !lengths, %longest: !one, %cos: !angles, %sin: !angles) -> (!out, !cache, !cache) {
  %none = torch.constant.none
  %0:3 = torch.operator "onnx.GroupQueryAttention"(%x, %none, %none, %keys, %values, %last, %longest, %cos, %sin) {torch.onnx.num_heads = 4 : si64, torch.onnx.kv_num_heads = 2 : si64, torch.onnx.do_rotary = 1 : si64, torch.onnx.rotary_interleaved = 0 : si64, torch.onnx.local_window_size = -1 : si64} : (!x, !torch.none, !torch.none, !cache, !cache, !lengths, !one, !angles, !angles) -> (!out, !cache, !cache)
  return %0#0, %0#1, %0#2 : !out, !cache, !cache
}
