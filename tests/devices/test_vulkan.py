"""Attention on the machine's Vulkan adapter, against the reference."""

import itertools

import numpy as np
import pytest
from support.accuracy import assert_accurate, check, plain
from support.arrays import TYPES, normal, qkv, transposed
from support.dropout import check_dropout
from support.marks import first, thorough
from support.random_calls import random_calls
from support.random_masks import check_random_mask
from support.sequences import EVERYTHING
from support.vulkan import SMALL, on_vulkan, shared_bytes, use

import attnc

FEATURES = {
    "all": {},
    "neither": {"has_f16": False, "has_subgroups": False},
    "no f16": {"has_f16": False},
    "no subgroups": {"has_subgroups": False},
}


def code_of(kernel, folder):
    kernel.save(folder)
    return (folder / "kernel.wgsl").read_text()


@pytest.mark.parametrize("seed", first(1, range(16)))
def test_random_calls(monkeypatch, seed):
    use(monkeypatch, **list(FEATURES.values())[seed % len(FEATURES)])
    calls = (list(random_calls(seed + 1000 * n, 4, longest=130)) for n in itertools.count())
    for q, k, v, options in next(x for x in calls if x[0][0].dtype != np.float64):
        check(q, k, v, run=on_vulkan, **options)


@pytest.mark.parametrize("seed", first(1, range(4)))
def test_random_masks(monkeypatch, seed):
    use(monkeypatch, **list(FEATURES.values())[seed % len(FEATURES)])
    check_random_mask(seed, on_vulkan, [SMALL], 70)


@pytest.mark.parametrize("features", ["all", "neither"])
def test_every_option_with_and_without_features(monkeypatch, rng, tmp_path, features):
    adapter = use(monkeypatch, **FEATURES[features])
    q, k, v = qkv(rng, 37, 150, group=2, d=24, dtype="f16")
    options = EVERYTHING | {"q_offset": "end", "kv_lengths": [150, 61], "return_lse": True}
    check(q, k, v, run=on_vulkan, oracle=plain, schedule=SMALL, **options)
    kernel = attnc.compile(attnc.describe(q, k, v, **options), "vulkan", SMALL)
    code = code_of(kernel, tmp_path)
    assert ("enable f16" in code) == adapter.has_f16
    assert ("subgroup" in code) == adapter.has_subgroups


def test_masking_needs_no_infinity(monkeypatch, rng):
    use(monkeypatch)
    q, k, v = qkv(rng, 40, 100, batch=())
    mask = normal(rng, (40, 100))
    mask[5] = np.finfo(np.float32).min
    mask[:, 10:70] = mask[3] = -np.inf
    spoiled = np.where(mask[0, :, None] == -np.inf, np.nan, k)
    out, lse = on_vulkan(q, spoiled, v, mask=mask, return_lse=True, schedule=SMALL)
    assert_accurate(out, q, k, v, mask=mask)
    assert not out[:, 3].any()
    assert (lse[:, 3] == -np.inf).all()


@pytest.mark.thorough
def test_mods_compute_in_64_bits(monkeypatch, rng):
    use(monkeypatch)
    ids = attnc.table(rng.integers(-(2**62), 2**62, 50))

    def mask_mod(b, h, p, key):
        return (ids[key] // (p * 3_000_000_019 + 7) + (key << 40) % 1_000_003) % 3 != 0

    check(*qkv(rng, 20, 50), run=on_vulkan, mask_mod=mask_mod, schedule=SMALL)


@pytest.mark.thorough
def test_gradients_and_dropout(monkeypatch, rng):
    use(monkeypatch)
    check_dropout(rng, target="vulkan", schedule=SMALL)


def reported(name, shrink=1):
    """The calls whose kernels other compilers could not fit into shared memory."""
    rng = np.random.default_rng(0)

    def array(*shape):
        return normal(rng, shape, "f16") if shrink > 1 else np.zeros(shape, TYPES["f16"])

    if name == "decode":
        heads, keys = max(32 // shrink, 1), 600
        q, k, v = (array(4, heads, length, 128) for length in (1, keys, keys))
        return (q, k, transposed(v)), {"mask": array(4, heads, 1, keys)}
    heads, length, d = {"unet": (20, 4096, 64), "vae": (1, 16384, 512)}[name]
    return [array(max(heads // shrink, 1), length // shrink, d) for _ in "qkv"], {}


@pytest.mark.parametrize("limit", [16_384, 32_768])
@pytest.mark.parametrize("name", ["unet", "vae", "decode"])
def test_reported_shapes_fit(monkeypatch, tmp_path, name, limit):
    use(monkeypatch)
    arrays, options = reported(name)
    kernel = attnc.compile(attnc.describe(*arrays, **options), "vulkan", memory_limit=limit)
    assert max(shared_bytes(code_of(kernel, tmp_path))) == kernel.report["memory_bytes"] <= limit


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("unet", 32_768),
        *(thorough(x, 32_768) for x in ("vae", "decode")),
        *(thorough(x, 16_384) for x in ("unet", "vae", "decode")),
    ],
)
def test_reported_shapes_match_at_shorter_lengths(monkeypatch, name, limit):
    use(monkeypatch)
    arrays, options = reported(name, {"unet": 40, "vae": 230, "decode": 32}[name])
    kernel = attnc.compile(attnc.describe(*arrays, **options), "vulkan", memory_limit=limit)
    assert_accurate(kernel(*arrays, **options), *arrays, **options)
