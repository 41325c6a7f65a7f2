"""A first kernel for index arrays that lie on a GPU, where the host cannot check them.

For each sequence it notes starts, a length and an offset that are safe to read by, and whether
they are the caller's own. If they are not, the sequence's rows come out as NaN. Whatever
the starts hold, every token belongs to exactly one sequence.

For a packed batch it also lists which sequence each tile belongs to. See `tiles.py`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence

from attnc.ir import ops
from attnc.ir.builder import Builder
from attnc.ir.dtypes import I32, INDEX
from attnc.ir.nodes import Tensor, Value
from attnc.op.attention_op import KV_TOKEN, PAGE, SLOT, TOKEN
from attnc.op.formula import SMALL

_COLUMNS = ("q_starts", "q_stops", "kv_starts", "kv_stops", "kv_lengths", "q_offsets", "sound")
_TILE = 256
PACKED = {"q": TOKEN, "kv": KV_TOKEN}  # the dimension along which each side may be packed


def first_tile(b: Value, start: Value, tile: int) -> Value:
    """The number of sequence `b`'s first tile, if it begins at row or key `start` of the batch.

    Each sequence has room for a short last tile, so no sum over the earlier ones is needed.
    """
    return start // tile + b


class Clamped:
    def __init__(
        self,
        builder: Builder,
        tensors: Mapping[str, Tensor],
        size: Callable[[str], Value],
        sequences: Value,
        keys: Value,
        listed: Mapping[str, tuple[Value, int]],
    ) -> None:
        """`listed` has, for each side whose tiles to list, its rows or keys per token and tile."""
        self._tensors, self._size, self._sequences, self._keys = tensors, size, sequences, keys
        shape = (sequences, ops.const(len(_COLUMNS)))
        self._table = builder.declare(Tensor("clamped", INDEX, 2, 1, True, shape))
        self.listed, self._lists = listed, dict[str, Tensor]()
        for side in listed:
            tiles = self._first_tile(side, sequences, size(PACKED[side]))
            self._lists[side] = builder.declare(Tensor(f"{side}_tiles", I32, 1, 0, True, (tiles,)))
        builder.kernel("clamp", sequences, self._clamp)

    def own(self, name: str, b: Value, step: int = 0) -> Value:
        """What stands for element `b + step` of an index array."""
        return ops.load(self._table, [b, _COLUMNS.index(name) + step])

    def is_sound(self, b: Value) -> Value:
        return self.own("sound", b).ne(0)

    def sequence_of(self, side: str, tile: Value) -> Value:
        return ops.load(self._lists[side], [tile]).to(INDEX)

    def _first_tile(self, side: str, b: Value, token: Value) -> Value:
        per_token, tile = self.listed[side]
        return first_tile(b, token * per_token, tile)

    def _list(self, side: str, b: Value, start: Value, stop: Value) -> None:
        first, last = self._first_tile(side, b, start), self._first_tile(side, b + 1, stop)

        def fill(number: Value) -> None:
            axis = ops.span("index", _TILE, ops.minimum(last - number, _TILE))
            ops.store(self._lists[side], [number + ops.iota(axis)], b)

        ops.repeat(first, last, _TILE, fill)

    def _given(self, name: str, *indices: Value) -> Value:
        return ops.load(self._tensors[name], indices).to(INDEX)

    def _optional(self, name: str, b: Value) -> Value:
        given = ops.present(self._tensors[name])
        return ops.branch(given, lambda: [self._given(name, b)], lambda: [ops.const(0)])[0]

    def _clamp(self, b: Value) -> None:
        noted, agreements, room = {}, [], self._keys

        def note(name: str, given: Value, safe: Value) -> None:
            noted[name] = safe
            agreements.append(safe.eq(given))

        for side, tokens in PACKED.items():
            if (name := f"{side}_starts") in self._tensors:
                start, stop = self._stretch(name, b, self._size(tokens))
                note(name, self._given(name, b), start)
                note(f"{side}_stops", self._given(name, b + 1), stop)
                room = stop - start if side == "kv" else room
                if side in self.listed:
                    self._list(side, b, start, stop)
        length, offset = self._optional("kv_lengths", b), self._optional("q_offsets", b)
        safe = ops.clamp(length, 0, room)
        if "page_table" in self._tensors:
            safe = ops.where(self._has_stray_page(b, safe), 0, safe)
        note("kv_lengths", length, safe)
        note("q_offsets", offset, ops.clamp(offset, 1 - SMALL, SMALL - 1))
        noted["sound"] = functools.reduce(operator.and_, agreements).to(INDEX)
        for name, value in noted.items():
            ops.store(self._table, [b, _COLUMNS.index(name)], value)

    def _stretch(self, name: str, b: Value, tokens: Value) -> tuple[Value, Value]:
        """As if the starts began at 0, never fell, and ended at `tokens`."""
        start = ops.minimum(_greatest(b, lambda i: self._given(name, i + 1)), tokens)
        stop = ops.clamp(self._given(name, b + 1), start, tokens)
        return start, ops.where(b + 1 < self._sequences, stop, tokens)

    def _has_stray_page(self, b: Value, keys: Value) -> Value:
        def is_stray(position: Value) -> Value:
            page = self._given("page_table", b, position)
            return ((page < 0) | (page >= self._size(PAGE))).to(INDEX)

        return _greatest(ops.ceil_div(keys, self._size(SLOT)), is_stray) > 0


def _greatest(count: Value, element: Callable[[Value], Value]) -> Value:
    """Of zero, and `element(i)` for each i below `count`."""

    def step(start: Value, so_far: Sequence[Value]) -> Sequence[Value]:
        axis = ops.span("index", _TILE, ops.minimum(count - start, _TILE))
        return [ops.maximum(ops.reduce("max", element(start + ops.iota(axis)), axis), so_far[0])]

    return ops.loop(0, count, _TILE, [ops.const(0)], step)[0]
