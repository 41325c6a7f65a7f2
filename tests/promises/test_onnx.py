"""The conformance cases of ONNX's Attention operator, for its main output."""

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as onnx_cases
from onnx.backend.test.case.node import attention  # noqa: F401  (importing it makes the cases)
from support.accuracy import assert_accurate

import attnc

# The public `collect_testcases` would generate every other operator's cases too.
CASES = [x for x in onnx_cases._NodeTestCases if x.model.graph.node[0].op_type == "Attention"]
_INPUTS = ("q", "k", "v", "mask", "past_k", "past_v", "kv_lengths")


def translated(node, arrays):
    """Q, K and V as [batch, heads, length, dim], and the options."""
    attributes = {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}
    names = [ours for ours, theirs in zip(_INPUTS, node.input, strict=False) if theirs]
    given = dict(zip(names, arrays, strict=True))
    q, k, v = (given[name] for name in "qkv")
    if q.ndim == 3:
        heads = attributes["q_num_heads"], attributes["kv_num_heads"], attributes["kv_num_heads"]
        split = zip((q, k, v), heads, strict=True)
        q, k, v = (x.reshape(*x.shape[:2], count, -1).swapaxes(1, 2) for x, count in split)
    options = {
        "scale": attributes.get("scale"),
        "softcap": attributes.get("softcap") or None,
        "causal": bool(attributes.get("is_causal")),
        "kv_lengths": given.get("kv_lengths"),
        "q_offset": "end" if "kv_lengths" in given else 0,
    }
    if "past_k" in given:
        k, v = np.concatenate([given["past_k"], k], 2), np.concatenate([given["past_v"], v], 2)
        options["q_offset"] = given["past_k"].shape[2]
    sides = [attributes.get(f"{side}_window_size", -1) for side in ("left", "right")]
    options["window"] = tuple(None if side < 0 else side for side in sides)
    if (mask := given.get("mask")) is not None:  # a short mask hides the remaining keys
        hidden = False if mask.dtype == bool else -np.inf
        rest = np.full((*mask.shape[:-1], k.shape[2] - mask.shape[-1]), hidden, mask.dtype)
        options["mask"] = np.concatenate([mask, rest], -1)
    return (q, k, v), options


def test_there_are_cases():
    assert len(CASES) > 80


@pytest.mark.thorough
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name.removeprefix("test_attention_"))
def test_case(case):
    ((inputs, (expected, *_)),) = case.data_sets
    arrays, options = translated(case.model.graph.node[0], inputs)
    out = attnc.attention(*arrays, **options)
    assert_accurate(out, *arrays, **options)
    out = out.swapaxes(1, 2).reshape(expected.shape) if expected.ndim == 3 else out
    assert out.dtype == expected.dtype
    # ONNX's own test runner allows bf16 two steps, since its expected values round at every stage.
    rtol = 2**-6 if out.dtype.name == "bfloat16" else case.rtol
    np.testing.assert_allclose(out.astype(float), expected.astype(float), rtol, case.atol)
