"""Lengths, offsets, starts and page tables: copied and checked before a kernel reads by them.

Reading one that lies on the call's GPU would wait for that GPU. So it stays there, only its shape
is checked, and the kernel clamps what it holds.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from attnc.calls.options import integers
from attnc.errors import InputError
from attnc.ir.dtypes import I32, I64, Array, DType
from attnc.op.attention_op import KV_TOKEN, PAGE, SLOT, TOKEN, AttentionOp
from attnc.op.parameters import Options, named
from attnc.runtime.arrays.library import is_array, is_resident, library_of
from attnc.runtime.arrays.numpy_arrays import from_values
from attnc.runtime.arrays.view import MOST_LISTED, View, view_of
from attnc.runtime.binder import live, step
from attnc.runtime.recording import pinned


def index_type(q: View, options: Options) -> DType:
    """I32 if all index arrays lie so on the card, where converting each would take a launch."""
    given = [getattr(options, name) for name in named("indices") if name != "q_offset"]
    given += [options.q_offset] * (options.q_offset.__class__ not in (int, str))
    given = [x for x in given if x is not None]
    if not (given and is_resident(q.owner) and all(map(is_resident, given))):
        return I64
    return I32 if all(pinned(x.dtype) == library_of(x).element(I32) for x in given) else I64


def indices(name: str, value: Any, on_card: DType = I64) -> View:
    """Dense integers. On the host they have 64 bits."""
    view = view_of(name, value) if is_array(value) else None
    if view and view.place:
        if not view.dtype.is_integer:
            raise InputError(
                f"{name} has type {view.dtype.long_name}; give integers of at most 64 bits."
            )
        if view.dtype is on_card and view.is_dense:
            return view
        return view_of(name, view.library.converted(value, on_card))
    if view and view.dtype.is_integer and (values := view.listed()) is not None:
        return from_values(values, view.shape, I64)
    return view_of(name, integers(name, value))


def per_entry(name: str, values: View, shape: tuple[int, ...], each: str) -> View:
    """Dense `values`, broadcast to `shape` and flattened."""
    if values.shape != shape and (shape or math.prod(values.shape) != 1):
        sizes = zip(values.shape[::-1], shape[::-1], strict=False)
        if len(values.shape) > len(shape) or any(own not in (1, size) for own, size in sizes):
            raise InputError(
                f"{name} has shape {values.shape}; give one value for each {each}, "
                f"in shape {shape}."
            )
        values = view_of(name, _spread(values, shape))
    return values._replace(shape=(math.prod(shape),), strides_bytes=(values.dtype.size_bytes,))


@step
def _spread(values: View, shape: tuple[int, ...]) -> Any:
    library, array = values.library, values.owner
    return library.converted(library.broadcast(array.reshape(values.shape), shape), values.dtype)


def extremes(view: View) -> tuple[int, int]:
    """Of what `indices` gave."""
    if view.empty:
        return 0, 0
    if math.prod(view.shape) > MOST_LISTED:
        return view.owner.min().item(), view.owner.max().item()
    values = (view.owner if view.owner.ndim == 1 else view.owner.ravel()).tolist()
    return live(min)(values), live(max)(values)


def index_arrays(
    op: AttentionOp, options: Options, sizes: dict[str, int], mask_keys: int | None
) -> dict[str, View]:
    """Also sets those of `sizes` that only these arrays tell."""
    arrays: dict[str, View] = {}
    for name, dim in (("q_starts", TOKEN), ("kv_starts", KV_TOKEN), ("page_table", PAGE)):
        if (getattr(options, name) is None) == (dim in op.indirect):
            remedy = "pass it" if dim in op.indirect else "give it to describe() as well"
            raise InputError(
                f"The kernel and the call disagree on whether there is {name}; {remedy}."
            )
    for name, dim, axis in (("q_starts", TOKEN, "q"), ("kv_starts", KV_TOKEN, "k")):
        if dim in op.indirect:
            starts = arrays[name] = checked_starts(
                name, getattr(options, name), sizes[dim], op.index_type
            )
            sizes[axis] = sizes[dim] if starts.place else longest(name, starts.owner, sizes[dim])
            _check_sequences(name, starts.shape[0] - 1, sizes)
    if PAGE in op.indirect:
        table = arrays["page_table"] = indices("page_table", options.page_table, op.index_type)
        if len(table.shape) != 2:
            raise InputError(f"page_table has shape {table.shape}; it needs [batch, max_pages].")
        if options.kv_lengths is None:
            raise InputError("A paged call needs kv_lengths, to say which pages are in use.")
        _check_sequences("page_table", table.shape[0], sizes)
        sizes["k"] = table.shape[1] * sizes[SLOT]
        if mask_keys is not None and mask_keys != 1:  # a mask need not cover unused pages
            sizes["k"] = min(sizes["k"], mask_keys)
    if options.kv_lengths is not None:
        arrays["kv_lengths"] = _lengths(op, options.kv_lengths, sizes, arrays.get("kv_starts"))
    if PAGE in op.indirect and not arrays["kv_lengths"].place and mask_keys is None:
        sizes["k"] = extremes(arrays["kv_lengths"])[1]  # a wide table must cost no work
    return arrays


def _check_sequences(name: str, count: int, sizes: dict[str, int]) -> None:
    if sizes.setdefault("b", count) != count:
        raise InputError(f"{name} is for {count} sequences, but the call has {sizes['b']}.")


def checked_starts(name: str, value: Any, tokens: int, on_card: DType) -> View:
    starts = indices(name, value, on_card)
    if len(starts.shape) != 1 or starts.empty or (starts.place and tokens and starts.shape == (1,)):
        raise InputError(
            f"{name} has shape {starts.shape}; give one start per sequence, then the end."
        )
    return starts


@step
def longest(name: str, starts: Array, tokens: int) -> int:
    """Of the sequences, once their starts are checked."""
    lengths = starts[1:] - starts[:-1]
    if (falls := starts[1:] < starts[:-1]).any():
        at = int(falls.argmax())
        raise InputError(
            f"{name} decreases from {starts[at]} to {starts[at + 1]} at index {at + 1}; "
            "give cumulative lengths."
        )
    if starts[0] != 0 or starts[-1] > tokens:
        raise InputError(
            f"{name} runs from {starts[0]} to {starts[-1]}, but must run from 0 to at most the "
            f"number of tokens, {tokens}."
        )
    return int(lengths.max(initial=0))


def _lengths(op: AttentionOp, value: Any, sizes: dict[str, int], starts: View | None) -> View:
    if op.names.key is None:
        raise InputError("kv_lengths needs a key axis named k; rename it in the layout.")
    batch = tuple(sizes[axis] for axis in op.names.batch)
    given = indices("kv_lengths", value, op.index_type)
    lengths = per_entry("kv_lengths", given, batch, "batch entry")
    if lengths.place:
        return lengths
    lowest, highest = extremes(lengths)
    if starts and not starts.place:
        _check_lengths(lengths.owner, step(np.diff)(starts.owner))
    elif lowest < 0 or highest > sizes[op.names.key]:
        _check_lengths(lengths.owner, sizes[op.names.key])
    return lengths


@step
def _check_lengths(given: Array, room: Array | int) -> None:
    lengths = given.ravel()
    if (wrong := (lengths < 0) | (lengths > room)).any():
        at = int(wrong.argmax())
        most = np.broadcast_to(room, lengths.shape)[at]
        raise InputError(f"kv_lengths[{at}] is {lengths[at]}; it must lie from 0 to {most} keys.")
