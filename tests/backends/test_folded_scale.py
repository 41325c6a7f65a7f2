"""On a matrix instruction's path the scale enters with the exponential, in one multiply-add."""

import numpy as np
import pytest
from support.accuracy import check
from support.arrays import qkv
from support.gpus import Lowered
from support.running import emulated

import attnc

WHOLE = attnc.Schedule(query_tile=16, key_tile=16)
SPLIT = attnc.Schedule(query_tile=16, key_tile=16, key_splits=2)
pytestmark = pytest.mark.parametrize("schedule", [WHOLE, SPLIT], ids=["whole", "split"])


def run(q, k, v, **options):
    return check(q, k, v, run=emulated("sm_80"), return_lse=True, causal=True, **options)


@pytest.fixture
def arrays(rng):
    return qkv(rng, 20, 50, batch=(1,), heads=1, dtype="bf16")


def test_it_is_folded(arrays, schedule):
    assert Lowered("sm_80", *arrays, schedule=schedule).tiling.folds_scale


@pytest.mark.parametrize("scale", [-0.3, 0.0, 1e-30, 1e-18, 3.0, 1e7, 1e18, 1e30, -1e30])
def test_any_scale(arrays, schedule, scale):
    """The first rows see no key."""
    out, lse = run(*arrays, scale=scale, q_offset=-3, schedule=schedule)
    assert not out[..., :3, :].any() and (lse[..., :3] == -np.inf).all()
    run(*arrays, scale=scale, q_offset="end", schedule=schedule)


@pytest.mark.parametrize("size", [2.0**6, 2.0**8, 2.0**10, 2.0**14, 2.0**40])
@pytest.mark.parametrize("sign", [1, -1])
def test_huge_scores_of_one_sign(arrays, schedule, size, sign):
    """Each key comes twice, so the highest score is shared."""
    q, k, v = arrays
    k[..., 25:, :] = k[..., :25, :]
    q, k = ((abs(x) * factor).astype(x.dtype) for x, factor in ((q, size), (k, sign * size)))
    run(q, k, v, q_offset="end", schedule=schedule)


def test_scores_of_minus_infinity(arrays, schedule):
    q, k, v = arrays
    q[..., 0], k[..., :35, 0] = 1, -np.inf
    out, lse = run(q, k, v, q_offset="end", schedule=schedule)
    assert not out[..., :5, :].any() and (lse[..., :5] == -np.inf).all()
