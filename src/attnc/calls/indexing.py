"""Lengths, offsets, starts and page tables: copied and checked before a kernel reads by them."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from attnc.calls.options import Options, integers
from attnc.errors import InputError
from attnc.op.attention_op import KV_TOKEN, PAGE, SLOT, TOKEN, AttentionOp

Indices: TypeAlias = NDArray[np.int64]


def per_entry(name: str, values: NDArray[Any], shape: tuple[int, ...], each: str) -> NDArray[Any]:
    """Broadcast to `shape`, and flattened."""
    if values.shape == shape or (not shape and values.size == 1):
        return values.reshape(-1)
    try:
        return np.broadcast_to(values, shape).flatten()
    except ValueError:
        raise InputError(
            f"{name} has shape {values.shape}; give one value for each {each}, in shape {shape}."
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
            sizes[axis] = int(np.diff(starts).max(initial=0))
    if PAGE in op.indirect:
        table = arrays["page_table"] = integers("page_table", options.page_table)
        if table.ndim != 2:
            raise InputError(f"page_table has shape {table.shape}; it needs [batch, max_pages].")
        if options.kv_lengths is None:
            raise InputError("A paged call needs kv_lengths, to say which pages are in use.")
        _check_sequences("page_table", len(table), sizes)
        sizes["k"] = table.shape[1] * sizes[SLOT]
        if mask_keys is not None and mask_keys != 1:  # a mask need not cover unused pages
            sizes["k"] = min(sizes["k"], mask_keys)
    if options.kv_lengths is not None:
        arrays["kv_lengths"] = _lengths(op, options.kv_lengths, sizes, arrays.get("kv_starts"))
    if PAGE in op.indirect:
        _check_pages(arrays["page_table"], arrays["kv_lengths"], sizes)
        if mask_keys is None:  # a wide table must not cost work or workspace
            sizes["k"] = int(arrays["kv_lengths"].max(initial=0))
    return arrays


def _check_sequences(name: str, count: int, sizes: dict[str, int]) -> None:
    if sizes.setdefault("b", count) != count:
        raise InputError(f"{name} is for {count} sequences, but the call has {sizes['b']}.")


def _starts(name: str, value: Any, tokens: int) -> Indices:
    starts = integers(name, value)
    if starts.ndim != 1 or not starts.size:
        raise InputError(
            f"{name} has shape {starts.shape}; give one start per sequence, then the end."
        )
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


def _lengths(op: AttentionOp, value: Any, sizes: dict[str, int], starts: Indices | None) -> Indices:
    if op.names.key is None:
        raise InputError("kv_lengths needs a key axis named k; rename it in the layout.")
    batch = tuple(sizes[axis] for axis in op.names.batch)
    lengths = per_entry("kv_lengths", integers("kv_lengths", value), batch, "batch entry")
    room = sizes[op.names.key] if starts is None else np.diff(starts)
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
