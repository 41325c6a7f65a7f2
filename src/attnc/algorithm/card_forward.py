"""The fused forward pass on an AMD or NVIDIA card, where each item is a workgroup.

    clamp           if index arrays lie on the card
    classify        if there is a mask or a mask_mod, and many rows
    attend          one tile of rows and of value_dim, over one part of the keys
    combine, gather if keys are in parts: the second for many parts of few rows, else the first

A kernel that a call has no use for has no items, and is not launched.
"""

from __future__ import annotations

from collections.abc import Sequence

from attnc.algorithm.addressing import Problem, unravel
from attnc.algorithm.finishing import finish
from attnc.algorithm.partials import Partials, Place
from attnc.algorithm.scores import piece_of, run_of
from attnc.algorithm.splitting import Part, part_of, splitting
from attnc.algorithm.sweep import sweep
from attnc.algorithm.tile_classes import Classifier
from attnc.algorithm.tiles import Tiles
from attnc.ir import ops
from attnc.ir.builder import Builder, building
from attnc.ir.nodes import Program, Value
from attnc.op.attention_op import AttentionOp
from attnc.op.schedule import Tiling


def card_forward(op: AttentionOp, tiling: Tiling) -> Program:
    with building() as builder:
        _CardForward(builder, op, tiling)
        return builder.finish("tile")


class _CardForward:
    def __init__(self, builder: Builder, op: AttentionOp, tiling: Tiling) -> None:
        self._op, self._tiling, problem = op, tiling, Problem(builder, op, tiling)
        classifies = tiling.steers_by_scalars and (op.mask or op.mask_mod)
        self._classifier = Classifier(builder, problem, tiling) if classifies else None
        self._row_tiles = Tiles(problem, "q", tiling.query_tile)
        self._column_tiles = max(1, -(-op.value_dim // tiling.value_tile))
        self._tiles = self._row_tiles.count * self._column_tiles
        self._splitting = splitting(problem, tiling, self._tiles)
        self._partials = None
        if self._splitting.is_wanted.constant is not False:
            self._partials = Partials(builder, problem, tiling, self._tiles, self._splitting.parts)
        builder.kernel("attend", self._tiles * self._splitting.parts, self._attend)
        if self._partials:
            self._partials.add_kernels(builder, self._place)

    def _place(self, tile: Value) -> Place:
        index, column_tile = unravel(tile, [self._column_tiles])
        entry, row_tile = self._row_tiles.in_turn(index, self._tiling.card)
        rows = entry.problem.cuts("q", self._tiling.query_tile).span(row_tile, entry.rows)
        return Place(entry, row_tile, *rows, column_tile * self._tiling.value_tile)

    def _attend(self, item: Value) -> None:
        # All tiles take one part of the keys, then the next. In a cache stored as
        # [keys, heads, dim], items that follow each other then read the same pages.
        number, tile = ops.branch(
            self._splitting.is_wanted,
            lambda: unravel(item, [self._tiles]),
            lambda: [ops.const(0), item],
        )
        place = self._place(tile)
        ops.when(place.rows > 0, lambda: self._attend_to(item, number, place))

    def _attend_to(self, item: Value, number: Value, place: Place) -> None:
        _, row_tile, first_row, count, first_column = place
        entry, tiling, partials = (
            place.entry.seen_from("q", first_row),
            self._tiling,
            self._partials,
        )
        row = ops.span("row", tiling.query_tile, count, across_lanes=True)
        rows = run_of(entry, self._op.roles.query, row, first_row)
        columns = piece_of(entry, "value_dim", tiling.value_tile, first_column)
        (first, last), classes = entry.key_range(rows.start, count), None
        if self._classifier:
            first, last, classes = self._classifier.look_up(entry, row_tile, first, last)

        def split() -> Sequence[Value]:
            assert partials is not None
            part = part_of(first, last, number, self._splitting.most_parts, tiling)
            partials.note_count(item, part.out_of)
            return part

        part = Part(
            *ops.branch(self._splitting.is_wanted, split, lambda: Part(first, last, ops.const(1)))
        )

        def run() -> None:
            state = sweep(entry, rows, columns, tiling, part.first, part.last, classes)

            def save() -> None:
                assert partials is not None
                partials.save(item, row, columns.axis, state)

            ops.when(part.out_of.eq(1), lambda: finish(entry, rows.at, columns, state), save)

        ops.when(number < part.out_of, run)
