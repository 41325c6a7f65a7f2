"""Keep as much of a file's schedule as suits the target. None of it can change the result."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from attnc.backends.guards import exclusive
from attnc.backends.targets import Target
from attnc.backends.targets.gpu import GPUS, Gpu, Mma
from attnc.compiler.compile import Request, compiled_op
from attnc.errors import ScheduleError
from attnc.op.attention_op import AttentionOp
from attnc.op.schedule import Advice, Schedule

if TYPE_CHECKING:
    from attnc.compiler.model import Candidate

# What is given up first comes first. A GPU's attempts take seconds, so it makes fewer.
_CPU_STEPS = (("head_tile",), ("value_tile",), ("key_tile",), ("query_tile",))
_GPU_STEPS = (("head_tile", "value_tile", "key_tile"), ("query_tile", "subgroups"))
_MOST_SLOWDOWN = 2  # within this, the estimates are too rough to overrule the file
_INSTRUCTION = re.compile(r"V?(MFMA|WMMA).*?(\d+)x(\d+)x(\d+)")


def is_meant_for(advice: Advice, target: Target) -> bool:
    return advice.for_gpu == isinstance(target, Gpu)


def advised(op: AttentionOp, advice: Advice, request: Request) -> tuple[Request, list[str]]:
    """The request with the schedule that was kept, and a note on each change."""
    wanted, target = advice.schedule, request.target
    if not is_meant_for(advice, target):
        owner = "a GPU workgroup" if advice.for_gpu else "a CPU's caches"
        return request, [
            f"The file's schedule, {wanted}, is sized for {owner}, so the tiles were "
            f"chosen anew for {target.name}. Pass its tiles as the schedule to keep them."
        ] * bool(str(wanted))
    if not isinstance(target, Gpu):
        return _kept(op, wanted, request, _CPU_STEPS, lambda _: target)
    named = next((x for name in advice.instructions if (x := _nearest(name, target))), None)
    held, reason = target.held_to(named.name if named else None), None

    def target_for(schedule: Schedule) -> Target:
        return held if named and held != target and _allows(op, schedule, target, named) else target

    kept, notes = _kept(op, wanted, request, _GPU_STEPS, target_for)
    if kept.target != target and (objection := _objection(op, kept)):  # whatever the tiles
        kept, notes = _kept(op, wanted, request, _GPU_STEPS, lambda _: target)
        reason = f"it {objection}"
    return kept, [*notes, *_instruction_notes(op, advice, kept, reason)]


def _kept(
    op: AttentionOp,
    wanted: Schedule,
    request: Request,
    steps: Sequence[Sequence[str]],
    target_for: Callable[[Schedule], Target],
) -> tuple[Request, list[str]]:
    def following(schedule: Schedule) -> Request:
        return request._replace(schedule=schedule, target=target_for(schedule))

    kept, notes = wanted, [f"The schedule follows the file: {wanted}."] * bool(str(wanted))
    for names in steps:
        if all(getattr(kept, name) is None for name in names):
            continue
        if not (objection := _objection(op, following(kept))):
            break
        kept = replace(kept, **dict.fromkeys(names))
        notes = [
            f"The file's schedule, {wanted}, {objection}; "
            + (f"only {kept} was kept." if str(kept) else "the tiles were chosen anew.")
        ]
    return following(kept), notes


def _objection(op: AttentionOp, request: Request) -> str | None:
    target = request.target
    try:
        if isinstance(target, Gpu) and (foreseen := _foreseen(op, request)):
            return foreseen
        spills = compiled_op(op, *request).report["spills"]
    except ScheduleError:
        return f"does not fit {target.name} in {request.limit_bytes:,} bytes"
    return f"would spill registers on {target.name}" if spills else None


@exclusive
def _estimates(op: AttentionOp, schedule: Schedule, target: Target) -> Sequence[Candidate]:
    from attnc.compiler.search import model_of  # most files have no schedule for a GPU

    return model_of(target).ranked(op, schedule, target)


def _foreseen(op: AttentionOp, request: Request) -> str | None:
    """From estimates alone: a schedule made for another chip can take a minute to build."""
    target, limit_bytes = request.target, request.limit_bytes

    def least_cost(schedule: Schedule) -> float:
        fits = (x for x in _estimates(op, schedule, target) if x.memory_bytes <= limit_bytes)
        return min((x.cost for x in fits if x.registers <= x.most_registers), default=math.inf)

    if (cost := least_cost(request.schedule)) == math.inf:
        return f"does not fit {target.name}'s registers and {limit_bytes:,} shared bytes"
    if (slowdown := cost / least_cost(Schedule())) > _MOST_SLOWDOWN:
        return f"would take an estimated {slowdown:.1f} times as long as the best on {target.name}"
    return None


def _spelled(name: str) -> tuple[str, int]:
    """The start of our name for an instruction of IREE's, and its number of terms."""
    parts = _INSTRUCTION.match(name)
    return (f"{parts[1].lower()}_{parts[2]}x{parts[3]}x", int(parts[4])) if parts else (name, 0)


def _nearest(name: str, target: Gpu) -> Mma | None:
    """That very instruction, or else one that differs only in its number of terms."""
    start, terms = _spelled(name)
    alike = (x for x in target.matrices if x.name.startswith(start))
    return min(alike, key=lambda x: x.k != terms, default=None)


def _allows(op: AttentionOp, schedule: Schedule, target: Gpu, matrix: Mma) -> bool:
    """Whether the op's types and the schedule's rows suit an instruction of that height."""
    try:
        used = (x.tactics.matrix for x in _estimates(op, schedule, target))
    except ScheduleError:
        return False
    return any(x and x.m == matrix.m for x in used)


def _instruction_notes(
    op: AttentionOp, advice: Advice, kept: Request, reason: str | None
) -> Iterator[str]:
    target, schedule = cast(Gpu, kept.target), kept.schedule
    for name in advice.instructions:
        if not (ours := compiled_op(op, *kept).report["matrix_instruction"]):
            yield f"The file's matrix instruction, {name}, gave way to plain multiply-adds."
            continue
        start, terms = _spelled(name)
        if ours.partition("_gfx")[0] == f"{start}{terms}":
            continue
        nearest = _nearest(name, GPUS[target.name])
        if nearest is None or nearest.name == ours:
            why = f"that is the one used on {target.name}"
        elif _allows(op, schedule, GPUS[target.name], nearest):
            why = reason or "one instruction serves both products"
        elif schedule.query_tile and isinstance(schedule.subgroups, tuple):
            share = -(-schedule.query_tile // schedule.subgroups[0])
            why = f"{nearest.m} rows do not divide the {share} queries of a subgroup"
        else:
            why = f"{nearest.m} rows do not divide the queries of a tile"
        yield f"The file's matrix instruction, {name}, was adapted to {ours}: {why}."
