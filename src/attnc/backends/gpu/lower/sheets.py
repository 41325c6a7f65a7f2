"""Matrices in shared memory, padded so that threads which act together use different banks.

There are 32 banks of 4 bytes. An access is served in phases of 128 bytes' worth of lanes, and a
phase takes as many turns as the most words that it wants from one bank. Where a target reads 16
bytes in 16 lanes at once, its reads of 8 bytes and more have 64 banks.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, TypeVar

from attnc.backends.gpu.lower.elements import Place
from attnc.backends.gpu.lower.layout import ByThread
from attnc.backends.targets.gpu import Gpu
from attnc.ir import gpu_ops
from attnc.ir.counts import round_up
from attnc.ir.dtypes import DType
from attnc.ir.nodes import Axis, Shared, Value

_BANKS, _BANK_BYTES = 32, 4
_ALIGNMENT_BYTES = 16
_Number = TypeVar("_Number", int, Value)


class Pattern(NamedTuple):
    """Where the threads are in a sheet at one access, and how many elements each moves."""

    row: ByThread
    column: ByThread
    lanes: int


class Padding(NamedTuple):
    pitch_bytes: int  # from one row to the next
    skew_bytes: int  # more, after every eighth row
    swaps_fours: bool = False  # whether, of each 16 rows, 4 to 7 and 8 to 11 trade places

    def start(self, row: _Number) -> _Number:
        if self.swaps_fours:
            row = row + (row & 4) - (row >> 1 & 4)
        return row * self.pitch_bytes + (row >> 3) * self.skew_bytes

    @property
    def alignment_bytes(self) -> int:
        """Of every row."""
        return math.gcd(self.pitch_bytes, self.skew_bytes, _ALIGNMENT_BYTES)


@dataclass(frozen=True)
class Sheet:
    memory: Shared
    rows: Axis
    columns: Axis  # neighbours in memory
    padding: Padding

    def offset(self, place: Place) -> Value:
        """A base and an offset share none of their lowest bits, so they are placed one by one."""
        row, column, size_bytes = (
            place[self.rows],
            place[self.columns],
            self.memory.dtype.size_bytes,
        )
        base = self.padding.start(row.base) + column.base * size_bytes
        return base + (self.padding.start(row.offset) + column.offset * size_bytes)

    def put(self, place: Place, run: Sequence[Value], where: Value | bool = True) -> None:
        """In pieces, if rows are not aligned for the whole run."""
        most = self.padding.alignment_bytes // self.memory.dtype.size_bytes
        for first in range(0, len(run), most):
            offset = self.offset({**place, self.columns: place[self.columns].moved(first)})
            gpu_ops.put(self.memory, offset, gpu_ops.pack(run[first : first + most]), where)


class _Style(NamedTuple):
    most_pad_bytes: int
    swaps_fours: bool


_PLAIN = _Style(56, swaps_fours=False)
# Threads side by side transpose into rows 0 and 8. A plain pitch that spreads reads over 64 banks
# puts those rows in one of the 32 that writes have. Swapping is tried first, as it takes no room.
_FOR_TRANSPOSING = (_Style(56, swaps_fours=True), _Style(64, swaps_fours=False))


class Shelves:
    """Makes the shared buffers of a program, each under a name of its own."""

    def __init__(self, target: Gpu) -> None:
        self._target = target
        self._names: Counter[str] = Counter()

    def buffer(self, label: str | None, dtype: DType, shape: dict[str, int], size: int) -> Shared:
        name = label or "temporary"
        self._names[name] += 1
        name += f"_{self._names[name]}" if self._names[name] > 1 else ""
        return Shared(name, dtype, shape, round_up(size, _ALIGNMENT_BYTES))

    def sheet(
        self,
        label: str | None,
        dtype: DType,
        rooms: dict[Axis, int],
        read: Pattern,
        writes: Sequence[Pattern],
        may_swap_rows: bool = False,
    ) -> tuple[Sheet, int]:
        """A sheet with `rooms` for its rows and columns, and which of `writes` suits it best.

        With `may_swap_rows`, rows come in sixteens, and no base shares a bit with its offset.
        """
        (rows, height), (columns, width) = rooms.items()
        row_bytes = width * dtype.size_bytes
        given = self._target, dtype.size_bytes, row_bytes, read, tuple(writes)
        best = _best(*given, _PLAIN)
        for style in _FOR_TRANSPOSING * may_swap_rows:
            if any(best.conflicts):
                best = min(best, _best(*given, style), key=lambda x: x.conflicts)
        _, padding, chosen = best
        shape = {axis.name: room for axis, room in rooms.items()}
        memory = self.buffer(label, dtype, shape, padding.start(height - 1) + row_bytes)
        return Sheet(memory, rows, columns, padding), chosen


class _Choice(NamedTuple):
    conflicts: tuple[int, int]  # of the read, and of the write
    padding: Padding
    write: int


@cache
def _best(
    target: Gpu,
    size_bytes: int,
    row_bytes: int,
    read: Pattern,
    writes: tuple[Pattern, ...],
    style: _Style,
) -> _Choice:
    """The least padding of those with the fewest conflicts. Reads count first: there are more."""
    least, step = round_up(row_bytes, _ALIGNMENT_BYTES), _ALIGNMENT_BYTES
    # Rows that all start at multiples of 16 bytes would leave half the banks to shorter reads.
    # An asynchronous copy needs such rows, though, and so does a typed variable.
    if read.lanes * size_bytes < step and target.has_arena and not target.copies_async:
        step //= 2
    pads = range(0, style.most_pad_bytes + 1, step)
    skews = range(0, _phase_bytes(target.wide_read_lanes) // 2 + 1, step)
    paddings = [Padding(least + pad, skew, style.swaps_fours) for pad in pads for skew in skews]
    reads = {x: _conflicts(read, x, size_bytes, target.wide_read_lanes) for x in paddings}
    fewest = min(reads.values())
    best = [padding for padding in paddings if reads[padding] == fewest]
    widest = max(x.alignment_bytes for x in best)
    choices = (
        _Choice((fewest, _conflicts(write, padding, size_bytes)), padding, number)
        for padding in best
        if padding.alignment_bytes == widest
        for number, write in enumerate(writes)
    )
    return min(choices, key=lambda x: (x.conflicts, x.write, x.padding.start(16)))


def _conflicts(
    pattern: Pattern, padding: Padding, size_bytes: int, wide_lanes: tuple[int, ...] = (1, 2, 4)
) -> int:
    access_bytes = max(min(pattern.lanes * size_bytes, padding.alignment_bytes), _BANK_BYTES)
    extra = 0
    for phase in _phases(access_bytes, wide_lanes):
        banks = defaultdict(set)
        for lane in phase:
            start = padding.start(pattern.row.of(lane)) + pattern.column.of(lane) * size_bytes
            banks[start // access_bytes % len(phase)].add(start // access_bytes)
        extra += max(map(len, banks.values())) - 1
    return extra


def _phases(access_bytes: int, wide_lanes: tuple[int, ...]) -> Iterator[list[int]]:
    count = min(_phase_bytes(wide_lanes) // access_bytes, _BANKS)
    first = list(range(count))
    if access_bytes == 16:
        first = [0]
        for step in wide_lanes:
            first += [lane ^ step for lane in first]
    left = set(range(_BANKS))
    while left:
        lowest = min(left)
        phase = [lane ^ lowest for lane in first]
        left.difference_update(phase)
        yield phase


def _phase_bytes(wide_lanes: tuple[int, ...]) -> int:
    return gpu_ops.WIDEST_ACCESS_BYTES << len(wide_lanes)
