"""A GPU lane IR program as an LLVM module, with one entry per kernel as `abi.py` describes.

LLVM ends the process when it meets what a chip cannot do, so that is all refused here.
"""

from __future__ import annotations

from functools import cache

import llvmlite.binding as llvm

from attnc.backends import abi
from attnc.backends.gpu.emit.amd_writer import AmdWriter
from attnc.backends.gpu.emit.hopper_writer import HopperWriter
from attnc.backends.gpu.emit.nvidia_writer import NvidiaWriter
from attnc.backends.gpu.emit.writer import GpuWriter
from attnc.backends.guards import exclusive
from attnc.backends.llvm.machine_code import Machine
from attnc.backends.targets.gpu import GPUS, Gpu, Mma
from attnc.errors import ScheduleError, UnsupportedError
from attnc.ir.dtypes import F32
from attnc.ir.gpu_ops import access_bytes
from attnc.ir.nodes import Kernel, Op, Program
from attnc.ir.verify import MalformedProgram

WRITERS: dict[str, type[GpuWriter]] = {"amd": AmdWriter, "nvidia": NvidiaWriter}
_MOST_PARAMETER_WORDS = 512


def gpu_module(program: Program, target: Gpu) -> str:
    words = abi.gpu_signature(program).words[abi.FIRST_ITEM] + 1
    words += len(abi.boxes_of(program)) * (1 + abi.MAP_BYTES // 8)
    if words > _MOST_PARAMETER_WORDS:
        raise UnsupportedError(
            f"This kernel has {words:,} addresses, strides and numbers for parameters, and a GPU "
            f"takes {_MOST_PARAMETER_WORDS}; let its mods capture fewer arrays and numbers."
        )
    for kernel in program.kernels:
        _check(kernel, GPUS[target.name])
    has_teams, declarations = any(x.has_teams for x in program.kernels), dict[str, None]()
    writer = HopperWriter if has_teams else WRITERS[target.vendor]
    functions = [writer(declarations, program, each, target).function() for each in program.kernels]
    return "\n\n".join([f'target triple = "{writer.triple}"', *functions, *declarations]) + "\n"


@cache
@exclusive
def gpu_machine(target: Gpu) -> Machine:
    writer = WRITERS[target.vendor]
    for option in writer.llvm_options:
        llvm.set_option("attnc", option)
    return Machine(writer.triple, _passes, target.name, target.llvm_features, 3, *writer.models)


def _passes(_: llvm.PassBuilder) -> llvm.ModulePassManager:
    """Only these, since whatever more left a loop would take a register."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    return passes


def _check(kernel: Kernel, chip: Gpu) -> None:
    if kernel.shared_bytes > chip.memory_limit_bytes:
        raise ScheduleError(
            f"The kernel {kernel.name} needs {kernel.shared_bytes:,} bytes of shared memory; "
            f"{chip.name} has {chip.memory_limit_bytes:,}. Choose smaller tiles."
        )
    if not 1 <= kernel.threads <= chip.most_threads:
        raise ScheduleError(
            f"The kernel {kernel.name} has {kernel.threads:,} threads in a workgroup; "
            f"{chip.name} allows {chip.most_threads:,}. Choose fewer subgroups."
        )
    for op in kernel.body.walk():
        if not _has_instruction(op, chip):
            raise MalformedProgram(f"{chip.name} has no instruction for this {op.name}")


def _has_instruction(op: Op, chip: Gpu) -> bool:
    match op.name:
        case "get" | "put":
            return access_bytes(op) in (1, 2, 4, 8, 16)
        case "copy":
            return chip.copies_async and op.attrs["size_bytes"] in (4, 8, 16)
        case "wait":
            return chip.copies_async
        case "get_matrices":
            return chip.gets_matrices and op.results[0].size_bytes in (4, 8, 16)
        case "exchange":
            return op.results[0].size_bytes == 4 and 0 <= op.attrs["mask"] < chip.lanes
        case "uniform":
            return op.results[0].size_bytes == 4
        case "quick_exp2" | "quick_reciprocal":
            return op.results[0].dtype is F32 and op.results[0].lanes == 1
        case "teams":
            return chip.squad_matrix is not None
        case "mma":
            return any(_is_use_of(op, matrix) for matrix in chip.matrices)
    return True


def _is_use_of(op: Op, matrix: Mma) -> bool:
    a, b, c = (x.dtype for x in op.operands)
    lanes = [2 ** len(x.elements) for x in (matrix.a, matrix.b, matrix.c)]
    known = op.attrs["matrix"] == matrix.name and matrix.takes(a) and (b, c) == (a, F32)
    return known and [x.lanes for x in op.operands] == lanes
