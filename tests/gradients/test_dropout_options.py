"""`dropout` and `seed`, as options of every call."""

import numpy as np
import pytest
import torch
from support.accuracy import assert_accurate
from support.arrays import as_torch, assert_same_bits, normal, paginate, qkv
from support.differentiate import assert_near, exact

import attnc


def test_the_reference_drops_the_same_weights(rng):
    q, k, v = qkv(rng, 40, 50, group=2)
    outs = [attnc.attention(q, k, v, dropout=0.25, seed=x) for x in (5, np.array([5]), 2**40 + 5)]
    assert_same_bits(outs[0], outs[1])
    for out, seed in zip(outs[1:], (5, 2**40 + 5), strict=True):
        expected = attnc.reference(q, k, v, dropout=0.25, seed=seed)
        np.testing.assert_allclose(out, expected, atol=2e-6)
    assert_accurate(attnc.attention(q, k, v, dropout=0, seed=5), q, k, v)


def test_pages_drop_what_the_plain_call_does(rng):
    q, k, v = qkv(rng, 1, 50)
    out = attnc.paged_attention(q, *paginate(rng, k, v, [50, 50], 8), 50, dropout=0.5, seed=1)
    np.testing.assert_allclose(out, attnc.reference(q, k, v, dropout=0.5, seed=1), atol=2e-6)


def test_torch_draws_the_seed_once_for_both_passes(rng):
    operands, d_out = qkv(rng, 40, 50, group=2), normal(rng, (2, 4, 40, 16))
    leaves = [as_torch(x).requires_grad_() for x in operands]
    torch.manual_seed(0)
    out, again = (attnc.attention(*leaves, dropout=0.25) for _ in range(2))
    assert not torch.equal(out, again)
    torch.manual_seed(0)
    kept = attnc.weights(*(x.detach() for x in leaves[:2]), dropout=0.25) != 0
    assert abs(kept.float().mean() - 0.75) < 0.02
    found = dict(zip("qkv", torch.autograd.grad(out, leaves, as_torch(d_out)), strict=True))
    assert_near(found, exact(*operands, d_out, keep=kept.double() / 0.75), "f4")


def test_a_kernel_takes_a_new_chance_and_seed(rng, tmp_path):
    q, k, v = qkv(rng, 40, 50, group=2)
    attnc.compile(attnc.describe(q, k, v, dropout=0.25)).save(tmp_path / "kernel")
    kernel, tensors = attnc.load(tmp_path / "kernel"), [as_torch(x) for x in (q, k, v)]
    assert_same_bits(
        kernel(q, k, v, dropout=0.5, seed=3), attnc.attention(q, k, v, dropout=0.5, seed=3)
    )
    assert_accurate(kernel(q, k, v, dropout=0.0), q, k, v)
    assert not torch.equal(kernel(*tensors), kernel(*tensors))
    with pytest.raises(attnc.InputError, match="compiled without dropout"):
        attnc.compile(attnc.describe(q, k, v))(q, k, v, dropout=0.5, seed=3)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dropout": 0.5}, "needs a seed"),
        ({"dropout": 1.5, "seed": 0}, "from 0 to 1"),
        ({"dropout": "some", "seed": 0}, "dropout"),
        ({"dropout": np.ones(2)}, "one number"),
        ({"dropout": 0.5, "seed": 0.5}, "give an integer"),
    ],
)
def test_bad_options(rng, options, words):
    with pytest.raises(attnc.InputError, match=words):
        attnc.attention(*qkv(rng, 3, 5), **options)
