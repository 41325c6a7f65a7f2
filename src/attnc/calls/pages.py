"""Check a page table on the host. Entries that no row can see may hold anything."""

from __future__ import annotations

import numpy as np

from attnc.calls.call import Call
from attnc.calls.indexing import extremes
from attnc.calls.reference import seen_among
from attnc.errors import InputError
from attnc.ir.dtypes import Array
from attnc.op.attention_op import PAGE, SLOT
from attnc.runtime.binder import step


def check_pages(call: Call) -> None:
    """The table is the call's own copy. A stray entry that is allowed becomes a real page."""
    table, lengths = call.tensors["page_table"], call.tensors["kv_lengths"]
    if table.place or lengths.place:
        return
    (lowest, highest), pages = extremes(table), call.sizes[PAGE]
    if lowest < 0 or highest >= pages:
        entries = table.owner.reshape(table.shape)
        if _has_strays(entries, lengths.owner, call.sizes[SLOT], pages):
            _mend(call, entries)


def _strays(table: Array, lengths: Array, page_size: int, pages: int) -> Array:
    in_use = np.arange(table.shape[1]) * page_size < lengths.reshape(-1, 1)
    strays: Array = in_use & (table.view(np.uint64) >= pages)
    return strays


@step
def _has_strays(table: Array, lengths: Array, page_size: int, pages: int) -> bool:
    return bool(_strays(table, lengths, page_size, pages).any())


@step
def _mend(call: Call, table: Array) -> None:
    size, pages = call.sizes[SLOT], call.sizes[PAGE]
    lengths = call.tensors["kv_lengths"].numpy()
    strays = _strays(table, lengths, size, pages)
    near = strays & _within_band(call, lengths, np.arange(table.shape[1]) * size)
    for b in np.flatnonzero(near.any(axis=1)):
        keys = (np.flatnonzero(near[b])[:, None] * size + np.arange(size)).ravel()
        if not pages or (keys := seen_among(call, int(b), keys[keys < lengths[b]])).size:
            raise InputError(
                f"page_table[{b}, {keys[0] // size}] is {table[b, keys[0] // size]} and is in use, "
                f"but there are {pages} pages."
            )
    # A kernel may load keys that it then hides. A sequence's own first page holds real numbers.
    is_page = table.view(np.uint64) < pages
    own = np.take_along_axis(table * is_page, is_page.argmax(axis=1, keepdims=True), axis=1)
    np.copyto(table, own, where=strays)


def _within_band(call: Call, lengths: Array, first_keys: Array) -> Array:
    """For each sequence and page. It settles a sliding window without looking at any key."""
    tensors, scalars = call.tensors, call.scalars
    queries = np.diff(tensors["q_starts"].numpy()) if "q_starts" in tensors else call.sizes["q"]
    first = tensors["q_offsets"].numpy() if "q_offsets" in tensors else scalars["q_offset"]
    first = np.broadcast_to(lengths - queries if scalars["from_end"] else first, lengths.shape)
    start = (first - scalars["left"])[:, None]
    stop = np.minimum(first + queries + scalars["right"], lengths * (queries > 0))[:, None]
    within: Array = np.maximum(first_keys, start) < np.minimum(first_keys + call.sizes[SLOT], stop)
    return within
