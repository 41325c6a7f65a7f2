"""Whole vectors of 4-bit numbers, in fewer instructions than their definition takes."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Protocol

from attnc.backends.access import indices_of, source_load, steadiness, stored_along
from attnc.backends.cpu.lower.permute import joined
from attnc.backends.cpu.lower.positions import At, Place
from attnc.ir import lane_ops, ops
from attnc.ir.builder import current
from attnc.ir.dtypes import F32, I32
from attnc.ir.lane_ops import shuffle
from attnc.ir.nodes import Axis, Op, Value, lane_axes

_PER_WORD, _NUMBERS = 8, 16


class Reader(Protocol):
    def at(self, tile: Value, place: Place) -> Value: ...

    def words(self, load: Op, place: Place, axis: Axis, count: int) -> Value: ...


def quickly(reader: Reader, tile: Value, place: Place, features: Collection[str]) -> Value | None:
    """A `nibble`, or all the steps that decode one. None if its lanes do not suit."""
    steps, nibble = list[Op](), tile
    while nibble.op and nibble.kind in ("sub", "mul", "cast"):
        steps, nibble = [nibble.op, *steps], nibble.operands[0]
    load = source_load(nibble) if nibble.kind == "nibble" else None
    axis, sharing = stored_along(load) if load else (None, 1)
    if not (load and axis and sharing == 2 and place[axis].count is None):
        return None
    at = place[axis]

    def lowest(start: int, lanes: int) -> Value:
        """Each lane's number, in its lowest bits. Others lie above it."""
        words = reader.words(load, {**place, axis: At(at.index + start)}, axis, lanes // _PER_WORD)
        if lanes == _NUMBERS and "avx512vbmi" in features:
            return lane_ops.nibbles_of(words)
        spread = shuffle(words, words, [lane // _PER_WORD for lane in range(lanes)])
        return spread >> (ops.iota(lane_axes(lanes)[0], I32) & _PER_WORD - 1) * 4

    if not steps:
        return lowest(0, at.width) & 15 if at.width >= _PER_WORD else None
    steady = math.gcd(at.width, *(_steadiness(step.operands[1], axis) for step in steps[1:]))
    if (
        "avx512f" not in features
        or tile.dtype is not F32
        or steps[-1].name != "mul"
        or steady < _NUMBERS
    ):
        return None

    def looked_up(start: int) -> Value:
        """In a register that holds what all sixteen numbers stand for."""
        run = {**place, axis: At(at.index + (start - start % steady), _NUMBERS)}
        table = ops.iota(lane_axes(_NUMBERS)[0], I32).to(F32)
        for step in steps[1:]:
            table = current().apply(step.name, table, reader.at(step.operands[1], run))
        return lane_ops.look_up(table, lowest(start, _NUMBERS))

    return joined([looked_up(start) for start in range(0, at.width, _NUMBERS)])


def _steadiness(tile: Value, axis: Axis) -> int:
    """Zero if it does not vary along `axis` at all."""
    load = source_load(tile)
    return math.gcd(*(steadiness(x) for x in indices_of(load) if axis in x.axes)) if load else 1
