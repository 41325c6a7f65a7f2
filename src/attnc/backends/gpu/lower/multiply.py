"""The arithmetic of a product, by matrix instructions or by plain multiply-adds.

    result[major, minor] = sums[major, minor] + resident[major, over] * streamed[minor, over]

Sums come and go as one thread's registers, with the major axis slowest.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from attnc.backends.gpu.lower.layout import (
    Layout,
    Spread,
    lanes_along,
    registers_along,
    steps_along,
)
from attnc.backends.gpu.lower.operands import FromSheet, Offsets, Reading, Source
from attnc.backends.targets.gpu import Fragment
from attnc.ir import gpu_ops, ops
from attnc.ir.dtypes import F32, I32
from attnc.ir.nodes import Axis, Value

_FMAS_PER_TRIP = 256
_ACCESS_ELEMENTS = gpu_ops.WIDEST_ACCESS_BYTES // 2


class Multiplication:
    def __init__(self, layout: Layout, major: Axis, minor: Axis, over: Axis) -> None:
        self._instruction = instruction = layout.grid.instruction
        self._fmas_per_trip = _FMAS_PER_TRIP if layout.grid.target.unrolls else 0
        self._down, self._across = down, across = layout.spread(major), layout.spread(minor)
        self._depth = depth = layout.grid.depth(over.size)
        self.resident = Reading(
            major, over, (down.base, depth.base), (down.room, depth.room), (down.run, depth.run)
        )
        bases = across.base, depth.base
        if instruction:
            # The other two fragments say which positions the streamed one's rows and columns mean.
            self._rows = _positions(instruction.result, across)
            self._columns = _positions(instruction.resident, depth)
            lanes = instruction.streamed.lanes
            bases = (
                across.base.with_lanes(tuple(self._rows[row] for row, _ in lanes)),
                depth.base.with_lanes(tuple(self._columns[column] for _, column in lanes)),
            )
        self.streamed = Reading(
            minor, over, bases, (across.room, depth.room), (across.run, depth.run)
        )

    def resident_offsets(self) -> list[Offsets]:
        """All that a thread needs of the resident operand, fragment by fragment."""
        return [x for step in self._steps() for part in self._resident(step) for x in part]

    def _steps(self) -> range:
        assert self._instruction
        return range(0, self._depth.registers, registers_along(self._instruction.resident, 1))

    def _resident(self, step: int) -> list[list[Offsets]]:
        assert self._instruction
        fragment = self._instruction.resident
        return [
            [
                (self._down.offset(row + i), self._depth.offset(step + k))
                for i, k in _registers(fragment)
            ]
            for row in range(0, self._down.registers, registers_along(fragment, 0))
        ]

    def _streamed(self, step: int, column: int) -> list[Offsets]:
        assert self._instruction
        offsets = [(self._across.offset(column), self._depth.offset(step))]
        for row, k in self._instruction.streamed.elements:
            offsets += [(i + self._rows[row], j + self._columns[k]) for i, j in offsets]
        return offsets

    def by_matrices(self, resident: Source, streamed: Source, sums: Sequence[Value]) -> list[Value]:
        instruction, width = self._instruction, self._across.registers
        assert instruction
        rows = range(0, self._down.registers, registers_along(instruction.result, 0))
        columns = range(0, width, registers_along(instruction.result, 1))
        slots = {
            (row, column): [
                (row + i) * width + column + j for i, j in _registers(instruction.result)
            ]
            for row, column in itertools.product(rows, columns)
        }
        blocks = {at: gpu_ops.pack([sums[slot] for slot in each]) for at, each in slots.items()}
        together = max(2, _ACCESS_ELEMENTS >> len(instruction.streamed.elements))
        for step in self._steps():
            resident.read([at for offsets in self._resident(step) for at in offsets])
            lefts = [gpu_ops.pack(resident.read(offsets)) for offsets in self._resident(step)]
            for column in columns:
                # One access may serve several instructions, so it is told of the next ones too.
                first = columns.index(column) // together * together
                group = columns[first : first + together]
                streamed.read([at for x in group for at in self._streamed(step, x)])
                right = gpu_ops.pack(streamed.read(self._streamed(step, column)))
                for row, left in zip(rows, lefts, strict=True):
                    a, b = (left, right) if instruction.resident_is_a else (right, left)
                    blocks[row, column] = gpu_ops.mma(instruction.name, a, b, blocks[row, column])
        results = {
            slot: gpu_ops.element(blocks[at], lane)
            for at, each in slots.items()
            for lane, slot in enumerate(each)
        }
        return [results[slot] for slot in range(len(sums))]

    def by_fmas(
        self, resident: FromSheet, streamed: FromSheet, sums: Sequence[Value]
    ) -> list[Value]:
        """Each step reads a column and a row, and adds their outer product."""
        room, steps = self._depth.room, self._depth.run
        while room % (2 * steps) == 0 and 2 * steps * len(sums) <= self._fmas_per_trip:
            steps *= 2

        def trip(start: Value, sums: Sequence[Value]) -> Sequence[Value]:
            sources = [source.from_(start.to(I32)) for source in (resident, streamed)]
            for k in range(steps):
                lefts, rights = (
                    source.read([(spread.offset(r), k) for r in range(spread.registers)])
                    for source, spread in zip(sources, (self._down, self._across), strict=True)
                )
                pairs = zip(itertools.product(lefts, rights), sums, strict=True)
                sums = [ops.fma(a.to(F32), b.to(F32), total) for (a, b), total in pairs]
            return sums

        return list(ops.loop(0, room, steps, sums, trip))


def _registers(fragment: Fragment) -> list[tuple[int, int]]:
    """For each element of a fragment, its register along the rows and along the columns."""
    registers, counts = [(0, 0)], [1, 1]
    for row, _ in fragment.elements:
        step = (counts[0], 0) if row else (0, counts[1])
        registers += [(i + step[0], j + step[1]) for i, j in registers]
        counts[0 if row else 1] *= 2
    return registers


def _positions(fragment: Fragment, spread: Spread) -> dict[int, int]:
    """How far along the spread axis each power of two among the fragment's columns lies."""
    by_lanes = {fragment.lanes[bit][1]: spread.base.steps[bit] for bit in lanes_along(fragment, 1)}
    by_registers = {step: spread.offset(1 << n) for n, step in enumerate(steps_along(fragment, 1))}
    return {0: 0} | by_lanes | by_registers
