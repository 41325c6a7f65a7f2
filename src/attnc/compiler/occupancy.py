"""How many workgroups of a kernel fit one unit of a card."""

from __future__ import annotations

from attnc.backends.pipeline import Lowering
from attnc.backends.targets.gpu import Gpu
from attnc.ir.counts import round_up

_REGISTER_FILES = 4  # of one unit; a subgroup's registers all lie in one


def resident(target: Gpu, threads: int, shared_bytes: int, registers: int) -> int:
    size = target.size
    assert size is not None
    subgroup_registers = round_up(max(registers, 1), target.register_step) * target.lanes
    subgroups = target.workgroup_registers // _REGISTER_FILES // subgroup_registers
    return min(
        subgroups * _REGISTER_FILES * target.lanes // threads,
        size.unit_memory_bytes // max(shared_bytes + size.reserved_bytes, 1),
        size.unit_threads // threads,
        size.unit_workgroups,
    )


def of_kernels(lowering: Lowering) -> dict[str, int | None]:
    """None where no assembler tells the registers."""
    return {
        kernel.name: registers
        and resident(lowering.target, kernel.threads, kernel.shared_bytes, registers)
        for kernel, (registers, *_) in zip(lowering.lane.kernels, lowering.usage, strict=True)
    }
