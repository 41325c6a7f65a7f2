"""`flash_attn_with_kvcache`: append to a cache in place, and attend to it where it lies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnc.calls.api import attention, paged_attention
from attnc.calls.appending import append
from attnc.calls.options import flag
from attnc.errors import InputError
from attnc.frontends.flash.arguments import (
    BATCHED,
    PAGED,
    check_batched,
    check_indices,
    check_qkv,
    flash_lse,
    is_integer,
    scoring,
)
from attnc.frontends.flash.rotary import check_tables, rotated
from attnc.op.schedule import Schedule


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write `k` and `v` after each sequence's `cache_seqlens` keys, and attend to all of them.

    A cache is (rows, seqlen, nheads, headdim), of which `cache_batch_idx` picks each sequence's
    row; or, with `block_table`, (num_blocks, page_block_size, nheads, headdim). A sequence's keys
    start at `cache_leftpad`. The rotary tables turn `q` and `k`. The result has no gradient.
    """
    check_qkv(
        q, BATCHED, BATCHED if block_table is None else PAGED, k_cache=k_cache, v_cache=v_cache
    )
    batch, table = q.shape[0], _page_table(q, k_cache, cache_batch_idx, block_table)
    room = k_cache.shape[1] * (1 if table is None else table.shape[1])
    appends = k is not None or v is not None
    if appends:
        _check_new(q, k, v, cache_seqlens)
    new = 0 if k is None else k.shape[1]
    lengths = _lengths(q, room if cache_seqlens is None else cache_seqlens, new, room)
    options = scoring(q, batch, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["return_lse"] = flag("return_softmax_lse", return_softmax_lse)
    if cache_leftpad is not None:
        check_indices("cache_leftpad", cache_leftpad, q, batch)
        options["mask_mod"] = _from(cache_leftpad)
    if not is_integer(num_splits):
        raise InputError(f"num_splits is {num_splits!r}; give a count, or 0 to have it chosen.")
    if num_splits > 0:
        options["schedule"] = Schedule(key_splits=num_splits)
    with torch.no_grad():
        if rotary_cos is not None or rotary_sin is not None:
            if not appends:
                raise InputError("rotary_cos and rotary_sin turn the new keys; pass k and v too.")
            check_tables(rotary_cos, rotary_sin, q, room)
            interleaved = flag("rotary_interleaved", rotary_interleaved)
            moves = causal or "window" in options
            q, k = rotated(q, k, rotary_cos, rotary_sin, lengths, interleaved, moves)
        caches = [_by_heads(x[:batch] if table is None else x) for x in (k_cache, v_cache)]
        if appends:
            append(caches[0], caches[1], _by_heads(k), _by_heads(v), lengths, table)
            lengths = lengths + new
        if table is None:
            results = attention(_by_heads(q), *caches, kv_lengths=lengths, **options)
        else:
            results = paged_attention(_by_heads(q), caches[0], caches[1], table, lengths, **options)
    out = (results[0] if return_softmax_lse else results).transpose(1, 2).contiguous()
    return (out, flash_lse(results[1])) if return_softmax_lse else out


def _by_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2)


def _page_table(q: Tensor, cache: Tensor, rows: Tensor | None, blocks: Tensor | None) -> Any:
    """None if sequence `b` has row `b`. A row that is picked by its index is one long page."""
    if blocks is not None:
        if rows is not None:
            raise InputError("block_table and cache_batch_idx both say where keys lie; give one.")
        check_indices("block_table", blocks, q, q.shape[0], "max_num_blocks_per_seq")
        return blocks
    if rows is not None:
        check_indices("cache_batch_idx", rows, q, q.shape[0])
        return rows[:, None]
    if cache.shape[0] < q.shape[0]:
        raise InputError(
            f"q has {q.shape[0]} sequences but k_cache {cache.shape[0]} rows; give cache_batch_idx "
            "if sequences share rows."
        )
    return None


def _check_new(q: Tensor, k: Tensor | None, v: Tensor | None, lengths: object) -> None:
    if k is None or v is None or lengths is None:
        raise InputError("To append to the cache, give all of k, v and cache_seqlens.")
    check_batched(q, k, v)


def _lengths(q: Tensor, given: Any, new: int, room: int) -> Tensor:
    if not is_integer(given):
        check_indices("cache_seqlens", given, q, q.shape[0])
        return given
    if not 0 <= given <= room - new:
        raise InputError(
            f"cache_seqlens is {given} and there are {new} new keys, but the cache has room for "
            f"0 to {room}; nothing was written."
        )
    return torch.full((q.shape[0],), given, dtype=torch.int32, device=q.device)


def _from(first: Tensor) -> Callable[..., Any]:
    """Every other rule goes by a key's distance from its query, which padding leaves as it is."""

    def is_past_padding(b: Any, h: Any, p: Any, key: Any) -> Any:
        return key >= first[b]

    return is_past_padding
