"""Keep as much of a file's schedule as suits the target. None of it can change the result."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from attnc.backends.guards import exclusive
from attnc.backends.targets import Target
from attnc.backends.targets.gpu import Gpu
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
_INSTRUCTION = re.compile(r"(MFMA|WMMA)?.*?(\d+)x(\d+)x(\d+)")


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
        ]
    kept, notes = wanted, [f"The schedule follows the file: {wanted}."]
    for names in _GPU_STEPS if advice.for_gpu else _CPU_STEPS:
        if all(getattr(kept, name) is None for name in names):
            continue
        if not (objection := _objection(op, request._replace(schedule=kept), advice.for_gpu)):
            break
        kept = replace(kept, **dict.fromkeys(names))
        notes = [
            f"The file's schedule, {wanted}, {objection}; "
            + (f"only {kept} was kept." if str(kept) else "the tiles were chosen anew.")
        ]
    if advice.for_gpu:
        notes += _instruction_notes(op, advice, kept, cast(Gpu, target))
    return request._replace(schedule=kept), notes


def _objection(op: AttentionOp, request: Request, estimates_first: bool) -> str | None:
    target = request.target
    try:
        if estimates_first and (foreseen := _foreseen(op, request)):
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


def _instruction_notes(
    op: AttentionOp, advice: Advice, kept: Schedule, target: Gpu
) -> Iterator[str]:
    for name in advice.instructions:
        if not (target.matrices and (matrix := _estimates(op, kept, target)[0].tactics.matrix)):
            yield f"The file's matrix instruction, {name}, gave way to plain multiply-adds."
            continue
        parts, ours = _INSTRUCTION.match(name), matrix.name
        if parts and ours.startswith(f"{parts[1]}_{parts[2]}x{parts[3]}x{parts[4]}".lower()):
            continue
        reason = f"that is the one used on {target.name}"
        if parts and kept.query_tile and isinstance(kept.subgroups, tuple):
            rows, share = int(parts[2]), -(-kept.query_tile // kept.subgroups[0])
            if rows and share % rows:
                reason = f"{rows} rows do not divide the {share} queries of a subgroup"
        yield f"The file's matrix instruction, {name}, was adapted to {ours}: {reason}."
