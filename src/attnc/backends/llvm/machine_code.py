"""From LLVM text to optimised text, assembly or an object file."""

from __future__ import annotations

from functools import cache

import llvmlite.binding as llvm

from attnc.backends.guards import exclusive
from attnc.backends.targets.cpu import PORTABLE, Cpu, host


@cache
def target_machine(target: Cpu) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    flags = {f"+{feature}" for feature in target.features}
    if target.name not in PORTABLE and target.architecture == "x86_64":
        # A virtual machine may hide features that the model name implies.
        absent = set(llvm.get_host_cpu_features()) - target.features if host().features else ()
        flags.update(f"-{feature}" for feature in absent)
    machines = llvm.Target.from_triple(target.triple)
    features = ",".join(sorted(flags, reverse=True))
    return machines.create_target_machine(target.model, features, 2, "pic", "small")


def _optimised(text: str, target: Cpu) -> llvm.ModuleRef:
    machine = target_machine(target)
    module = llvm.parse_assembly(text, llvm.create_context())
    module.data_layout = str(machine.target_data)
    module.verify()
    # Lane IR is already unrolled and vectorized as it should be.
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = False
    tuning.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    return module


@exclusive
def object_code(text: str, target: Cpu) -> bytes:
    code: bytes = target_machine(target).emit_object(_optimised(text, target))
    return code


@exclusive
def assembly(text: str, target: Cpu) -> str:
    listing: str = target_machine(target).emit_assembly(_optimised(text, target))
    return listing
