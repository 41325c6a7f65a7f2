"""`attnc.merge` joins results over disjoint sets of keys."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from support.accuracy import assert_accurate
from support.arrays import as_torch, assert_same_bits, negative, normal, qkv

import attnc


def in_parts(q, k, v, cuts, sinks=None, **options):
    results = [
        attnc.attention(
            *(q, k[..., start:stop, :], v[..., start:stop, :]),
            q_offset=30 - start,
            sinks=sinks if start == cuts[-2] else None,
            return_lse=True,
            **options,
        )
        for start, stop in pairwise(cuts)
    ]
    return tuple(zip(*results, strict=True))


@pytest.mark.parametrize("dtype", ["f32", "f64", "f16", "bf16"])
def test_parts_give_the_whole(rng, dtype):
    q, k, v = qkv(rng, 37, 70, dv=130, dtype=dtype)
    options = {"causal": True, "window": (20, 0), "softcap": 4.0, "sinks": normal(rng, (2,))}
    merged = attnc.merge(*in_parts(q, k, v, [0, 9, 9, 50, 70], **options))
    assert_accurate(merged, q, k, v, q_offset=30, **options)


def test_lists_stacks_strides_and_tensors(rng):
    outs, lses = normal(rng, (3, 2, 5, 9), "bf16"), normal(rng, (3, 2, 5))
    expected = attnc.merge(list(outs), list(lses))
    tensors = as_torch(outs), as_torch(lses)
    for arguments in [(outs, lses), map(negative, (outs, lses)), tensors, map(list, tensors)]:
        arguments = list(arguments)
        for ours, theirs in zip(attnc.merge(*arguments), expected, strict=True):
            assert torch.is_tensor(ours) == torch.is_tensor(arguments[0][0])
            assert_same_bits(ours, theirs)


def test_a_part_that_saw_no_key_has_no_effect():
    outs = np.array([[[1, 2], [np.nan, 9]], [[np.nan, 9], [9, np.inf]]], np.float32)
    out, lse = attnc.merge(outs, np.array([[3, -np.inf], [-np.inf, -np.inf]], np.float32))
    assert (out.tolist(), lse.tolist()) == ([[1, 2], [0, 0]], [3, -np.inf])


def test_extreme_and_nan_sums():
    outs = np.array([[[1.0]] * 3, [[3.0]] * 3], np.float32)
    out, _ = attnc.merge(outs, np.array([[-3e38, 3e38, np.nan], [-3e38, -3e38, 0]], np.float32))
    np.testing.assert_array_equal(out[:, 0], [2, 1, np.nan])


@pytest.mark.parametrize("shape", [(4,), (0, 4), (4, 0), (1, 1)], ids=str)
def test_small_shapes(shape):
    out, lse = attnc.merge(np.ones((2, *shape), np.float32), np.zeros((2, *shape[:-1]), np.float32))
    np.testing.assert_array_equal(out, np.ones(shape, np.float32), strict=True)
    np.testing.assert_allclose(lse, np.full(shape[:-1], np.log(2), np.float32), 1e-6, strict=True)
