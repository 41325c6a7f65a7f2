"""Get the machine code for a request: from memory, from the disk cache, or by compiling it."""

from __future__ import annotations

import json
import logging
import os
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from attnc.backends.abi import Signature, gpu_signature
from attnc.backends.artifact import Artifact
from attnc.backends.guards import exclusive
from attnc.backends.launch_plan import LaunchPlan
from attnc.backends.llvm.machine_code import object_code
from attnc.backends.targets.cpu import Cpu
from attnc.backends.targets.gpu import Gpu
from attnc.compiler import disk_cache
from attnc.compiler.tuned_store import Slot, Unreadable
from attnc.errors import InputError, ScheduleError, UnsupportedError
from attnc.ir.dtypes import F64, DType
from attnc.op.attention_op import AttentionOp
from attnc.op.schedule import Schedule

if TYPE_CHECKING:  # the compiler proper is imported only when the cache misses
    from attnc.backends.cpu.pipeline import Lowering
    from attnc.backends.gpu.pipeline import GpuLowering
    from attnc.compiler.choice import Choice

_log = logging.getLogger("attnc")


class Request(NamedTuple):
    """All that shapes a kernel's code, other than its op."""

    schedule: Schedule
    target: Cpu | Gpu
    limit_bytes: int


@dataclass(frozen=True, eq=False)
class Compiled(Artifact):
    request: Request | None = None  # code that was loaded has none


@lru_cache(maxsize=8)
def _recalled(choose: Callable[[], Choice]) -> Choice:
    return choose()


@lru_cache(maxsize=1024)
def compiled_op(
    op: AttentionOp, schedule: Schedule, target: Cpu | Gpu, limit_bytes: int
) -> Compiled:
    """With the schedule that tuning stored for this request, if it did."""
    slot, fault = Slot(op, schedule, target, limit_bytes), None
    try:
        if stored := slot.read():
            compiled = compiled_exactly(op, stored.schedule, target, limit_bytes)
            origin = f"measured at {stored.sizes} and stored in {slot.path.name}"
            return _noted(compiled, f"The schedule is a tuned one, {origin}.", tuned=True)
    except Unreadable as error:
        fault = str(error)
    except ScheduleError:
        fault = "no longer fits; tune again to replace it"
    compiled = compiled_exactly(op, schedule, target, limit_bytes)
    if fault is None:
        return compiled
    _log.warning("The tuned schedule in %s is not used, since it %s.", slot.path, fault)
    return _noted(compiled, f"The tuned schedule in {slot.path.name} is not used: it {fault}.")


def _noted(compiled: Compiled, note: str, *, tuned: bool = False) -> Compiled:
    notes = [note, *compiled.report["notes"]]
    return replace(compiled, report=compiled.report | {"tuned": tuned, "notes": notes})


def compiled_exactly(
    op: AttentionOp, schedule: Schedule, target: Cpu | Gpu, limit_bytes: int
) -> Compiled:
    request = Request(schedule, target, limit_bytes)
    _check_type(op.q.dtype, target)

    def choose() -> Choice:
        from attnc.compiler.search import search

        return search(op, *request)

    def report() -> dict[str, Any]:
        tiling, _, notes = _recalled(choose)
        return {
            "schedule": asdict(tiling.schedule),
            "tuned": False,
            "memory_limit_bytes": limit_bytes,
            "score_repeats": max(1, -(-op.value_dim // tiling.value_tile)) if tiling.fused else 1,
            "notes": notes,
        }

    what = f"attention in {op.q.dtype}, head_dim {op.head_dim}, for {op.regime} queries"
    key = disk_cache.cache_key(target, op, schedule, limit_bytes)
    compiled = _obtain(what, key, target, lambda: _recalled(choose).lowering, report)
    return replace(compiled, request=request)


@exclusive
def compiled_as(entry: str, usual: Compiled) -> Compiled:
    """The same code under another symbol. A GPU's code is never linked, so it keeps its own."""
    from attnc.backends.cpu.module import cpu_module

    target = usual.target
    if isinstance(target, Gpu):
        return usual
    return replace(
        usual, code=object_code(cpu_module(usual.lane, target, entry), target), entry=entry
    )


@lru_cache
def compiled_join(dtype: DType, sum_type: DType, target: Cpu | Gpu) -> Compiled:
    _check_type(dtype, target)

    @lru_cache
    def lower() -> Lowering | GpuLowering:
        from attnc.algorithm.merge import join
        from attnc.backends.cpu.pipeline import Lowering
        from attnc.backends.gpu.pipeline import GpuLowering

        if isinstance(target, Gpu):
            return GpuLowering(join(dtype, sum_type), target)
        return Lowering(join(dtype, sum_type), target)

    key = disk_cache.cache_key(target, "join", dtype, sum_type)
    return _obtain(f"merge in {dtype}", key, target, lower, dict)


def _check_type(dtype: DType, target: Cpu | Gpu) -> None:
    if dtype is F64 and isinstance(target, Gpu):
        raise UnsupportedError(
            f"attnc computes in f64 only on a CPU, and the target is {target.name}; "
            'convert the arrays to f32, or use host arrays and target "host".'
        )


def _obtain(
    what: str,
    key: str,
    target: Cpu | Gpu,
    lower: Callable[[], Lowering | GpuLowering],
    report: Callable[[], dict[str, Any]],
) -> Compiled:
    dump = os.environ.get("ATTNC_DUMP")

    @exclusive  # also so that threads which want the same kernel compile it once
    def fetch_or_build() -> tuple[dict[str, Any], bytes, float | None]:
        if not dump and (entry := disk_cache.fetch(key)):
            return *entry, None
        started, lowering = time.perf_counter(), lower()
        # Through JSON, so that a report is the same whether or not it came from the disk.
        entry = json.loads(json.dumps(_header(lowering, report()))), lowering.code
        disk_cache.keep(key, *entry)
        if dump:
            _dump(lowering, Path(dump), key[:12])
        return *entry, time.perf_counter() - started

    header, code, seconds = fetch_or_build()
    if seconds is not None:  # only now, since a handler may wait for a thread that waits for us
        _log.info("compiled %s on %s in %.2f s", what, target.name, seconds)
    plan = LaunchPlan.from_json(header["launch"]) if "launch" in header else None
    signature = Signature.of(**header["signature"])
    return Compiled(target, code, signature, header["report"], plan=plan, lower=lower)


def _header(lowering: Lowering | GpuLowering, report: dict[str, Any]) -> dict[str, Any]:
    from attnc.backends.cpu.module import signature_of

    lane, target = lowering.lane, lowering.target
    facts = {"target": target.name, "memory_bytes": lowering.arena_bytes}
    facts |= {name: getattr(lowering, name) for name in ("buffers", "registers", "spills")}
    if isinstance(target, Cpu):
        return {"signature": asdict(signature_of(lane)), "report": facts | report}
    launch = LaunchPlan.of(lowering.tile, lane).to_json()
    return {"signature": asdict(gpu_signature(lane)), "report": facts | report, "launch": launch}


def _dump(lowering: Lowering | GpuLowering, folder: Path, prefix: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for number, stage in enumerate(lowering.stages, 1):
            (folder / f"{prefix}-{number}-{stage}.txt").write_text(lowering.text(stage))
    except OSError as error:
        raise InputError(f"ATTNC_DUMP names {folder}, which cannot be written: {error}") from error
