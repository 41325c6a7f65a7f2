"""Which thread holds which elements of a tile.

The threads of a workgroup form a grid. One axis of a kernel, the major one, lies along its
height, and every other axis along its width. So a layout belongs to an axis, not to a tile:
tiles that share an axis always agree on it, and nothing is converted between them.

Along an axis, threads take turns at runs of positions. With 4 threads and runs of 2:

    position   0 1 2 3 4 5 6 7 8 9 ...
    thread     0 0 1 1 2 2 3 3 0 0
    register   0 1 0 1 0 1 0 1 2 3

A matrix instruction fixes which lanes lie along which side. It does not fix which positions its
rows stand for, as long as all its operands agree, so runs can be as long as the widest access.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from attnc.backends.targets.gpu import Fragment, Gpu, Mma
from attnc.ir import gpu_ops, ops
from attnc.ir.counts import log2, round_up
from attnc.ir.dtypes import I32
from attnc.ir.nodes import Axis, Value

Side: TypeAlias = tuple[int, ...]  # the bits of a thread's number that count along it, lowest first
_PLAIN_RUN = 4
_PLAIN_MINOR_LANES = 8


class ByThread(NamedTuple):
    """A number that differs between threads: each set bit of a thread's number adds its step."""

    steps: tuple[int, ...] = ()

    @classmethod
    def along(cls, side: Side, step: int = 1) -> ByThread:
        bits = range(max(side, default=-1) + 1)
        return cls(tuple(step << side.index(bit) if bit in side else 0 for bit in bits))

    @property
    def greatest(self) -> int:
        return sum(self.steps)

    def of(self, thread: int) -> int:
        return sum(step for bit, step in enumerate(self.steps) if thread >> bit & 1)

    def with_lanes(self, steps: tuple[int, ...]) -> ByThread:
        """The same for each subgroup, with other steps between its lanes."""
        return ByThread(steps + self.steps[len(steps) :])

    def value(self) -> Value:
        """Neighbouring bits whose steps double are one field of the thread's number."""
        total = ops.const(0, I32)
        used = [(bit, step) for bit, step in enumerate(self.steps) if step]
        for _, field in itertools.groupby(
            enumerate(used), lambda x: (x[1][0] - x[0], x[1][1] / 2 ** x[0])
        ):
            (_, (bit, step)), *rest = field
            total += (gpu_ops.thread() >> bit & (2 << len(rest)) - 1) * step
        return total


class Spread(NamedTuple):
    """An axis over one side of the grid. A position is `base` plus the `offset` of a register."""

    side: Side
    registers: int
    run: int
    # If given, there are two registers, which lie between the threads of so many bits and the rest.
    gap: int | None = None

    @classmethod
    def of(cls, size: int, side: Side, multiple: int, longest_run: int) -> Spread:
        registers = round_up(-(-size >> len(side)), multiple)
        return cls(side, registers, min(registers & -registers, longest_run))

    @property
    def room(self) -> int:
        """Positions, of which those past the axis's extent hold anything."""
        return self.registers << len(self.side)

    @property
    def base(self) -> ByThread:
        steps = ByThread.along(self.side, self.run).steps
        if self.gap is None:
            return ByThread(steps)
        return ByThread(tuple(2 * step if step >> self.gap else step for step in steps))

    def offset(self, register: int) -> int:
        if self.gap is not None:
            return register << self.gap
        turn, within = divmod(register, self.run)
        return (turn * self.run << len(self.side)) + within


class Instruction(NamedTuple):
    """A matrix instruction as result[major, minor] += resident[major, k] * streamed[minor, k].

    The resident operand is the one whose lanes lie as the result's do, so that one product's
    result can be the next one's operand without leaving its registers.
    """

    name: str
    result: Fragment
    resident: Fragment
    streamed: Fragment
    k: int
    resident_is_a: bool

    @classmethod
    def of(cls, matrix: Mma) -> Instruction:
        a, b, c = matrix.a, matrix.b.transposed, matrix.c
        if [row for row, _ in a.lanes] == [row for row, _ in c.lanes]:
            return cls(matrix.name, c, a, b, matrix.k, True)
        return cls(matrix.name, c.transposed, b, a, matrix.k, False)


def lanes_along(fragment: Fragment, dim: int) -> Side:
    return tuple(bit for bit, step in enumerate(fragment.lanes) if step[dim])


def steps_along(fragment: Fragment, dim: int) -> list[int]:
    """How far each bit of a register's number moves along one dimension of the matrix."""
    return [step[dim] for step in fragment.elements if step[dim]]


def registers_along(fragment: Fragment, dim: int) -> int:
    return 1 << len(steps_along(fragment, dim))


@dataclass(frozen=True, eq=False)
class Grid:
    target: Gpu
    major: Side
    minor: Side
    instruction: Instruction | None = None
    # Whether the instruction itself reads rows from shared memory. Then they cannot be renumbered.
    keeps_order: bool = False

    @classmethod
    def of(cls, target: Gpu, subgroups: tuple[int, int], rows: int, matrix: Mma | None) -> Grid:
        """`subgroups` lie along the major axis, of `rows` positions, and along the others."""
        lane_bits, instruction = log2(target.lanes), None
        if matrix:
            instruction = Instruction.of(matrix)
            major, minor = (lanes_along(instruction.result, dim) for dim in (0, 1))
        else:  # neighbouring lanes go along the minor axis, as memory mostly does
            down = log2(min(-(-target.lanes // _PLAIN_MINOR_LANES), -(-rows // subgroups[0])))
            minor, major = tuple(range(lane_bits - down)), tuple(range(lane_bits - down, lane_bits))
        middle = lane_bits + log2(subgroups[1])
        major += tuple(range(middle, middle + log2(subgroups[0])))
        return cls(target, major, minor + tuple(range(lane_bits, middle)), instruction)

    @property
    def threads(self) -> int:
        return 1 << len(self.major + self.minor)

    def in_lanes(self, side: Side) -> Side:
        return tuple(bit for bit in side if 1 << bit < self.target.lanes)

    def across_subgroups(self, side: Side) -> Side:
        return side[len(self.in_lanes(side)) :]

    @property
    def _longest_run(self) -> int:
        if self.instruction is None:
            return _PLAIN_RUN
        return 2 if self.target.gets_matrices else gpu_ops.WIDEST_ACCESS_BYTES // 2

    def down(self, size: int) -> Spread:
        """The major axis."""
        multiple = registers_along(self.instruction.result, 0) if self.instruction else 1
        if self.keeps_order:
            assert size <= multiple << len(self.major)
            return Spread(self.major, multiple, 1, len(self.in_lanes(self.major)))
        return Spread.of(size, self.major, multiple, 1)

    def across(self, size: int, *, contracted: bool = False) -> Spread:
        """Any other axis."""
        multiple = registers_along(self.instruction.result, 1) if self.instruction else 1
        if contracted:
            multiple = max(multiple, self.depth(1).room >> len(self.minor))
        return Spread.of(size, self.minor, multiple, self._longest_run)

    def depth(self, size: int) -> Spread:
        """An axis as a product runs over it: every subgroup sees all of it."""
        if self.instruction is None:
            return Spread.of(size, (), _PLAIN_RUN, _PLAIN_RUN)
        fragment = self.instruction.resident
        # One product's result is the next one's operand, so the runs here are never the shorter.
        result_run = min(registers_along(self.instruction.result, 1), self._longest_run)
        multiple = max(registers_along(fragment, 1), result_run)
        return Spread.of(size, lanes_along(fragment, 1), multiple, self._longest_run)


@dataclass(frozen=True)
class Layout:
    """Where the axes of one kernel lie."""

    grid: Grid
    major: Collection[Axis]
    contracted: Collection[Axis]

    def spread(self, axis: Axis) -> Spread:
        if axis in self.major:
            return self.grid.down(axis.size)
        return self.grid.across(axis.size, contracted=axis in self.contracted)
