"""Compile, check and time the variants of one problem."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import replace

from attnc import __version__
from attnc.calls import devices
from attnc.calls.description import Description, stand_in
from attnc.calls.kernel import Kernel, compile, describe
from attnc.errors import DeviceError, InputError, ScheduleError
from attnc.op.attention_op import Operand
from attnc.runtime.cores import thread_limit
from attnc.tools.sweep.grid import Problem, Study, Variant
from attnc.tools.sweep.results import Row, Setting, as_text
from attnc.tools.tuning.bench import Bench

_MOST_ROUNDS = 15
_FEWEST_ROUNDS = 3
_SECONDS_PER_VARIANT = 0.3


def setting_of(study: Study) -> tuple[Setting, str]:
    """And why nothing can be timed, if that is so."""
    target, device, obstacle = devices.resolve(study.target), "", ""
    try:
        device = devices.find(target).name
    except DeviceError as error:
        obstacle = str(error)
    setting = Setting(
        attnc=__version__,
        target=study.target,
        device=device,
        threads=thread_limit() if device and target.takes_threads else None,
        type=study.dtype.name,
        heads=study.heads,
        causal=study.causal,
        fixed=str(replace(study.schedule, fused=None)),
        memory_limit_bytes=study.memory_limit or target.memory_limit_bytes,
    )
    if subject := study.subject:
        name = subject.description.name if subject.description.wiring else ""
        setting = setting._replace(
            source=as_text(subject.source), function=as_text(name), op=f"op-{subject.digest}"
        )
    return setting, obstacle


def described(study: Study, problem: Problem) -> Description:
    if study.subject:
        return study.subject.at(problem)
    head_dim, queries, keys = problem
    q, k, v = (
        stand_in(Operand(study.dtype, ()), (1, study.heads, length, head_dim))
        for length in (queries, keys, keys)
    )
    return describe(q, k, v, **({"causal": True, "q_offset": "end"} if study.causal else {}))


def measure(study: Study, problem: Problem, variants: Sequence[Variant], timed: bool) -> list[Row]:
    """The variants take turns, so that the machine's drift falls on all alike."""
    op, rows, runnable = described(study, problem), {}, {}
    bench = Bench(op) if timed else None
    if bench and (odd := [x for x, size in bench.sizes.items() if op.sizes.get(x, size) != size]):
        raise InputError(
            f"{op.name} works out axis {odd[0]} from its arguments, and makes it "
            f"{bench.sizes[odd[0]]:,} instead of {op.sizes[odd[0]]:,}; give sizes that it can "
            "make, or sweep the op's shape."
        )
    for variant in variants:
        rows[variant] = Row(*problem, *variant, status="not run")
        schedule = replace(study.schedule, query_tile=variant.tile, fused=variant.fused)
        try:
            kernel = compile(op, study.target, schedule, study.memory_limit, variant.static)
            kernel = kernel._untuned(schedule) if kernel.report["tuned"] else kernel
            rows[variant] = _with_resources(rows[variant], kernel)
            verdict = bench.check(kernel) if bench else None
        except (ScheduleError, DeviceError) as error:  # either is about this kernel alone
            remark = str(error).splitlines()[0]
            rows[variant] = rows[variant]._replace(status="no fit", remark=remark)
            continue
        if verdict and verdict.passed:
            runnable[variant] = kernel
        elif verdict:
            rows[variant] = rows[variant]._replace(status="wrong", remark=verdict.text)
    if bench and runnable:
        for variant, samples in _samples(bench, runnable).items():
            seconds = statistics.median(samples)
            rows[variant] = rows[variant]._replace(
                status="ok",
                seconds=seconds,
                spread=(max(samples) - min(samples)) / seconds,
                gflops=study.operations(problem) / seconds / 1e9,
            )
    return list(rows.values())


def _with_resources(row: Row, kernel: Kernel) -> Row:
    report = kernel.report
    schedule = {name: x for name, x in report["schedule"].items() if name in Row._fields}
    if subgroups := schedule["subgroups"]:
        schedule["subgroups"] = "x".join(map(str, subgroups))
    figures = {name: report[name] for name in ("memory_bytes", "registers", "spills")}
    return row._replace(**schedule, **figures)


def _samples(bench: Bench, kernels: dict[Variant, Kernel]) -> dict[Variant, list[float]]:
    samples = {variant: [bench.seconds(kernel)] for variant, kernel in kernels.items()}
    affordable = int(_SECONDS_PER_VARIANT / statistics.fmean(x[0] for x in samples.values()))
    for _ in range(max(_FEWEST_ROUNDS, min(affordable, _MOST_ROUNDS)) - 1):
        for variant, kernel in kernels.items():
            samples[variant].append(bench.seconds(kernel))
    return samples
