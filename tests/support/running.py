"""Ways to run an op or a program that the public calls do not offer."""

import os
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import numpy as np

import attnc
from attnc.backends.artifact import Artifact
from attnc.backends.cpu.module import signature_of
from attnc.backends.cpu.stages import CpuBackend
from attnc.backends.pipeline import Lowering
from attnc.backends.targets.cpu import PORTABLE, host, scalar
from attnc.backends.targets.cpu_units import AVX512_BF16, BFDOT
from attnc.backends.targets.gpu import GPUS
from attnc.calls.bind import views_of
from attnc.calls.devices import Emulated
from attnc.calls.mods.tracing import trace_mods
from attnc.calls.plan import plan_for, plan_on, scalars_of
from attnc.calls.prepare import by_regime, prepare
from attnc.compiler.compile import compiled_op
from attnc.compiler.search import search
from attnc.op.parameters import Options
from attnc.runtime.arrays.view import view_of
from attnc.runtime.devices.device import Job
from attnc.runtime.devices.processor import Processor
from attnc.runtime.interpreter import interpret

LEVELS = ("tile", "lane")
# LLVM splits or joins vectors as it must, so this machine can run the code of any width.
TARGETS = {
    "host": host(),
    "scalar": scalar(),
    "16-byte": replace(host(), vector_bytes=16, block_rows=6, block_vectors=4, matrices=()),
    "64-byte": replace(host(), vector_bytes=64, block_rows=8, block_vectors=2, matrices=()),
    "no-f16c": replace(host(), features=host().features - {"f16c"}),
}
UNITS = {
    name: PORTABLE[name] for name in ("sapphirerapids", "graniterapids", "znver4", "neoverse-v1")
}
UNITS["bfdot"] = replace(UNITS["neoverse-v1"], matrices=(BFDOT,))
_ALL = TARGETS | UNITS | {"host with vdpbf16ps": replace(host(), matrices=(AVX512_BF16,))}


def _prepared(q, k, v, options):
    given = Options().updated(options)
    return prepare(
        views_of(q, k, v, given), given, trace_mods(given, q)
    ), given.schedule or attnc.Schedule()


def lowering_of(q, k, v, **options):
    call, schedule = _prepared(q, k, v, options)
    return search(call.op, schedule, host(), host().memory_limit_bytes).lowering


def interpreted(level, target="host"):
    """Like `attnc.attention`, in the interpreter. It also takes `describe`'s index arrays."""
    target = _ALL[target]

    def run(q, k, v, **options):
        call, schedule = _prepared(q, k, v, options)
        results = {
            name: np.full(call.shape(name), np.nan, operand.dtype.numpy)
            for name, operand in call.op.operands.items()
            if name in ("out", "lse")
        }
        views = {name: view_of(name, array) for name, array in results.items()}
        for part in by_regime(call):
            lowering = search(part.op, schedule, target, target.memory_limit_bytes).lowering
            scalars = scalars_of(part) | {"threads": 2}
            _interpret(lowering, level, part.tensors | views, scalars)
        return tuple(results.values()) if call.op.lse else results["out"]

    return run


def _interpret(lowering, level, views, scalars):
    arena_bytes = lowering.arena_bytes if level == "lane" else 0
    interpret(getattr(lowering, level), views, scalars, arena_bytes)


def native(target):
    """Like `attnc.attention`, for one of `TARGETS`."""
    target = _ALL[target]

    def run(q, k, v, **options):
        call, schedule = _prepared(q, k, v, options)
        limit = target.memory_limit_bytes
        parts = [(x, compiled_op(x.op, schedule, target, limit)) for x in by_regime(call)]
        return plan_on(Processor(host()), call, parts).run()

    return run


def emulated(target, memory_limit=None):
    """Like `attnc.attention`, in the emulator. It also takes `describe`'s index arrays."""
    gpu = GPUS[target] if isinstance(target, str) else target
    gpu = replace(gpu, memory_limit_bytes=memory_limit or gpu.memory_limit_bytes)

    def run(q, k, v, **options):
        call, schedule = _prepared(q, k, v, options)
        return plan_for(call, Options(schedule=schedule, target=Emulated(gpu))).run()

    return run


def runner(program, how, target="host"):
    """A function of the program's arrays and scalars. `how` is "native" or one of `LEVELS`."""
    lowering = Lowering(CpuBackend(), program, TARGETS[target])
    if how == "native":
        report = {"memory_bytes": lowering.arena_bytes}
        artifact = Artifact(host(), lowering.code, signature_of(lowering.lane), report)

    def run(**arguments):
        views = {name: view_of(name, x) for name, x in arguments.items() if np.ndim(x)}
        scalars = {name: x for name, x in arguments.items() if not np.ndim(x)}
        if how == "native":
            Processor(host()).launch([Job(artifact, scalars, 1e6)], views)
        else:
            _interpret(lowering, how, views, scalars)

    return run


def start_python(source, **environment):
    """A new process that can import attnc and this package."""
    folders = [Path(attnc.__file__).parents[1], Path(__file__).parents[1]]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders)), **environment}
    command = [sys.executable, "-X", "faulthandler", "-c", textwrap.dedent(source)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def output_of(process):
    """The time limit only turns a hang into a failure."""
    try:
        out, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return out


def run_python(source, **environment):
    return output_of(start_python(source, **environment))
