"""How many workgroups of a kernel fit one unit of a card."""

from __future__ import annotations

from attnc.backends.pipeline import Lowering
from attnc.backends.targets.gpu import Gpu
from attnc.ir.counts import round_up

_REGISTER_FILES = 4  # of one unit; a subgroup's registers all lie in one


def allowed(target: Gpu, threads: int, shared_bytes: int, registers: int) -> dict[str, int]:
    """By each of a unit's resources alone."""
    size = target.size
    assert size is not None
    subgroup_registers = round_up(max(registers, 1), target.register_step) * target.lanes
    subgroups = target.workgroup_registers // _REGISTER_FILES // subgroup_registers
    return {
        "registers": subgroups * _REGISTER_FILES * target.lanes // threads,
        "shared memory": size.unit_memory_bytes // max(shared_bytes + size.reserved_bytes, 1),
        "threads": size.unit_threads // threads,
        "slots": size.unit_workgroups,
    }


def resident(target: Gpu, threads: int, shared_bytes: int, registers: int) -> int:
    return min(allowed(target, threads, shared_bytes, registers).values())


def of_kernels(lowering: Lowering) -> dict[str, int | None]:
    """None where no assembler tells the registers."""
    return {
        kernel.name: registers
        and resident(lowering.target, kernel.threads, kernel.shared_bytes, registers)
        for kernel, (registers, *_) in zip(lowering.lane.kernels, lowering.usage, strict=True)
    }
