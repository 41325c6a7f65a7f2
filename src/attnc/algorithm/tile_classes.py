"""A first kernel that says of each tile of scores whether it is hidden, mixed or all visible.

The sweep then steers by scalar loads alone, and batch entries that cannot differ share the work.

A class takes a byte. It belongs to a cell, which is one tile of keys unless the sequence is very
long. So a tile of rows has a bounded number of them, and memory grows only with the rows.
Several items share each tile of rows. Each notes where its own visible cells begin and end, and
the sweep puts those notes together, which saves a second launch.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from attnc.algorithm.addressing import Entry, Problem, unravel
from attnc.algorithm.scores import Run, Scorer, run_of
from attnc.algorithm.tiles import Tiles
from attnc.ir import ops
from attnc.ir.builder import Builder
from attnc.ir.dtypes import BOOL, I32, INDEX, U8
from attnc.ir.intervals import truth
from attnc.ir.nodes import Tensor, Value
from attnc.op.attention_op import INDIRECT, AttentionOp
from attnc.op.schedule import Tiling

_SOME_SEEN, _SOME_HIDDEN = 1, 2  # the bits of a class
_MOST_CELLS = 2048  # of one tile of rows
_NOTES = 16  # for one tile of rows, and so the most items that share it
_NOTE_BITS = 12  # for the end; the beginning lies above them
# A launch is worth about so many items. More would only repeat the work of finding their rows.
_ENOUGH_ITEMS = 4096
_STRIP_SCORES = 4096  # they make a workgroup of 256 threads
_MASK_STRIPS = 4  # are read at once, to have more loads under way


class Classes(NamedTuple):
    """Those of one tile of rows."""

    tensor: Tensor
    slot: Value
    key_tile: int
    shift: Value  # from the number of a tile of keys to that of its cell

    def of(self, tile_start: Value) -> tuple[Value, Value]:
        """Whether the rows see any of this tile of keys, and whether any of it is hidden."""
        cell = tile_start // self.key_tile >> self.shift
        bits = ops.load(self.tensor, [self.slot, cell]).to(I32).named("class")
        return (bits & _SOME_SEEN).ne(0), (bits & _SOME_HIDDEN).ne(0)


class Classifier:
    def __init__(self, builder: Builder, problem: Problem, tiling: Tiling) -> None:
        self._problem, self._op, self._tiling = problem, problem.op, tiling
        self._tiles = tiles = Tiles(problem, "q", tiling.query_tile, self._distinct)
        cells = ops.ceil_div(problem.most_keys, tiling.key_tile)
        shape = (tiles.slots, ops.minimum(cells, _MOST_CELLS))
        self._classes = builder.declare(Tensor("tile_classes", U8, 2, 1, True, shape))
        shape = (tiles.slots, ops.const(_NOTES))
        self._notes = builder.declare(Tensor("visible_cells", I32, 2, 1, True, shape))
        # 1, 4 or 16 items for each tile of rows, as a shift, so that nothing divides by it.
        most = ops.where((tiles.count * 4 >= _ENOUGH_ITEMS) | (cells <= 8), 2, 4)
        self._sharing = ops.where((tiles.count >= _ENOUGH_ITEMS) | (cells <= 2), 0, most)
        builder.kernel("classify", tiles.count << self._sharing, self._classify)

    def look_up(
        self, entry: Entry, row_tile: Value, first: Value, last: Value
    ) -> tuple[Value, Value, Classes]:
        """The part of the keys from `first` up to `last` that these rows see, and its classes."""
        slot, shift = self._tiles.slot(entry, row_tile), self._shift(entry)
        notes = [ops.load(self._notes, [slot, number]) for number in range(_NOTES)]
        begin = functools.reduce(ops.minimum, notes) >> _NOTE_BITS
        end = functools.reduce(ops.maximum, [x & (1 << _NOTE_BITS) - 1 for x in notes])
        begin, end = ((x.to(INDEX) << shift) * self._tiling.key_tile for x in (begin, end))
        classes = Classes(self._classes, slot, self._tiling.key_tile, shift)
        return ops.maximum(first, begin), ops.minimum(last, end), classes

    def _distinct(self, axis: str) -> Value:
        """How many positions along a batch or query axis may differ in what they see."""
        query = self._op.roles.query  # a tile cuts across these, so they differ together
        reasons = (x for each in (query if axis in query else [axis]) for x in self._reasons(each))
        differs = functools.reduce(operator.or_, reasons, ops.const(False, BOOL))
        size = self._problem.size(axis)
        return ops.where(differs, size, ops.minimum(size, 1))

    def _reasons(self, axis: str) -> Iterator[Value]:
        op, tensors = self._op, self._problem.tensors
        if axis in _axes_in_rules(op) or op.listing:
            yield ops.const(True, BOOL)
        if axis in op.names.batch:
            yield from (ops.present(tensors[name]) for name in ("kv_lengths", "q_offsets"))
        for dim, names in enumerate(op.mask.dims if op.mask else ()):
            if any(axis in INDIRECT.get(name, [name]) for name in names):
                yield ops.stride(tensors["mask"], dim).ne(0)

    def _shift(self, entry: Entry) -> Value:
        """The least that leaves few enough cells, by bisection."""
        keys = entry.key_count
        keys = ops.minimum(keys, self._problem.most_keys) if self._op.listing else keys
        highest = (keys - 1) // self._tiling.key_tile
        shift = ops.const(0)
        for step in (16, 8, 4, 2, 1):
            shift += ops.where(highest >> shift >= _MOST_CELLS << step - 1, step, 0)
        return shift

    def _classify(self, item: Value) -> None:
        index, share = item >> self._sharing, item & (ops.const(1) << self._sharing) - 1
        entry, row_tile = self._tiles.locate(*unravel(index, [self._tiles.per_line]))
        height = self._tiling.query_tile
        first_row, count = self._problem.cuts("q", height).span(row_tile, entry.rows)

        def run() -> None:
            row = ops.span("row", height, count)
            rows = run_of(entry, self._op.roles.query, row, first_row)
            slot = self._tiles.slot(entry, row_tile)
            note = self._classify_share(entry.seen_from("q", first_row), rows, slot, share)
            copies = ops.const(_NOTES) >> self._sharing
            places = share * copies + ops.iota(ops.span("note", _NOTES, copies))
            ops.store(self._notes, [slot, places], note)

        ops.when(count > 0, run)

    def _classify_share(self, entry: Entry, rows: Run, slot: Value, share: Value) -> Value:
        """Store the classes of this item's cells. Gives its note."""
        scorer, step = Scorer(entry, rows, self._tiling), self._tiling.key_tile
        shift = self._shift(entry)
        first, last = entry.key_range(rows.start, ops.extent_of(rows.axis))
        lowest = first // step >> shift
        cells = ops.where(first < last, ((last - 1) // step >> shift) + 1 - lowest, 0)

        def add_tile(start: Value, bits: Sequence[Value]) -> Sequence[Value]:
            keys = scorer.streamed(start, ops.minimum(start + step, last))
            return [bits[0] | _class_of(scorer, keys)]

        def add_cell(cell: Value, seen: Sequence[Value]) -> Sequence[Value]:
            start, stop = (cell << shift) * step, ops.minimum((cell + 1 << shift) * step, last)
            (bits,) = ops.loop(start, stop, step, [ops.const(0, I32)], add_tile)
            ops.store(self._classes, [slot, cell], bits)
            is_seen = (bits & _SOME_SEEN).ne(0)
            return (
                ops.where(is_seen, ops.minimum(seen[0], cell), seen[0]),
                ops.where(is_seen, cell + 1, seen[1]),
            )

        scorer.prepare(first)
        start, stop = (lowest + (x * cells >> self._sharing) for x in (share, share + 1))
        begin, end = ops.loop(start, stop, 1, [ops.const(_MOST_CELLS), ops.const(0)], add_cell)
        return begin << _NOTE_BITS | end


def _class_of(scorer: Scorer, keys: Run) -> Value:
    """From cheap bounds if they settle it, and otherwise from the elements."""
    visible = scorer.visible(keys)
    always, maybe = truth(visible, (scorer.owned.axis, keys.axis), thorough=False)
    rough = maybe.to(I32) * _SOME_SEEN | (~always).to(I32) * _SOME_HIDDEN
    if len(visible.axes) < 2 and not scorer.entry.problem.op.mask_mod:
        return rough
    return ops.branch(maybe & ~always, lambda: _exact_class(scorer, keys), lambda: [rough])[0]


def _exact_class(scorer: Scorer, keys: Run) -> Sequence[Value]:
    """By strips of rows, since a workgroup that held a whole tile would be short of registers."""
    entry, rows, tiling = scorer.entry, scorer.owned, scorer.tiling
    op, stop = entry.problem.op, rows.start + ops.extent_of(rows.axis)
    height = max(1, min(_STRIP_SCORES // max(tiling.sizes[:2]), tiling.query_tile))
    together = 1 if op.mask_mod else min(_MASK_STRIPS, -(-tiling.query_tile // height))
    axis = ops.span("row", height, height, across_lanes=True)

    def bits_of(start: Value) -> Value:
        at = entry.problem.coordinates(
            op.roles.query, ops.minimum(start + ops.iota(axis), stop - 1)
        )
        visible = Scorer(entry, Run(axis, start, at), tiling).visible(keys)
        return ops.where(visible, ops.const(_SOME_SEEN, I32), _SOME_HIDDEN)

    def add(start: Value, bits: Sequence[Value]) -> Sequence[Value]:
        tile = functools.reduce(
            operator.or_, [bits_of(start + n * height) for n in range(together)]
        )
        return [bits[0] | ops.reduce("or", tile, *tile.axes)]

    return ops.loop(rows.start, stop, height * together, [ops.const(0, I32)], add)


def _axes_in_rules(op: AttentionOp) -> set[str | None]:
    """Those on which visibility hangs in every call, whatever the strides."""
    names = op.names
    meant = {"b": names.batch, "h": names.head, "p": [names.query], "key": []}
    axes: set[str | None] = {names.query} if op.band else set()
    axes.update(axis for dim in op.indirect for axis in INDIRECT[dim])
    for term in op.mask_mod or ():
        if term.name == "axis":
            axes.add(str(term.detail))
        elif term.name == "coordinate":
            axes.update(meant[str(term.detail)])
    return axes
