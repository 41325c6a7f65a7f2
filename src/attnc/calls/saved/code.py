"""The part of a saved kernel that depends on its target: the code, and how it is launched."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from attnc.backends.abi import Signature
from attnc.backends.launch_plan import LaunchPlan
from attnc.backends.targets.cpu import Cpu, host
from attnc.backends.targets.gpu import GPUS
from attnc.calls.description import Description
from attnc.calls.devices import vendor_of
from attnc.calls.saved.header import c_header
from attnc.compiler.compile import Compiled
from attnc.errors import UnsupportedError

CODE_FILES = {
    "cpu": "kernel.o",
    "amd": "kernel.hsaco",
    "nvidia": "kernel.ptx",
    "vulkan": "kernel.wgsl",
}
_HEADER = "kernel.h"
_GPU_FIELDS = ("name", "vendor", "lanes", "memory_limit_bytes", "most_threads", "converts_f16")


def code_files(description: Description, compiled: Compiled) -> dict[str, bytes]:
    if not compiled.plan:
        return {CODE_FILES["cpu"]: compiled.code, _HEADER: c_header(description, compiled).encode()}
    return {CODE_FILES[vendor_of(compiled.target)]: compiled.code}


def code_fields(compiled: Compiled) -> dict[str, Any]:
    target, signature = compiled.target, compiled.signature
    block = {
        "header_words": signature.header_words,
        "tensors": [{"name": name, "rank": rank} for name, rank in signature.tensors],
        "scalars": [
            {"name": name, "type": "f64" if is_float else "i64"}
            for name, is_float in signature.scalars
        ],
    }
    if isinstance(target, Cpu):
        return {
            "symbol": compiled.entry,
            "target": {
                "name": target.name,
                "triple": target.triple,
                "model": target.model,
                "features": sorted(target.features),
                "vector_bytes": target.vector_bytes,
            },
            "launch": {"arena_bytes_per_thread": compiled.report["memory_bytes"], **block},
        }
    assert compiled.plan
    machine = {name: getattr(target, name) for name in _GPU_FIELDS}
    return {"target": machine, "launch": compiled.plan.to_json() | block}


def read_code(manifest: Mapping[str, Any], files: Mapping[str, bytes]) -> Compiled:
    machine, launch, report = manifest["target"], manifest["launch"], manifest["report"]
    signature = Signature(
        tuple((each["name"], each["rank"]) for each in launch["tensors"]),
        tuple((each["name"], each["type"] == "f64") for each in launch["scalars"]),
        launch["header_words"],
    )
    if "vendor" not in machine:
        cpu = replace(host(), **machine | {"features": frozenset(machine["features"])})
        report = report | {"memory_bytes": launch["arena_bytes_per_thread"]}
        return Compiled(cpu, files[CODE_FILES["cpu"]], signature, report, manifest["symbol"])
    if machine["name"] not in GPUS:
        raise UnsupportedError(
            f"The kernel is for {machine['name']!r:.40}, an unknown target; upgrade attnc."
        )
    gpu = replace(GPUS[machine["name"]], **{name: machine[name] for name in _GPU_FIELDS})
    if manifest["file_schedule"]:  # it may have named the instruction, which no schedule does
        gpu = gpu.held_to(report.get("matrix_instruction"))
    plan = LaunchPlan.from_json(launch)
    return Compiled(gpu, files[CODE_FILES[gpu.vendor]], signature, report, plan=plan)
