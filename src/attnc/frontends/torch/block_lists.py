"""Turn a FlexAttention `BlockMask` into options of `attention`.

A key is visible if its block is listed as full, or is listed as partial and the mask's own
`mask_mod` keeps it. That is what torch's compiled kernel computes.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnc.errors import InputError
from attnc.runtime.arrays.tracers import is_traced

Rule = Callable[[Any, Any, Any, Any], Any]

_MOST_RUNS, _RUNS_UNREAD = 4, 2
_WHOLE = 1 << 30  # torch's block size for a mask that has no blocks, and so no lengths


def options_of(block_mask: Any, q: Tensor, k: Tensor, is_training: bool) -> dict[str, Any]:
    inner: Rule = block_mask.mask_mod
    if tuple(block_mask.BLOCK_SIZE) == (_WHOLE, _WHOLE):
        return {"mask_mod": inner}
    _check_fit(block_mask, q, k)
    sizes = [int(size) for size in block_mask.BLOCK_SIZE]
    rows, columns = ((x.shape[2] + n - 1) // n for x, n in zip((q, k), sizes, strict=True))
    columns += 2 * is_traced(q)  # a graph would be tied to whether there is one block or more
    blocks = _listed(block_mask.kv_num_blocks, block_mask.kv_indices, rows, columns)
    rule = inner
    if block_mask.full_kv_num_blocks is not None:
        full = _listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, rows, columns)
        blocks, whole = blocks | full, _member_of(full, *sizes)

        def rule(*at: Any) -> Any:
            return whole(*at) | inner(*at)

    # With lists, the backward pass takes seven products for five. A few runs are skipped without.
    if is_training and (_is_unread(blocks) or not (_runs(blocks) >= _MOST_RUNS).any()):
        listed = _member_of(blocks, *sizes)
        return {"mask_mod": lambda *at: listed(*at) & rule(*at)}
    lists = torch.where(_shared(blocks, k), torch.arange(columns, device=blocks.device), -1)
    return {"mask_mod": rule, "key_blocks": lists, "block_size": tuple(sizes)}


def _shared(blocks: Tensor, k: Tensor) -> Tensor:
    """With one list for each group of heads, if that is all that they differ by."""
    group = 1 if _is_unread(blocks) else blocks.shape[1] // max(k.shape[1], 1)
    if group > 1 and torch.equal(blocks, blocks[:, ::group].repeat_interleave(group, 1)):
        return blocks[:, ::group]
    return blocks


def _runs(blocks: Tensor) -> Tensor:
    """For each block, the number of the last run of listed blocks that has begun by then."""
    before = torch.nn.functional.pad(blocks, (1, 0))[..., :-1]
    return (blocks & ~before).cumsum(-1) - 1


def _check_fit(block_mask: Any, q: Tensor, k: Tensor) -> None:
    *leading, queries, keys = block_mask.shape
    pairs = zip(reversed(leading), (q.shape[1], max(q.shape[0], k.shape[0])), strict=False)
    broadcasts = len(leading) <= 2 and all(size == wanted or size == 1 for size, wanted in pairs)
    if not broadcasts or (queries, keys) != (q.shape[2], k.shape[2]):
        raise InputError(
            f"block_mask has shape {block_mask.shape}, but the scores have shape "
            f"{(*q.shape[:3], k.shape[2])}; create a block mask for these sizes."
        )
    if block_mask.kv_indices.device != q.device:
        raise InputError(
            f"block_mask is on {block_mask.kv_indices.device} but the query on {q.device}; "
            "move it with .to()."
        )


def _is_unread(tensor: Tensor) -> bool:
    """Reading it would wait for a card, or tie a graph to its example."""
    return bool(tensor.is_cuda or is_traced(tensor))


def _listed(counts: Tensor, indices: Tensor, rows: int, columns: int) -> Tensor:
    """Booleans, [batch, heads, row blocks, key blocks]."""
    used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    if is_unread := _is_unread(indices):  # then a negative entry lists nothing
        used = used & (indices >= 0)
    if indices.shape[-2] < rows or (not is_unread and (used & (indices < 0)).any()):
        raise InputError(
            f"block_mask must list blocks from 0 for each of {rows} rows of blocks, but its "
            f"indices have shape {tuple(indices.shape)} or a negative entry; create it anew."
        )
    # Unused entries, and blocks past the last key, go to a column that is then dropped.
    places = torch.where(used, indices.clamp(max=columns), columns).long()
    blocks = used.new_zeros(*used.shape[:-1], columns + 1).scatter(-1, places, True)
    return blocks[(None,) * (4 - blocks.ndim)][..., :columns]


def _member_of(blocks: Tensor, block_rows: int, block_keys: int) -> Rule:
    """Whether a score lies in one of `blocks`.

    Looking a block up by row and key costs a gather per score, and gives no bound to skip tiles
    by. But in most masks a row's blocks form a few runs, and comparing a key with their ends is
    cheap and bounded. Further runs are joined to the last, and only they need the look-up.
    """
    run = _runs(blocks)
    if _is_unread(blocks):  # only the kernel may read how many there are
        kept, are_few = _RUNS_UNREAD, (run < _RUNS_UNREAD).all()
    else:
        runs = int(run.max()) + 1 if run.numel() else 0
        kept = 1 if runs <= 1 else 2 if runs == 2 else _MOST_RUNS  # each count is another kernel
        are_few = runs <= kept
    run = torch.where(blocks, run.clamp(max=kept - 1), kept)
    first_keys = torch.arange(blocks.shape[-1], dtype=torch.int32, device=blocks.device)
    first_keys = (first_keys * block_keys).expand_as(run)

    def ends(keys: Tensor, pick: str) -> Tensor:
        nothing = keys.new_zeros(*run.shape[:-1], kept + 1)
        return nothing.scatter_reduce(-1, run, keys, pick, include_self=False)

    starts, stops = ends(first_keys, "amin"), ends(first_keys + block_keys, "amax")

    def rule(b: Any, h: Any, p: Any, key: Any) -> Any:
        row = b, h, p // block_rows  # an index past a dimension of size 1 is clamped to it
        within = [(starts[(*row, i)] <= key) & (key < stops[(*row, i)]) for i in range(kept)]
        inside = functools.reduce(operator.or_, within)
        if are_few is True:
            return inside
        listed = blocks[(*row, key // block_keys)]
        return inside & (listed if are_few is False else listed | are_few)

    return rule
