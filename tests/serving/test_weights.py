import numpy as np
import pytest
import torch
from support.accuracy import assert_accurate
from support.arrays import as_numpy, as_torch, assert_same_bits, normal, qkv
from support.caches import cache, some_blocks, stands_for
from support.differentiate import assert_near, exact
from support.marks import first
from support.running import emulated
from support.vulkan import adapter

import attnc

QUERIES, KEYS = 45, 150


def options_of(rng, name):
    huge = np.where(np.arange(QUERIES)[:, None] % 3, normal(rng, (QUERIES, KEYS)), -3e38)
    return {
        "band": {
            "window": (20, 0),
            "q_offset": "end",
            "kv_lengths": [KEYS, 30],
            "return_lse": True,
        },
        "mods": {
            "softcap": 5.0,
            "sinks": normal(rng, 4),
            "score_mod": lambda score, b, h, p, key: score + (key - p) / 50,
            "mask_mod": lambda b, h, p, key: key // 20 % 3 != h,
        },
        "none": {"scale": -0.3},
        "mask": {"mask": huge.astype("f4")},
        "dropout": {"dropout": 0.3, "seed": 7},
        "lists": {"key_blocks": some_blocks(rng, (2, 4, 3, 4), 22), "block_size": (20, 7)},
    }[name]


def identity(dtype):
    return np.broadcast_to(np.eye(KEYS, dtype=dtype), (2, 2, KEYS, KEYS))


@pytest.mark.parametrize("dtype", first(1, ["f32", "bf16"]))
@pytest.mark.parametrize("name", first(2, ["band", "mods", "none", "mask", "dropout", "lists"]))
def test_they_are_what_attention_multiplies_v_by(rng, name, dtype):
    (q, k, _), options = qkv(rng, QUERIES, KEYS, group=2, dtype=dtype), options_of(rng, name)
    found = attnc.weights(q, k, **options)
    expected = attnc.reference(q, k, identity(q.dtype), **options)
    if name == "band":
        np.testing.assert_allclose(found[1], expected[1], rtol=1e-5)
        found, expected = found[0], expected[0]
    assert found.dtype == q.dtype
    np.testing.assert_allclose(found.astype("f8"), expected, rtol=1e-5 if dtype == "f32" else 0.005)


def test_a_few_rows_of_a_long_sequence_and_a_given_result(rng):
    (q, k, _), options = qkv(rng, QUERIES, KEYS, group=2), options_of(rng, "band")
    whole, _ = attnc.weights(q, k, **options | {"q_offset": 100})
    out = np.full((2, 4, 2, KEYS), np.nan, "f4")
    attnc.weights(q[:, :, 7:9], k, **options | {"q_offset": 107, "out": out, "kv_scale": (1, 5)})
    assert_same_bits(out, whole[:, :, 7:9])


def test_a_layout_and_a_quantised_key(rng):
    q, k = normal(rng, (2, 9, 4, 32)), cache(rng, (2, KEYS, 2, 32), "int4")
    found = attnc.weights(q, k, layout="bqhd,bkhd,bkhv->bqhv")
    plain = stands_for(k).astype("f4").swapaxes(1, 2)
    assert_accurate(found, q.swapaxes(1, 2), plain, identity("f4"))


def test_a_hidden_key_weighs_zero_whatever_it_holds(rng):
    (q, k, _), options = qkv(rng, QUERIES, KEYS, group=2), options_of(rng, "band")
    clean, _ = attnc.weights(q, k, **options)
    k[0, :, :80] = k[1, :, 30:] = np.nan
    assert_same_bits(attnc.weights(q, k, **options)[0], clean)


@pytest.mark.parametrize("name", first(1, ["mods", "band", "mask"]))
def test_gradients(rng, name):
    (q, k, _), options = qkv(rng, QUERIES, KEYS, group=2), options_of(rng, name)
    options.pop("return_lse", None)
    given = {"q": q, "k": k} | {x: options[x] for x in options.keys() & {"sinks", "mask"}}
    leaves = {name: as_torch(x).requires_grad_() for name, x in given.items()}
    found, d_out = attnc.weights(**options | leaves), normal(rng, (2, 4, QUERIES, KEYS))
    gradients = torch.autograd.grad(found, [*leaves.values()], as_torch(d_out))
    expected = exact(q, k, identity("f4"), d_out, **options)
    del expected["v"]
    assert_near(dict(zip(leaves, gradients, strict=True)), expected, "f4")


@pytest.mark.parametrize("target", first(1, ["sm_80", "sm_90a", "gfx942", "vulkan"]))
@pytest.mark.parametrize("name", first(1, ["band", "mods", "lists"]))
def test_on_gpus(rng, target, name):
    (q, k, _), options = qkv(rng, QUERIES, KEYS, group=2, dtype="f16"), options_of(rng, name)
    options["return_lse"] = False
    found = emulated(target)(q, k, attnc.calls.bind.NO_VALUES, **options)
    expected = attnc.reference(q, k, identity("f2"), **options)
    np.testing.assert_allclose(as_numpy(found), expected, rtol=0.002, atol=1e-7)


@pytest.mark.thorough
def test_on_vulkan(rng):
    adapter()
    (q, k, _), options = qkv(rng, QUERIES, KEYS), {"causal": True, "q_offset": 0}
    assert_accurate(
        attnc.weights(q, k, target="vulkan", **options), q, k, identity("f4"), **options
    )


def test_bad_calls(rng):
    q, k, _ = qkv(rng, 3, 5)
    with pytest.raises(attnc.UnsupportedError, match="no pages or starts"):
        attnc.weights(q, k, page_table=[[0], [1]], kv_lengths=5)
    with pytest.raises(attnc.InputError, match=r"must have shape \(2, 2, 3, 5\)"):
        attnc.weights(q, k, out=np.empty_like(q))
    with pytest.raises(attnc.InputError, match="head_dim"):
        attnc.weights(q, k[..., :8])
    with pytest.raises(attnc.ScheduleError, match="fused=False"):
        attnc.weights(q, k, schedule=attnc.Schedule(fused=False))
    assert attnc.weights(q, k[:, :, :0]).shape == (2, 2, 3, 0)
