"""The forward pass as a program: how the work is cut into items, and what each item does.

An item is one tile of rows, one tile of value_dim, and one part of the keys. If a batch entry
has several parts, each leaves its state in a workspace, and a second kernel merges them in
order. On a CPU the parts depend on that entry's own lengths alone, so its bits depend on nothing
else. The fused pass on an AMD or NVIDIA card is cut otherwise, in `card_forward.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from attnc.algorithm import softmax
from attnc.algorithm.addressing import Coordinates, Entry, Problem, unravel
from attnc.algorithm.finishing import finish
from attnc.algorithm.mask_ranges import Survey, is_worth_a_survey
from attnc.algorithm.scores import Run, piece_of, run_of
from attnc.algorithm.softmax import Softmax
from attnc.algorithm.sweep import sweep
from attnc.ir import ops
from attnc.ir.builder import Builder, building
from attnc.ir.nodes import Axis, Program, Tensor, Value
from attnc.op.attention_op import TOKEN, AttentionOp
from attnc.op.schedule import Tiling

_ITEMS_PER_THREAD = 4


def forward(op: AttentionOp, tiling: Tiling) -> Program:
    with building() as builder:
        work = Forward(builder, op, tiling)
        work.add_kernels("attend", lambda x: sweep(*x.tile, x.tiling, x.first, x.last))
        return builder.finish("tile")


class Tile(NamedTuple):
    entry: Entry
    rows: Run
    columns: Run


class Part(NamedTuple):
    """What one item works on: a tile, and its keys from `first` up to `last`."""

    item: Value
    tile: Tile
    first: Value
    last: Value
    tiling: Tiling


class _Parts(NamedTuple):
    first: Value
    length: Value
    number: Value


class Forward:
    def __init__(self, builder: Builder, op: AttentionOp, tiling: Tiling) -> None:
        self._builder, self._op, self._tiling = builder, op, tiling
        self.problem = problem = Problem(builder, op, tiling)
        self._survey = Survey(builder, problem, tiling.key_tile) if is_worth_a_survey(op) else None
        entries, rows = problem.count(op.roles.batch), problem.count(op.roles.query)
        self.column_tiles = max(1, -(-op.value_dim // tiling.value_tile))
        self.tile_rows = self._balanced_rows(rows, entries * self.column_tiles).named("tile_rows")
        self._cuts = problem.cuts("q", tiling.query_tile)
        self._row_tiles = (
            self._cuts.tiles_in(rows) if op.listing else ops.ceil_div(rows, self.tile_rows)
        )
        self.tiles = entries * self._row_tiles * self.column_tiles
        self.most_parts, self._splits = ops.const(1), ops.const(tiling.key_splits)
        if tiling.most_items:
            self._splits = ops.clamp(ops.const(tiling.most_items) // self.tiles, 1, self._splits)
        if op.listing:  # many blocks of rows are work enough, and each would need a workspace
            is_alone = (rows <= problem.block_length("q")) & (TOKEN not in op.indirect)
            self._splits = ops.where(is_alone, self._splits, 1)
        if tiling.key_splits > 1:
            # No entry has more parts than this: its range of keys lies inside the whole axis.
            longest = ops.ceil_div(problem.most_keys, tiling.shortest_split)
            self.most_parts = ops.clamp(longest, 1, self._splits).named("most_parts")
            slots = ops.where(self.most_parts > 1, self.tiles * self.most_parts, 0)
            shape = (slots, ops.minimum(rows, self.tile_rows), ops.const(tiling.value_tile))
            self._partials = [
                builder.declare(Tensor(name, op.sum_type, rank, rank - 1, True, shape[:rank]))
                for name, rank in zip(Softmax._fields, (2, 2, 3), strict=True)
            ]

    def add_kernels(self, name: str, state_of: Callable[[Part], Softmax]) -> None:
        """A kernel that works out each part's state, and one that merges them if need be."""

        def run(item: Value) -> None:
            if self._tiling.key_splits > 1:
                # All tiles take one part of the keys, then the next. In a cache stored as
                # [keys, heads, dim], items that follow each other then read the same pages.
                number, tile = unravel(item, [self.tiles])
                item = tile * self.most_parts + number
            self.with_part(item, lambda part: self._hand_in(part, state_of(part)))

        self._builder.kernel(name, self.tiles * self.most_parts, run)
        if self._tiling.key_splits > 1:
            items = ops.where(self.most_parts > 1, self.tiles, 0)
            self._builder.kernel("combine", items, self._combine)

    def _balanced_rows(self, rows: Value, others: Value) -> Value:
        """Equal tiles, and enough of them to keep every thread busy."""
        tiling = self._tiling
        if tiling.row_step is None:
            return ops.const(tiling.query_tile)
        threads = self.problem.scalar("threads")
        fewest = ops.ceil_div(rows, tiling.query_tile)
        # Short tiles are slower, and are not needed if equal items already go round evenly.
        equal = others if self._op.hides_keys else others * fewest
        wanted = ops.ceil_div(threads * _ITEMS_PER_THREAD, others)
        wanted = ops.where((equal % threads).eq(0), 1, wanted)
        tiles = ops.maximum(fewest, wanted)
        tiles = ops.where(wanted > 1, ops.round_up(tiles, threads), tiles)
        even = ops.round_up(ops.ceil_div(rows, tiles), tiling.row_step)
        return ops.clamp(even, tiling.row_step, tiling.query_tile)

    def _locate(self, tile: Value) -> tuple[Value, Value, Value, Value]:
        """Its batch entry, where its rows start and stop, and which tile of value_dim it has."""
        batch, row_tile, column_tile = unravel(tile, [self._row_tiles, self.column_tiles])
        # Late rows see the most keys under a causal mask, so they are handed out first.
        after = self._row_tiles - row_tile
        if self._op.listing:
            first, count = self._cuts.span(after - 1, self.problem.count(self._op.roles.query))
            return batch, first, first + count, column_tile
        return batch, self._first_row(after - 1), self._first_row(after), column_tile

    def _first_row(self, row_tile: Value) -> Value:
        """Tiles differ by one step at most, so that threads with as many finish together."""
        if (step := self._tiling.row_step) is None:
            return row_tile * self.tile_rows
        steps = ops.ceil_div(self.problem.count(self._op.roles.query), step)
        return row_tile * steps // self._row_tiles * step

    def _following(self, tile: Value, row: Axis) -> Coordinates:
        """The rows of this thread's next tile, if all threads keep their turns."""
        problem, roles = self.problem, self._op.roles
        batch, first_row, _, _ = self._locate(tile + problem.scalar("threads"))
        rows = problem.coordinates(roles.query, first_row + ops.iota(row))
        return problem.coordinates(roles.batch, batch) | rows

    def _with_tile(
        self, tile: Value, body: Callable[[Tile, Tiling], None], taller: tuple[int, Tiling] | None
    ) -> None:
        batch, first_row, stop, column_tile = self._locate(tile)
        entry = Entry(self.problem, batch)
        count = ops.minimum(entry.rows, stop) - first_row

        def run(tiling: Tiling = self._tiling) -> None:
            row = ops.span("row", tiling.query_tile, count, across_lanes=tiling.rows_across_lanes)
            rows = run_of(entry, self._op.roles.query, row, first_row)
            if tiling.row_step:
                rows = rows._replace(upcoming=self._following(tile, row))
            first_column = column_tile * tiling.value_tile
            columns = piece_of(entry, "value_dim", tiling.value_tile, first_column)
            body(Tile(entry.seen_from("q", first_row), rows, columns), tiling)

        if taller:
            ops.when(count > taller[0], lambda: run(taller[1]), lambda: ops.when(count > 0, run))
        else:
            ops.when(count > 0, run)

    def _parts(self, entry: Entry) -> _Parts:
        tiling = self._tiling
        first, last = entry.key_range(0, entry.rows)
        first -= first % tiling.key_tile
        even = ops.maximum(ops.ceil_div(last - first, self._splits), tiling.shortest_split)
        length = ops.round_up(even, tiling.key_tile)
        return _Parts(first, length, ops.maximum(ops.ceil_div(last - first, length), 1))

    def _key_range(self, tile: Tile) -> tuple[Value, Value]:
        keys = tile.entry.key_range(tile.rows.start, ops.extent_of(tile.rows.axis))
        return self._survey.narrow(tile.entry, tile.rows, *keys) if self._survey else keys

    def with_part(self, item: Value, body: Callable[[Part], None]) -> None:
        """Items count through tiles of rows, then tiles of value_dim, then parts of the keys."""
        index, number = unravel(item, [self.most_parts])

        def whole(tile: Tile, tiling: Tiling) -> None:
            body(Part(item, tile, *self._key_range(tile), tiling))

        def split(tile: Tile, tiling: Tiling) -> None:
            parts = self._parts(tile.entry)
            start = parts.first + number * parts.length

            def run() -> None:
                first, last = self._key_range(tile)
                first, last = ops.maximum(first, start), ops.minimum(last, start + parts.length)
                body(Part(item, tile, first, last, tiling))

            ops.when(number < parts.number, run)

        self._with_tile(
            index, whole if self._tiling.key_splits == 1 else split, self._tiling.taller
        )

    def _hand_in(self, part: Part, state: Softmax) -> None:
        if self._tiling.key_splits == 1:
            self._finish(part.tile, state)
            return
        ops.when(
            self._parts(part.tile.entry).number.eq(1),
            lambda: self._finish(part.tile, state),
            lambda: self._save(part.tile, part.item, state),
        )

    def _combine(self, index: Value) -> None:
        def run(tile: Tile, tiling: Tiling) -> None:
            def add(part: Value, state: Sequence[Value]) -> Softmax:
                places = self._places(tile, index * self.most_parts + part)
                saved = Softmax(*(ops.load(tensor, indices) for tensor, indices in places))
                return softmax.merge(Softmax(*state), saved)

            def merge_all() -> None:
                nothing = softmax.empty(tile.rows.axis, tile.columns.axis, self._op.sum_type)
                self._finish(tile, Softmax(*ops.loop(0, count, 1, nothing, add)))

            count = self._parts(tile.entry).number
            ops.when(count > 1, merge_all)

        self._with_tile(index, run, None)

    def _places(self, tile: Tile, slot: Value) -> list[tuple[Tensor, list[Value]]]:
        indices = [slot, ops.iota(tile.rows.axis), ops.iota(tile.columns.axis)]
        return [(tensor, indices[: tensor.rank]) for tensor in self._partials]

    def _save(self, tile: Tile, slot: Value, state: Softmax) -> None:
        for (tensor, indices), value in zip(self._places(tile, slot), state, strict=True):
            ops.store(tensor, indices, value)

    def _finish(self, tile: Tile, state: Softmax) -> None:
        finish(tile.entry, tile.rows.at, tile.columns, state)
