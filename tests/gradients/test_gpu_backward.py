"""The backward pass and dropout on GPU targets, in the emulator."""

import numpy as np
import pytest
import torch
from support.arrays import normal, qkv
from support.differentiate import assert_near, check_gradients, check_packed, exact
from support.dropout import check_dropout
from support.marks import thorough

from attnc.backends.targets.gpu import GPUS
from attnc.calls import gradients
from attnc.calls.devices import Emulated


def on(name):
    return Emulated(GPUS[name])


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("gfx942", "bf16"),
        thorough("sm_80", "f16"),
        thorough("gfx1201", "bf16"),
        thorough("gfx950", "f16"),
        thorough("vulkan", "f32"),
    ],
)
def test_causal_grouped_heads(rng, name, dtype):
    options = {"causal": True, "q_offset": "end", "kv_lengths": [150, 9], "sinks": normal(rng, 2)}
    arrays = qkv(rng, 70, 150, heads=1, group=2, d=64, dv=40, dtype=dtype)
    check_gradients(*arrays, target=on(name), **options)


@pytest.mark.thorough
def test_gradients_too_small_for_a_normal_f16_still_count(rng):
    """gfx90a's matrix instruction would drop most of the scores' gradients."""
    q, k, v = qkv(rng, 40, 200, batch=(), heads=1, dtype="f16")
    v /= 500
    found = gradients.backward(q, k, v, *gradients.forward(q, k, v), q, target=on("gfx90a"))
    assert_near(found._asdict(), exact(q, k, v, q), q.dtype)


@pytest.mark.thorough
def test_mods(rng):
    document, slopes = torch.arange(200) // 70, torch.tensor([0.5, 0.01])
    check_gradients(
        *qkv(rng, 200, 200, batch=(1,), dtype="f16"),
        mask_mod=lambda b, h, p, key: (document[p] == document[key]) & (key != p),
        score_mod=lambda score, b, h, p, key: score * score.sigmoid() - slopes[h] * abs(p - key),
        softcap=3.0,
        target=on("gfx942"),
    )


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "shape"),
    [("sm_80", (4, 37, 50)), ("gfx1100", (2, 1, 1, 50)), ("gfx90a", (37, 1))],
)
def test_a_float_mask(rng, name, shape):
    mask = np.where(rng.random(shape) < 0.8, normal(rng, shape), -np.inf)
    mask.flat[: shape[-1]] = -1e30
    arrays = qkv(rng, 37, 50, group=2, dtype="f16")
    check_gradients(*arrays, mask=mask, kv_lengths=[50, 41], target=on(name))


@pytest.mark.thorough
def test_packed_sequences(rng):
    check_packed(rng, (70, 1, 0, 5), (70, 40, 9, 0), "bf16", target=on("sm_80"))


@pytest.mark.thorough
def test_dropout_has_the_mask_that_it_has_on_a_cpu(rng):
    check_dropout(rng, "f16", target=on("sm_89"))


@pytest.mark.thorough
def test_wide_heads(rng):
    arrays = qkv(rng, 20, 20, batch=(1,), heads=1, group=2, d=512, dtype="f16")
    check_gradients(*arrays, causal=True, target=on("gfx1100"))
