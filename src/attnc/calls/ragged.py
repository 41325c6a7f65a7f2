"""Give a ragged batch several launches, each with a list of sequences of about one length.

A launch has as many items, and as much workspace, for every sequence as for its longest. The
lists change no bits, since a sequence is cut into tiles and parts by its own lengths.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from attnc.calls.call import Call
from attnc.compiler.compile import Compiled
from attnc.ir.dtypes import Array
from attnc.op.attention_op import KV_TOKEN, TOKEN
from attnc.runtime.arrays.view import View, view_of
from attnc.runtime.binder import step

# Roughly what one item takes. Shorter sequences are not told apart.
_QUERIES_PER_ITEM, _KEYS_PER_ITEM = 256, 2048
_MOST_WASTE = 4  # the ratio of items to those with work, and of the lengths in one list
_FEWEST_SAVED_ITEMS = 64  # of each head; another launch costs about as much as these empty ones


def by_length(call: Call, compiled: Compiled) -> Iterator[tuple[Call, dict[str, View]]]:
    """Each launch's call, and the tensors that it alone has."""
    sizes, lists = call.sizes, None
    if "sequences" in compiled.signature.words:
        cuts_keys = bool(call.op.backward) or compiled.report["schedule"]["key_splits"] > 1
        items = _items(sizes["q"], sizes["k"] if cuts_keys else 0)
        if sizes["b"] * (items - 1) >= _FEWEST_SAVED_ITEMS:
            names = call.tensors.keys() & {"q_starts", "kv_starts", "kv_lengths"}
            arrays = {name: call.tensors[name].owner for name in sorted(names)}
            lists = _lists(arrays, call.scalars["fewest_queries"], sizes["q"], cuts_keys)
    if lists is None:
        yield call, {}
    for sequences, queries, keys in lists or ():
        listed = view_of("sequences", sequences)
        own = {"b": listed.shape[0], "q": queries if TOKEN in call.op.indirect else sizes["q"]}
        yield call._replace(sizes=sizes | own | {"k": keys}), {"sequences": listed}


def by_tokens(call: Call) -> Call:
    """A card keeps to one launch. It lists the tiles, as it does for starts that lie on it."""
    op, sizes = call.op, call.sizes
    for tokens, longest in ((TOKEN, "q"), (KV_TOKEN, "k"))[: 2 if op.backward else 1]:
        if tokens in op.indirect and sizes["b"] * sizes[longest] > _MOST_WASTE * sizes[tokens]:
            return call._replace(op=replace(op, unchecked=True))
    return call


def _items(queries: Any, keys: Any) -> Any:
    return (1 + queries // _QUERIES_PER_ITEM) * (1 + keys // _KEYS_PER_ITEM)


@step
def _lists(
    arrays: Mapping[str, Array], fewest: float, most: int, cuts_keys: bool
) -> list[tuple[Array, int, int]] | None:
    """Of the sequences with `fewest` to `most` queries, with the longest lengths in each list."""
    keys = arrays["kv_lengths"].ravel() if "kv_lengths" in arrays else np.diff(arrays["kv_starts"])
    queries = np.diff(arrays["q_starts"]) if "q_starts" in arrays else np.full(len(keys), most)
    ours = np.flatnonzero((queries >= fewest) & (queries <= most))
    tiles, parts = _items(queries[ours], 0), _items(0, keys[ours] * cuts_keys)
    if len(keys) * _items(most, keys.max() * cuts_keys) <= _MOST_WASTE * (tiles * parts).sum():
        return None
    ranks = [np.ceil(np.log2(x) / np.log2(_MOST_WASTE)).astype(np.int64) for x in (tiles, parts)]
    kinds = ranks[0] * (1 + ranks[1].max(initial=0)) + ranks[1]
    lists = (ours[kinds == kind] for kind in np.flatnonzero(np.bincount(kinds)))
    return [(x, int(queries[x].max()), int(keys[x].max())) for x in lists]
