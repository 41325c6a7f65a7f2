"""The back end for CPUs: from tile IR to an object file."""

from __future__ import annotations

from collections.abc import Iterator

from attnc.backends.abi import Signature
from attnc.backends.arena import Placed
from attnc.backends.cpu.lower.listing import print_steps
from attnc.backends.cpu.lower.place import place
from attnc.backends.cpu.lower.plan import plan
from attnc.backends.cpu.lower.vectorize import vectorize
from attnc.backends.cpu.module import cpu_module, signature_of
from attnc.backends.llvm.machine_code import cpu_machine, object_code
from attnc.backends.pipeline import Backend, Lowering, Stage, show_buffers

_STAGES = {
    "placed": Stage(
        lambda it: [place(kernel.body, it.target, it.tactics) for kernel in it["tile"].kernels],
        lambda it: print_steps(it.tile, it["placed"]),
    ),
    "plan": Stage(lambda it: [plan(steps) for steps in it["placed"]], show_buffers),
    "lane": Stage(lambda it: vectorize(it.tile, it["placed"], it["plan"], it.target)),
    "llvm": Stage(lambda it: cpu_module(it.lane, it.target)),
    "assembly": Stage(lambda it: cpu_machine(it.target).assembly(it["llvm"])),
}


class CpuBackend(Backend):
    stages = _STAGES

    def buffers(self, lowering: Lowering) -> Iterator[Placed]:
        for kernel, slots in zip(lowering.tile.kernels, lowering["plan"], strict=True):
            for x in dict.fromkeys(slots.values()):
                dtype, shape = x.buffer.tile.dtype, {a.name: a.size for a in x.buffer.order}
                if packing := x.buffer.packing:
                    dtype = packing.unit.types[0]
                    shape = {"piece": packing.pieces} | shape if packing.pieces > 1 else shape
                yield Placed(kernel.name, x.name, dtype.name, shape, x.offset_bytes, x.size_bytes)

    def code(self, lowering: Lowering, entry: str) -> bytes:
        return object_code(cpu_module(lowering.lane, lowering.target, entry), lowering.target)

    def interface(self, lowering: Lowering) -> tuple[Signature, None]:
        return signature_of(lowering.lane), None
