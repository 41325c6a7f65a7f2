"""Turn tile IR into the program of one thread of a GPU's workgroup.

Afterwards every shared buffer exists, but has no place yet, and there are no barriers.
"""

from __future__ import annotations

import functools
from dataclasses import replace

from attnc.backends.gpu.lower import numbers
from attnc.backends.gpu.lower.elements import Elements
from attnc.backends.gpu.lower.layout import Grid, Layout
from attnc.backends.gpu.lower.lockstep import Lockstep
from attnc.backends.gpu.lower.sheets import Shelves
from attnc.backends.gpu.lower.tactics import Tactics
from attnc.backends.gpu.lower.tensors import load_element
from attnc.backends.gpu.teams.supply import Teamwork, suits_teams
from attnc.backends.gpu.teams.workgroup import Teams
from attnc.backends.targets.gpu import Gpu
from attnc.ir.builder import building
from attnc.ir.nodes import Kernel, Program


def distribute(program: Program, target: Gpu, tactics: Tactics | Teamwork) -> Program:
    with building(hoists=False) as builder:
        tensors = {tensor.name: builder.declare(tensor) for tensor in program.tensors}
        for name, dtype in program.scalars.items():
            numbers.parameter(name, dtype, target)
        prelude = Elements(Layout(Grid(target, (), ()), (), ()), tensors, load_element)
        for tensor in program.workspaces:
            shape = tuple(map(prelude.scalar, tensor.shape or ()))
            tensors[tensor.name] = builder.declare(replace(tensor, shape=shape))
        shelves = Shelves(target)
        for kernel in program.kernels:
            work = _work(kernel, target, tactics, shelves)
            body = functools.partial(work.run, prelude, program.prelude)
            builder.kernel(kernel.name, prelude.scalar(kernel.items), body, work.threads)
        lane = builder.finish("gpu lane")
    if isinstance(tactics, Tactics):
        lane = replace(lane, kernels=tuple(_limited(x, tactics.registers) for x in lane.kernels))
    return (
        lane if target.is_ieee else replace(lane, prelude=numbers.without_infinities(lane.prelude))
    )


def _limited(kernel: Kernel, registers: int | None) -> Kernel:
    if registers and any(op.name == "mma" for op in kernel.body.walk()):
        return replace(kernel, registers=registers)
    return kernel


def _work(
    kernel: Kernel, target: Gpu, tactics: Tactics | Teamwork, shelves: Shelves
) -> Lockstep | Teams:
    if isinstance(tactics, Tactics):
        return Lockstep(kernel.body, target, tactics, shelves)
    if suits_teams(kernel.body):
        return Teams(kernel, target, tactics, shelves)
    return Lockstep(kernel.body, target, Tactics(), shelves)
