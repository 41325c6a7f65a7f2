"""A first kernel that notes, for each strip of a mask's rows, where its visible keys begin and end.

The sweep would find the same by looking at every tile. But it reads a mask in narrow columns,
which is slow, and reads it again for each head. The survey reads whole rows, once for all the
batch entries that share them, and keeps two numbers per strip.
"""

from __future__ import annotations

from collections.abc import Sequence

from attnc.algorithm.problem import Entry, Problem, unravel
from attnc.algorithm.scores import Run, mask_keeps, run_of
from attnc.algorithm.sweep import trim
from attnc.ir import ops
from attnc.ir.builder import Builder
from attnc.ir.dtypes import INDEX
from attnc.ir.nodes import Tensor, Value
from attnc.op.attention_op import AttentionOp

_STRIP_ROWS = 8
_KEYS_PER_SCORE_TILE = 16  # a tile here takes about the memory of one of the sweep's


def is_worth_a_survey(op: AttentionOp) -> bool:
    held = set(op.mask.axes if op.mask else ())
    return op.regime == "many" and bool(held & set(op.roles.query) and held & set(op.roles.key))


class Survey:
    def __init__(self, builder: Builder, problem: Problem, key_tile: int) -> None:
        self._problem, self._op = problem, problem.op
        self._key_tile = key_tile * _KEYS_PER_SCORE_TILE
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

        def widen(start: Value, known: Sequence[Value]) -> Sequence[Value]:
            key = ops.span("key", self._key_tile, ops.minimum(all_keys - start, self._key_tile))
            rows, keys = (
                run_of(entry, roles.query, row, first_row),
                run_of(entry, roles.key, key, start),
            )
            begin, end, _ = trim(mask_keeps(entry, rows, keys), row, key)
            widened = ops.minimum(known[0], start + begin), start + end
            return [ops.where(begin < end, *pair) for pair in zip(widened, known, strict=True)]

        def run() -> None:
            found = ops.loop(0, all_keys, self._key_tile, [all_keys, ops.const(0)], widen)
            for side, value in enumerate(found):
                ops.store(self._ranges, [index, strip, side], value)

        ops.when(self._owner(entry).eq(index), run)
