"""Lengths, offsets, starts and page tables: copied and checked before a kernel reads by them.

Reading one that is a torch tensor on the call's GPU would wait for that GPU. So it stays there,
only its shape is checked, and the kernel clamps what it holds.
"""

from __future__ import annotations

import math
import sys
from typing import Any, TypeAlias

import numpy as np

from attnc.calls.options import Options, integers
from attnc.errors import InputError
from attnc.op.attention_op import KV_TOKEN, PAGE, SLOT, TOKEN, AttentionOp
from attnc.runtime.arrays.view import is_gpu_tensor, view_of

Indices: TypeAlias = Any  # dense 64-bit integers, in NumPy or in a torch tensor on a GPU
INDEX_OPTIONS = ("q_starts", "kv_starts", "page_table", "kv_lengths", "q_offset")


def indices(name: str, value: Any) -> Indices:
    if not is_gpu_tensor(value):
        return integers(name, value)
    if not (dtype := view_of(name, value).dtype).is_integer:
        raise InputError(f"{name} has type {dtype.long_name}; give integers of at most 64 bits.")
    return value.to(sys.modules["torch"].int64).contiguous()


def per_entry(name: str, values: Any, shape: tuple[int, ...], each: str) -> Any:
    """Broadcast to `shape`, and flattened."""
    as_it_is = values.shape == shape or (not shape and math.prod(values.shape) == 1)
    try:
        if not isinstance(values, np.ndarray):
            return (values if as_it_is else values.broadcast_to(shape)).reshape(-1).contiguous()
        return values.reshape(-1) if as_it_is else np.broadcast_to(values, shape).flatten()
    except (ValueError, RuntimeError):
        raise InputError(
            f"{name} has shape {tuple(values.shape)}; give one value for each {each}, "
            f"in shape {shape}."
        ) from None


def index_arrays(
    op: AttentionOp, options: Options, sizes: dict[str, int], mask_keys: int | None
) -> dict[str, Indices]:
    """Also sets those of `sizes` that only these arrays tell."""
    arrays: dict[str, Indices] = {}
    for name, dim in (("q_starts", TOKEN), ("kv_starts", KV_TOKEN), ("page_table", PAGE)):
        if (getattr(options, name) is None) == (dim in op.indirect):
            remedy = "pass it" if dim in op.indirect else "give it to describe() as well"
            raise InputError(
                f"The kernel and the call disagree on whether there is {name}; {remedy}."
            )
    for name, dim, axis in (("q_starts", TOKEN, "q"), ("kv_starts", KV_TOKEN, "k")):
        if dim in op.indirect:
            starts = arrays[name] = _starts(name, getattr(options, name), sizes[dim])
            _check_sequences(name, len(starts) - 1, sizes)
            sizes[axis] = int(np.diff(starts).max(initial=0)) if _is_read(starts) else sizes[dim]
    if PAGE in op.indirect:
        table = arrays["page_table"] = indices("page_table", options.page_table)
        if table.ndim != 2:
            raise InputError(
                f"page_table has shape {tuple(table.shape)}; it needs [batch, max_pages]."
            )
        if options.kv_lengths is None:
            raise InputError("A paged call needs kv_lengths, to say which pages are in use.")
        _check_sequences("page_table", len(table), sizes)
        sizes["k"] = table.shape[1] * sizes[SLOT]
        if mask_keys is not None and mask_keys != 1:  # a mask need not cover unused pages
            sizes["k"] = min(sizes["k"], mask_keys)
    if options.kv_lengths is not None:
        arrays["kv_lengths"] = _lengths(op, options.kv_lengths, sizes, arrays.get("kv_starts"))
    if PAGE in op.indirect and _is_read(arrays["kv_lengths"]):
        if _is_read(arrays["page_table"]):
            _check_pages(arrays["page_table"], arrays["kv_lengths"], sizes)
        if mask_keys is None:  # a wide table must not cost work or workspace
            sizes["k"] = int(arrays["kv_lengths"].max(initial=0))
    return arrays


def _is_read(array: Indices) -> bool:
    return isinstance(array, np.ndarray)


def _check_sequences(name: str, count: int, sizes: dict[str, int]) -> None:
    if sizes.setdefault("b", count) != count:
        raise InputError(f"{name} is for {count} sequences, but the call has {sizes['b']}.")


def _starts(name: str, value: Any, tokens: int) -> Indices:
    starts = indices(name, value)
    if (
        starts.ndim != 1
        or not len(starts)
        or (len(starts) == 1 and tokens and not _is_read(starts))
    ):
        raise InputError(
            f"{name} has shape {tuple(starts.shape)}; give one start per sequence, then the end."
        )
    if not _is_read(starts):
        return starts
    if (falls := np.flatnonzero(starts[1:] < starts[:-1])).size:
        at = int(falls[0])
        raise InputError(
            f"{name} decreases from {starts[at]} to {starts[at + 1]} at index {at + 1}; "
            "give cumulative lengths."
        )
    if starts[0] != 0 or starts[-1] != tokens:
        raise InputError(
            f"{name} runs from {starts[0]} to {starts[-1]}, but must run from 0 to the number of "
            f"tokens, {tokens}; slice off any padding."
        )
    return starts


def _lengths(op: AttentionOp, value: Any, sizes: dict[str, int], starts: Indices) -> Indices:
    if op.names.key is None:
        raise InputError("kv_lengths needs a key axis named k; rename it in the layout.")
    batch = tuple(sizes[axis] for axis in op.names.batch)
    lengths = per_entry("kv_lengths", indices("kv_lengths", value), batch, "batch entry")
    if not _is_read(lengths):
        return lengths
    room = np.diff(starts) if _is_read(starts) else sizes[op.names.key]
    if (wrong := (lengths < 0) | (lengths > room)).any():
        at = int(wrong.argmax())
        most = np.broadcast_to(room, lengths.shape)[at]
        raise InputError(f"kv_lengths[{at}] is {lengths[at]}; it must lie from 0 to {most} keys.")
    return lengths


def _check_pages(table: Indices, lengths: Indices, sizes: dict[str, int]) -> None:
    in_use = np.arange(table.shape[1]) * sizes[SLOT] < lengths[:, None]
    if (wrong := in_use & ((table < 0) | (table >= sizes[PAGE]))).any():
        entry, page = map(int, np.argwhere(wrong)[0])
        raise InputError(
            f"page_table[{entry}, {page}] is {table[entry, page]} and is in use, "
            f"but there are {sizes[PAGE]} pages."
        )
