"""The backward pass and dropout on GPU targets, in the emulator."""

import numpy as np
import pytest
import torch
from support.arrays import normal, qkv
from support.differentiate import assert_near, both_passes, check_gradients, check_packed, exact
from support.dropout import check_dropout
from support.gpus import ALL
from support.marks import thorough
from support.vulkan import adapter

from attnc import Schedule
from attnc.calls import gradients
from attnc.calls.devices import Emulated
from attnc.calls.dropout import Dropout


def on(name):
    return Emulated(ALL[name])


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("gfx942", "bf16"),
        thorough("sm_75", "f16"),
        thorough("sm_80", "f16"),
        thorough("gfx1201", "bf16"),
        thorough("gfx950", "f16"),
        thorough("gfx942 with 32 rows", "f16"),
        thorough("gfx950 with 32 rows", "bf16"),
        thorough("vulkan", "f32"),
    ],
)
def test_causal_grouped_heads(rng, name, dtype):
    options = {"causal": True, "q_offset": "end", "kv_lengths": [150, 9], "sinks": normal(rng, 2)}
    arrays = qkv(rng, 70, 150, heads=1, group=2, d=64, dv=40, dtype=dtype)
    check_gradients(*arrays, target=on(name), **options)


def hiding(rule, hidden):
    """Options under which no row sees the `hidden` ones of 50 keys."""
    table = torch.from_numpy(hidden)
    return {
        "mask": {"mask": ~hidden},
        "float mask": {"mask": np.where(hidden, -np.inf, 0.5).astype("f4"), "softcap": 4.0},
        "mask_mod": {"mask_mod": lambda b, h, p, key: ~table[key], "sinks": np.float32([1, -1])},
        "score_mod": {"score_mod": lambda x, b, h, p, key: torch.where(table[key], -np.inf, x)},
    }[rule]


@pytest.mark.parametrize(
    ("name", "dtype", "rule"),
    [
        ("sm_80", "f16", "mask"),
        thorough("gfx942", "bf16", "mask_mod"),
        thorough("vulkan", "f32", "mask"),
        thorough("sm_90", "bf16", "float mask"),
        thorough("sm_86", "f32", "mask_mod"),
        thorough("gfx1100", "f16", "score_mod"),
        thorough("gfx90a", "f16", "mask"),
        thorough("vulkan", "f16", "float mask"),
    ],
)
def test_what_a_hidden_key_holds_reaches_no_gradient(rng, name, dtype, rule):
    """WGSL leaves arithmetic on NaN undefined, so the emulator refuses it. An adapter does not."""
    target = adapter() and name if name == "vulkan" else on(name)
    q, k, v = qkv(rng, 20, 50, batch=(1,), heads=1, group=2, dtype=dtype)
    options = hiding(rule, hidden := np.isin(np.arange(50), [0, 17, 49])) | {"target": target}
    _, d_out, d_lse = both_passes(q, k, v, **options)
    expected = exact(q, k, v, d_out, d_lse, **options)
    k[..., hidden, 3] = np.nan, np.inf, -np.inf
    assert_near(both_passes(q, k, v, **options)[0], expected, q.dtype)
    v[..., hidden, 5] = np.inf, np.nan, -np.inf
    assert_near(both_passes(q, k, v, **options)[0], expected, q.dtype)


@pytest.mark.thorough
def test_pieces_of_wide_heads_and_rows_that_see_only_a_sink_are_mended_too(rng):
    q, k, v = qkv(rng, 40, 30, batch=(1,), heads=1, d=64, dtype="f16")
    options = {"mask": rng.random((40, 30)) < 0.7, "sinks": np.float32([0.5])}
    options["mask"][:, 7] = options["mask"][:16] = False
    how = {"target": on("sm_80"), "schedule": Schedule(query_tile=16, value_tile=32)}
    expected = exact(q, k, v, *both_passes(q, k, v, **options)[1:], **options)
    k[..., 7, 40] = np.nan
    assert_near(both_passes(q, k, v, **options, **how)[0], expected, q.dtype)
    v[..., 7, 3] = np.nan
    assert_near(both_passes(q, k, v, **options, **how)[0], expected, q.dtype)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["gfx942", "sm_80"])
@pytest.mark.parametrize("spoiled", ["k", "v"])
def test_a_nan_reaches_only_the_rows_that_see_its_key(rng, name, spoiled):
    given = dict(zip("qkv", qkv(rng, 40, 40, batch=(1,), heads=1, dtype="f16"), strict=True))
    options = {"causal": True, "dropout": Dropout(0.1, 4), "kv_scale": (1.0, 0.5)}
    expected = both_passes(**given, **options)[0]["q"][..., :30, :]
    given[spoiled][..., 30:, 2] = np.nan
    d_q = both_passes(**given, **options, target=on(name))[0]["q"]
    assert_near({"q": d_q[..., :30, :]}, {"q": expected.astype("f8")}, d_q.dtype)
    assert np.isnan(d_q[..., 31:, :]).any(-1).all()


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
