"""From LLVM text to optimised text, assembly or an object file."""

from __future__ import annotations

import os
import threading
from functools import cache

import llvmlite.binding as llvm

from attnc.backends.targets.cpu import PORTABLE, Cpu, host

# LLVM's target machines are not safe to share between threads.
llvm_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit a compile that is half done
    os.register_at_fork(
        before=llvm_lock.acquire,
        after_in_parent=llvm_lock.release,
        after_in_child=llvm_lock.release,
    )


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


def object_code(text: str, target: Cpu) -> bytes:
    with llvm_lock:
        code: bytes = target_machine(target).emit_object(_optimised(text, target))
    return code


def assembly(text: str, target: Cpu) -> str:
    with llvm_lock:
        listing: str = target_machine(target).emit_assembly(_optimised(text, target))
    return listing
