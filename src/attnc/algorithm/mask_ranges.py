"""A first kernel that notes, for each strip of a mask's rows, where its visible keys begin and end.

The sweep would find the same by looking at every tile. But it reads a mask in narrow columns,
which is slow, and reads it again for each head. The survey reads along the rows, once for all
the batch entries that share them, and keeps two numbers per strip.
"""

from __future__ import annotations

from collections.abc import Sequence

from attnc.algorithm.addressing import Entry, Problem, unravel
from attnc.algorithm.scores import Run, mask_keeps, run_of
from attnc.algorithm.trimming import trim
from attnc.ir import ops
from attnc.ir.builder import Builder
from attnc.ir.dtypes import INDEX
from attnc.ir.nodes import Tensor, Value
from attnc.op.attention_op import AttentionOp

_STRIP_ROWS = 8
_KEY_TILES_AT_ONCE = 4


def is_worth_a_survey(op: AttentionOp) -> bool:
    held = set(op.mask.axes if op.mask else ())
    is_dense = bool(held & set(op.roles.query) and held & set(op.roles.key))
    return op.regime == "many" and is_dense and not op.listing


class Survey:
    def __init__(self, builder: Builder, problem: Problem, key_tile: int) -> None:
        self._problem, self._op = problem, problem.op
        self._key_tile = key_tile * _KEY_TILES_AT_ONCE
        entries = problem.count(self._op.roles.batch)
        self._strips = ops.ceil_div(problem.count(self._op.roles.query), _STRIP_ROWS)
        shape = (entries, self._strips, ops.const(2))
        self._ranges = builder.declare(Tensor("visible_ranges", INDEX, 3, 2, True, shape))
        builder.kernel("survey", entries * self._strips, self._survey)

    def narrow(self, entry: Entry, rows: Run, first: Value, last: Value) -> tuple[Value, Value]:
        """The part of the keys from `first` up to `last` that `rows` may see."""
        owner = self._owner(entry)

        def widen(strip: Value, known: Sequence[Value]) -> Sequence[Value]:
            begin, end = (ops.load(self._ranges, [owner, strip, side]) for side in (0, 1))
            return ops.minimum(known[0], begin), ops.maximum(known[1], end)

        stop = ops.ceil_div(rows.start + ops.extent_of(rows.axis), _STRIP_ROWS)
        begin, end = ops.loop(rows.start // _STRIP_ROWS, stop, 1, [last, first], widen)
        return ops.maximum(first, begin), ops.minimum(last, end)

    def _owner(self, entry: Entry) -> Value:
        """The first of the batch entries that read the same part of the mask as this one."""
        assert self._op.mask is not None
        mask, at = self._problem.tensors["mask"], dict.fromkeys(entry.at, ops.const(0))
        for dim, axes in enumerate(self._op.mask.dims):
            for axis in filter(at.__contains__, axes):
                at[axis] = ops.where(ops.stride(mask, dim).eq(0), 0, entry.at[axis])
        return self._problem.flat(self._op.roles.batch, at)

    def _survey(self, item: Value) -> None:
        roles, (index, strip) = self._op.roles, unravel(item, [self._strips])
        entry, all_keys = Entry(self._problem, index), self._problem.count(self._op.roles.key)
        first_row = strip * _STRIP_ROWS
        row = ops.span("row", _STRIP_ROWS, ops.minimum(entry.rows - first_row, _STRIP_ROWS))

        tiles = ops.ceil_div(all_keys, self._key_tile)

        def look(side: Value, step: Value) -> Sequence[Value]:
            start = ops.where(side.eq(0), step, tiles - 1 - step) * self._key_tile
            key = ops.span("key", self._key_tile, ops.minimum(all_keys - start, self._key_tile))
            rows = run_of(entry, roles.query, row, first_row)
            begin, end, _ = trim(
                mask_keeps(entry, rows, run_of(entry, roles.key, key, start)), row, key
            )
            return [ops.where(begin < end, start + ops.where(side.eq(0), begin, end), -1)]

        def search_from(side: Value) -> None:
            """Come in from one end, as far as the first visible key. Side 0 is the beginning."""

            def go_on(step: Value, edge: Sequence[Value]) -> Sequence[Value]:
                return ops.branch(edge[0] < 0, lambda: look(side, step), lambda: edge)

            (edge,) = ops.loop(0, tiles, 1, [ops.const(-1)], go_on)
            nowhere = ops.where(side.eq(0), all_keys, 0)
            ops.store(self._ranges, [index, strip, side], ops.where(edge < 0, nowhere, edge))

        ops.when(self._owner(entry).eq(index), lambda: ops.repeat(0, 2, 1, search_from))
