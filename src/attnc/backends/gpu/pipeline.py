"""The compiler for a GPU, from top to bottom.

tile IR -> distribute -> plan -> barriers -> lane IR -> LLVM -> .hsaco or PTX
                                                     -> WGSL
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from attnc.backends.cpu.lower.listing import print_buffers
from attnc.backends.gpu.emit.code import Usage, gpu_assembly, gpu_code, usage
from attnc.backends.gpu.emit.module import gpu_module
from attnc.backends.gpu.lower.barriers import place_barriers
from attnc.backends.gpu.lower.distribute import Tactics, distribute
from attnc.backends.gpu.lower.plan import as_variables, plan
from attnc.backends.gpu.wgsl.module import wgsl
from attnc.backends.targets.gpu import Gpu
from attnc.ir.nodes import Program
from attnc.ir.printer import print_program
from attnc.ir.verify import verify
from attnc.lazy import lazy_property


@dataclass(frozen=True)
class GpuLowering:
    """The stages of one tile program. Each is worked out when it is first asked for."""

    tile: Program
    target: Gpu
    subgroups: tuple[int, int, int] = (1, 1, 1)  # as in a schedule
    tactics: Tactics = field(default_factory=Tactics)

    @lazy_property
    def distributed(self) -> Program:
        down, *across = self.subgroups
        grid = down, across[0] * across[1]
        return distribute(verify(self.tile), self.target, grid, self.tactics)

    @lazy_property
    def planned(self) -> Program:
        kernels = (plan(x, self.target, self.tactics.overlays) for x in self.distributed.kernels)
        return replace(self.distributed, kernels=tuple(kernels))

    @lazy_property
    def lane(self) -> Program:
        kernels = [place_barriers(kernel) for kernel in self.planned.kernels]
        if not self.target.has_arena:
            kernels = [as_variables(kernel) for kernel in kernels]
        return verify(replace(self.planned, kernels=tuple(kernels)))

    @lazy_property
    def source(self) -> str:
        return (wgsl if self._is_vulkan else gpu_module)(self.lane, self.target)

    @lazy_property
    def code(self) -> bytes:
        return self.source.encode() if self._is_vulkan else gpu_code(self.source, self.target)

    @property
    def _is_vulkan(self) -> bool:
        return self.target.vendor == "vulkan"

    @property
    def arena_bytes(self) -> int:
        return max(kernel.shared_bytes for kernel in self.planned.kernels)

    @property
    def buffers(self) -> list[dict[str, Any]]:
        return [
            {
                "kernel": kernel.name,
                "name": buffer.name,
                "type": buffer.dtype.name,
                "shape": dict(buffer.shape),
                "offset_bytes": offset,
                "size_bytes": buffer.size_bytes,
            }
            for kernel in self.planned.kernels
            for buffer, offset in kernel.offsets_bytes.items()
        ]

    @lazy_property
    def usage(self) -> list[Usage]:
        """What the assembler reports. Vulkan's runs inside the driver, and reports nothing."""
        return [] if self._is_vulkan else usage(self.code, self.target)

    @property
    def registers(self) -> int | None:
        return max((x.registers for x in self.usage if x.registers is not None), default=None)

    @property
    def spills(self) -> int | None:
        return max((x.spills for x in self.usage if x.spills is not None), default=None)

    @property
    def stages(self) -> tuple[str, ...]:
        last = ("wgsl",) if self._is_vulkan else ("llvm", "assembly")
        return ("tile", "distributed", "plan", "lane", *last)

    def text(self, stage: str) -> str:
        return {
            "tile": lambda: print_program(self.tile),
            "distributed": lambda: print_program(self.distributed),
            "plan": lambda: print_buffers(self.buffers),
            "lane": lambda: print_program(self.lane),
            "wgsl": lambda: self.source,
            "llvm": lambda: self.source,
            "assembly": lambda: gpu_assembly(self.source, self.target),
        }[stage]()
