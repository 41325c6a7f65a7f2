"""How a batch entry's rows, or its keys, are cut into the tiles that items own."""

from __future__ import annotations

from typing import NamedTuple

from attnc.ir import ops
from attnc.ir.nodes import Value


class Cuts(NamedTuple):
    """With listed blocks no tile crosses into the next block, so that each has one list."""

    tile: int
    block: Value | None = None

    def tiles_in(self, length: Value) -> Value:
        return ops.ceil_div(length, self._unit) * self._pieces

    def first_tile(self, b: Value, start: Value) -> Value:
        """The number of sequence `b`'s first tile, if it begins at `start` in a packed batch.

        Each sequence has room for a short end, so no sum over the earlier ones is needed.
        """
        return (start // self._unit + b) * self._pieces

    def span(self, number: Value, length: Value) -> tuple[Value, Value]:
        """Where a tile starts, and its extent. That is not positive if there is no such tile."""
        if self.block is None:
            start, stop = number * self.tile, length
        else:
            block_start = number // self._pieces * self.block
            start = block_start + number % self._pieces * self.tile
            stop = ops.minimum(block_start + self.block, length)
        return start, ops.minimum(stop - start, self.tile)

    @property
    def _unit(self) -> Value:
        return ops.const(self.tile) if self.block is None else self.block

    @property
    def _pieces(self) -> Value:
        return ops.ceil_div(self._unit, self.tile)
