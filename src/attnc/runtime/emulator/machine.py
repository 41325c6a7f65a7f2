"""Launch the kernels of a program, one after another."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from attnc.backends.launch_plan import asks_for_workgroups
from attnc.backends.targets.gpu import Gpu
from attnc.ir.nodes import Kernel, Program
from attnc.runtime.arrays.view import view_of
from attnc.runtime.emulator.banks import Banks
from attnc.runtime.emulator.batch import Batch
from attnc.runtime.emulator.frame import Run
from attnc.runtime.emulator.global_memory import GlobalMemory, Workspace
from attnc.runtime.emulator.lanes import EmulationFault
from attnc.runtime.emulator.teams.workgroup import run_workgroup

_BATCH_THREADS = 4096  # enough to hide NumPy's cost per call, and few enough to stay in cache
_FEW_WORKGROUPS = 2  # for a kernel that shares out its items, so that each takes several


def emulate(
    program: Program,
    target: Gpu,
    tensors: Mapping[str, Any],
    scalars: Mapping[str, float],
    banks: Banks | None = None,
) -> None:
    """Results are written into `tensors`, which are arrays or views; an absent one may be None.

    Conflicts in shared memory are added to `banks`.
    """
    memories = {
        name: GlobalMemory(name, view_of(name, array))
        for name, array in tensors.items()
        if array is not None
    }
    prelude = Kernel("prelude", program.kernels[0].items, program.prelude)
    run = Run(program, prelude, 1, target, memories, scalars, banks)
    with np.errstate(all="ignore"):
        sizes = Batch.after_prelude(run, range(1))
        workspaces = []
        for tensor in program.workspaces:
            shape = [sizes[size].item() for size in tensor.shape or ()]
            workspaces.append(Workspace(tensor.name, shape, tensor.dtype.numpy))
            memories[tensor.name] = workspaces[-1]
        for kernel in program.kernels:
            workgroups = sizes[kernel.items].item()
            if asks_for_workgroups(program, kernel):
                workgroups = min(workgroups, _FEW_WORKGROUPS)
            launch(replace(run, kernel=kernel, workgroups=workgroups), range(workgroups))
            for workspace in workspaces:
                workspace.settle()


def launch(run: Run, items: range) -> None:
    kernel, target = run.kernel, run.target
    if kernel.threads % target.lanes or kernel.threads > target.most_threads:
        raise EmulationFault(f"{target.name} has no workgroups of {kernel.threads} threads")
    if kernel.has_teams:
        for item in items:
            run_workgroup(run, item)
        return
    step = _BATCH_THREADS // kernel.threads
    for start in range(0, len(items), step):
        batch = Batch.after_prelude(run, items[start : start + step])
        batch.block(kernel.body, [batch.item_of[:, None, None]])
