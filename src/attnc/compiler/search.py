"""Choose a schedule: rank the candidates by the target's model, and take the first that fits.

The planner says what fits in fast memory, and the assembler what fits in registers; never a
formula. A candidate that fails lowers the estimates that later ones may have.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from attnc.algorithm.programs import program_of
from attnc.backends.guards import exclusive
from attnc.backends.pipeline import Lowering
from attnc.backends.targets import Target
from attnc.backends.targets.cpu import Cpu
from attnc.compiler import cpu_model
from attnc.compiler.model import Attempt, Candidate, Model
from attnc.errors import ScheduleError
from attnc.op.attention_op import AttentionOp
from attnc.op.schedule import Schedule, Tiling

_MOST_ASSEMBLED = 8
_FEW_SPILLS = 32
# Of the registers that a thread has. Its tiles are unrolled, so more would take minutes to refuse.
_HOPELESS_TIMES = 4


class Choice(NamedTuple):
    tiling: Tiling
    lowering: Lowering
    notes: list[str]


@exclusive
def model_of(target: Target) -> Model:
    if isinstance(target, Cpu):
        return cpu_model
    from attnc.compiler import gpu_model  # a CPU's first call does not wait for it

    return gpu_model


@exclusive
def search(op: AttentionOp, schedule: Schedule, target: Target, limit_bytes: int) -> Choice:
    model = model_of(target)
    target = model.suited(op, target)
    ranked = model.ranked(op, schedule, target)
    found = _first_that_fits(op, ranked, target, limit_bytes)
    if found is None:
        lines = _shortfall(op, schedule, ranked, target, limit_bytes)
        raise ScheduleError("\n".join([*lines, _remedy(op, schedule, target, limit_bytes)]))
    notes, first = list(model.notes(op, schedule, found)), ranked[0]
    if found.candidate.tiling != first.tiling:
        obstacle = model.obstacle(first, limit_bytes)
        notes.append(f"{obstacle} ruled out the first choice, {_tiles(first)}.")
    return Choice(found.candidate.tiling, found.lowering, notes)


def ranking(op: AttentionOp, schedule: Schedule, target: Target) -> dict[tuple[int, ...], float]:
    """The tile sizes that are likely to fit the hardware, and their costs, in the order tried."""
    model = model_of(target)
    ranked = model.ranked(op, schedule, model.suited(op, target))
    costs: dict[tuple[int, ...], float] = {}
    for candidate in [
        x for x in ranked if x.memory_bytes <= model.capacity_bytes(target)
    ] or ranked:
        costs.setdefault(candidate.tiling.sizes, candidate.cost)
    return costs


def _first_that_fits(
    op: AttentionOp, ranked: Sequence[Candidate], target: Target, limit_bytes: int
) -> Attempt | None:
    """If all that fit in memory spill registers, the one that spills least."""
    is_too_large, buildable = model_of(target).is_too_large, list(filter(_is_buildable, ranked))
    too_large, spilling, least_slack = list[Attempt](), list[Attempt](), -math.inf
    for candidate in buildable:
        slack = candidate.most_registers - candidate.registers
        if candidate.memory_bytes > limit_bytes or slack < least_slack:
            continue
        if any(is_too_large(candidate, miss, limit_bytes) for miss in too_large):
            continue
        attempt = _attempt(op, candidate, target)
        if attempt.lowering.arena_bytes > limit_bytes:
            too_large.append(attempt)
        elif not (spills := attempt.lowering.spills):
            return attempt
        else:
            spilling.append(attempt)
            least_slack = slack + min(spills, 32) + 8 * len(spilling)
            if len(spilling) == _MOST_ASSEMBLED or slack < 0:  # then the rest look worse still
                break
    if spilling:
        return min(spilling, key=lambda x: x.lowering.spills or 0)
    if buildable and (smallest := _smallest(buildable)).memory_bytes <= 2 * limit_bytes:
        attempt = _attempt(op, smallest, target)  # its estimate may be too high
        return attempt if attempt.lowering.arena_bytes <= limit_bytes else None
    return None


def _attempt(op: AttentionOp, candidate: Candidate, target: Target) -> Attempt:
    backend, program = model_of(target).backend(target), program_of(op, candidate.tiling)
    lowering = Lowering(backend, program, target, candidate.tactics)
    if candidate.fallback and lowering.arena_bytes <= target.memory_limit_bytes:
        other = Lowering(backend, program, target, candidate.fallback)
        if 0 < (lowering.spills or 0) <= _FEW_SPILLS and not other.spills:
            lowering = other
    return Attempt(candidate, lowering)


def _is_buildable(candidate: Candidate) -> bool:
    return candidate.registers <= _HOPELESS_TIMES * candidate.most_registers


def _smallest(candidates: Sequence[Candidate]) -> Candidate:
    return min(candidates, key=lambda x: (x.memory_bytes, x.tiling.stage_values))


def _tiles(candidate: Candidate) -> str:
    return str(Schedule(*candidate.tiling.sizes, subgroups=candidate.tiling.subgroups))


def _shortfall(
    op: AttentionOp,
    schedule: Schedule,
    ranked: Sequence[Candidate],
    target: Target,
    limit_bytes: int,
) -> list[str]:
    model, asked = model_of(target), str(schedule) or "Even the smallest schedule"
    if not (buildable := list(filter(_is_buildable, ranked))):
        least = min(ranked, key=lambda x: x.registers / x.most_registers)
        return [
            f"{asked} needs about {least.registers:,} registers per thread and "
            f"{least.memory_bytes:,} bytes of {model.MEMORY}; {target.name} has "
            f"{least.most_registers:,} and {limit_bytes:,}."
        ]
    _, lowering = _attempt(op, _smallest(buildable), target)
    owner = f"{target.name} has" if limit_bytes == model.capacity_bytes(target) else "the limit is"
    fullest = max(lowering.buffers, key=lambda x: x.offset_bytes + x.size_bytes).kernel
    buffers = [x for x in lowering.buffers if x.kernel == fullest]  # kernels share the arena
    largest = sorted(buffers, key=lambda x: -x.size_bytes)[:4]
    return [
        f"{asked} needs {lowering.arena_bytes:,} bytes of {model.MEMORY}; {owner} {limit_bytes:,}.",
        "  " + "   ".join(f"{x.name} {x.size_bytes:,}" for x in largest),
    ]


def _remedy(op: AttentionOp, schedule: Schedule, target: Target, limit_bytes: int) -> str:
    whole = (schedule.head_tile or op.head_dim, schedule.value_tile or op.value_dim)
    asked = (schedule.query_tile, schedule.key_tile, *whole)

    def distance(candidate: Candidate) -> float:
        pairs = zip(candidate.tiling.sizes, asked, strict=True)
        return sum(abs(math.log(x / y)) for x, y in pairs if y)

    free = Schedule(key_splits=schedule.key_splits, fused=schedule.fused)
    others = model_of(target).ranked(op, free, target) if str(schedule) else []
    likely = sorted((x for x in others if x.registers <= x.most_registers), key=distance)
    if nearest := _first_that_fits(op, likely, target, limit_bytes):
        return f"The nearest schedule that fits is {_tiles(nearest.candidate)}."
    return "Raise memory_limit."
