"""Fetch the tile that a load says is upcoming, a little with each step of a contraction.

A core has room for only a few dozen misses, so a burst of prefetches stalls it just as loads
would. Spread evenly, they overlap with the arithmetic. They go in the order of memory, whatever
order the contraction reads in, because that is what keeps the hardware's own prefetcher ahead.
"""

from __future__ import annotations

from attnc.backends.access import indices_of, is_free, stored_along, upcoming_of
from attnc.backends.cpu.lower.evaluate import Context, Evaluator
from attnc.backends.cpu.lower.positions import At
from attnc.backends.targets.cpu import CACHE_LINE_BYTES
from attnc.ir import lane_ops, ops
from attnc.ir.dtypes import BOOL
from attnc.ir.nodes import Op, Value

_STREAMS = 2  # the tile is fetched from this many places at once, to keep more misses in flight
_MOST_GROWTH = (
    4  # a very short tile is mostly the last, and has no arithmetic to hide misses behind
)


class Lookahead:
    """The upcoming tile, as rows that are each contiguous in memory."""

    def __init__(self, load: Op, *, interleaves: bool) -> None:
        """One that `interleaves` is fetched from several places at once, and must be whole."""
        (tile,), (along, sharing) = load.results, stored_along(load)
        assert along is not None
        (self._across,) = (axis for axis in tile.axes if axis is not along)
        self._load, self._along, self._interleaves = load, along, interleaves
        self.row_elements = along.size
        self.line_elements = CACHE_LINE_BYTES // tile.dtype.size_bytes * sharing

    def wanted_elements(self, context: Context) -> Value:
        """A tile loaded ahead of a loop is followed by one like it, and one trip fetches that."""
        rows = ops.minimum(context.extent(self._across) * _MOST_GROWTH, self._across.size)
        elements = rows * self.row_elements
        for depth, is_first_trip in context.loops:
            if depth > self._load.results[0].depth:
                like_this = context.extent(self._across) * self.row_elements
                elements = ops.where(is_first_trip, ops.minimum(elements, like_this), 0)
        return elements

    def exists(self, evaluator: Evaluator) -> Value:
        """Whether the upcoming tile is another than the one being loaded."""
        if not all(map(is_free, upcoming_of(self._load))):  # gathering leaves no registers to spare
            return ops.const(True, BOOL)
        corner = dict.fromkeys((self._across, self._along), At(ops.const(0)))
        here, there = (
            evaluator.address(self._load, indices(self._load), corner)[1]
            for indices in (indices_of, upcoming_of)
        )
        return here.ne(there)

    def fetch(self, evaluator: Evaluator, row: Value, column: Value) -> None:
        rows = self._across.size
        if self._interleaves and rows % _STREAMS == 0:
            row = row % _STREAMS * (rows // _STREAMS) + row // _STREAMS
        place = {self._across: At(ops.minimum(row, rows - 1)), self._along: At(column)}
        lane_ops.prefetch(*evaluator.address(self._load, upcoming_of(self._load), place))

    def fetch_share(self, evaluator: Evaluator, share: Value, elements: int, part: range) -> None:
        """Cut the tile into shares of `elements`; fetch the lines that start in `part` of one."""
        width = self.row_elements
        for offset in (offset for offset in part if offset % self.line_elements == 0):
            if elements % width == 0:  # whole rows, so most of the address is known already
                row, column = (
                    share * (elements // width) + offset // width,
                    ops.const(offset % width),
                )
            elif width % elements == 0:  # parts of one row
                row = lane_ops.quotient(share, width // elements)
                column = (share - row * (width // elements)) * elements + offset
            else:
                row = lane_ops.quotient(share * elements + offset, width)
                column = share * elements + offset - row * width
            self.fetch(evaluator, row, column)
