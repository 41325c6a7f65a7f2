"""Get the machine code for a request: from memory, from the disk cache, or by compiling it."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attnc.emit.abi import ENTRY, Signature
from attnc.emit.machine_code import llvm_lock, object_code
from attnc.errors import InputError
from attnc.ir.dtypes import DType
from attnc.lazy import lazy_property
from attnc.op.attention_op import AttentionOp
from attnc.op.schedule import Schedule
from attnc.runtime import cache
from attnc.runtime.jit import Executable, check_runs_here
from attnc.targets.cpu import Cpu

if TYPE_CHECKING:  # the compiler proper is imported only when the cache misses
    from attnc.pipeline import Lowering

_log = logging.getLogger("attnc")


@dataclass(frozen=True, eq=False)
class Compiled:
    target: Cpu
    code: bytes
    signature: Signature
    report: dict[str, Any]
    entry: str = ENTRY

    @lazy_property
    def executable(self) -> Executable:
        check_runs_here(self.target)
        return Executable(self.code, self.signature, self.report["memory_bytes"], self.entry)


@lru_cache(maxsize=1024)
def compiled_op(op: AttentionOp, schedule: Schedule, target: Cpu, limit_bytes: int) -> Compiled:
    def lower() -> tuple[Lowering, dict[str, Any]]:
        from attnc.search import search

        tiling, lowering, notes = search(op, schedule, target, limit_bytes)
        return lowering, {
            "schedule": asdict(tiling.schedule),
            "memory_limit_bytes": limit_bytes,
            "score_repeats": max(1, -(-op.value_dim // tiling.value_tile)),
            "notes": notes,
        }

    what = f"attention in {op.q.dtype}, head_dim {op.head_dim}, for {op.regime} queries"
    return _obtain(what, cache.cache_key(target, op, schedule, limit_bytes), target, lower)


def compiled_as(
    entry: str, op: AttentionOp, schedule: Schedule, target: Cpu, limit_bytes: int
) -> Compiled:
    """The same code under another symbol."""
    from attnc.emit.cpu_module import cpu_module
    from attnc.search import search

    module = cpu_module(search(op, schedule, target, limit_bytes).lowering.lane, target, entry)
    usual = compiled_op(op, schedule, target, limit_bytes)
    return replace(usual, code=object_code(module, target), entry=entry)


@lru_cache
def compiled_join(dtype: DType, sum_type: DType, target: Cpu) -> Compiled:
    def lower() -> tuple[Lowering, dict[str, Any]]:
        from attnc.algorithm.join import join
        from attnc.pipeline import Lowering

        return Lowering(join(dtype, sum_type), target), {}

    return _obtain(
        f"merge in {dtype}", cache.cache_key(target, "join", dtype, sum_type), target, lower
    )


def _obtain(
    what: str, key: str, target: Cpu, lower: Callable[[], tuple[Lowering, dict[str, Any]]]
) -> Compiled:
    dump = os.environ.get("ATTNC_DUMP")
    with llvm_lock:  # so that threads which want the same kernel compile it once
        entry = None if dump else cache.fetch(key)
        if entry is None:
            started = time.perf_counter()
            lowering, report = lower()
            entry = _header(lowering, report), lowering.code
            _log.info(
                "compiled %s on %s in %.2f s", what, target.name, time.perf_counter() - started
            )
            cache.keep(key, *entry)
            if dump:
                _dump(lowering, Path(dump), key[:12])
    header, code = entry
    return Compiled(target, code, Signature.of(**header["signature"]), header["report"])


def _header(lowering: Lowering, report: dict[str, Any]) -> dict[str, Any]:
    from attnc.emit.cpu_module import signature_of
    from attnc.lower.listing import buffer_table

    facts = {
        "target": lowering.target.name,
        "memory_bytes": lowering.arena_bytes,
        "buffers": buffer_table(lowering.tile, lowering.plans),
        "registers": None,
        "spills": None,
    }
    return {"signature": asdict(signature_of(lowering.lane)), "report": facts | report}


def _dump(lowering: Lowering, folder: Path, prefix: str) -> None:
    from attnc.pipeline import STAGES

    try:
        folder.mkdir(parents=True, exist_ok=True)
        for number, stage in enumerate(STAGES, 1):
            (folder / f"{prefix}-{number}-{stage}.txt").write_text(lowering.text(stage))
    except OSError as error:
        raise InputError(f"ATTNC_DUMP names {folder}, which cannot be written: {error}") from error
