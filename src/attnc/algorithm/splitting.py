"""Into how many parts a card cuts the keys: enough to fill it, in a few waves that are full.

A wave is as many workgroups as the card holds at once. The constants are not yet measured.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from attnc.algorithm.addressing import Problem
from attnc.ir import ops
from attnc.ir.dtypes import BOOL
from attnc.ir.nodes import Value
from attnc.op.attention_op import KV_TOKEN
from attnc.op.schedule import Tiling

_BUSY_SHARE = 31 / 32  # of the units; fewer workgroups than that never fill a card
_FULL_SHARE = 0.8  # of the places in all the waves of a launch
# The fewest of these that come out full are taken. Sequences of different lengths get the last,
# as the short ones leave most of their parts empty. Each is a power of two.
_WAVES = (1, 2, 4, 8)
_MOST_UNSPLIT_KEYS = 1024  # sweeping them takes about as long as a second launch


class Splitting(NamedTuple):
    """`is_wanted` takes no division by a run-time number, so an unsplit launch need do none."""

    is_wanted: Value
    most_parts: Value  # if it is

    @property
    def parts(self) -> Value:
        return ops.where(self.is_wanted, self.most_parts, 1)


class Part(NamedTuple):
    first: Value
    last: Value
    out_of: Value  # how many parts there are; an item past them has no work


def splitting(problem: Problem, tiling: Tiling, tiles: Value) -> Splitting:
    """For a launch that has `tiles` items if keys stay whole."""
    if tiling.key_splits == 1:
        return Splitting(ops.const(False, BOOL), ops.const(1))
    keys = problem.most_keys
    most = ops.clamp(_parts_of(ops.ceil_div(keys, tiling.key_tile), tiling), 1, tiling.key_splits)
    if not tiling.fills_card:
        return Splitting(most > 1, most)
    is_short, parts = _to_fill(problem, tiling, tiles)
    return Splitting(is_short & (keys > _MOST_UNSPLIT_KEYS), ops.clamp(parts, 1, most))


def _to_fill(problem: Problem, tiling: Tiling, tiles: Value) -> tuple[Value, Value]:
    """Whether the tiles leave the card short of work, and how many parts would mend that."""
    op, card = problem.op, tiling.card
    assert card is not None
    wave, busy = card.units * card.resident, math.ceil(card.units * _BUSY_SHARE)
    parts = finest = ops.const(_WAVES[-1] * wave) // tiles
    for waves in reversed(_WAVES[:-1]):
        fewer = finest // (_WAVES[-1] // waves)
        is_full = fewer * tiles >= max(busy, math.ceil(waves * wave * _FULL_SHARE))
        parts = ops.where(is_full, fewer, parts)
    if op.regime == "many":  # one workgroup keeps a unit's arithmetic busy
        return tiles < busy, parts
    # Decoding waits for memory, so it takes every place on every unit.
    is_short = (tiles < busy) | (tiles < ops.ceil_div(tiles, wave) * int(wave * _FULL_SHARE))
    has_lengths = ops.present(problem.tensors["kv_lengths"]) | (KV_TOKEN in op.indirect)
    is_ragged = has_lengths & (problem.count(op.names.batch) > 1)
    return is_short | is_ragged & (tiles * 2 <= _WAVES[-1] * wave), ops.where(
        is_ragged, finest, parts
    )


def part_of(first: Value, last: Value, number: Value, most_parts: Value, tiling: Tiling) -> Part:
    """Of the keys from `first` up to `last`. Parts differ by one tile at most."""
    step = tiling.key_tile
    origin = ops.minimum(first, last) // step
    tiles = ops.where(first < last, ops.ceil_div(last, step) - origin, 0)
    count = ops.clamp(_parts_of(tiles, tiling), 1, most_parts)
    each = tiles // count
    extra = tiles - each * count
    start, stop = ((origin + n * each + ops.minimum(n, extra)) * step for n in (number, number + 1))
    return Part(ops.maximum(first, start), ops.minimum(last, stop), count)


def _parts_of(key_tiles: Value, tiling: Tiling) -> Value:
    """The most that are not too short."""
    return key_tiles // -(-tiling.shortest_split // tiling.key_tile)
