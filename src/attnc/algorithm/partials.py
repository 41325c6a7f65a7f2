"""On a card: the states that parts of the keys leave behind, and the kernels that merge them.

Merging waits for memory and little else, so it is cut into far smaller items than the sweep, and
each has several loads under way. As a rule an item has a strip of rows. With many parts and few
rows it has one row, and its threads share out the parts. The order of the sums hangs on the
call's sizes alone, so a call repeats its bits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from math import inf
from typing import NamedTuple, TypeAlias

from attnc.algorithm import softmax
from attnc.algorithm.addressing import Entry, Problem, unravel
from attnc.algorithm.finishing import finish
from attnc.algorithm.scores import Run, run_of
from attnc.algorithm.softmax import Softmax
from attnc.ir import ops
from attnc.ir.builder import Builder
from attnc.ir.dtypes import BOOL, I32, INDEX
from attnc.ir.nodes import Axis, Tensor, Value
from attnc.op.schedule import Tiling

_MANY_PARTS, _FEW_ROWS = 8, 1024  # with more of the first and no more of the second, rows go singly
_STRIP = (4, 64)  # rows and columns of an item
_ROW = (16, 32)  # parts side by side, and columns, of an item that has one row
_LOADS_AT_ONCE = 4


class Place(NamedTuple):
    """Where a tile of the result lies."""

    entry: Entry
    row_tile: Value
    first_row: Value
    rows: Value
    first_column: Value


class _Piece(NamedTuple):
    """The share of a tile that one item merges."""

    entry: Entry
    tile: Value
    parts: Value
    first_row: Value
    rows_left: Value
    columns: Run
    row_in_tile: Value
    columns_in_tile: Value


_Merge: TypeAlias = Callable[[_Piece], None]


class Partials:
    """Item `part * tiles + tile` of the sweep has that slot."""

    def __init__(
        self, builder: Builder, problem: Problem, tiling: Tiling, tiles: Value, parts: Value
    ) -> None:
        self._problem, self._op, self._tiling = problem, problem.op, tiling
        self._tiles, self._parts = tiles, parts
        self._height = ops.minimum(problem.count(self._op.roles.query), tiling.query_tile)
        slots = ops.where(parts > 1, tiles * parts, 0)
        shape = (slots, self._height, ops.const(tiling.value_tile))
        self._states = [
            builder.declare(Tensor(name, self._op.sum_type, rank, rank - 1, True, shape[:rank]))
            for name, rank in zip(Softmax._fields, (2, 2, 3), strict=True)
        ]
        shape_of_counts = (ops.where(parts > 1, tiles, 0),)
        self._counts = builder.declare(Tensor("part_counts", I32, 1, 0, True, shape_of_counts))

    def note_count(self, item: Value, count: Value) -> None:
        """A tile with few keys has fewer parts than the launch has room for."""
        is_first = (self._parts > 1) & (item < self._tiles)
        ops.when(is_first, lambda: ops.store(self._counts, [item], count))

    def save(self, item: Value, row: Axis, column: Axis, state: Softmax) -> None:
        indices = [item, ops.iota(row), ops.iota(column)]
        for tensor, value in zip(self._states, state, strict=True):
            ops.store(tensor, indices[: tensor.rank], value)

    def add_kernels(self, builder: Builder, place_of: Callable[[Value], Place]) -> None:
        def add(name: str, is_used: Value, height: int, width: int, merge: _Merge) -> None:
            strips, pieces = ops.ceil_div(self._height, height), -(-value_tile // width)

            def run(item: Value) -> None:
                tile, strip, piece = unravel(item, [strips, pieces])
                corner = strip * height, piece * width
                self._with_piece(place_of(tile), tile, *corner, min(width, value_tile), merge)

            builder.kernel(name, ops.where(is_used, self._tiles * strips * pieces, 0), run)

        value_tile, singly = self._tiling.value_tile, ops.const(False, BOOL)
        if self._tiling.key_splits > _MANY_PARTS:
            singly = (self._parts > _MANY_PARTS) & (self._tiles * self._height <= _FEW_ROWS)
        add("combine", (self._parts > 1) & ~singly, self._strip_rows, _STRIP[1], self._merge_strip)
        if singly.constant is not False:
            add("gather", singly, 1, _ROW[1], self._merge_row)

    @property
    def _strip_rows(self) -> int:
        return min(_STRIP[0], self._tiling.query_tile)

    def _with_piece(
        self, place: Place, tile: Value, row: Value, column: Value, size: int, merge: _Merge
    ) -> None:
        """The one of `size` columns that begins at this row and column of the tile."""
        entry, width = place.entry, self._tiling.value_tile
        first_row, first_column = place.first_row + row, place.first_column + column
        rows_left, value_dim = place.rows - row, self._op.value_dim
        extent = ops.minimum(ops.minimum(width - column, value_dim - first_column), size)
        is_even = value_dim and width % size == value_dim % width == 0

        def run() -> None:
            axis = ops.span("value_dim", size, size if is_even else ops.maximum(extent, 0))
            columns = run_of(entry, self._op.roles.value_dim, axis, first_column)
            parts = ops.load(self._counts, [tile]).to(INDEX)
            within = row, column + ops.iota(axis)
            piece = _Piece(entry, tile, parts, first_row, rows_left, columns, *within)
            ops.when(parts > 1, lambda: merge(piece))

        ops.when(rows_left > 0, run)

    def _merge_strip(self, piece: _Piece) -> None:
        count = ops.minimum(piece.rows_left, self._strip_rows)
        row = ops.span("row", self._strip_rows, count, across_lanes=True)
        state = self._merged(piece, row, piece.row_in_tile + ops.iota(row), ops.const(0), 1)
        rows = run_of(piece.entry, self._op.roles.query, row, piece.first_row)
        finish(piece.entry, rows.at, piece.columns, state)

    def _merge_row(self, piece: _Piece) -> None:
        part = ops.span("part", _ROW[0], _ROW[0], across_lanes=True)
        each = self._merged(piece, part, piece.row_in_tile, ops.iota(part), part.size)
        peak = ops.reduce("max", each.peak, part)
        worth = softmax.worth(each.peak, peak)
        state = Softmax(peak, *(ops.reduce("add", x * worth, part) for x in each[1:]))
        row = self._problem.coordinates(self._op.roles.query, piece.first_row)
        finish(piece.entry, row, piece.columns, state)

    def _merged(self, piece: _Piece, major: Axis, row: Value, own: Value, step: int) -> Softmax:
        """Parts `own`, `own + step` and so on. Either `row` or `own` lies along `major`."""
        nothing = softmax.empty(major, piece.columns.axis, self._op.sum_type)

        def fetched(first: Value) -> Sequence[Value]:
            slot = ops.minimum(first + own, piece.parts - 1) * self._tiles + piece.tile
            indices = [slot, row, piece.columns_in_tile]
            return ops.branch(
                first < piece.parts,
                lambda: [ops.load(x, indices[: x.rank]) for x in self._states],
                lambda: nothing,
            )

        def counted(first: Value, state: Sequence[Value]) -> Softmax:
            if not own.axes:
                return Softmax(*state)
            pairs = zip(state, (-inf, 0, 0), strict=True)
            return Softmax(*(ops.where(first + own < piece.parts, x, none) for x, none in pairs))

        def add(start: Value, so_far: Sequence[Value]) -> Softmax:
            firsts = [start + n * step for n in range(_LOADS_AT_ONCE)]
            states = [fetched(first) for first in firsts]  # all, before any is waited for
            return functools.reduce(softmax.merge, map(counted, firsts, states), Softmax(*so_far))

        return Softmax(*ops.loop(0, piece.parts, step * _LOADS_AT_ONCE, nothing, add))
