"""The page that `attnc explain` prints."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, cast

from attnc.backends.targets.gpu import Gpu
from attnc.calls.description import Description
from attnc.calls.kernel import Kernel
from attnc.calls.launches import residency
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
_BACKWARD_FIELDS = _FIELDS | {
    "query_tile": "keys, or rows, whose gradients one work item sums",
    "key_tile": "of the other of those two at a time",
    "head_tile": "columns at a time, in a product that sums over them",
    "value_tile": "columns of a gradient at a time",
    "key_splits": "keys are never cut",
    "subgroups": "along query_tile x key_tile x value_tile",
}
_RESOURCES = ("registers", "shared memory", "threads", "slots")
_RIVALS = 3
_SMALL_BYTES = 256


def headline(kernel: Kernel) -> str:
    described = kernel._description
    operands = ", ".join(f"{each.name} {each}" for each in described.arguments)
    name = "The backward pass of " * bool(described.op.backward) + described.name
    return f"{name} on {kernel.report['target']}: {operands or 'no arguments'}"


def record(kernel: Kernel, stage: str | None) -> dict[str, Any]:
    """What --json prints."""
    report = kernel.report
    if kernel._description.op.backward:
        report["score_repeats"] = None  # it counts the forward pass's pieces of value_dim
    if kernel._compiled.plan:
        report["residency"] = residency(kernel._compiled, report["launches"])
    return report if stage is None else report | {"ir": stage_text(kernel, stage)}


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
    if not described.op.backward:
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
    if kernel._compiled.plan:
        _show_launches(kernel, report)
    _heading("Notes")
    show_table(("-", note) for note in report["notes"])


def _show_launches(kernel: Kernel, report: dict[str, Any]) -> None:
    target, plan = cast(Gpu, kernel._compiled.target), kernel._compiled.plan
    assert plan is not None
    if report["registers"] is None:
        _heading("Registers: unknown until the driver assembles the code")
    else:
        _heading(f"Registers: {report['registers']} per thread, {report['spills']} spilled")
        show(f"  As the assembler reports them. {target.name} has at most {target.registers}.")
    _heading("Launches, in order")
    pairs = zip(report["launches"], residency(kernel._compiled, report["launches"]), strict=True)
    launches = [launch | figures for launch, figures in pairs]
    headings = ["kernel", "grid", "threads", "shared bytes"]
    headings += ["registers", "resident", "waves", "limited by"] if target.size else []
    show_table((_launch(x)[: len(headings)] for x in launches), headings, right=range(1, 7))
    show("  A grid is one row of workgroups.")
    if idle := [x.name for x in plan.kernels if all(x.name != y["name"] for y in launches)]:
        show(f"  Not launched at these sizes: {', '.join(idle)}.")
    if not target.size:
        show("  An adapter does not tell how many workgroups are resident, or what limits that.")
    elif launches:
        unit = "SM" if target.vendor == "nvidia" else "CU" if target.lanes == 64 else "pair of CUs"
        show(f"  Resident workgroups share one {unit}. A wave fills {target.size.units} of those.")
        _heading(f"Workgroups that each resource allows on one {unit}")
        rows = ([x["name"], *(x["allowed"].get(y, "") for y in _RESOURCES)] for x in launches)
        show_table(rows, ["kernel", *_RESOURCES], right=range(1, 5))


def _launch(launch: dict[str, Any]) -> list[object]:
    resident, waves, limit = launch["resident"], launch["waves"], ", ".join(launch["limited_by"])
    if resident is None and launch["allowed"]:
        name, most = min(launch["allowed"].items(), key=lambda pair: pair[1])
        resident, limit = f"up to {most}", f"{name}, or else registers"
    figures = (f"{launch[name]:,}" for name in ("workgroups", "threads", "shared_bytes"))
    in_waves = "" if waves is None else f"{waves:,.2f}"
    return [launch["name"], *figures, launch["registers"] or "", resident, in_waves, limit]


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
    scale = "the forward pass's" if op.backward else f"{described.example().scalars['scale']:.6g}"
    yield ["scale", op.sum_type.name, "from the arguments" if at_run_time else scale]
    if op.band:
        yield ["mask", "", "causal" if described.options.causal else "a window"]
    for name, formula in (("mask", op.mask_mod), ("score", op.score_mod)):
        if formula:
            yield [name, "", f"a formula of {len(formula)} terms, compiled in"]


def _schedule(kernel: Kernel) -> Iterator[list[object]]:
    request, advice = kernel._request, kernel._description.advice
    advice = advice if advice and is_meant_for(advice, kernel._compiled.target) else None
    for name, meaning in (_BACKWARD_FIELDS if kernel._description.op.backward else _FIELDS).items():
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
