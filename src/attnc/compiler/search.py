"""Choose a CPU schedule: rank the candidates by a cost model, and take the first that fits.

Whether one fits is decided by planning it, never by a formula. A GPU has a search of its own.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import astuple, replace

from attnc.algorithm.programs import program_of
from attnc.backends.cpu.lower.listing import buffer_table
from attnc.backends.cpu.pipeline import Lowering
from attnc.backends.guards import exclusive
from attnc.backends.targets.cpu import Cpu
from attnc.backends.targets.gpu import Gpu
from attnc.compiler import cpu_backward_model as backward_candidates
from attnc.compiler import cpu_model as candidates
from attnc.compiler.choice import Choice
from attnc.errors import ScheduleError
from attnc.op.attention_op import AttentionOp
from attnc.op.schedule import Schedule, Tiling


@exclusive
def search(op: AttentionOp, schedule: Schedule, target: Cpu | Gpu, limit_bytes: int) -> Choice:
    if isinstance(target, Gpu):
        from attnc.compiler import gpu_search

        return gpu_search.search(op, _with_own_splits(op, schedule, target), target, limit_bytes)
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


@exclusive
def ranking(op: AttentionOp, schedule: Schedule, target: Cpu | Gpu) -> dict[tuple[int, ...], float]:
    """The candidates' tile sizes and estimated costs, in the order that `search` tries them."""
    if isinstance(target, Gpu):
        from attnc.compiler import gpu_search

        return gpu_search.ranking(op, schedule, target)
    costs: dict[tuple[int, ...], float] = {}
    cost = backward_candidates.cost if op.backward else candidates.cost
    for tiling in _ranked(op, schedule, target):
        costs.setdefault(tiling.sizes, cost(op, tiling, target))
    return costs


def _is_complete(schedule: Schedule) -> bool:
    """Such a schedule, as reports and tuning give, stands for the kernel that it came from.

    That matters because the compiler's own tiles of rows and parts of keys adapt to the lengths.
    """
    return None not in (*astuple(schedule)[:5], schedule.fused)


def _with_own_splits(op: AttentionOp, schedule: Schedule, target: Gpu) -> Schedule:
    from attnc.compiler import gpu_model as gpu_candidates

    opened = replace(schedule, key_splits=None)
    own = gpu_candidates.ranked(op, opened, target) if _is_complete(schedule) else []
    return opened if own and own[0].tiling.key_splits == schedule.key_splits else schedule


def _ranked(op: AttentionOp, schedule: Schedule, target: Cpu) -> list[Tiling]:
    if op.backward:
        return backward_candidates.ranked(op, schedule, target)

    def ranked(wanted: Schedule) -> list[Tiling]:
        fused = schedule.fused is not False
        return [replace(tiling, fused=fused) for tiling in candidates.ranked(op, wanted, target)]

    if _is_complete(schedule):
        for fields in (("query_tile", "key_splits"), ("key_splits",), ("query_tile",)):
            opened = replace(schedule, **dict.fromkeys(fields))
            if same := [tiling for tiling in ranked(opened) if tiling.schedule == schedule]:
                return same
    return ranked(schedule)


def _first_that_fits(
    op: AttentionOp, tilings: list[Tiling], target: Cpu, limit_bytes: int
) -> tuple[Tiling, Lowering] | None:
    too_large: list[Tiling] = []
    for tiling in tilings:
        if _least_bytes(op, tiling) > limit_bytes or any(_covers(tiling, x) for x in too_large):
            continue
        lowering = Lowering(program_of(op, tiling), target)
        if lowering.arena_bytes <= limit_bytes:
            return tiling, lowering
        too_large.append(tiling)
    return None


def _covers(a: Tiling, b: Tiling) -> bool:
    """Whether `a` is `b` with some tiles larger, and so needs no less memory."""
    alike = (a.rows_across_lanes, a.head_tile) == (b.rows_across_lanes, b.head_tile)
    larger = all(x >= y for x, y in zip(a.sizes, b.sizes, strict=True))
    return alike and larger and a.stage_values >= b.stage_values


def _least_bytes(op: AttentionOp, tiling: Tiling) -> int:
    """Q, the scores and the result are live together. This only saves planning hopeless cases."""
    rows, keys, dims, columns = tiling.sizes
    q = dims if tiling.rows_across_lanes or dims >= op.head_dim else 0
    staged = keys * dims if tiling.rows_across_lanes and op.k.dtype is not op.sum_type else 0
    return op.sum_type.size_bytes * (rows * (q + keys + columns) + staged)


def _tiles(tiling: Tiling) -> str:
    return str(Schedule(*tiling.sizes))


def _notes(op: AttentionOp, schedule: Schedule, tiling: Tiling) -> Iterator[str]:
    if not tiling.fused:
        yield "Three kernels pass all the scores through main memory."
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
    lowering = Lowering(program_of(op, smallest), target)
    largest = buffer_table(lowering.tile, lowering.plans)[:4]
    lines = [
        f"{schedule if str(schedule) else 'Even the smallest schedule'} needs "
        f"{lowering.arena_bytes:,} bytes of scratch per thread; the limit is {limit_bytes:,}.",
        "  " + "   ".join(f"{buffer['name']} {buffer['size_bytes']:,}" for buffer in largest),
    ]
    whole = (schedule.head_tile or op.head_dim, schedule.value_tile or op.value_dim)
    asked = (schedule.query_tile, schedule.key_tile, *whole)

    def distance(tiling: Tiling) -> float:
        return sum(abs(math.log(x / y)) for x, y in zip(tiling.sizes, asked, strict=True) if y)

    free = sorted(
        _ranked(op, Schedule(key_splits=schedule.key_splits, fused=schedule.fused), target),
        key=distance,
    )
    nearest = _first_that_fits(op, free, target, limit_bytes) if str(schedule) else None
    remedy = f"The nearest schedule that fits is {_tiles(nearest[0])}." if nearest else ""
    return ScheduleError("\n".join([*lines, remedy or "Raise memory_limit."]))
