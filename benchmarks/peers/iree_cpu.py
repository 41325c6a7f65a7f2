"""IREE's attention op on its CPU back end, compiled for this processor and the shapes at hand."""

import functools
import importlib.metadata

import numpy as np
from iree import compiler, runtime

from benchmarks.peers.problem import Built

VERSION = importlib.metadata.version("iree-base-compiler")
_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_MODULE = """
func.func @attend({parameters}) -> {result} {{
  %scale = arith.constant {scale:.9e} : f32
  %empty = tensor.empty() : {result}
  %out = iree_linalg_ext.attention <indexing_maps = [{maps}]>
      ins({names} : {types}) outs(%empty : {result}) {{
  ^bb0(%score: f32):
    iree_linalg_ext.yield %score : f32
  }} -> {result}
  return %out : {result}
}}
"""


def ops(problem, threads):
    yield "attention", functools.partial(_attention, problem, threads)


@functools.cache
def _config(threads):
    runtime.flags.parse_flags(f"--task_topology_max_group_count={threads}")
    return runtime.Config("local-task")


def _operands(problem):
    """Each array with its axes. The heads of a group are further rows, and `causal` is a mask."""
    (batch, kv_heads, keys, dim), arrays = problem.k.shape, problem.arrays
    operands = {
        "q": (problem.q.reshape(batch * kv_heads, -1, dim), "b, m, d"),
        "k": (problem.k.reshape(-1, keys, dim), "b, k, d"),
        "v": (
            arrays["v"].reshape(-1, *arrays["v"].shape[2:]),
            "b, n, k" if problem.v_is_transposed else "b, k, n",
        ),
    }
    if problem.causal:
        hidden = np.triu(np.full((keys, keys), -np.inf), 1).astype(problem.q.dtype)
        operands["mask"] = np.tile(hidden, (problem.q.shape[1] // kv_heads, 1)), "m, k"
    elif problem.mask is not None:
        operands["mask"] = problem.mask.reshape(batch * kv_heads, -1, keys), "b, m, k"
    return operands


def _source(operands):
    def tensor(x):
        return f"tensor<{'x'.join(map(str, x.shape))}x{_TYPES[x.dtype.name]}>"

    q = operands["q"][0]
    parameters = [(f"%{name}", tensor(x), axes) for name, (x, axes) in operands.items()]
    names, types, maps = zip(*parameters[:3], ("%scale", "f32", ""), *parameters[3:], strict=True)
    return _MODULE.format(
        parameters=", ".join(f"{name}: {kind}" for name, kind, _ in parameters),
        result=tensor(q),
        scale=q.shape[2] ** -0.5,
        maps=", ".join(f"affine_map<(b, m, n, d, k) -> ({axes})>" for axes in (*maps, "b, m, n")),
        names=", ".join(names),
        types=", ".join(types),
    )


def _attention(problem, threads):
    operands, config = _operands(problem), _config(threads)
    flags = ["--iree-llvmcpu-target-cpu=host", "--iree-opt-level=O3"]
    code = compiler.compile_str(_source(operands), target_backends=["llvm-cpu"], extra_args=flags)
    module = runtime.load_vm_module(runtime.VmModule.copy_buffer(config.vm_instance, code), config)
    inputs = [runtime.asdevicearray(config.device, x) for x, _ in operands.values()]
    queries = problem.q.shape[2]
    return Built(lambda: module.attend(*inputs), lambda out: out.to_host()[-1, -queries:])
