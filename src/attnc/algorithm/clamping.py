"""A first kernel for index arrays that lie on a GPU, where the host cannot check them.

For each sequence it notes starts, a length and an offset that are safe to read by, and whether
they are the caller's own. If they are not, the sequence's rows come out as NaN. Whatever
`q_starts` holds, every row belongs to exactly one sequence.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence

from attnc.ir import ops
from attnc.ir.builder import Builder
from attnc.ir.dtypes import INDEX
from attnc.ir.nodes import Tensor, Value
from attnc.op.attention_op import KV_TOKEN, PAGE, SLOT, TOKEN
from attnc.op.formula import SMALL

_COLUMNS = ("q_starts", "q_stops", "kv_starts", "kv_stops", "kv_lengths", "q_offsets", "sound")
_TILE = 256


class Clamped:
    def __init__(
        self,
        builder: Builder,
        tensors: Mapping[str, Tensor],
        size: Callable[[str], Value],
        sequences: Value,
        keys: Value,
    ) -> None:
        self._tensors, self._size, self._sequences, self._keys = tensors, size, sequences, keys
        shape = (sequences, ops.const(len(_COLUMNS)))
        self._table = builder.declare(Tensor("clamped", INDEX, 2, 1, True, shape))
        builder.kernel("clamp", sequences, self._clamp)

    def own(self, name: str, b: Value, step: int = 0) -> Value:
        """What stands for element `b + step` of an index array."""
        return ops.load(self._table, [b, _COLUMNS.index(name) + step])

    def is_sound(self, b: Value) -> Value:
        return self.own("sound", b).ne(0)

    def _given(self, name: str, *indices: Value) -> Value:
        return ops.load(self._tensors[name], indices)

    def _optional(self, name: str, b: Value) -> Value:
        given = ops.present(self._tensors[name])
        return ops.branch(given, lambda: [self._given(name, b)], lambda: [ops.const(0)])[0]

    def _clamp(self, b: Value) -> None:
        noted, agreements, room = {}, [], self._keys

        def note(name: str, given: Value, safe: Value) -> None:
            noted[name] = safe
            agreements.append(safe.eq(given))

        if "q_starts" in self._tensors:
            tokens, given_stop = self._size(TOKEN), self._given("q_starts", b + 1)
            start = ops.minimum(_greatest(b, lambda i: self._given("q_starts", i + 1)), tokens)
            stop = ops.where(b + 1 < self._sequences, ops.clamp(given_stop, start, tokens), tokens)
            note("q_starts", self._given("q_starts", b), start)
            note("q_stops", given_stop, stop)
        if "kv_starts" in self._tensors:
            tokens, start, stop = (
                self._size(KV_TOKEN),
                *(self._given("kv_starts", x) for x in (b, b + 1)),
            )
            note("kv_starts", start, ops.clamp(start, 0, tokens))
            note("kv_stops", stop, ops.clamp(stop, noted["kv_starts"], tokens))
            room = noted["kv_stops"] - noted["kv_starts"]
        length, offset = self._optional("kv_lengths", b), self._optional("q_offsets", b)
        safe = ops.clamp(length, 0, room)
        if "page_table" in self._tensors:
            safe = ops.where(self._has_stray_page(b, safe), 0, safe)
        note("kv_lengths", length, safe)
        note("q_offsets", offset, ops.clamp(offset, 1 - SMALL, SMALL - 1))
        noted["sound"] = functools.reduce(operator.and_, agreements).to(INDEX)
        for name, value in noted.items():
            ops.store(self._table, [b, _COLUMNS.index(name)], value)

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
