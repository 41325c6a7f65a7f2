"""Move values across lanes: transpose a square of vectors, or fold vectors into their sums."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from attnc.ir.lane_ops import shuffle
from attnc.ir.nodes import Value


def _unzips(lanes: int) -> Iterator[tuple[list[int], list[int]]]:
    """The even and the odd picks of each stage of a transpose.

    The first stages stay inside groups of four lanes, which is one cheap instruction on every
    processor; the later ones move whole groups.
    """
    group = min(lanes, 4)
    stages = [(1, group)] * (group.bit_length() - 1)
    stages += [(group, lanes)] * ((lanes // group).bit_length() - 1)
    for unit, reach in stages:
        even = [
            source + base + first + lane
            for base in range(0, lanes, reach)
            for source in (0, lanes)
            for first in range(0, reach, 2 * unit)
            for lane in range(unit)
        ]
        yield even, [pick + unit for pick in even]


def transpose(rows: Sequence[Value]) -> list[Value]:
    """As many vectors as each has lanes."""
    vectors = list(rows)
    for halves in _unzips(len(vectors)):
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        vectors = [shuffle(a, b, picks) for picks in halves for a, b in pairs]
    return vectors


def sum_each(vectors: Sequence[Value], group: int) -> list[Value]:
    """The sum of each vector's lanes, packed `group` sums to a result."""
    lanes = vectors[0].lanes
    sums = [*vectors, *[vectors[-1]] * (-len(vectors) % lanes)]
    for even, odd in _unzips(lanes):
        pairs = zip(sums[::2], sums[1::2], strict=True)
        sums = [shuffle(a, b, even) + shuffle(a, b, odd) for a, b in pairs]
    starts = (divmod(first, lanes) for first in range(0, len(vectors), group))
    return [shuffle(sums[i], sums[i], range(lane, lane + group)) for i, lane in starts]


def joined(vectors: Sequence[Value]) -> Value:
    """A power of two of them, end to end."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [shuffle(a, b, range(2 * a.lanes)) for a, b in pairs]
    return vectors[0]


def fold_lanes(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    while (half := vector.lanes // 2) > 0:
        low, high = range(half), range(half, 2 * half)
        vector = combine(shuffle(vector, vector, low), shuffle(vector, vector, high))
    return vector
