"""Run a batch of workgroups, with all their threads at once.

Where workgroups part ways, at a branch or in loops of different lengths, each way is run for just
those that take it.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from attnc.ir.dtypes import Array
from attnc.ir.nodes import Block, Op, Value
from attnc.runtime.emulator.frame import Frame, Run
from attnc.runtime.emulator.lanes import Violation
from attnc.runtime.emulator.shared_memory import SharedMemory


class Batch(Frame):
    shared: SharedMemory
    _outer: tuple[Batch, Array] | None = None

    @classmethod
    def after_prelude(cls, run: Run, items: range) -> Batch:
        shared, groups = SharedMemory(run.kernel, len(items)), np.arange(len(items))
        batch = cls(run, shared, np.array(items), groups, range(run.kernel.threads))
        batch.block(run.program.prelude, [])
        return batch

    def __missing__(self, value: Value) -> Array:
        if self._outer is None:
            return super().__missing__(value)
        frame, chosen = self._outer
        self[value] = array = _rows(frame[value], chosen)
        return array

    def _only(self, chosen: Array) -> Batch:
        frame = Batch(self.run, self.shared, self.item_of, self.groups[chosen], self.threads)
        frame._outer = self, chosen
        return frame

    def block(self, block: Block, arguments: Sequence[Array]) -> list[Array]:
        self.update(zip(block.arguments, arguments, strict=True))
        look_up = self.__getitem__
        try:
            for op, function, dead in self.run.steps(block):
                if function:
                    self[op.results[0]] = function(*map(look_up, op.operands))
                elif op.blocks:
                    control = self._loop if op.name == "for" else self._branch
                    results = control(op, *map(look_up, op.operands))
                    self.update(zip(op.results, results, strict=True))
                elif (result := self._operation(op, *map(look_up, op.operands))) is not None:
                    self[op.results[0]] = result
                for value in dead:
                    del self[value]
        except Violation as violation:
            raise self.run.fault(violation, op) from None
        return [self[value] for value in block.yields]

    def _operation(self, op: Op, *operands: Array) -> Array | None:
        match op.name:
            case "wait":
                self.shared.wait(self.groups)
            case "barrier":
                self.shared.barrier(self.groups)
            case _:
                return super()._operation(op, *operands)
        return None

    def _merged(self, old: Array, new: Array, chosen: Array) -> Array:
        merged = np.empty((chosen.size, max(old.shape[1], new.shape[1]), old.shape[2]), old.dtype)
        merged[...], merged[chosen] = old, new
        return merged

    def _branch(self, op: Op, condition: Array) -> list[Array]:
        taken = self._agreed(condition, len(self.threads)).ravel()
        if taken.all() or not taken.any():
            return self.block(op.blocks[0 if taken[0] else 1], [])
        then = self._only(taken).block(op.blocks[0], [])
        otherwise = self._only(~taken).block(op.blocks[1], [])
        return [
            self._merged(self._merged(a[:1], a, taken), b, ~taken)
            for a, b in zip(then, otherwise, strict=True)
        ]

    def _loop(self, op: Op, start: Array, stop: Array, *initial: Array) -> list[Array]:
        start, stop = (self._agreed(bound, len(self.threads)) for bound in (start, stop))
        step, carried, done = op.attrs["step"], list(initial), 0
        trips = -((start - stop) // step).ravel()
        for limit in sorted(set(trips[trips > 0].tolist())):
            chosen = trips >= limit
            frame = self if chosen.all() else self._only(chosen)
            origin, *inner = (x if frame is self else _rows(x, chosen) for x in (start, *carried))
            for trip in range(done, limit):
                inner = frame.block(op.blocks[0], [origin + trip * step, *inner])
            if frame is not self:
                inner = [self._merged(*pair, chosen) for pair in zip(carried, inner, strict=True)]
            carried, done = inner, limit
        return carried


def _rows(value: Array, chosen: Array) -> Array:
    return value if len(value) == 1 else value[chosen]
