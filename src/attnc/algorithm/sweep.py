"""The sweep: one tile of rows goes through its keys, tile by tile, skipping what it cannot see."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from math import inf
from typing import TypeAlias

from attnc.algorithm import softmax
from attnc.algorithm.problem import Entry
from attnc.algorithm.scores import Run, Scorer
from attnc.algorithm.softmax import Softmax
from attnc.ir import ops
from attnc.ir.dtypes import BOOL, I32, INDEX
from attnc.ir.intervals import truth
from attnc.ir.nodes import Axis, Value
from attnc.op.schedule import Tiling

Visit: TypeAlias = Callable[[Value, Sequence[Value]], Sequence[Value]]  # a loop's body


def sweep(
    entry: Entry, rows: Run, columns: Run, tiling: Tiling, first: Value, last: Value
) -> Softmax:
    """The softmax state of `rows` over the keys from `first` up to `last`."""
    op, scorer, row = entry.problem.op, Scorer(entry, rows, tiling), rows.axis

    def absorb(state: Softmax, start: Value, stop: Value, mixed: Value) -> Softmax:
        keys = scorer.keys(start, stop)
        plain = scorer.scores(keys)
        (scores,) = ops.branch(
            mixed, lambda: [ops.where(scorer.visible(keys), plain, -inf)], lambda: [plain]
        )
        some_hidden = mixed | (op.score_mod is not None)  # it may return minus infinity
        some_hidden &= tiling.guards_values
        return softmax.absorb(state, scores, scorer.values(keys, columns), keys.axis, some_hidden)

    def visit(tile_start: Value, carried: Sequence[Value]) -> Sequence[Value]:
        state = Softmax(*carried)
        start = ops.maximum(tile_start, first)
        stop = ops.minimum(tile_start + tiling.key_tile, last)
        if not op.hides_keys:
            return absorb(state, start, stop, ops.const(False, BOOL))
        keys = scorer.keys(start, stop)
        visible = scorer.visible(keys)
        always, maybe = truth(visible, (row, keys.axis), thorough=False)
        if not (op.mask or op.mask_mod):  # a band has already set `first` and `last`
            return absorb(state, start, stop, ~always)

        def look_closer() -> Sequence[Value]:
            if not tiling.trims:
                by_all, by_some = truth(visible, (row, keys.axis), thorough=True)
                return ops.branch(
                    by_some, lambda: absorb(state, start, stop, ~by_all), lambda: state
                )
            skipped, kept, mixed = trim(visible, row, keys.axis)
            return ops.branch(
                skipped < kept,
                lambda: absorb(state, start + skipped, start + kept, mixed),
                lambda: state,
            )

        return ops.branch(maybe, look_closer, lambda: state)

    scorer.prepare(first)
    nothing = functools.partial(softmax.empty, row, columns.axis, op.sum_type)

    def merge(a: Sequence[Value], b: Sequence[Value]) -> Softmax:
        return softmax.merge(Softmax(*a), Softmax(*b))

    return Softmax(*in_blocks(tiling, first, last, nothing, visit, merge))


def in_blocks(
    tiling: Tiling,
    first: Value,
    last: Value,
    nothing: Callable[[], Sequence[Value]],
    visit: Visit,
    merge: Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]],
) -> Sequence[Value]:
    """Visit each tile of keys. Each block of tiles starts from `nothing`, and is then merged."""
    # Many parts do the work of blocks.
    if tiling.block_tiles is None or tiling.key_splits >= tiling.block_tiles:
        return on_grid(first, last, tiling.key_tile, nothing(), visit)
    block_keys = tiling.block_tiles * tiling.key_tile

    def add_block(start: Value, state: Sequence[Value]) -> Sequence[Value]:
        within = ops.maximum(start, first), ops.minimum(start + block_keys, last)
        return merge(state, on_grid(*within, tiling.key_tile, nothing(), visit))

    return on_grid(first, last, block_keys, nothing(), add_block)


def on_grid(
    first: Value, last: Value, step: int, state: Sequence[Value], visit: Visit
) -> Sequence[Value]:
    """Steps start at multiples of `step`, so a row's bits do not depend on the rows beside it."""
    start = ops.where(first < last, first - first % step, last)
    return ops.loop(start, last, step, state, visit)


def trim(visible: Value, row: Axis, key: Axis) -> tuple[Value, Value, Value]:
    """Where the keys that some row sees begin and end, and whether any between is hidden."""
    by_all, by_some = truth(visible, (row,), thorough=True)
    index = ops.iota(key, I32)
    begin = ops.reduce("min", ops.where(by_some, index, key.size), key)
    end = ops.reduce("max", ops.where(by_some, index + 1, 0), key)
    clear = ops.reduce("add", by_all.to(I32), key)
    return begin.to(INDEX), end.to(INDEX), clear < end - begin
