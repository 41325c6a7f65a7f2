"""The page that `attnc explain` prints."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from attnc.backends.launch_plan import LaunchPlan
from attnc.backends.targets import Target
from attnc.calls.description import Description
from attnc.calls.kernel import Kernel
from attnc.calls.type_names import spelled
from attnc.compiler.file_schedule import is_meant_for
from attnc.compiler.search import ranking
from attnc.errors import InputError
from attnc.tools.cli.terminal import show, show_table

_ROLES = {
    "batch": "independent problems",
    "query": "rows of the result (M)",
    "key": "the softmax runs along these (K2)",
    "head_dim": "summed to make a score (K1)",
    "value_dim": "columns of the result (N)",
}
_FIELDS = {
    "query_tile": "rows in one work item",
    "key_tile": "keys folded into the softmax at a time",
    "head_tile": "of head_dim at a time",
    "value_tile": "of value_dim at a time",
    "key_splits": "the most parts into which a row's keys are cut",
    "subgroups": "along query x key x value_dim",
}
_RIVALS = 3
_SMALL_BYTES = 256


def headline(kernel: Kernel) -> str:
    described = kernel._description
    operands = ", ".join(f"{each.name} {each}" for each in described.arguments)
    return f"{described.name} on {kernel.report['target']}: {operands or 'no arguments'}"


def stage_text(kernel: Kernel, stage: str) -> str:
    if kernel._compiled.lower is None:
        raise InputError("A saved kernel holds only machine code; give --stage its source.")
    lowering = kernel._compiled.lower()
    if stage not in lowering.stages:
        raise InputError(
            f"There is no stage {stage!r} for {lowering.target.name}; "
            f"choose one of {', '.join(lowering.stages)}."
        )
    return lowering.text(stage)


def show_page(kernel: Kernel) -> None:
    described, report, target = kernel._description, kernel.report, kernel._compiled.target
    show(headline(kernel), "bold")
    show(target.lanes_in_words(described.op.sum_type))
    _heading("Axes")
    show_table(_axes(described), ["role", "axes", "size", ""], right=[2])
    _heading("Operands")
    show_table(_operands(described), ["name", "type", "indexed by"])
    _heading("Schedule")
    show_table(_schedule(kernel), ["field", "value", "set by", ""], right=[1])
    repeats = report["score_repeats"]
    show(f"  Each score is computed {'once' if repeats == 1 else f'{repeats} times'}.")
    if report.get("tuned"):
        _heading("Why it won")
        show("  Tuning measured it as the fastest, and stored it. The notes say where.")
    elif kernel._request:
        _heading("Why it won")
        show("  The first that fits, of the candidates ranked by estimated time per score.")
        headings = ["query_tile", "key_tile", "head_tile", "value_tile", "time", ""]
        show_table(_rivals(kernel), headings, right=range(5))
    used, limit = report["memory_bytes"], report["memory_limit_bytes"]
    kind, owner = target.fast_memory
    _heading(f"{kind.title()} memory: {used:,} of {limit:,} bytes per {owner} ({used / limit:.1%})")
    headings = ["kernel", "buffer", "type", "shape", "offset", "bytes"]
    show_table(_buffers(report["buffers"]), headings, right=[4, 5])
    if target.has_arena:
        show("  Buffers that are never alive together may share an offset.")
    if plan := kernel._compiled.plan:
        _show_launch(report, plan, target)
    _heading("Notes")
    show_table(("-", note) for note in report["notes"])


def _show_launch(report: dict[str, Any], plan: LaunchPlan, target: Target) -> None:
    if report["registers"] is None:
        _heading("Registers: unknown until the driver assembles the code")
    else:
        _heading(f"Registers: {report['registers']} per thread, {report['spills']} spilled")
        show(f"  As the assembler reports them. {target.name} has at most {target.registers}.")
    _heading("Kernels, in the order of their launch")
    headings = ["kernel", "workgroups", "threads", "shared bytes", "resident"]
    show_table(_kernels(report, plan), headings, right=range(1, 5))
    show("  One with no workgroups is for other sizes. Resident ones fit a unit together.")


def _kernels(report: dict[str, Any], plan: LaunchPlan) -> Iterator[list[object]]:
    launches = {x["name"]: x for x in report["launches"]}
    for name, threads, shared_bytes, *_ in plan.kernels:
        launch = launches.get(name, {"workgroups": 0, "resident": None})
        figures = f"{launch['workgroups']:,}", threads, f"{shared_bytes:,}"
        yield [name, *figures, launch["resident"] or ""]


def _heading(text: str) -> None:
    show(f"\n{text}", "bold")


def _size(described: Description, axes: tuple[str, ...]) -> int | None:
    is_open = set(axes) & set(described.dynamic)
    return None if is_open else math.prod(described.sizes[axis] for axis in axes)


def _axes(described: Description) -> Iterator[list[str]]:
    for role, axes in described.op.roles._asdict().items():
        sizes = [_size(described, (axis,)) for axis in axes]
        text = " x ".join("dynamic" if size is None else f"{size:,}" for size in sizes)
        yield [role, " ".join(axes) or "none", text or "1", _ROLES[role]]


def _operands(described: Description) -> Iterator[list[str]]:
    op = described.op
    for name, (dtype, dims, _) in op.operands.items():
        shape = [_size(described, dim) for dim in dims]
        yield [name, spelled(shape, dtype), ", ".join("*".join(dim) or "0" for dim in dims)]
    at_run_time = described.wiring and "scale" in described.wiring.operands
    scale = f"{described.example().scalars['scale']:.6g}"
    yield ["scale", op.sum_type.name, "from the arguments" if at_run_time else scale]
    if op.band:
        yield ["mask", "", "causal" if described.options.causal else "a window"]
    for name, formula in (("mask", op.mask_mod), ("score", op.score_mod)):
        if formula:
            yield [name, "", f"a formula of {len(formula)} terms, compiled in"]


def _schedule(kernel: Kernel) -> Iterator[list[object]]:
    request, advice = kernel._request, kernel._description.advice
    advice = advice if advice and is_meant_for(advice, kernel._compiled.target) else None
    for name, meaning in _FIELDS.items():
        if (value := kernel.report["schedule"][name]) is None:
            continue
        asked = getattr(request.schedule, name) if request else None
        from_file = advice and getattr(advice.schedule, name) == asked
        chooser = "tuning" if kernel.report.get("tuned") else "the search"
        origin = chooser if asked is None else "the file" if from_file else "--schedule"
        text = value if isinstance(value, int) else "x".join(map(str, value))
        yield [name, text, origin if request else "saved", meaning]


def _rivals(kernel: Kernel) -> Iterator[list[object]]:
    assert kernel._request
    schedule, target, *_ = kernel._request
    ranked = ranking(kernel._description.op, schedule, target)
    won = tuple(kernel.report["schedule"][name] for name in list(_FIELDS)[:4])
    if won not in ranked:  # it fits although its estimate said otherwise
        yield [*won, "", "chosen"]
        return
    place = list(ranked).index(won)
    for position, (tiles, cost) in enumerate(ranked.items()):
        if position < min(place, _RIVALS) or place <= position <= place + _RIVALS:
            fate = "chosen" if tiles == won else "over the limit" if position < place else ""
            yield [*tiles, f"{cost / ranked[won]:.3f}", fate]


def _buffers(buffers: list[dict[str, Any]]) -> Iterator[list[str]]:
    """Small temporaries share one line. `--stage plan` lists them all."""
    small = []
    for buffer in buffers:
        if buffer["name"] == "temporary" and buffer["size_bytes"] <= _SMALL_BYTES:
            small.append(buffer["size_bytes"])
            continue
        shape = " x ".join(f"{size} {axis}" for axis, size in buffer["shape"].items())
        sizes = [f"{buffer[name]:,}" for name in ("offset_bytes", "size_bytes")]
        yield [buffer["kernel"], buffer["name"], buffer["type"], shape, *sizes]
    if small:
        yield ["", f"{len(small)} small temporaries", "", "", "", f"{sum(small):,}"]
