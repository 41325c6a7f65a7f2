"""`attnc.torch.flex_attention`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from attnc.calls.api import attention
from attnc.errors import InputError, UnsupportedError
from attnc.frontends.torch.block_lists import options_of
from attnc.frontends.torch.tensors import autocast, check_dense
from attnc.runtime.arrays.library import differentiating
from attnc.runtime.arrays.tracers import is_dynamo_tracing

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """torch's `flex_attention`, fused and differentiable without `torch.compile`.

    `kernel_options` are hints for torch's own kernels. None changes a result, and none is used.
    """
    from torch.nn.attention.flex_attention import AuxOutput  # takes a second

    if return_aux is not None and return_lse:
        raise InputError("Both return_lse and return_aux were given; keep return_aux.")
    if return_aux is not None and return_aux.max_scores:
        raise UnsupportedError("attnc does not return max_scores; ask for the lse alone.")
    check_dense(query=query, key=key, value=value)
    query, key, value = autocast(query, key, value)  # a strict export hides it from `_attend`
    wants_lse = return_lse if return_aux is None else return_aux.lse
    result = _attend(query, key, value, score_mod, block_mask, scale, enable_gqa, wants_lse)
    if return_aux is None:
        return result
    out, lse = result if return_aux.lse else (result, None)
    return out, AuxOutput(lse=lse)


def _attend(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Any:
    if is_dynamo_tracing():
        from attnc.calls.graphs import capture

        return capture.call(_attend, query, key, value, *others)
    from torch.nn.attention.flex_attention import BlockMask

    score_mod, block_mask, scale, enable_gqa, return_lse = others
    if not query.ndim == key.ndim == value.ndim == 4:
        raise InputError(
            f"query, key and value have {query.ndim}, {key.ndim} and {value.ndim} dimensions; "
            "reshape them to [batch, heads, length, dim]."
        )
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise InputError(
            f"query has {query.shape[1]} heads but key has {key.shape[1]}; pass enable_gqa=True."
        )
    if block_mask is not None and not isinstance(block_mask, BlockMask):
        raise InputError(
            f"block_mask is a {type(block_mask).__name__}; make a BlockMask with "
            "create_block_mask, or give a mask_mod to attnc.attention."
        )
    options = {"scale": scale, "score_mod": score_mod, "return_lse": return_lse}
    if block_mask is not None:
        options |= options_of(block_mask, query, key, bool(differentiating(query, key, value)))
    return attention(query, key, value, **options)
