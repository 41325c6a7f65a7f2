"""ONNX Runtime's three attention ops. None has a CPU kernel for bf16.

Two of them want Q as [batch, length, heads * dim]. It is put that way before the timing.
"""

import functools

import numpy as np
import onnxruntime as ort
from onnx import helper

from benchmarks.peers.problem import Built

ort.disable_telemetry_events()
VERSION = ort.__version__
_CONTRIB = "com.microsoft"


def ops(problem, threads):
    q, k = problem.q, problem.k
    if q.dtype not in (np.float32, np.float16):
        return
    yield "Attention", functools.partial(_attention, problem, threads)
    if q.shape[1] == k.shape[1]:
        yield "MultiHeadAttention", functools.partial(_multi_head, problem, threads)
    if q.shape[2] <= k.shape[2] and problem.mask is None:
        yield "GroupQueryAttention", functools.partial(_group_query, problem, threads)


def quantised_ops(problem, threads):
    for dtype in (np.float32, np.float16):
        typed = problem._replace(**{x: getattr(problem, x).astype(dtype) for x in "qkv"})
        for bits in (8, 4):
            label = f"int{bits}, Q in f{8 * dtype().itemsize}"
            yield label, bits, functools.partial(_group_query, typed, threads, bits)


def _quantised(x, bits):
    """With one scale. Four bits are stored with 8 added."""
    scale = np.float32(abs(x).max() / (2 ** (bits - 1) - 1))
    values = np.rint(x / scale).astype(np.int8)
    if bits == 4:
        values = (values + 8).view(np.uint8)
        values = values[..., ::2] | values[..., 1::2] << 4
    return values, scale[None]


def _session(nodes, inputs, outputs, threads):
    def element(array):
        return helper.np_dtype_to_tensor_dtype(array.dtype)

    graph = helper.make_graph(
        nodes,
        "attention",
        [helper.make_tensor_value_info(name, element(x), x.shape) for name, x in inputs.items()],
        [
            helper.make_tensor_value_info(x, element(inputs["q" if x == "out" else x[-1]]), None)
            for x in outputs
        ],
    )
    versions = [helper.make_opsetid("", 23), helper.make_opsetid(_CONTRIB, 1)]
    model = helper.make_model(graph, opset_imports=versions, ir_version=11)
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def _values(problem):
    """The nodes that give V as [batch, heads, keys, dim], and its name."""
    if problem.v_is_transposed:
        return [helper.make_node("Transpose", ["v"], ["values"], perm=[0, 1, 3, 2])], "values"
    return [], "v"


def _by_token(x):
    return np.ascontiguousarray(x.swapaxes(1, 2)).reshape(x.shape[0], x.shape[2], -1)


def _attention(problem, threads):
    (nodes, v), inputs = _values(problem), problem.arrays
    names = ["q", "k", v, *(["mask"] if "mask" in inputs else [])]
    nodes.append(helper.make_node("Attention", names, ["out"], is_causal=int(problem.causal)))
    session = _session(nodes, inputs, ["out"], threads)
    return Built(lambda: session.run(None, inputs)[0], lambda out: out[-1, -1])


def _multi_head(problem, threads):
    (nodes, v), inputs = _values(problem), problem.arrays | {"q": _by_token(problem.q)}
    names = ["q", "k", v, *(["", "", "mask"] if "mask" in inputs else [])]
    settings = {"num_heads": problem.q.shape[1], "unidirectional": int(problem.causal)}
    nodes.append(
        helper.make_node("MultiHeadAttention", names, ["out"], domain=_CONTRIB, **settings)
    )
    session, dim = _session(nodes, inputs, ["out"], threads), problem.v.shape[3]
    return Built(lambda: session.run(None, inputs)[0], lambda out: out[-1, :, -dim:])


def _group_query(problem, threads, bits=None):
    """The op appends the newest keys to a cache, which is bound in place so as not to be copied."""
    q, k, v = problem[:3]
    (batch, heads, queries, _), (_, kv_heads, keys, dim) = q.shape, v.shape
    inputs = {
        "q": _by_token(q),
        "new_k": _by_token(k[:, :, -queries:]),
        "new_v": _by_token(v[:, :, -queries:]),
        "k": k,
        "v": v,
        "last_keys": np.full(batch, keys - 1, np.int32),
        "keys": np.array([keys], np.int32),
    }
    outputs = ["out", "grown_k", "grown_v"]
    settings = {"num_heads": heads, "kv_num_heads": kv_heads, "causal": int(problem.causal)}
    names = list(inputs)
    for name in "kv" if bits else "":
        inputs[name], inputs[f"{name}_scale"] = _quantised(inputs[name], bits)
        names += [""] * (12 - len(names)) + [f"{name}_scale"]
        settings |= {f"{name}_quant_type": "PER_TENSOR", "kv_cache_bit_width": bits}
    node = helper.make_node("GroupQueryAttention", names, outputs, domain=_CONTRIB, **settings)
    session = _session([node], inputs, outputs, threads)
    values = {name: ort.OrtValue.ortvalue_from_numpy(x) for name, x in inputs.items()}
    binding = session.io_binding()
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("out")
    for name in ("k", "v"):
        binding.bind_ortvalue_output(f"grown_{name}", values[name])

    def call(keep_alive=(inputs, values)):
        session.run_with_iobinding(binding)

    return Built(call, lambda _: binding.get_outputs()[0].numpy()[-1, :, -dim:])
