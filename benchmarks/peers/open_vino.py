"""OpenVINO's ScaledDotProductAttention, compiled for the shapes at hand."""

import functools

import numpy as np
import openvino as ov
from openvino import opset13 as nodes

from benchmarks.peers.problem import Built

VERSION = ov.__version__.split("-")[0]
_TYPES = {"float32": ov.Type.f32, "float16": ov.Type.f16, "bfloat16": ov.Type.bf16}


def ops(problem, threads):
    yield "ScaledDotProductAttention", functools.partial(_attention, problem, threads)


def _repeated(cache, group):
    """Grouped heads, in the form that exported models have."""
    if group == 1:
        return cache
    batch, heads, keys, dim = cache.shape
    spread = nodes.broadcast(nodes.unsqueeze(cache, 2), [batch, heads, group, keys, dim])
    return nodes.reshape(spread, [batch, heads * group, keys, dim], False)


def _attention(problem, threads):
    dtype, arrays = problem.q.dtype, list(problem.arrays.values())
    element, group = _TYPES[dtype.name], problem.q.shape[1] // problem.k.shape[1]
    q, k, v, *mask = parameters = [nodes.parameter(x.shape, element) for x in arrays]
    v = nodes.transpose(v, [0, 1, 3, 2]) if problem.v_is_transposed else v
    out = nodes.scaled_dot_product_attention(
        q, _repeated(k, group), _repeated(v, group), *mask, causal=problem.causal
    )
    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    settings["ENABLE_CPU_PINNING"] = False  # or it may pin the thread that runs all the others
    if dtype == np.float32:  # by default it computes in bf16 where the processor can
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    model = ov.Core().compile_model(ov.Model([out], parameters), "CPU", settings)
    request = model.create_infer_request()
    for position, x in enumerate(arrays):
        bits = x.view(np.float16) if x.itemsize == 2 else x
        request.set_input_tensor(position, ov.Tensor(bits, ov.Shape(x.shape), element))
    return Built(
        lambda: request.infer(share_outputs=True),
        lambda _: request.get_output_tensor().data.view(dtype)[-1, -1],
    )
