"""One squad's way through a kernel, as a generator that stops wherever it waits for another.

Its four subgroups run in step, but the clocks give them no credit for that.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from attnc.ir.dtypes import Array
from attnc.ir.nodes import Block, Op
from attnc.runtime.emulator.frame import Run
from attnc.runtime.emulator.lanes import Violation
from attnc.runtime.emulator.teams.common import Common, Party, Running, Wait
from attnc.runtime.emulator.teams.operations import SquadFrame, Unfinished

_WAITING = ("for", "if", "teams", "barrier", "team_barrier", "await_signal")


class Squad(SquadFrame):
    def __init__(
        self, run: Run, common: Common, item: int, first_thread: int, parties: Sequence[Party]
    ) -> None:
        """`parties` are the workgroup and then its teams."""
        super().__init__(run, common, item, first_thread)
        self._everyone, *teams = parties
        self._team_number = next(n for n, x in enumerate(teams) if first_thread in x.threads)
        self.team, self._party, self._choices = teams[self._team_number], self._everyone, 0

    def kernel(self) -> Running[None]:
        yield from self._block(self.run.program.prelude, [])
        yield from self._block(self.run.kernel.body, [self.item_of[:, None, None]])

    def _block(self, block: Block, arguments: Sequence[Array]) -> Running[list[Array]]:
        self.update(zip(block.arguments, arguments, strict=True))
        try:
            for op, function, dead in self.run.steps(block):
                operands = [self[value] for value in op.operands]
                if Unfinished in map(type, operands) and op.name not in ("finish_products", "for"):
                    raise Violation("it uses the sums of a product before `finish_products`")
                if function:
                    self[op.results[0]] = function(*operands)
                elif op.name in _WAITING:
                    results = yield from self._waiting(op, *operands)
                    self.update(zip(op.results, results, strict=True))
                elif (result := self._operation(op, *operands)) is not None:
                    self[op.results[0]] = result
                for value in dead:
                    del self[value]
        except Violation as violation:
            raise self.run.fault(violation, op) from None
        return [self[value] for value in block.yields]

    def _waiting(self, op: Op, *operands: Array) -> Running[list[Array]]:
        match op.name:
            case "for":
                (start, stop), carried = self._way(operands[:2]), list(operands[2:])
                for index in range(start, stop, op.attrs["step"]):
                    counter = np.full((1, 1, 1), index, operands[0].dtype)
                    carried = yield from self._block(op.blocks[0], [counter, *carried])
                return carried
            case "if":
                (is_taken,) = self._way(operands)
                return (yield from self._block(op.blocks[0 if is_taken else 1], []))
            case "teams":
                self._party, self._choices = self.team, 0
                yield from self._block(op.blocks[self._team_number], [])
            case "barrier":
                yield from self._everyone.meet(op)
            case "team_barrier":
                yield from self.team.meet(op)
            case "await_signal":
                offset, parities, where = operands[:3]
                for subgroup, signal, (parity,) in self._uses(op, where, offset, parities):
                    if parity not in (0, 1):
                        raise Violation(f"a parity is 0 or 1, and not {parity}")
                    while not signal.has_left(parity):
                        yield Wait(op, signal, partial(signal.has_left, parity))
                    signal.let_pass(subgroup)
        return []

    def _way(self, steering: Sequence[Array]) -> tuple[int, ...]:
        way, ways = tuple(map(self._scalar, steering)), self._party.ways
        if self._choices == len(ways):
            ways.append(way)
        if ways[self._choices] != way:
            raise Violation(f"it is not uniform: the squads of {self._party.name} disagree")
        self._choices += 1
        return way
