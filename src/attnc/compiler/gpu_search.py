"""Choose a GPU schedule: the cheapest candidate that fits both shared memory and registers.

Each is planned, and then assembled. One that fails lowers the estimate that the next may have.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from attnc.algorithm.programs import program_of
from attnc.backends.gpu.pipeline import GpuLowering
from attnc.backends.targets.gpu import Gpu
from attnc.compiler import gpu_model as gpu_candidates
from attnc.compiler.choice import Choice
from attnc.compiler.gpu_costs import Candidate
from attnc.errors import ScheduleError, UnsupportedError
from attnc.ir.dtypes import F64
from attnc.op.attention_op import AttentionOp
from attnc.op.schedule import Schedule, Tiling

_MOST_ASSEMBLED = 8
_HOPELESS = 4  # times the registers that a thread has, or the shared memory


def search(op: AttentionOp, schedule: Schedule, target: Gpu, limit_bytes: int) -> Choice:
    if op.sum_type is F64:
        raise UnsupportedError(f"{target.name} has no f64 attention; use f32, or a CPU.")
    ranked = gpu_candidates.ranked(op, schedule, target)
    found = _first_that_fits(op, ranked, target, limit_bytes)
    if found is None:
        raise _cannot_fit(op, schedule, ranked, target, limit_bytes)
    candidate, lowering = found
    notes = list(_notes(op, schedule, candidate, lowering))
    if candidate.tiling != ranked[0].tiling:
        limit = "Shared memory" if ranked[0].shared_bytes > limit_bytes else "The chip's resources"
        notes.append(f"{limit} ruled out the first choice, {_tiles(ranked[0].tiling)}.")
    return Choice(candidate.tiling, lowering, notes)


def ranking(op: AttentionOp, schedule: Schedule, target: Gpu) -> dict[tuple[int, ...], float]:
    """The tile sizes that are likely to fit the chip, and their costs, in the order tried."""
    ranked = gpu_candidates.ranked(op, schedule, target)
    likely = [x for x in ranked if x.shared_bytes <= target.memory_limit_bytes]
    costs: dict[tuple[int, ...], float] = {}
    for candidate in likely or ranked:
        costs.setdefault(candidate.tiling.sizes, candidate.cost)
    return costs


def _lowering(op: AttentionOp, candidate: Candidate, target: Gpu) -> GpuLowering:
    tiling = candidate.tiling
    assert tiling.subgroups is not None
    return GpuLowering(program_of(op, tiling), target, tiling.subgroups, candidate.tactics)


def _is_buildable(candidate: Candidate) -> bool:
    """A thread's tiles are unrolled, so a far too large one would take minutes to refuse."""
    return candidate.registers <= _HOPELESS * candidate.most_registers


def _first_that_fits(
    op: AttentionOp, ranked: Sequence[Candidate], target: Gpu, limit_bytes: int
) -> tuple[Candidate, GpuLowering] | None:
    """If all that fit in shared memory spill, the one that spills least."""
    buildable = [x for x in ranked if _is_buildable(x) and x.shared_bytes <= 2 * limit_bytes]
    smallest = min(buildable, key=lambda x: x.shared_bytes, default=None)
    most_bytes, least_slack = float(limit_bytes), -math.inf
    spilling: list[tuple[Candidate, GpuLowering]] = []
    for candidate in buildable:
        slack = candidate.most_registers - candidate.registers
        if candidate.shared_bytes > most_bytes or slack < least_slack:
            continue
        lowering = _lowering(op, candidate, target)
        if lowering.arena_bytes > limit_bytes:
            most_bytes = candidate.shared_bytes * limit_bytes / lowering.arena_bytes
        elif not lowering.spills:
            return candidate, lowering
        else:
            spilling.append((candidate, lowering))
            least_slack = slack + min(lowering.spills, 32) + 8 * len(spilling)
            if len(spilling) == _MOST_ASSEMBLED or slack < 0:  # then the rest look worse still
                break
    if spilling:
        return min(spilling, key=lambda pair: pair[1].spills or 0)
    if smallest and (lowering := _lowering(op, smallest, target)).arena_bytes <= limit_bytes:
        return smallest, lowering
    return None


def _tiles(tiling: Tiling) -> str:
    return str(Schedule(*tiling.sizes, subgroups=tiling.subgroups))


def _notes(
    op: AttentionOp, schedule: Schedule, candidate: Candidate, lowering: GpuLowering
) -> Iterator[str]:
    tiling, tactics, target = candidate.tiling, candidate.tactics, lowering.target
    if tactics.matrix_type and target.matrix:
        yield f"Products use {target.matrix.name} on {tactics.matrix_type}, and sum in f32."
    else:
        yield "Products use plain multiply-adds in f32."
    if not tiling.fused:
        yield "Three kernels pass all the scores through global memory."
    elif (across := math.prod(lowering.subgroups[1:])) > 1:
        yield (
            f"{across} subgroups share each row: they divide the keys for the scores, pass the "
            "weights through shared memory, and divide value_dim for the result."
        )
    elif tactics.matrix_type:
        yield "The weights go from one product to the next in registers."
    if target.unrolls and not tactics.prefetches:
        yield "K and V are not prefetched, to save registers and shared memory."
    if tiling.shortest_split > 1 and tiling.key_splits > 1:
        yield f"Keys are split into parts of at least {tiling.shortest_split:,}."
    for name, size in (("head_tile", op.head_dim), ("value_tile", op.value_dim)):
        if (getattr(schedule, name) or 0) > max(size, 1):
            yield f"{name}={getattr(schedule, name)} is more than the whole axis, which has {size}."
    if target.is_software:
        yield 'The adapter is a software one. It runs on the CPU, where target "host" is faster.'
    if lowering.spills:
        yield f"Each thread spills {lowering.spills} registers. Smaller tiles would avoid that."
    if lowering.spills is None and target.vendor == "nvidia":
        yield (
            "No ptxas of CUDA 12 or later was found, so registers are estimated. "
            "nvidia-cuda-nvcc on PyPI has one."
        )
    if scalars := max((x.scalar_spills or 0 for x in lowering.usage), default=0):
        yield f"{scalars} scalar registers are kept in lanes of vector registers, not in memory."


def _cannot_fit(
    op: AttentionOp, schedule: Schedule, ranked: Sequence[Candidate], target: Gpu, limit_bytes: int
) -> ScheduleError:
    asked = str(schedule) or "Even the smallest schedule"
    buildable = [x for x in ranked if _is_buildable(x)]
    if buildable:
        lowering = _lowering(op, min(buildable, key=lambda x: x.shared_bytes), target)
        owner = f"{target.name} has" if limit_bytes == target.memory_limit_bytes else "the limit is"
        largest = sorted(lowering.buffers, key=lambda x: -x["size_bytes"])[:4]
        lines = [
            f"{asked} needs {lowering.arena_bytes:,} bytes of shared memory; "
            f"{owner} {limit_bytes:,}.",
            "  " + "   ".join(f"{x['name']} {x['size_bytes']:,}" for x in largest),
        ]
    else:
        least = min(ranked, key=lambda x: x.registers / x.most_registers)
        lines = [
            f"{asked} needs about {least.registers:,} registers per thread and "
            f"{least.shared_bytes:,} bytes of shared memory; {target.name} has "
            f"{least.most_registers:,} and {limit_bytes:,}."
        ]
    whole = (schedule.head_tile or op.head_dim, schedule.value_tile or op.value_dim)
    wanted = (schedule.query_tile, schedule.key_tile, *whole)

    def distance(candidate: Candidate) -> float:
        pairs = zip(candidate.tiling.sizes, wanted, strict=True)
        return sum(abs(math.log(x / y)) for x, y in pairs if y)

    free = Schedule(key_splits=schedule.key_splits, fused=schedule.fused)
    likely = [x for x in gpu_candidates.ranked(op, free, target) if x.registers <= x.most_registers]
    nearest = _first_that_fits(op, sorted(likely, key=distance), target, limit_bytes)
    remedy = f"The nearest schedule that fits is {_tiles(nearest[0].tiling)}." if nearest else ""
    return ScheduleError("\n".join([*lines, remedy or "Raise memory_limit."]))
