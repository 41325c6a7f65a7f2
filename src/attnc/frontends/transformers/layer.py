"""The attention function: transformers calls it once per layer."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from attnc.errors import InputError
from attnc.frontends.torch.custom_op import Settings, attend, front_end
from attnc.frontends.torch.tensors import autocast, check_dense
from attnc.frontends.transformers.keywords import refuse_unread
from attnc.frontends.transformers.lazy_mask import Band, LazyMask

_attend = front_end(attend)


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, length, dim] and gives [batch, queries, heads, dim].

    As in eager attention, a mask is the whole rule: it already holds causality and the window.
    `is_causal` and `sliding_window` make the rule when there is no mask. `s_aux` is a sink per
    head, and `sinks` one per head and query.
    """
    refuse_unread(module, others, masked=attention_mask is not None)
    queries, keys = query.shape[2], key.shape[2]
    if attention_mask is None:
        # A layer that says nothing, such as Mllama's cross attention, sees every key, as in eager.
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        mask, band = None, _implied_band(causal, sliding_window, queries, keys)
    else:
        mask, band = _read(attention_mask, queries, keys)
    check_dense(query=query, key=key, value=value, attention_mask=mask)
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        mask = _joined(mask, _same_sequence(cu_seq_lens_q, cu_seq_lens_k, query, key))
    if position_bias is not None:
        mask = _joined(mask, position_bias)
    q, k, v = autocast(query, key, value)
    if not q.dtype == k.dtype == v.dtype:
        q = q.to(torch.promote_types(q.dtype, torch.promote_types(k.dtype, v.dtype)))
    order = "bqh" if queries != 1 and q.shape[0] == k.shape[0] == v.shape[0] else None
    settings = Settings(dropout, scaling, band.left, band.right, band.q_offset, softcap, order)
    s_aux = None if s_aux is None else s_aux.reshape(-1)
    out, lse = _attend(q, k, v, mask, s_aux, settings, sinks is not None)
    if sinks is not None and lse is not None:  # the keys' share of the weight
        sinks = sinks[:, None, None] if sinks.ndim == 1 else sinks
        out = (out * torch.sigmoid(lse[..., None] - sinks)).to(out.dtype)
    return out.transpose(1, 2).contiguous(), None


def _implied_band(causal: bool, window: Any, queries: int, keys: int) -> Band:
    """As in the sdpa back end: one query is the newest token, and several start the sequence."""
    left = right = None
    if isinstance(window, tuple | list):  # as FlashAttention counts, where -1 is no bound
        left, right = (None if side < 0 else side for side in window)
    elif window is not None:
        left = right = window - 1
    if queries != 1:
        return Band(left, 0 if causal else right)
    return Band() if left is None else Band(left, None, keys - 1)


def _read(mask: Tensor, queries: int, keys: int) -> tuple[Tensor | None, Band]:
    if not isinstance(mask, Tensor) or mask.ndim != 4:
        raise InputError(
            f"attention_mask is a {type(mask).__name__} of shape "
            f"{tuple(getattr(mask, 'shape', ()))}; pass a tensor, [batch, heads, queries, keys]."
        )
    if isinstance(mask, LazyMask):
        rows, columns = mask.shape[2:]
        if mask.dense is None and rows == queries and columns == keys:
            return mask.keep if mask.padded else None, mask.band
        mask = mask.clone() if mask.requires_grad else mask.elements()
    return mask[..., :keys] if mask.shape[3] > keys else mask, Band()


def _joined(mask: Tensor | None, other: Tensor) -> Tensor:
    """Each may be boolean or additive."""
    if mask is None:
        return other
    if mask.dtype == torch.bool:
        return mask & other if other.dtype == torch.bool else torch.where(mask, other, -math.inf)
    return torch.where(other, mask, -math.inf) if other.dtype == torch.bool else mask + other


def _same_sequence(
    q_starts: Tensor | None, k_starts: Tensor | None, q: Tensor, k: Tensor
) -> Tensor:
    """For sequences packed into one row, whether a query and a key belong to the same one."""
    if q_starts is None or k_starts is None or q_starts.shape != k_starts.shape or len(q) != 1:
        raise InputError(
            "cu_seq_lens_q and cu_seq_lens_k describe sequences packed into one row; "
            "give both, with as many entries each, and a batch of one."
        )
    of_query, of_key = (
        torch.bucketize(torch.arange(x.shape[2], device=x.device), starts.to(x.device), right=True)
        for x, starts in ((q, q_starts), (k, k_starts))
    )
    return of_query[:, None] == of_key
