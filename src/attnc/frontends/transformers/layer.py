"""The attention function: transformers calls it once per layer."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from attnc.errors import InputError
from attnc.frontends.torch.custom_op import Settings, attend, front_end
from attnc.frontends.torch.formula import formula
from attnc.frontends.torch.tensors import autocast, check_dense, is_for_onnx, is_symbolic, surely
from attnc.frontends.transformers.batching import Batch, attend_batch
from attnc.frontends.transformers.general import attend_in_general, collects_weights
from attnc.frontends.transformers.held import Held
from attnc.frontends.transformers.keywords import refuse_unread
from attnc.frontends.transformers.lazy_mask import Band, LazyMask, inside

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
    output_attentions: bool | None = False,
    attnc_batch: Batch | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes [batch, heads, length, dim] and gives [batch, queries, heads, dim], and any weights.

    As in eager attention, a mask is the whole rule: it already holds causality and the window.
    `is_causal` and `sliding_window` make the rule when there is no mask. `s_aux` is a sink per
    head, and `sinks` one per head and query.
    """
    refuse_unread(module, others, masked=attention_mask is not None)
    tensors = query, key, value
    if attnc_batch is not None:
        unserved = {"mask": attention_mask, "sinks": sinks, "position_bias": position_bias}
        settings = Settings(dropout, scaling, softcap=softcap)
        return attend_batch(attnc_batch, tensors, s_aux, settings, **unserved), None
    queries, keys = query.shape[2], key.shape[2]
    if attention_mask is None:
        # A layer that says nothing, such as Mllama's cross attention, sees every key, as in eager.
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        mask, band = _implied(causal, sliding_window, query, key)
    else:
        mask, band = _read(attention_mask, queries, keys)
    # A meta tensor has no memory for a kernel, and ONNX has no name for one.
    is_spelled_out = query.is_meta or is_for_onnx()
    if not is_spelled_out:
        check_dense(query=query, key=key, value=value, attention_mask=mask)
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        mask = _joined(mask, _same_sequence(cu_seq_lens_q, cu_seq_lens_k, query, key))
    if position_bias is not None:
        mask = _joined(mask, position_bias)
    with_weights = bool(output_attentions) or collects_weights()
    if with_weights or isinstance(key, Held) or isinstance(value, Held):
        settings = Settings(dropout, scaling, band.left, band.right, band.q_offset, softcap)
        return attend_in_general(tensors, mask, s_aux, sinks, settings, with_weights)
    q, k, v = autocast(query, key, value)
    if not q.dtype == k.dtype == v.dtype:
        q = q.to(torch.promote_types(q.dtype, torch.promote_types(k.dtype, v.dtype)))
    is_alike = surely(q.shape[0] == k.shape[0]) and surely(q.shape[0] == v.shape[0])
    order = "bqh" if is_alike and not surely(queries == 1) else None
    settings = Settings(dropout, scaling, band.left, band.right, band.q_offset, softcap, order)
    s_aux = None if s_aux is None else s_aux.reshape(-1)
    lse: Tensor | None
    if is_spelled_out:
        out, lse = formula(q, k, v, mask, s_aux, settings)
    else:
        out, lse = _attend(q, k, v, mask, s_aux, settings, sinks is not None)
    if sinks is not None and lse is not None:  # the keys' share of the weight
        sinks = sinks[:, None, None] if sinks.ndim == 1 else sinks
        out = (out * torch.sigmoid(lse[..., None] - sinks)).to(out.dtype)
    return out.transpose(1, 2).contiguous(), None


def _implied(causal: bool, window: Any, q: Tensor, k: Tensor) -> tuple[Tensor | None, Band]:
    """As in the sdpa back end: one query is the newest token, and several start the sequence."""
    left = right = None
    if isinstance(window, tuple | list):  # as FlashAttention counts, where -1 is no bound
        left, right = (None if side < 0 else side for side in window)
    elif window is not None:
        left = right = window - 1
    band, queries, keys = Band(left, 0 if causal else right), q.shape[2], k.shape[2]
    if band.left is None and band.right is None:
        return None, band
    if surely(queries == 1):
        return None, Band() if left is None else Band(left, None, keys - 1)
    # An exported graph may be given one query, whatever its example had. torch.compile has guards.
    is_open = torch._C._is_tracing() or (torch.compiler.is_exporting() and is_symbolic(q))
    if not is_open or surely(queries == keys):
        return None, band
    rows, columns = (torch.arange(x, device=q.device) for x in (queries, keys))
    rows = rows + (rows[-1] == 0) * columns[-1]
    return inside(band, rows, columns), Band()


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
    return mask if surely(mask.shape[3] <= keys) else mask[..., :keys], Band()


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
