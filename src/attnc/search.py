"""Choose a CPU schedule: rank the candidates by a cost model, and take the first that fits.

Whether one fits is decided by planning it, never by a formula. Nothing here depends on a batch
size or a thread count, so neither can change a result's bits.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from attnc.algorithm.forward import forward
from attnc.errors import ScheduleError, UnsupportedError
from attnc.lower.listing import buffer_table
from attnc.op.attention_op import FEW_ROWS, GROUP, PAGE, SLOT, AttentionOp
from attnc.op.schedule import Schedule, Tiling
from attnc.pipeline import Lowering
from attnc.targets.cpu import Cpu

_MOST_SPLITS = 64
_SHORTEST_SPLIT = 2048
_STREAMED_TILE_BYTES = 16 << 10
_TYPICAL_VISIBLE_KEYS = 256


class Choice(NamedTuple):
    tiling: Tiling
    lowering: Lowering
    notes: list[str]


def search(op: AttentionOp, schedule: Schedule, target: Cpu, limit_bytes: int) -> Choice:
    if schedule.fused is False:
        raise UnsupportedError("attnc compiles only fused attention; leave `fused` as None.")
    if schedule.subgroups not in (None, 1, (1, 1, 1)):
        raise ScheduleError(
            f"subgroups={schedule.subgroups} means nothing on a CPU; leave it as None."
        )
    ranked = _ranked(op, schedule, target)
    found = _first_that_fits(op, ranked, target, limit_bytes)
    if found is None:
        raise _cannot_fit(op, schedule, ranked, target, limit_bytes)
    tiling, lowering = found
    notes = list(_notes(op, schedule, tiling))
    if tiling is not ranked[0]:
        notes.append(f"The memory limit ruled out the first choice, {_tiles(ranked[0])}.")
    return Choice(tiling, lowering, notes)


def ranking(op: AttentionOp, schedule: Schedule, target: Cpu) -> dict[tuple[int, ...], float]:
    """The candidates' tile sizes and estimated costs, in the order that `search` tries them."""
    costs: dict[tuple[int, ...], float] = {}
    for tiling in _ranked(op, schedule, target):
        costs.setdefault(_sizes(tiling), _cost(op, tiling, target))
    return costs


def _first_that_fits(
    op: AttentionOp, tilings: list[Tiling], target: Cpu, limit_bytes: int
) -> tuple[Tiling, Lowering] | None:
    too_large: list[Tiling] = []
    for tiling in tilings:
        if _least_bytes(op, tiling) > limit_bytes or any(_covers(tiling, x) for x in too_large):
            continue
        lowering = Lowering(forward(op, tiling), target)
        if lowering.arena_bytes <= limit_bytes:
            return tiling, lowering
        too_large.append(tiling)
    return None


def _sizes(tiling: Tiling) -> tuple[int, int, int, int]:
    return tiling.query_tile, tiling.key_tile, tiling.head_tile, tiling.value_tile


def _covers(a: Tiling, b: Tiling) -> bool:
    """Whether `a` is `b` with some tiles larger, and so needs no less memory."""
    alike = (a.rows_across_lanes, a.head_tile) == (b.rows_across_lanes, b.head_tile)
    larger = all(x >= y for x, y in zip(_sizes(a), _sizes(b), strict=True))
    return alike and larger and a.stage_values >= b.stage_values


def _least_bytes(op: AttentionOp, tiling: Tiling) -> int:
    """Q, the scores and the result are live together. This only saves planning hopeless cases."""
    rows, keys, dims, columns = _sizes(tiling)
    q = dims if tiling.rows_across_lanes or dims >= op.head_dim else 0
    staged = keys * dims if tiling.rows_across_lanes and op.k.dtype is not op.sum_type else 0
    return op.sum_type.size_bytes * (rows * (q + keys + columns) + staged)


def _ranked(op: AttentionOp, schedule: Schedule, target: Cpu) -> list[Tiling]:
    return sorted(_candidates(op, schedule, target), key=lambda tiling: _cost(op, tiling, target))


def _halvings(size: int) -> list[int]:
    """`size`, then the powers of two below it."""
    size = max(size, 1)
    return [size, *(1 << n for n in range((size - 1).bit_length() - 1, -1, -1))]


def _candidates(op: AttentionOp, schedule: Schedule, target: Cpu) -> Iterator[Tiling]:
    def given_or(given: int | None, free: list[int]) -> list[int]:
        return free if given is None else [given]

    def pieces(given: int | None, size: int) -> list[int]:
        free = [x for x in _halvings(size) if x >= min(size, 8)]
        return given_or(given and min(given, max(size, 1)), free)

    panel, lanes = target.panel(op.sum_type), target.lanes(op.sum_type)
    many = op.regime == "many"
    if many:
        rows = sorted(
            {*(panel * -(-n // panel) for n in (192, 128, 96, 64, 48, 32)), *_halvings(panel)}
        )
        keys = [target.block_rows * n for n in (16, 12, 8, 4, 2, 1)] + [1]
    else:
        rows = _halvings(op.static_sizes.get(GROUP, 1) if op.regime == "one" else FEW_ROWS)
        keys = [1024, 512, 256, 128, 64, 32, 16, 8, 1]
    splits = schedule.key_splits or (1 if many else _MOST_SPLITS)
    for row, key, head, value in itertools.product(
        given_or(schedule.query_tile, rows),
        given_or(schedule.key_tile, keys),
        pieces(schedule.head_tile, op.head_dim),
        pieces(schedule.value_tile, op.value_dim),
    ):
        across = row > FEW_ROWS or (many and row >= lanes)
        shrinks = across and splits == 1 and schedule.query_tile is None and row > panel
        tiling = Tiling(row, key, head, value, splits, rows_across_lanes=across)
        tiling = replace(
            tiling,
            shortest_split=1 if schedule.key_splits else _SHORTEST_SPLIT,
            row_step=panel if shrinks else None,
        )
        if across:
            # V is read by columns, and at many strides a column falls into a few sets of L1.
            yield replace(tiling, stage_values=True, stage_keys=PAGE in op.indirect)
        yield tiling


def _cost(op: AttentionOp, tiling: Tiling, target: Cpu) -> float:
    """Roughly the time per score, in units of one multiply-add."""
    rows, keys, dims, columns = _sizes(tiling)
    head_dim, value_dim = max(op.head_dim, 1), max(op.value_dim, 1)
    repeats = math.ceil(value_dim / columns)
    per_key = repeats * head_dim + value_dim
    time = per_key + 16.0 * repeats  # two products, and the softmax
    time += 6 * repeats * head_dim / dims + 6 * value_dim / keys  # the ends of register blocks
    time += 400 * repeats * target.lanes(op.sum_type) / (rows * keys)  # the start of a tile
    if dims < head_dim:
        time += 16 * repeats * head_dim / keys  # Q is loaded again
    if not tiling.rows_across_lanes:
        time += 16 * per_key / rows
        return time * (1 + 0.1 * _streaming_cost(op, tiling)) * (2 if op.regime == "many" else 1)
    time += 6 * per_key / rows  # K and V come from further away, once for each tile of rows
    time *= max(1, target.panel(op.sum_type) / rows) * (1 if tiling.stage_values else 1.05)
    if op.hides_keys:  # a tile works on every key that any of its rows sees
        time *= 1 + rows / max(op.static_sizes.get(GROUP, 1), 1) / 2 / _TYPICAL_VISIBLE_KEYS
    in_use = (
        rows * (dims + keys + columns) + 2 * keys * max(dims, columns)
    ) * op.sum_type.size_bytes
    return time * (1 + 0.005 * in_use / target.cache_bytes)


def _streaming_cost(op: AttentionOp, tiling: Tiling) -> float:
    """Memory is read fastest in long runs, and a tile should wait in L1 for its turn."""
    cost = 0.0
    for operand, columns in ((op.k, op.head_dim), (op.v, op.value_dim)):
        run_bytes = tiling.key_tile * operand.dtype.size_bytes
        if operand.unit_dim is not None and set(operand.dims[operand.unit_dim]) & {
            *op.roles.key,
            SLOT,
        }:
            cost += 4096 / run_bytes  # stored with the keys adjacent
        else:
            cost += math.log2(max(1, run_bytes * columns / _STREAMED_TILE_BYTES))
    return cost


def _tiles(tiling: Tiling) -> str:
    return str(Schedule(*_sizes(tiling)))


def _notes(op: AttentionOp, schedule: Schedule, tiling: Tiling) -> Iterator[str]:
    if tiling.rows_across_lanes:
        yield "Rows lie across the lanes, so the softmax never adds one lane to another."
    else:
        yield "With few rows, vectors lie along K and V as they are stored, and stream past once."
    if tiling.row_step:
        yield f"Tiles of rows shrink in steps of {tiling.row_step} to share the work out evenly."
    if tiling.shortest_split > 1 and tiling.key_splits > 1:
        yield f"Keys are split into parts of at least {tiling.shortest_split:,}."
    for name, size in (("head_tile", op.head_dim), ("value_tile", op.value_dim)):
        if (getattr(schedule, name) or 0) > max(size, 1):
            yield f"{name}={getattr(schedule, name)} is more than the whole axis, which has {size}."


def _cannot_fit(
    op: AttentionOp, schedule: Schedule, ranked: list[Tiling], target: Cpu, limit_bytes: int
) -> ScheduleError:
    smallest = min(ranked, key=lambda tiling: (_least_bytes(op, tiling), tiling.stage_values))
    lowering = Lowering(forward(op, smallest), target)
    largest = buffer_table(lowering.tile, lowering.plans)[:4]
    lines = [
        f"{schedule if str(schedule) else 'Even the smallest schedule'} needs "
        f"{lowering.arena_bytes:,} bytes of scratch per thread; the limit is {limit_bytes:,}.",
        "  " + "   ".join(f"{buffer['name']} {buffer['size_bytes']:,}" for buffer in largest),
    ]
    whole = (schedule.head_tile or op.head_dim, schedule.value_tile or op.value_dim)
    asked = (schedule.query_tile, schedule.key_tile, *whole)

    def distance(tiling: Tiling) -> float:
        return sum(abs(math.log(x / y)) for x, y in zip(_sizes(tiling), asked, strict=True) if y)

    free = sorted(_ranked(op, Schedule(key_splits=schedule.key_splits), target), key=distance)
    nearest = _first_that_fits(op, free, target, limit_bytes) if str(schedule) else None
    remedy = f"The nearest schedule that fits is {_tiles(nearest[0])}." if nearest else ""
    return ScheduleError("\n".join([*lines, remedy or "Raise memory_limit."]))
