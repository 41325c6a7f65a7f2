"""The compiler, from top to bottom.

AttentionOp + Schedule -> tile IR, and then

    CPU: place -> plan -> vectorize     -> lane IR -> LLVM -> object
    GPU: distribute -> plan -> barriers -> lane IR -> LLVM -> .hsaco or PTX, or lane IR -> WGSL

The second line is in `gpu_pipeline`, so that a CPU's first call does not wait to import it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from attnc.backends.cpu.lower.listing import buffer_table, print_buffers, print_steps
from attnc.backends.cpu.lower.place import place
from attnc.backends.cpu.lower.plan import Plan, plan
from attnc.backends.cpu.lower.steps import Step
from attnc.backends.cpu.lower.vectorize import vectorize
from attnc.backends.cpu.module import cpu_module
from attnc.backends.llvm.machine_code import assembly, object_code
from attnc.backends.targets.cpu import Cpu
from attnc.ir.nodes import Program
from attnc.ir.printer import print_program
from attnc.ir.verify import verify
from attnc.lazy import lazy_property

STAGES = ("tile", "placed", "plan", "lane", "llvm", "assembly")


@dataclass(frozen=True)
class Lowering:
    """The stages of one tile program. Each is worked out when it is first asked for."""

    tile: Program
    target: Cpu
    stages = STAGES
    registers = spills = None

    @lazy_property
    def placed(self) -> list[list[Step]]:
        return [place(kernel.body, self.target) for kernel in verify(self.tile).kernels]

    @lazy_property
    def plans(self) -> list[Plan]:
        return [plan(steps) for steps in self.placed]

    @lazy_property
    def lane(self) -> Program:
        return verify(vectorize(self.tile, self.placed, self.plans, self.target))

    @lazy_property
    def llvm(self) -> str:
        return cpu_module(self.lane, self.target)

    @lazy_property
    def code(self) -> bytes:
        return object_code(self.llvm, self.target)

    @property
    def arena_bytes(self) -> int:
        """Kernels run one after another, so they share the arena."""
        return max(each.arena_bytes for each in self.plans)

    @property
    def buffers(self) -> list[dict[str, Any]]:
        return buffer_table(self.tile, self.plans)

    def text(self, stage: str) -> str:
        return {
            "tile": lambda: print_program(self.tile),
            "placed": lambda: print_steps(self.tile, self.placed),
            "plan": lambda: print_buffers(self.buffers),
            "lane": lambda: print_program(self.lane),
            "llvm": lambda: self.llvm,
            "assembly": lambda: assembly(self.llvm, self.target),
        }[stage]()
