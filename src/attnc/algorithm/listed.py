"""The blocks that an owned tile is listed with, laid end to end.

A sweep counts through that shorter axis, so its tiles are full whatever the size of a block, and
it never meets another block. Lists are sorted, so a range of the real axis is a range here too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from attnc.algorithm.searching import first_not
from attnc.ir import ops
from attnc.ir.nodes import Axis, Value


class Listed(NamedTuple):
    block_at: Callable[[Value], Value]  # the number of a block, for any place in the list
    start: Value
    stop: Value
    length: Value  # of a block

    def real(self, position: Value) -> Value:
        block = self.block_at(self.start + position // self.length)
        return block * self.length + position % self.length

    def along(self, start: Value, axis: Axis) -> Value:
        """`real`, for a tile that lies within one cell of a grid of such tiles."""
        is_in_one_block = self.length.constant and self.length.constant % axis.size == 0
        if is_in_one_block:
            return self.real(start) + ops.iota(axis)
        return self.real(start + ops.iota(axis))

    def before(self, real: Value) -> Value:
        """How many listed positions lie before this one of the real axis."""
        block = real // self.length
        place = first_not(lambda at: self.block_at(at) < block, self.start, self.stop)
        is_listed = (place < self.stop) & self.block_at(place).eq(block)
        return (place - self.start) * self.length + ops.where(is_listed, real % self.length, 0)
