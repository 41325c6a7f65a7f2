"""Neighbouring lanes trade their short runs of a row, so that each has one long run to store.

Four lanes that each hold a piece of the runs A, B, C and D:

    lane 0   A0 B0 C0 D0          A0 A1 A2 A3
    lane 1   A1 B1 C1 D1    ->    B0 B1 B2 B3
    ...
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from attnc.backends.gpu.lower.elements import Elements, Place, Position
from attnc.backends.gpu.lower.layout import ByThread
from attnc.ir import gpu_ops, ops
from attnc.ir.counts import log2
from attnc.ir.nodes import Axis, Value

Run: TypeAlias = tuple[Place, Value]  # where a vector starts, and the vector
_WORD_BYTES = 4  # what lanes can exchange
_SECTOR_BYTES = 32  # the least that memory writes without reading it first


def to_join(here: Elements, axis: Axis, run_bytes: int) -> int:
    """How many runs to make into one: more than 1 if the lanes of a row fill no sector."""
    spread, extent = here.layout.spread(axis), here.extent(axis)
    lanes = 1 << len(here.layout.grid.in_lanes(spread.side))
    count = min(lanes, gpu_ops.WIDEST_ACCESS_BYTES // run_bytes)
    is_ragged = isinstance(extent, int) and extent % (count * spread.run)
    is_short = run_bytes == _WORD_BYTES and lanes * run_bytes < _SECTOR_BYTES
    return count if is_short and not is_ragged and spread.registers >= count * spread.run else 1


def join(here: Elements, axis: Axis, runs: Sequence[Run], count: int) -> list[Run]:
    """`runs` holds row after row. Those at the end of a row that are too few stay as they are."""
    spread = here.layout.spread(axis)
    bits, per_row = spread.side[: log2(count)], spread.registers // spread.run
    steps = list(spread.base.steps)
    for number, bit in enumerate(bits):
        steps[bit] = spread.offset(spread.run << number)
    base, joined = ByThread(tuple(steps)), list[Run]()
    for row in (runs[at : at + per_row] for at in range(0, len(runs), per_row)):
        for at in range(0, per_row - count + 1, count):
            place, _ = row[at]
            words = _transposed([x for _, x in row[at : at + count]], bits)
            start = {**place, axis: Position.of(base, place[axis].offset)}
            joined.append((start, gpu_ops.pack(words)))
        joined += row[per_row - per_row % count :]
    return joined


def _transposed(words: list[Value], bits: Sequence[int]) -> list[Value]:
    """Word i of lane j trades places with word j of lane i, one bit of those numbers at a time."""
    for number, bit in enumerate(bits):
        is_low = ByThread.along((bit,)).value().eq(0)
        for low in (i for i in range(len(words)) if not i >> number & 1):
            high = low | 1 << number
            other = gpu_ops.exchange(ops.where(is_low, words[high], words[low]), 1 << bit)
            words[low] = ops.where(is_low, words[low], other)
            words[high] = ops.where(is_low, other, words[high])
    return words
