"""What a GPU kernel launches for the call that it was described with."""

from __future__ import annotations

from typing import Any

from attnc.backends.artifact import Artifact
from attnc.backends.launch_plan import evaluate
from attnc.backends.targets.gpu import Gpu
from attnc.calls.description import Description, stand_in


def launches(described: Description, compiled: Artifact) -> list[dict[str, Any]]:
    """Nothing is bound, so no array is read, and none need still be valid."""
    assert compiled.plan is not None
    options, mask = described.options, described.op.mask
    sizes = {f"size_{axis}": size for axis, size in described.sizes.items()} | {"threads": 1}
    strides: dict[str, tuple[int, ...]] = {}
    if mask:
        dense = stand_in(mask, described.shape("mask")).strides_bytes
        strides["mask"] = described.mask_strides_bytes or dense
    if options.kv_lengths is not None:
        strides["kv_lengths"] = ()
    if options.q_offset is not None and type(options.q_offset) not in (int, str):
        strides["q_offsets"] = ()
    resident, persistent = compiled.report.get("resident", {}), compiled.plan.persistent
    size = compiled.target.size if isinstance(compiled.target, Gpu) else None
    return [
        {
            "name": x.name,
            "workgroups": min(count, size.units) if size and x.name in persistent else count,
            "threads": x.threads,
            "resident": resident.get(x.name),
        }
        for x in compiled.plan.kernels
        if (count := evaluate(x.items, sizes, strides))
    ]
