"""Prefetching: while one product of a loop runs, the operands of the next are on their way.

The last product starts on those of the next trip's first. A trip may skip its products, so what
is on its way is tagged with the index that it was fetched for, and fetched again if that is wrong.
"""

from __future__ import annotations

from collections.abc import Sequence

from attnc.backends.gpu.lower.elements import Elements
from attnc.backends.gpu.lower.staging import Stage
from attnc.ir import gpu_ops, ops
from attnc.ir.nodes import Op, Value


class Relay:
    def __init__(self, loop: Op, legs: Sequence[Sequence[Stage]], outside: Elements) -> None:
        """`legs` holds the stages of each product, in order. They all lie in one block."""
        self._loop, self._legs, self._outside = loop, legs, outside
        self._index = loop.blocks[0].arguments[0]
        self._underway: list[Value] = []
        nothing = [x for stage in legs[0] for x in stage.nothing()]
        # The tag, then the registers. Every loop and branch around the products passes them on.
        self.carried = [outside.scalar(loop.operands[0]) - 1, *nothing]

    def owns(self, stage: Stage) -> bool:
        return any(stage in leg for leg in self._legs)

    def arrive(self, here: Elements, leg: Sequence[Stage]) -> None:
        """Finish the stages of one product, and begin those of the next."""
        number, index = self._legs.index(leg), here.scalar(self._index)
        if number == 0:
            tag, *fetched = self.carried
            again = ops.branch(tag.eq(index), lambda: fetched, lambda: self._refetch(here.inner()))
            self._underway = list(again)
        for stage in leg:
            count = len(stage.nothing())
            stage.finish(here, self._underway[:count])
            del self._underway[:count]
        if number + 1 < len(self._legs):
            self._underway = [x for stage in self._legs[number + 1] for x in stage.begin(here)]
            return
        following = index + self._loop.attrs["step"]
        goes_on, ahead = following < here.scalar(self._loop.operands[1]), self._outside.inner()
        ahead.define(self._index, [ops.where(goes_on, following, index)])
        self.carried = [following, *(x for s in self._legs[0] for x in s.begin(ahead, goes_on))]

    def _refetch(self, here: Elements) -> list[Value]:
        if self.drain():
            gpu_ops.barrier()
        return [x for stage in self._legs[0] for x in stage.begin(here)]

    def drain(self) -> bool:
        """Wait for copies that no trip came to use. Tells whether there can be any."""
        sheets = [stage.sheet.memory for stage in self._legs[0] if stage.is_async]
        if sheets:
            gpu_ops.wait(*sheets)
        return bool(sheets)
