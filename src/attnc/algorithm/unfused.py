"""Attention as matmul, softmax, matmul: three kernels, with all the scores in memory between them.

This is what fusing is measured against, so it differs from the forward pass in nothing else. It
has the same items, skips the same ranges of keys for each, and divides in the last kernel.

    score       scores = q k^T, with everything that changes or hides one
    softmax     peak = max(scores), weights = exp(scores - peak), total = sum(weights)
    weigh       weighted = weights v

Weights replace scores where they lie. Each tile of rows has a contiguous piece of that workspace.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from math import inf

from attnc.algorithm import softmax
from attnc.algorithm.addressing import unravel
from attnc.algorithm.dropout import dropped
from attnc.algorithm.forward import Forward, Part
from attnc.algorithm.scores import Run, Scorer
from attnc.algorithm.softmax import Softmax
from attnc.algorithm.sweep import Visit, in_blocks, on_grid
from attnc.ir import ops
from attnc.ir.builder import Builder, building
from attnc.ir.dtypes import BOOL
from attnc.ir.intervals import truth
from attnc.ir.nodes import Axes, Program, Tensor, Value
from attnc.op.attention_op import AttentionOp
from attnc.op.schedule import Tiling


def unfused(op: AttentionOp, tiling: Tiling) -> Program:
    with building() as builder:
        forward = Forward(builder, op, tiling)
        steps = _Steps(builder, forward, tiling)
        steps.add_kernel("score", steps.score)
        steps.add_kernel("softmax", steps.softmax)
        forward.add_kernels("weigh", steps.weigh)
        return builder.finish("tile")


class _Steps:
    def __init__(self, builder: Builder, forward: Forward, tiling: Tiling) -> None:
        self._builder, self._forward, self._tiling = builder, forward, tiling
        problem = forward.problem
        self._op = op = problem.op
        self._guards = tiling.guards_values and (op.hides_keys or op.score_mod is not None)
        self._rows_adjacent = tiling.rows_across_lanes and not tiling.stores_along_keys
        self._row_tiles = forward.tiles // forward.column_tiles
        rows = ops.minimum(problem.count(op.roles.query), forward.tile_rows)
        shape = (self._row_tiles, *self._ordered(rows, problem.count(op.roles.key)))
        self._scores = builder.declare(Tensor("all_scores", op.sum_type, 3, 2, True, shape))
        shape = (self._row_tiles, forward.most_parts, rows)
        self._peaks, self._totals = (
            builder.declare(Tensor(name, op.sum_type, 3, 2, True, shape))
            for name in ("peaks", "totals")
        )

    def add_kernel(self, name: str, body: Callable[[Part], None]) -> None:
        """Only the items of the first tile of value_dim, since the others share their scores."""
        forward = self._forward

        def run(index: Value) -> None:
            row_tile, number = unravel(index, [forward.most_parts])
            forward.with_part(row_tile * forward.column_tiles * forward.most_parts + number, body)

        self._builder.kernel(name, self._row_tiles * forward.most_parts, run)

    def score(self, part: Part) -> None:
        scorer, row = self._scorer(part), part.tile.rows.axis

        def visit(keys: Run, nothing: Sequence[Value]) -> Sequence[Value]:
            def store(scores: Value) -> None:
                ops.store(self._scores, self._place(part, keys), scores)

            def compute(all_visible: Value) -> None:
                plain = scorer.scores(keys)
                ops.when(
                    all_visible,
                    lambda: store(plain),
                    lambda: store(ops.where(scorer.visible(keys), plain, -inf)),
                )

            always = maybe = ops.const(True, BOOL)
            if self._op.hides_keys:
                always, maybe = truth(scorer.visible(keys), (row, keys.axis), thorough=False)
            hidden = ops.const(-inf, self._op.sum_type)
            ops.when(maybe, lambda: compute(always), lambda: store(hidden))
            return nothing

        scorer.prepare(part.first)
        on_grid(part.first, part.last, self._tiling.key_tile, (), self._by_tile(part, visit))

    def softmax(self, part: Part) -> None:
        rows, lift = (part.tile.rows.axis,), self._tiling.lift

        def highest(keys: Run, peak: Sequence[Value]) -> Sequence[Value]:
            scores = ops.load(self._scores, self._place(part, keys)).named("scores")
            return [ops.maximum(ops.reduce("max", scores, keys.axis), peak[0]).named("peak")]

        lowest, step = ops.full(rows, -inf, self._op.sum_type), self._tiling.key_tile
        (peak,) = on_grid(part.first, part.last, step, [lowest], self._by_tile(part, highest))

        def exponentiate(keys: Run, total: Value) -> Value:
            scores = ops.load(self._scores, self._place(part, keys)).named("scores")
            weights = softmax.worth(scores, peak).named("weights")
            # A visible key may weigh zero too, so a hidden one is marked by the zero's sign.
            marked = ops.where(scores.eq(-inf), -0.0, weights) if self._guards else weights
            total += ops.reduce("add", weights, keys.axis)
            ops.store(self._scores, self._place(part, keys), softmax.times(marked, lift))
            return total.named("total")

        total = self._sum(part, rows, exponentiate)
        ops.store(self._peaks, self._row_place(part), peak)
        ops.store(self._totals, self._row_place(part), total)

    def weigh(self, part: Part) -> Softmax:
        scorer, (_, rows, columns) = self._scorer(part), part.tile

        def add(keys: Run, weighted: Value) -> Value:
            weights = ops.load(self._scores, self._place(part, keys)).named("weights")
            marks = 1 / weights  # minus infinity where a key is hidden, as its score was
            guards, values = ops.const(self._guards, BOOL), scorer.values(keys, columns)
            weights = dropped(weights, part.tile.entry, {**rows.at, **keys.at})
            return softmax.weigh(
                lambda _: weights,
                values,
                keys.axis,
                marks,
                guards,
                lambda x: (weighted + x).named("weighted"),
            )

        weighted = self._sum(part, (rows.axis, columns.axis), add)
        peak, total = (ops.load(x, self._row_place(part)) for x in (self._peaks, self._totals))
        return Softmax(peak, total, softmax.times(weighted, 1 / self._tiling.lift))

    def _scorer(self, part: Part) -> Scorer:
        return Scorer(part.tile.entry, part.tile.rows, self._tiling)

    def _by_tile(
        self, part: Part, body: Callable[[Run, Sequence[Value]], Sequence[Value]]
    ) -> Visit:
        scorer = self._scorer(part)

        def visit(start: Value, carried: Sequence[Value]) -> Sequence[Value]:
            stop = ops.minimum(start + self._tiling.key_tile, part.last)
            return body(
                scorer.streamed(ops.maximum(start, scorer.first_term(part.first)), stop), carried
            )

        return visit

    def _sum(self, part: Part, axes: Axes, add: Callable[[Run, Value], Value]) -> Value:
        zeros = functools.partial(ops.full, axes, 0, self._op.sum_type)
        visit = self._by_tile(part, lambda keys, sums: [add(keys, sums[0])])
        return in_blocks(
            self._tiling,
            part.first,
            part.last,
            lambda: [zeros()],
            visit,
            lambda a, b: [a[0] + b[0]],
        )[0]

    def _ordered(self, row: Value, key: Value) -> tuple[Value, Value]:
        return (key, row) if self._rows_adjacent else (row, key)

    def _row_place(self, part: Part) -> list[Value]:
        forward = self._forward
        row_tile, _, number = unravel(
            part.item, [ops.const(forward.column_tiles), forward.most_parts]
        )
        return [row_tile, number, ops.iota(part.tile.rows.axis)]

    def _place(self, part: Part, keys: Run) -> list[Value]:
        row_tile, _, row = self._row_place(part)
        return [row_tile, *self._ordered(row, keys.flat)]
