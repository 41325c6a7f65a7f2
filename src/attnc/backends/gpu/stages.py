"""The back ends for GPUs: from tile IR to an `.hsaco` for AMD, PTX for NVIDIA, or WGSL."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from attnc.backends.abi import Signature, gpu_signature
from attnc.backends.arena import Placed
from attnc.backends.gpu.emit import hsaco, ptxas
from attnc.backends.gpu.emit.module import gpu_machine, gpu_module
from attnc.backends.gpu.lower.barriers import place_barriers
from attnc.backends.gpu.lower.distribute import distribute
from attnc.backends.gpu.lower.pipelining import pipeline
from attnc.backends.gpu.lower.plan import as_variables, plan
from attnc.backends.gpu.lower.tactics import Tactics
from attnc.backends.gpu.teams.workgroup import plan_apart
from attnc.backends.gpu.wgsl.module import wgsl
from attnc.backends.launch_plan import LaunchPlan
from attnc.backends.pipeline import Backend, Lowering, Stage, Usage, show_buffers
from attnc.ir.nodes import Program


def _distributed(it: Lowering) -> Program:
    return distribute(it["tile"], it.target, it.tactics or Tactics())


def _planned(it: Lowering) -> Program:
    program: Program = it["pipelined"]
    overlays = isinstance(it.tactics, Tactics) and it.tactics.overlays
    kernels = [
        plan_apart(x) if x.has_teams else plan(x, it.target, overlays) for x in program.kernels
    ]
    return replace(program, kernels=tuple(kernels))


def _with_barriers(it: Lowering) -> Program:
    program: Program = it["plan"]
    kernels = [x if x.has_teams else place_barriers(x) for x in program.kernels]
    if not it.target.has_arena:
        kernels = [as_variables(kernel) for kernel in kernels]
    return replace(program, kernels=tuple(kernels))


_TO_LANES = {
    "distributed": Stage(_distributed),
    "pipelined": Stage(lambda it: pipeline(it["distributed"])),
    "plan": Stage(_planned, show_buffers),
    "lane": Stage(_with_barriers),
}
_THROUGH_LLVM = _TO_LANES | {
    "llvm": Stage(lambda it: gpu_module(it.lane, it.target)),
    "assembly": Stage(lambda it: gpu_machine(it.target).assembly(it["llvm"])),
}


class _GpuBackend(Backend):
    def buffers(self, lowering: Lowering) -> Iterator[Placed]:
        for kernel in lowering["plan"].kernels:
            for x, offset in kernel.offsets_bytes.items():
                yield Placed(kernel.name, x.name, x.dtype.name, x.shape, offset, x.size_bytes)

    def code(self, lowering: Lowering, entry: str) -> bytes:
        """The driver takes the text of the last stage."""
        return lowering.text(lowering.stages[-1]).encode()

    def interface(self, lowering: Lowering) -> tuple[Signature, LaunchPlan]:
        return gpu_signature(lowering.lane), LaunchPlan.of(lowering.tile, lowering.lane)


class _Amd(_GpuBackend):
    stages = _THROUGH_LLVM

    def code(self, lowering: Lowering, entry: str) -> bytes:
        return hsaco.link(gpu_machine(lowering.target).object_code(lowering["llvm"]))

    def usage(self, lowering: Lowering) -> list[Usage]:
        return [
            Usage(kernel[".vgpr_count"], kernel[".vgpr_spill_count"], kernel[".sgpr_spill_count"])
            for kernel in hsaco.metadata(lowering.code)["amdhsa.kernels"]
        ]


class _Nvidia(_GpuBackend):
    stages = _THROUGH_LLVM

    def usage(self, lowering: Lowering) -> list[Usage]:
        return ptxas.usage(lowering.code, lowering.target.name)


class _Vulkan(_GpuBackend):
    """Its assembler runs inside the driver, and reports nothing."""

    stages = _TO_LANES | {"wgsl": Stage(lambda it: wgsl(it.lane, it.target))}


BACKENDS: dict[str, Backend] = {"amd": _Amd(), "nvidia": _Nvidia(), "vulkan": _Vulkan()}
