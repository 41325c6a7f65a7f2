"""A first kernel for index arrays that lie on a GPU, where the host cannot check them.

For each sequence it notes starts, a length and an offset that are safe to read by, and whether
they are the caller's own. If they are not, the sequence's rows come out as NaN. Whatever the
starts hold, every token belongs to one sequence at most. Further items fill the results of the
tokens that lie after the last.

For a packed batch it also lists which sequence each tile belongs to. See `tiles.py`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from math import inf

from attnc.algorithm.cuts import Cuts
from attnc.ir import ops
from attnc.ir.builder import Builder
from attnc.ir.dtypes import BOOL, I32, INDEX
from attnc.ir.nodes import Tensor, Value
from attnc.op.attention_op import KV_TOKEN, PAGE, SLOT, TOKEN, AttentionOp
from attnc.op.formula import SMALL

_COLUMNS = ("q_starts", "q_stops", "kv_starts", "kv_stops", "kv_lengths", "q_offsets", "sound")
_TILE, _PADDED_AT_ONCE = 256, 64
PACKED = {"q": TOKEN, "kv": KV_TOKEN}  # the dimension along which each side may be packed


class Clamped:
    def __init__(
        self,
        builder: Builder,
        op: AttentionOp,
        tensors: Mapping[str, Tensor],
        size: Callable[[str | None], Value],
        listed: Mapping[str, tuple[Value, Cuts]],
    ) -> None:
        """`listed` has, for each side whose tiles to list, its rows or keys per token."""
        self._op, self._tensors, self._size, self._scalar = op, tensors, size, builder.scalar
        sequences = functools.reduce(operator.mul, map(size, op.names.batch), ops.const(1))
        self._sequences = sequences
        shape = (sequences, ops.const(len(_COLUMNS)))
        self._table = builder.declare(Tensor("clamped", INDEX, 2, 1, True, shape))
        self.listed, self._lists = listed, dict[str, Tensor]()
        for side in listed:
            tiles = self._first_tile(side, sequences, size(PACKED[side]))
            self._lists[side] = builder.declare(Tensor(f"{side}_tiles", I32, 1, 0, True, (tiles,)))
        if TOKEN not in op.indirect or op.backward:
            builder.kernel("clamp", sequences, self._clamp)
            return

        def run(item: Value) -> None:
            ops.when(
                item < sequences, lambda: self._clamp(item), lambda: self._pad(item - sequences)
            )

        builder.kernel("clamp", sequences + ops.ceil_div(size(TOKEN), _PADDED_AT_ONCE), run)

    def own(self, name: str, b: Value, step: int = 0) -> Value:
        """What stands for element `b + step` of an index array."""
        return ops.load(self._table, [b, _COLUMNS.index(name) + step])

    def is_sound(self, b: Value) -> Value:
        return self.own("sound", b).ne(0)

    def sequence_of(self, side: str, tile: Value) -> Value:
        return ops.load(self._lists[side], [tile]).to(INDEX)

    def _first_tile(self, side: str, b: Value, token: Value) -> Value:
        per_token, cuts = self.listed[side]
        return cuts.first_tile(b, token * per_token)

    def _list(self, side: str, b: Value, start: Value, stop: Value) -> None:
        stop = ops.where(b + 1 < self._sequences, stop, self._size(PACKED[side]))
        first, last = self._first_tile(side, b, start), self._first_tile(side, b + 1, stop)
        _in_tiles(first, last, lambda numbers: ops.store(self._lists[side], [numbers], b))

    def _given(self, name: str, *indices: Value) -> Value:
        return ops.load(self._tensors[name], indices).to(INDEX)

    def _optional(self, name: str, b: Value) -> Value:
        given = ops.present(self._tensors[name])
        return ops.branch(given, lambda: [self._given(name, b)], lambda: [ops.const(0)])[0]

    def _clamp(self, b: Value) -> None:
        noted, agreements, room = dict[str, Value](), [], self._size(self._op.names.key)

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
        note("q_offsets", offset, ops.clamp(offset, 1 - SMALL, SMALL - 1))
        safe = ops.clamp(length, 0, room)
        if "page_table" in self._tensors:
            safe = ops.where(self._has_stray_page(b, *self._band(noted, safe)), 0, safe)
        note("kv_lengths", length, safe)
        noted["sound"] = functools.reduce(operator.and_, agreements).to(INDEX)
        for name, value in noted.items():
            ops.store(self._table, [b, _COLUMNS.index(name)], value)

    def _stretch(self, name: str, b: Value, tokens: Value) -> tuple[Value, Value]:
        """As if the starts began at 0, never fell, and never passed `tokens`."""
        start = ops.minimum(_greatest(b, lambda i: self._given(name, i + 1)), tokens)
        return start, ops.clamp(self._given(name, b + 1), start, tokens)

    def _band(self, noted: Mapping[str, Value], keys: Value) -> tuple[Value, Value]:
        """Where the keys that a sequence's rows may see begin and end."""
        if not self._op.band:
            return ops.const(0), keys
        queries = noted["q_stops"] - noted["q_starts"] if "q_stops" in noted else self._size("q")
        has_own = ops.present(self._tensors["q_offsets"])
        first = ops.where(has_own, noted["q_offsets"], self._scalar("q_offset"))
        first = ops.where(self._scalar("from_end", BOOL), keys - queries, first)
        stop = ops.clamp(first + queries + self._scalar("right"), 0, keys)
        return ops.clamp(first - self._scalar("left"), 0, stop), stop

    def _has_stray_page(self, b: Value, start: Value, stop: Value) -> Value:
        first = start // self._size(SLOT)

        def is_stray(position: Value) -> Value:
            page = self._given("page_table", b, first + position)
            return ((page < 0) | (page >= self._size(PAGE))).to(INDEX)

        count = ops.where(start < stop, ops.ceil_div(stop, self._size(SLOT)) - first, 0)
        return _greatest(count, is_stray) > 0

    def _pad(self, number: Value) -> None:
        """Rows of no sequence are as rows that see no key."""
        op, first = self._op, number * _PADDED_AT_ONCE
        stop = ops.minimum(first + _PADDED_AT_ONCE, self._size(TOKEN))
        heads = functools.reduce(operator.mul, map(self._size, op.names.head))

        def fill(token: Value) -> None:
            def of_out(index: Value) -> None:
                place = [token, index // op.value_dim, index % op.value_dim]
                ops.store(self._tensors["out"], place, ops.const(0, op.sum_type))

            def of_lse(head: Value) -> None:
                ops.store(self._tensors["lse"], [token, head], ops.const(-inf, op.sum_type))

            _in_tiles(ops.const(0), heads * op.value_dim, of_out)
            if op.lse:
                _in_tiles(ops.const(0), heads, of_lse)

        ops.repeat(ops.maximum(self._given("q_starts", self._sequences), first), stop, 1, fill)


def _in_tiles(first: Value, last: Value, body: Callable[[Value], None]) -> None:
    def run(start: Value) -> None:
        body(start + ops.iota(ops.span("index", _TILE, ops.minimum(last - start, _TILE))))

    ops.repeat(first, last, _TILE, run)


def _greatest(count: Value, element: Callable[[Value], Value]) -> Value:
    """Of zero, and `element(i)` for each i below `count`."""

    def step(start: Value, so_far: Sequence[Value]) -> Sequence[Value]:
        axis = ops.span("index", _TILE, ops.minimum(count - start, _TILE))
        return [ops.maximum(ops.reduce("max", element(start + ops.iota(axis)), axis), so_far[0])]

    return ops.loop(0, count, _TILE, [ops.const(0)], step)[0]
