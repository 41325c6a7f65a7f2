"""Dropout's mask is fair, is the same in both passes, and hangs on nothing but its seed."""

import numpy as np
import pytest
import torch
from support.arrays import qkv
from support.differentiate import both_passes
from support.dropout import check_dropout, mask_of

import attnc
from attnc.calls import gradients
from attnc.calls.dropout import Dropout
from attnc.runtime.binder import forget_calls


def assert_standard_normal(scores):
    """Sums of many independent bits, each divided by its standard deviation."""
    assert abs(scores.mean()) < 5 / scores.size**0.5
    assert abs(scores.var() - 1) < 5 * (2 / scores.size) ** 0.5
    assert np.abs(scores).max() < 6.5


@pytest.mark.parametrize(("p", "seed"), [(0.1, 0), (0.5, 1), (0.9, 2**63 + 5)])
def test_the_mask_is_like_independent_draws(p, seed):
    def bits(seed):
        return (mask_of(Dropout(p, seed), 2, 512, 512) - (1 - p)) / (p * (1 - p)) ** 0.5

    x = bits(seed)
    neighbours = [np.roll(x, 1, axis) for axis in range(4)]
    others = [bits(seed + 1), bits(seed + 2**32), bits(~seed)]
    corners = neighbours[2] * neighbours[3] * np.roll(x, (1, 1), (2, 3))
    for product in [x, *(x * y for y in neighbours + others)]:
        for axis in (2, 3):
            assert_standard_normal(product.sum(axis) / 512**0.5)
    assert abs((x * corners).mean()) < 5 / x.size**0.5
    for matrix in (x[0, 0], x[0, 0].T):  # every pair of rows, and of keys
        pairs = (matrix @ matrix.T)[np.triu_indices(512, 1)] / 512**0.5
        assert abs(pairs.var() - 1) < 0.05 and np.abs(pairs).max() < 7


@pytest.mark.parametrize(
    "schedule",
    [attnc.Schedule(query_tile=3, key_tile=7, key_splits=2), attnc.Schedule(fused=False)],
)
def test_the_mask_does_not_depend_on_the_schedule(schedule):
    dropout = Dropout(0.4, 5)
    np.testing.assert_array_equal(
        mask_of(dropout, 2, 30, 50, schedule=schedule), mask_of(dropout, 2, 30, 50)
    )


def test_both_passes_drop_the_same_weights(rng):
    check_dropout(rng)


def test_a_repeated_call_takes_its_own_seed(rng):
    arrays = qkv(rng, 20, 30)
    first, second, third = (both_passes(*arrays, dropout=Dropout(0.5, x))[0] for x in (1, 2, 1))
    forget_calls()
    fresh, *_ = both_passes(*arrays, dropout=Dropout(0.5, 2))
    np.testing.assert_equal(first, third)
    np.testing.assert_equal(second, fresh)
    assert not np.array_equal(first["v"], second["v"])


def test_everything_may_be_dropped(rng):
    q, k, v = qkv(rng, 20, 30)
    out, lse = gradients.forward(q, k, v, dropout=Dropout(1, 0))
    found = gradients.backward(q, k, v, out, lse, q, dropout=Dropout(1, 0))
    assert not any(x.any() for x in (out, *found[:3]))


def test_seeds_come_from_torch():
    q = torch.ones(1, 1, 16, 8).cumsum(2)

    def dropped(p):
        return attnc.torch.scaled_dot_product_attention(q * 0, q, q, dropout_p=p).tolist()

    torch.manual_seed(0)
    first, second = dropped(0.5), dropped(0.5)
    torch.manual_seed(0)
    dropped(0.0)
    assert dropped(0.5) == first != second


@pytest.mark.parametrize("p", [-0.1, 1.5, np.nan, "half"])
def test_a_bad_probability(p):
    with pytest.raises(attnc.InputError, match="dropout probability"):
        gradients.forward(*np.ones((3, 2, 2), "f4"), dropout=Dropout(p, 0))
