"""Where a product finds the elements of an operand: in a sheet, or in its own registers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeAlias

from attnc.backends.gpu.lower.elements import Elements, Position
from attnc.backends.gpu.lower.layout import ByThread, Grid
from attnc.backends.gpu.lower.sheets import Pattern, Sheet
from attnc.ir import gpu_ops, ops
from attnc.ir.nodes import Axis, Value

Offsets: TypeAlias = tuple[
    int, int
]  # from a thread's own base: along the kept axis, and the summed
_MATRIX_ROWS = (1, 2, 4)  # of `get_matrices`, as the lowest bits of a lane name them


class Source(Protocol):
    def read(self, wanted: Sequence[Offsets]) -> list[Value]: ...


class Reading(NamedTuple):
    """How threads lie along an operand's kept axis, and along the one that is summed over."""

    kept: Axis
    over: Axis
    bases: tuple[ByThread, ByThread]
    rooms: tuple[int, int]
    runs: tuple[int, int]

    def rooms_of_sheet(self, columns: Axis) -> dict[Axis, int]:
        pairs = list(zip((self.kept, self.over), self.rooms, strict=True))
        return dict(pairs if columns is self.over else reversed(pairs))

    def pattern(self, grid: Grid, columns: Axis) -> Pattern:
        if _gets_matrices(grid):
            return Pattern(ByThread(_MATRIX_ROWS), ByThread(), 8)
        kept, over = self.bases
        if columns is self.over:
            return Pattern(kept, over, self.runs[1])
        return Pattern(over, kept, self.runs[0])


def _gets_matrices(grid: Grid) -> bool:
    return grid.instruction is not None and grid.target.gets_matrices


def _is_parallelogram(corners: Sequence[Offsets]) -> bool:
    return len(corners) == 4 and all(a + d == b + c for a, b, c, d in zip(*corners, strict=True))


class FromSheet:
    """Reads each vector once, so it serves one straight run of code."""

    def __init__(
        self, grid: Grid, sheet: Sheet, reading: Reading, start: Value | None = None
    ) -> None:
        self._grid, self._sheet, self._reading, self._start = grid, sheet, reading, start
        self._is_turned = sheet.columns is reading.kept
        self._known: dict[Offsets, Value] = {}

    def from_(self, start: Value) -> FromSheet:
        """The same operand, with the summed axis counted from `start`."""
        return FromSheet(self._grid, self._sheet, self._reading, start)

    def read(self, wanted: Sequence[Offsets]) -> list[Value]:
        if _gets_matrices(self._grid):
            corners = [x for x in wanted[::2] if x not in self._known]
            while corners:
                count = 4 if _is_parallelogram(corners[:4]) else 2
                self._get_matrices(corners[:count])
                del corners[:count]
        for offsets in wanted:
            if offsets not in self._known:
                self._get_run(*offsets)
        return [self._known[offsets] for offsets in wanted]

    def _offset(self, bases: tuple[ByThread, ByThread], offsets: Offsets) -> Value:
        kept, over = map(Position.of, bases, offsets)
        if self._start is not None:
            over = over._replace(base=over.base + self._start)
        return self._sheet.offset({self._reading.kept: kept, self._reading.over: over})

    def _get_run(self, kept: int, over: int) -> None:
        memory, (kept_run, over_run) = self._sheet.memory, self._reading.runs
        if self._is_turned:
            run = [(kept - kept % kept_run + lane, over) for lane in range(kept_run)]
        else:
            run = [(kept, over - over % over_run + lane) for lane in range(over_run)]
        offset = self._offset(self._reading.bases, run[0])
        vector = gpu_ops.get(memory, offset, memory.dtype, len(run))
        self._known |= {at: gpu_ops.element(vector, lane) for lane, at in enumerate(run)}

    def _get_matrices(self, corners: Sequence[Offsets]) -> None:
        """One, two, or four that lie at the corners of a parallelogram."""
        first, second, third = (*corners, corners[0], corners[0])[:3]
        bases = [
            base.with_lanes(
                (_MATRIX_ROWS if dim == self._is_turned else (0, 0, 0))
                + (second[dim] - first[dim], third[dim] - first[dim])
            )
            for dim, base in enumerate(self._reading.bases)
        ]
        memory, offset = self._sheet.memory, self._offset((bases[0], bases[1]), first)
        vector = gpu_ops.get_matrices(memory, offset, memory.dtype, len(corners), self._is_turned)
        for number, (kept, over) in enumerate(corners):
            for lane in (0, 1):
                self._known[kept, over + lane] = gpu_ops.element(vector, 2 * number + lane)


class FromRegisters:
    """A computed tile whose summed axis lies within one subgroup."""

    def __init__(self, here: Elements, tile: Value, reading: Reading, values: list[Value]) -> None:
        self._known = {
            (place[reading.kept].offset, place[reading.over].offset): x
            for place, x in zip(here.places(tile.axes), values, strict=True)
        }
        home = here.layout.spread(reading.over)
        if home.base.greatest > reading.bases[1].greatest:
            (bit,) = home.side
            self._swap_runs(bit, home.run)

    def _swap_runs(self, bit: int, run: int) -> None:
        """Where two lanes must give the instruction the same elements, each fetches the other's."""
        is_first = ByThread.along((bit,)).value().eq(0)
        for kept, over in list(self._known)[::2]:
            own = gpu_ops.pack([self._known[kept, over + lane] for lane in (0, 1)])
            other = gpu_ops.exchange(own, 1 << bit)
            for start, pair in ((over, (own, other)), (over + run, (other, own))):
                vector = ops.where(is_first, *pair)
                for lane in (0, 1):
                    self._known[kept, start + lane] = gpu_ops.element(vector, lane)

    def read(self, wanted: Sequence[Offsets]) -> list[Value]:
        return [self._known[offsets] for offsets in wanted]
