"""Find the part of a tile of keys that its rows can see."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from attnc.algorithm.scores import Run, Scorer, run_of
from attnc.ir import ops
from attnc.ir.counts import round_up
from attnc.ir.dtypes import I32, INDEX
from attnc.ir.intervals import truth
from attnc.ir.nodes import Axis, Reach, Value

_STEPS = 16  # of a tile; `Reach` has 4 bits for each


class Seen(NamedTuple):
    begin: Value
    end: Value
    clear: Value  # how many keys every row sees

    @property
    def is_mixed(self) -> Value:
        return self.clear < self.end - self.begin


def trim(visible: Value, row: Axis, key: Axis, group: int = 1) -> Seen:
    """Where the keys that some row sees begin and end. They begin at a multiple of `group`."""
    by_all, by_some = truth(visible, (row,), thorough=True)
    index = ops.iota(key, I32)
    begin = ops.reduce("min", ops.where(by_some, index, key.size), key).to(INDEX)
    end = ops.reduce("max", ops.where(by_some, index + 1, 0), key).to(INDEX)
    return Seen(begin - begin % group, end, ops.reduce("add", by_all.to(I32), key).to(INDEX))


def trim_strips(scorer: Scorer, keys: Run, always: Value) -> tuple[Seen, Reach]:
    """As `trim`, and also for each strip of rows by itself. If `always`, all is visible."""
    entry, rows, tiling, strip = scorer.entry, scorer.owned, scorer.tiling, scorer.tiling.strip
    assert strip and rows.axis.size <= _STEPS * strip
    op, height, length = entry.problem.op, ops.extent_of(rows.axis), ops.extent_of(keys.axis)
    step = round_up(-(-tiling.key_tile // _STEPS), tiling.term_group)

    def of_strip(first: Value) -> Seen:
        count = ops.minimum(height - first, strip)
        if not (op.mask or op.mask_mod):
            ends = entry.key_range(rows.start + first, count)
            begin, end = (ops.clamp(x - keys.start, 0, length) for x in ends)
            return Seen(begin - begin % tiling.term_group, end, ops.const(0))
        axis = ops.span("row", strip, count, across_lanes=True)
        part = Scorer(entry, run_of(entry, op.roles.query, axis, rows.start + first), tiling)
        return trim(part.visible(keys), axis, keys.axis, tiling.term_group)

    def add(first: Value, carried: Sequence[Value]) -> Sequence[Value]:
        begin, end, clear, firsts, lasts = carried
        seen, place = of_strip(first), first // strip * 4
        firsts |= ops.minimum(seen.begin // step, _STEPS - 1) << place
        lasts |= ops.maximum(seen.end - 1, 0) // step << place
        begin, clear = ops.minimum(begin, seen.begin), ops.minimum(clear, seen.clear)
        return begin, ops.maximum(end, seen.end), clear, firsts, lasts

    zero = ops.const(0)
    *whole, firsts, lasts = ops.branch(
        always,
        lambda: (zero, length, length, zero, ops.const(-1)),
        lambda: ops.loop(0, height, strip, (length, zero, length, zero, zero), add),
    )
    return Seen(*whole), Reach(rows.axis, strip, step, whole[0], firsts, lasts)
