"""The fetching team's program: the kernel's scalars, loops and branches, but no tiles."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from attnc.backends.gpu.lower.elements import Elements
from attnc.backends.gpu.teams.briefs import Briefing, Briefs
from attnc.backends.gpu.teams.filling import fill
from attnc.backends.gpu.teams.supply import Supply, next_slots
from attnc.ir.nodes import Block, Op, Value


class Fetching:
    def __init__(self, supply: Supply, leads: Value, briefs: Briefs | None) -> None:
        self._supply, self._leads = supply, leads
        self.ledger = supply.cursors()
        self.briefing = Briefing(briefs, self.ledger, leads) if briefs else None

    def block(self, outside: Elements, block: Block, arguments: Sequence[Value]) -> list[Value]:
        here = outside.inner()
        _define(here, block.arguments, arguments)
        self.ops(here, block.ops)
        if self.briefing:
            self.briefing.reach(block)
        return [here.scalar(x) for x in _scalars(block.yields)]

    def ops(self, here: Elements, operations: Sequence[Op]) -> None:
        for op in operations:
            if self.briefing:
                self.briefing.reach(op)
            for ring, slot in next_slots(self.ledger, self._supply.at(op)):
                fill(here, ring, slot, self._leads)
            if op.blocks and (_scalars(op.results) or self._supply.is_within(op)):
                _define(here, op.results, self._control(here, op))
            elif not op.blocks and _scalars(op.results):
                here.scalar(op.results[0])
            if self.briefing:
                self.briefing.leave(here, op)

    def _control(self, here: Elements, op: Op) -> Sequence[Value]:
        operands = [here.scalar(x) for x in _scalars(op.operands)]
        if op.name == "if":
            first, second = (functools.partial(self.block, here, x, ()) for x in op.blocks)
            return self.ledger.branch(operands[0], first, second)
        start, stop, *initial = operands

        def trip(index: Value, carried: Sequence[Value]) -> list[Value]:
            return self.block(here, op.blocks[0], [index, *carried])

        return self.ledger.loop(start, stop, op.attrs["step"], initial, trip)


def _scalars(values: Sequence[Value]) -> list[Value]:
    return [x for x in values if not x.axes]


def _define(here: Elements, names: Sequence[Value], values: Sequence[Value]) -> None:
    for name, value in zip(_scalars(names), values, strict=True):
        here.define(name, [value])
