"""From a GPU's LLVM text to what its driver loads, and what that code says of itself."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm

from attnc.backends import abi
from attnc.backends.gpu.emit import hsaco, ptxas
from attnc.backends.gpu.emit.module import WRITERS
from attnc.backends.guards import exclusive
from attnc.backends.targets.gpu import Gpu


class Usage(NamedTuple):
    """What one kernel takes. None stands for what the code does not tell."""

    name: str  # the kernel's, without the prefix of its symbol
    registers: int | None  # of 4 bytes, for one thread
    spills: int | None  # registers that one thread keeps in memory
    scalar_spills: int | None  # AMD's scalar registers that are kept in lanes of a vector register
    shared_bytes: int | None  # PTX leaves this to the launch


@exclusive
def gpu_code(module: str, target: Gpu) -> bytes:
    """A loadable `.hsaco` for AMD, and PTX for NVIDIA."""
    if target.vendor == "nvidia":
        return gpu_assembly(module, target).encode()
    machine = _machine(target.name, target.vendor)
    return hsaco.link(machine.emit_object(_optimised(module, machine)))


@exclusive
def gpu_assembly(module: str, target: Gpu) -> str:
    machine = _machine(target.name, target.vendor)
    listing: str = machine.emit_assembly(_optimised(module, machine))
    return listing


def usage(code: bytes, target: Gpu) -> list[Usage]:
    """One entry per kernel, in the order of the program."""
    prefix = abi.gpu_symbol("")
    if target.vendor == "amd":
        return [
            Usage(
                kernel[".name"].removeprefix(prefix),
                kernel[".vgpr_count"],
                kernel[".vgpr_spill_count"],
                kernel[".sgpr_spill_count"],
                kernel[".group_segment_fixed_size"],
            )
            for kernel in hsaco.metadata(code)["amdhsa.kernels"]
        ]
    return [
        Usage(symbol.removeprefix(prefix), registers, spills, None, None)
        for symbol, (registers, spills) in ptxas.registers_and_spills(code, target.name).items()
    ]


@cache
def _machine(chip: str, vendor: str) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machines = llvm.Target.from_triple(WRITERS[vendor].triple)
    if vendor == "amd":
        return machines.create_target_machine(chip, "", 3, "pic", "small")
    llvm.set_option("attnc", "-nvptx-short-ptr")  # shared addresses in 32 bits
    return machines.create_target_machine(chip, "+ptx80", 3, "default", "default")


def _optimised(text: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(text, llvm.create_context())
    module.data_layout = str(machine.target_data)
    module.verify()
    # Lane IR is already unrolled, and whatever more left a loop would take a register.
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    passes = llvm.create_new_module_pass_manager()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, builder)
    return module
