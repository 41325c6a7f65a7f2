"""Where an append's tokens go: its index arrays, and the check that they fit."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from attnc.calls.indexing import checked_starts, extremes, indices, longest, per_entry
from attnc.errors import DeviceError, InputError
from attnc.ir.dtypes import I32, I64, Array
from attnc.runtime.arrays.library import is_array, is_resident, library_of
from attnc.runtime.arrays.places import where
from attnc.runtime.arrays.view import View, view_of
from attnc.runtime.binder import step


def index_arrays_of(
    name: str, parts: Mapping[str, View], new: View, kv_lengths: Any, page_table: Any, q_starts: Any
) -> tuple[dict[str, View], dict[str, int]]:
    """The index arrays, and the sizes that go with them. Those on the host are checked."""
    (outer, _, inner, _), (sequences, _, tokens, _) = parts["values"].shape, new.shape
    given = [x for x in (kv_lengths, q_starts) if x is not None]
    is_narrow = all(is_resident(x) and x.dtype == library_of(x).element(I32) for x in given)
    on_card, arrays = I32 if is_narrow else I64, {}
    if q_starts is not None:
        starts = arrays["q_starts"] = checked_starts("q_starts", q_starts, tokens, on_card)
        sequences = starts.shape[0] - 1
        if not starts.place:
            longest("q_starts", starts.owner, tokens)
    if kv_lengths is None:
        raise InputError("kv_lengths is None; give the number of keys that each sequence has.")
    lengths = indices("kv_lengths", kv_lengths, on_card)
    arrays["kv_lengths"] = per_entry("kv_lengths", lengths, (sequences,), "sequence")
    sizes, held = {"sequences": sequences, "room": inner}, f"{name}_cache"
    if page_table is not None:
        table = arrays["page_table"] = _table(page_table)
        sizes |= {"room": table.shape[1] * inner, "pages": outer, "page_size": inner}
        outer, held = table.shape[0], "page_table"
    if outer != sequences:
        raise InputError(f"{held} is for {outer} sequences, but {name} has {sequences}.")
    if strays := [x for x, view in arrays.items() if view.place not in (None, new.place)]:
        there = where(arrays[strays[0]].place)
        raise DeviceError(f"{strays[0]} is {there} but {name} is {where(new.place)}; move one.")
    _check_fit(held, arrays, sizes, tokens)
    return arrays, sizes


def _table(page_table: Any) -> View:
    """It is read where it lies: a copy would take time in proportion to the cache's length."""
    table = view_of("page_table", page_table) if is_array(page_table) else None
    if table is None or table.dtype not in (I32, I64):
        table = indices("page_table", page_table)
    if len(table.shape) != 2:
        raise InputError(f"page_table has shape {table.shape}; it needs [batch, max_pages].")
    return table


def _check_fit(held: str, arrays: Mapping[str, View], sizes: Mapping[str, int], new: int) -> None:
    lengths, starts, table = (arrays.get(x) for x in ("kv_lengths", "q_starts", "page_table"))
    assert lengths is not None
    if lengths.place or (starts and starts.place):
        return
    counts = step(np.diff)(starts.owner) if starts else new
    lowest, highest = extremes(lengths)
    if lowest < 0 or highest + new > sizes["room"]:
        _check_room(held, lengths.owner, counts, sizes["room"])
    if table and not table.place:
        _check_pages(table, lengths.owner, counts, sizes["page_size"], sizes["pages"])


@step
def _check_room(held: str, given: Array, counts: Array | int, room: int) -> None:
    lengths = given.ravel()
    if (wrong := (lengths < 0) | (lengths > room - counts)).any():
        at = int(wrong.argmax())
        raise InputError(
            f"Sequence {at} has {lengths[at]} keys and {np.broadcast_to(counts, len(lengths))[at]} "
            f"new ones, but {held} has room for 0 to {room}; nothing was written."
        )


@step
def _check_pages(table: View, given: Array, counts: Array | int, slots: int, pages: int) -> None:
    if table.empty or not slots:
        return
    lengths = given.ravel()
    first, last = lengths // slots, np.where(counts, (lengths + counts - 1) // slots, -1)
    places = first[:, None] + np.arange((last - first).max() + 1)
    rows, columns = np.nonzero(places <= last[:, None])
    found = table.numpy()[rows, places[rows, columns]]
    if (wrong := (found < 0) | (found >= pages)).any():
        at = int(wrong.argmax())
        raise InputError(
            f"page_table[{rows[at]}, {places[rows[at], columns[at]]}] is {found[at]} and is to "
            f"take new keys, but there are {pages} pages; nothing was written."
        )
