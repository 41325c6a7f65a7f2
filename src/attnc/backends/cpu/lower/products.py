"""Choose how each contraction runs on a CPU's registers.

There are three forms. With A[m, k] and B[k, n]:

outer   Vectors lie along n. Each step adds (one scalar of A) x (a vector of B) to every row of
        a block of sums. Nothing is ever added across lanes.
dot     Vectors lie along k. Each sum is a whole vector, and is folded once at the end.
matrix  As outer, but a step is a matrix instruction, and both operands are packed for it first.

An axis marked `across_lanes` decides for the outer form, or for the matrix form if the kernel has a
unit. Otherwise the larger operand that comes straight from memory decides, so that it is read once,
in the order in which it lies.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from attnc.backends.access import is_decoded, source_load, stored_along
from attnc.backends.targets.cpu import Cpu
from attnc.backends.targets.cpu_units import Unit
from attnc.ir.counts import log2, round_up
from attnc.ir.nodes import Axis, Op, Value

_STREAMING_ROWS = 4  # a block's rows when the vectors come from memory, and need registers too


class Packing(NamedTuple):
    """How an operand lies for a unit: in words along `over`, with zeros after its last term."""

    unit: Unit
    over: Axis
    pieces: int  # each is a whole matrix, and they lie one after another


@dataclass(frozen=True, eq=False)
class Product:
    op: Op
    dot: bool
    lane: Axis | None  # of the result
    rows: Axis | None  # the other axis of a register block
    block_lanes: int
    block_rows: int
    vector_lanes: int
    direct: frozenset[Value]  # operands read where they lie; the others are stored first
    packing: Packing | None = None

    @property
    def over(self) -> Axis:
        axis: Axis = self.op.attrs["over"]
        return axis

    def wanted_lane(self, operand: Value) -> Axis | None:
        """The axis that should be contiguous in a stored operand."""
        axis = self.over if self.dot else self.lane
        if self.packing and axis not in operand.axes:
            unit = self.packing.unit
            axis = self.over if unit.has_tiles else self.rows if unit.m > 1 else None
        return axis if axis in operand.axes else None


def _power_of_two_below(count: int) -> int:
    return 1 << (max(count, 1).bit_length() - 1)


def on_unit(op: Op, target: Cpu, unit: Unit) -> Product | None:
    """None unless `op` is a plain product of two matrices, with a lane axis."""
    over, (result,) = op.attrs["over"], op.results
    pieces = max(unit.pieces(x.dtype) for x in op.operands)
    if (
        not pieces
        or len(result.axes) != 2
        or any(len(x.axes) != 2 or not x.op for x in op.operands)
    ):
        return None
    rows, lane = sorted(result.axes, key=lambda axis: axis.across_lanes)
    if not lane.across_lanes:
        return None
    vector = target.lanes(result.dtype)
    if unit.has_tiles:  # four tiles of sums, and two of each operand
        block_rows, block_lanes = 2 * unit.m, 2 * unit.n
    else:
        block_rows, block_lanes = target.block_rows, target.panel(result.dtype)
    block_rows = round_up(min(block_rows, rows.size), unit.m)
    block_lanes = min(block_lanes, max(vector, 1 << log2(lane.size)))
    packing = Packing(unit, over, pieces)
    return Product(op, False, lane, rows, block_lanes, block_rows, vector, frozenset(), packing)


def choose_product(op: Op, target: Cpu, is_streamed: Callable[[Value], bool]) -> Product:
    """`is_streamed` tells whether a value is loaded anew each time that `op` runs."""
    over, (result,), factors = op.attrs["over"], op.results, op.operands[:2]
    order = {
        x: stored_along(load)[0] for x in factors if (load := source_load(x)) and is_streamed(x)
    }
    hinted = next((axis for axis in result.axes if axis.across_lanes), None)
    main = max(reversed(factors), key=lambda x: (x in order, math.prod(a.size for a in x.axes)))
    free = [axis for axis in main.axes if axis is not over] or result.axes
    dot = hinted is None and (order.get(main) is over or not free)
    lane = hinted or (None if dot else order.get(main)) or _largest(free)

    vectors = [x for x in factors if lane in x.axes]
    rows = _largest([axis for axis in result.axes if not any(axis in x.axes for x in vectors)])
    most_rows = target.block_rows if hinted else min(target.block_rows, _STREAMING_ROWS)
    block_rows = 1 if rows is None else rows.size if rows.size <= target.block_rows else most_rows
    per_row = _power_of_two_below(min(8, target.block_rows * target.block_vectors // block_rows))
    lanes = target.lanes(result.dtype)
    if dot:
        lanes = min(lanes, 1 << log2(over.size))
        # Few rows at a time keep the reads nearly in order. Short sums overlap with the next
        # block's; long ones need more of their own to hide the latency.
        # Decoding is bound by instructions and not by memory, and larger blocks take fewer.
        is_short = over.size <= 32 * lanes and not is_decoded(main)
        block_lanes = min(per_row, lanes, 2 if is_short else 4)
    else:
        block_lanes = target.panel(result.dtype) if hinted else per_row * lanes
    block_lanes = min(block_lanes, 1 << log2(lane.size)) if lane else 1

    def is_direct(x: Value) -> bool:
        if not dot and lane not in x.axes:
            # It is broadcast one element at a time, so it must need no widening.
            return x.kind == "load" and x.dtype is result.dtype
        return order[x] is (over if dot else lane) and hinted is None

    direct = frozenset(filter(is_direct, order))
    return Product(op, dot, lane, rows, block_lanes, block_rows, lanes, direct)


def _largest(axes: list[Axis] | tuple[Axis, ...]) -> Axis | None:
    return max(reversed(axes), key=lambda axis: axis.size, default=None)
