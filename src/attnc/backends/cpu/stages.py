"""The back end for CPUs: from tile IR to an object file."""

from __future__ import annotations

from collections.abc import Iterator

from attnc.backends.abi import Signature
from attnc.backends.arena import Placed
from attnc.backends.cpu.lower.listing import print_steps
from attnc.backends.cpu.lower.place import place
from attnc.backends.cpu.lower.plan import plan
from attnc.backends.cpu.lower.steps import nests_in
from attnc.backends.cpu.lower.vectorize import vectorize
from attnc.backends.cpu.module import cpu_module, signature_of
from attnc.backends.llvm.machine_code import Machine, cpu_machine
from attnc.backends.pipeline import Backend, Lowering, Stage, show_buffers


def _machine(lowering: Lowering) -> Machine:
    """LLVM's optimiser takes a third of a compile. It pays only where a product streams vectors
    from a tensor: there it gained up to 12%, and elsewhere nothing.
    """
    products = (x.product for steps in lowering["placed"] for x in nests_in(steps) if x.product)
    streams = any(product.lane in x.axes for product in products for x in product.direct)
    return cpu_machine(lowering.target, optimises=streams)


_STAGES = {
    "placed": Stage(
        lambda it: [place(kernel.body, it.target, it.tactics) for kernel in it["tile"].kernels],
        lambda it: print_steps(it.tile, it["placed"]),
    ),
    "plan": Stage(lambda it: [plan(steps) for steps in it["placed"]], show_buffers),
    "lane": Stage(lambda it: vectorize(it.tile, it["placed"], it["plan"], it.target)),
    "llvm": Stage(lambda it: cpu_module(it.lane, it.target)),
    "assembly": Stage(lambda it: _machine(it).assembly(it["llvm"])),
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
        return _machine(lowering).object_code(cpu_module(lowering.lane, lowering.target, entry))

    def interface(self, lowering: Lowering) -> tuple[Signature, None]:
        return signature_of(lowering.lane), None
