"""Choose, for each stored tile, the axis that lies across the lanes.

Layouts spread outward from the contractions: a tile is computed along the lane axis of the
largest thing that it reads. A contraction may want an operand along another axis; that tile is
then turned as it is stored.
"""

from __future__ import annotations

from collections.abc import Iterable

from attnc.backends.access import stored_along
from attnc.backends.cpu.lower.fuse import Fusion
from attnc.ir.nodes import Axes, Axis, Block, Op, Value


class Orientation:
    def __init__(self, body: Block, fusion: Fusion) -> None:
        self._fusion = fusion
        self._kept: dict[Value, Axis] = {}
        self._visit(body)
        self._visit(body)  # by now the values that loops carry have layouts too

    def kept_along(self, value: Value) -> Axis:
        """The contiguous axis of a stored tile."""
        return self._kept.get(value) or _default(value.axes)

    def computed_along(self, value: Value) -> Axis:
        if (product := self._fusion.products.get(value)) and product.lane:
            return product.lane
        inputs = [part for part in self._fusion.parts(value) if part is not value]
        own_order = stored_along(value.op)[0] if value.op and value.kind == "load" else None
        favourite = own_order or self._favourite(inputs)
        return favourite or self._fusion.wanted_lane.get(value) or _default(value.axes)

    def used_along(self, value: Value, otherwise: Axis | None = None) -> Axis:
        """The lane axis of a nest that reads all of `value`."""
        return self._favourite(self._fusion.reads(value)) or otherwise or _default(value.axes)

    def reduced_along(self, op: Op) -> Axis:
        (tile,), (result,) = op.operands, op.results
        return self.used_along(tile, _default(result.axes) if result.axes else None)

    def _favourite(self, parts: Iterable[Value]) -> Axis | None:
        """The order of the part with the most axes. Among equals, a buffer outvotes a tensor."""
        votes: list[tuple[int, bool, Axis | None]] = []
        for part in parts:
            if part in self._fusion.stored:
                votes.append((len(part.axes), True, self._kept.get(part)))
            elif part.op and part.kind == "load":
                votes.append((len(part.axes), False, stored_along(part.op)[0]))
        telling = [vote for vote in votes if vote[0] > 1 and vote[2]]
        return max(telling, key=lambda vote: vote[:2])[2] if telling else None

    def _visit(self, block: Block) -> None:
        for op in block.ops:
            for inner in op.blocks:
                self._visit(inner)
            for position, result in enumerate(op.results):
                if op.blocks:
                    self._carry(op, position)
                elif result in self._fusion.stored:
                    self._kept[result] = self._choose(op, result)

    def _choose(self, op: Op, result: Value) -> Axis:
        if op.name == "reduce":
            lane = self.reduced_along(op)
            return lane if lane in result.axes else _default(result.axes)
        if result in self._fusion.products:  # a register block is written as it lies
            return self.computed_along(result)
        return self._fusion.wanted_lane.get(result) or self.computed_along(result)

    def _carry(self, op: Op, position: int) -> None:
        lanes = [self._kept.get(block.yields[position]) for block in op.blocks]
        if lane := next(filter(None, lanes), None):
            self._kept[op.results[position]] = lane
            if op.name == "for":
                self._kept[op.blocks[0].arguments[1 + position]] = lane


def _default(axes: Axes) -> Axis:
    return max(reversed(axes), key=lambda axis: (axis.across_lanes, axis.size))
