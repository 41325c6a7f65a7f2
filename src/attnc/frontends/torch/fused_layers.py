"""The two operators that `torch.nn`'s attention layers call for inference, with attnc inside.

They never call `scaled_dot_product_attention`. Replacing them, and not turning them off, keeps
what the layers do round them: `nn.TransformerEncoder` drops padding, and gives zeros there.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear

from attnc.calls.api import varlen_attention
from attnc.frontends.torch.counting import Blocks, count_passed, count_served
from attnc.frontends.torch.deciding import reason_to_stay_fused
from attnc.frontends.torch.patched_sdpa import patched_sdpa

TORCHS_ATTENTION = torch._native_multi_head_attention
TORCHS_LAYER = torch._transformer_encoder_layer_fwd


def multi_head_attention(*arguments: Any, **keywords: Any) -> Any:
    if keywords or len(arguments) != 13:  # so not from `nn.MultiheadAttention`
        return TORCHS_ATTENTION(*arguments, **keywords)
    x, key, value, _, heads, *projections, mask, need_weights, _, mask_type = arguments
    if need_weights or not x is key is value or _stays_fused(x, mask):
        return TORCHS_ATTENTION(*arguments)
    return _on_tokens(x, lambda y: _attention(y, x, heads, projections, mask, mask_type)), None


def encoder_layer(*arguments: Any, **keywords: Any) -> Any:
    if keywords or len(arguments) != 20 or _stays_fused(arguments[0], arguments[18]):
        return TORCHS_LAYER(*arguments, **keywords)
    x, width, heads, *projections, use_gelu, norm_first, eps = arguments[:10]
    norms, (up, up_bias, *down, mask, mask_type) = arguments[10:14], arguments[14:]

    def attention(y: Tensor) -> Tensor:
        return _attention(y, x, heads, projections, mask, mask_type)

    def feed_forward(y: Tensor) -> Tensor:
        return linear(torch._addmm_activation(up_bias, y, up.t(), use_gelu=use_gelu), *down)

    def layer(y: Tensor) -> Tensor:
        for block, (weight, bias) in ((attention, norms[:2]), (feed_forward, norms[2:])):
            if norm_first:
                y = block(layer_norm(y, (width,), weight, bias, eps)).add_(y)
            else:
                y = layer_norm(block(y).add_(y), (width,), weight, bias, eps)
        return y

    return _on_tokens(x, layer)


def _stays_fused(x: Tensor, mask: Tensor | None) -> bool:
    if reason := reason_to_stay_fused(x, mask, bool(Blocks.strict)):
        count_passed(reason)
    return reason is not None


def _on_tokens(x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """`function` takes and gives [tokens, width]."""
    if not x.is_nested:
        return function(x.flatten(0, 1)).view(x.shape)
    found = function(x.values().view(-1, x.size(2))).flatten()
    places = x._nested_tensor_strides(), x._nested_tensor_storage_offsets()
    return torch._nested_view_from_buffer(found, x._nested_tensor_size(), *places)


def _attention(
    tokens: Tensor, x: Tensor, heads: int, projections: list[Any], mask: Any, mask_type: int | None
) -> Tensor:
    """`x` says which tokens make a sequence."""
    packed = linear(tokens, *projections[:2]).unflatten(1, (3, heads, -1))
    if x.is_nested:
        starts = [0, *x._nested_tensor_size()[:, 0].cumsum(0).tolist()]
        q, k, v = packed.unbind(1)
        out = varlen_attention(q, k, v, starts, starts)
        count_served()
    else:
        q, k, v = packed.unflatten(0, x.shape[:2]).permute(2, 0, 3, 1, 4)
        out = patched_sdpa(q, k, v, None if mask is None else _visible(mask, mask_type))
        out = out.transpose(1, 2)
    return linear(out.reshape(tokens.shape), *projections[2:])


def _visible(mask: Tensor, mask_type: int | None) -> Tensor:
    """To these operators, anything but zero hides a key. Type 1 is [batch, keys]."""
    mask = mask[:, None, None] if mask_type == 1 else mask
    return mask[tuple(slice(None if stride else 1) for stride in mask.stride())] == 0
