"""The search's `Model` of a CPU."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from attnc.backends.cpu.stages import CpuBackend
from attnc.backends.pipeline import Lowering
from attnc.backends.targets.cpu import Cpu
from attnc.compiler import cpu_backward, cpu_forward
from attnc.compiler.cpu_units import unit_for, unit_of
from attnc.compiler.model import Attempt, Candidate, is_complete, notes_on_sizes
from attnc.errors import ScheduleError
from attnc.op.attention_op import AttentionOp
from attnc.op.schedule import Schedule, Tiling

MEMORY = "scratch per thread"


def backend(target: Cpu) -> CpuBackend:
    return CpuBackend()


def capacity_bytes(target: Cpu) -> float:
    return math.inf


def suited(op: AttentionOp, target: Cpu) -> Cpu:
    """On AVX-512, 6 rows by 4 vectors load less than 8 by 2, and gained 4 to 12% at head_dim 512.

    At 64 they gained half as much, and lost more than that at the edge of a short sequence.
    """
    is_wide = min(op.head_dim, op.value_dim) >= 256 and op.regime == "many"
    has_room = target.registers >= 32 and target.block_vectors == 2
    return target.with_block(4) if is_wide and has_room and not unit_for(op, target) else target


def ranked(op: AttentionOp, schedule: Schedule, target: Cpu) -> list[Candidate]:
    if schedule.subgroups not in (None, 1, (1, 1, 1)):
        raise ScheduleError(
            f"subgroups={schedule.subgroups} means nothing on a CPU; leave it as None."
        )
    cost = cpu_backward.cost if op.backward else cpu_forward.cost
    tilings = _tilings(op, schedule, target)
    found = (
        Candidate(x, cost(op, x, target), _least_bytes(op, x), tactics=unit_of(x.tallest, target))
        for x in tilings
    )
    return sorted(found, key=lambda x: x.cost)


def _tilings(op: AttentionOp, schedule: Schedule, target: Cpu) -> list[Tiling]:
    if op.backward:
        return cpu_backward.tilings(op, schedule, target)
    if is_complete(schedule):
        for fields in (("query_tile", "key_splits"), ("key_splits",), ("query_tile",)):
            own = cpu_forward.tilings(op, replace(schedule, **dict.fromkeys(fields)), target)
            if same := [tiling for tiling in own if tiling.schedule == schedule]:
                return same
    return list(cpu_forward.tilings(op, schedule, target))


def _least_bytes(op: AttentionOp, tiling: Tiling) -> int:
    """Q, the scores and the result are live together."""
    rows, keys, dims, columns = tiling.sizes
    if tiling.factor_type:
        return op.sum_type.size_bytes * rows * (keys + columns) + 2 * (rows + keys) * dims
    q = dims if tiling.rows_across_lanes or dims >= op.head_dim else 0
    staged = keys * dims if tiling.rows_across_lanes and op.k.dtype is not op.sum_type else 0
    return op.sum_type.size_bytes * (rows * (q + keys + columns) + staged)


def is_too_large(candidate: Candidate, miss: Attempt, limit_bytes: int) -> bool:
    """If it is the miss with some tiles larger, it needs no less memory."""
    a, b = candidate.tiling, miss.candidate.tiling
    alike = (a.rows_across_lanes, a.head_tile) == (b.rows_across_lanes, b.head_tile)
    alike &= a.tallest.factor_type is b.tallest.factor_type
    larger = all(x >= y for x, y in zip(a.sizes, b.sizes, strict=True))
    return alike and larger and a.stage_values >= b.stage_values


def obstacle(candidate: Candidate, limit_bytes: int) -> str:
    return "The memory limit"


def instruction(lowering: Lowering) -> str | None:
    return lowering.tactics.name if lowering.tactics else None


def notes(op: AttentionOp, schedule: Schedule, chosen: Attempt) -> Iterator[str]:
    tiling = chosen.candidate.tiling
    if not tiling.fused:
        yield "Three kernels pass all the scores through main memory."
    if (unit := chosen.candidate.tactics) and (dtype := tiling.tallest.factor_type):
        name = f"AMX's {unit.name}" if unit.has_tiles else unit.name
        parts = f", each in two parts of {unit.types[0]}" * (unit.pieces(dtype) > 1)
        which = f" of more than {tiling.taller[0]} rows" if tiling.taller else ""
        yield f"Products{which} use {name} on {dtype}{parts}, and sum in f32."
    if tiling.rows_across_lanes:
        yield "Rows lie across the lanes, so the softmax never adds one lane to another."
    else:
        yield "With few rows, vectors lie along K and V as they are stored, and stream past once."
    if tiling.row_step:
        yield f"Tiles of rows shrink in steps of {tiling.row_step} to share the work out evenly."
    yield from notes_on_sizes(op, schedule, tiling)


def more_sizes(op: AttentionOp, target: Cpu, largest: dict[str, int]) -> dict[str, set[int]]:
    if op.regime == "many":
        return {x: {largest[x] * 4 // 3, largest[x] * 2} for x in ("query_tile", "key_tile")}
    return {"query_tile": {2 * largest["query_tile"]}} if op.regime == "few" else {}
