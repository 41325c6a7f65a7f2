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


def residency(compiled: Artifact, launched: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For each of `launches`, what keeps more of its workgroups off a unit. It may compile."""
    from attnc.compiler.occupancy import allowed  # no call needs it

    target = compiled.target
    assert compiled.plan is not None
    assert isinstance(target, Gpu)
    kernels = {x.name: x for x in compiled.plan.kernels}
    usage = compiled.lower().usage if compiled.lower and target.size else ()
    registers = {name: x.registers for name, x in zip(kernels, usage, strict=False)}
    found = []
    for launch in launched:
        name, threads, shared_bytes, _ = kernels[launch["name"]]
        resident, used, bounds, waves = launch["resident"], registers.get(name), {}, None
        if target.size:
            bounds = allowed(target, threads, shared_bytes, used or 0)
            waves = launch["workgroups"] / (resident * target.size.units) if resident else None
            if not shared_bytes + target.size.reserved_bytes:
                del bounds["shared memory"]
            if not used:  # a saved kernel still shows it if nothing else explains its figure
                del bounds["registers"]
                if resident is not None and resident < min(bounds.values()):
                    bounds = {"registers": resident, **bounds}
        found.append(
            {
                "name": name,
                "shared_bytes": shared_bytes,
                "registers": used,
                "allowed": bounds,
                "limited_by": [x for x, count in bounds.items() if count == resident],
                "waves": waves,
            }
        )
    return found
