import ml_dtypes
import numpy as np
import pytest
import torch
from support import arrays
from support.arrays import TYPES, as_numpy, as_torch, assert_same_bits, guarded, normal
from support.caches import cache, changed, stands_for
from support.marks import first

import attnc
from attnc.backends.targets.gpu import GPUS
from attnc.calls.appending import append_on
from attnc.calls.devices import Emulated

LENGTHS = [0, 7]


def parts(x):
    return [y for y in (x.values, x.scale, x.zero) if y is not None]


def blank(shape, dtype="f32"):
    return np.full(shape, np.nan, TYPES[dtype])


@pytest.mark.parametrize(
    ("new", "held"), first(2, [("f32", "f32"), ("f32", "bf16"), ("f16", "f64")])
)
@pytest.mark.parametrize("place", first(1, [np.asarray, arrays.transposed, arrays.negative]))
def test_plain_caches(rng, new, held, place):
    k, v = normal(rng, (2, 18, 3, 130), new), normal(rng, (2, 18, 3, 5), new)
    caches, lengths = (
        [place(blank((2, 18, 10, x.shape[-1]), held)) for x in (k, v)],
        np.array(LENGTHS),
    )
    attnc.append(*caches, place(k), v, lengths)
    assert lengths.tolist() == LENGTHS
    for found, x in zip(caches, (k, v), strict=True):
        expected = blank(found.shape, held)
        expected[0, :, :3], expected[1, :, 7:] = x
        assert_same_bits(found, expected)


@pytest.mark.parametrize("dtype", first(1, ["e4m3fn", "e4m3fnuz", "e5m2"]))
def test_every_f16_becomes_the_nearest_fp8_or_saturates(dtype):
    x = np.arange(2**16, dtype="u2").view("f2").reshape(1, 16, 64, 64)
    found, most = blank(x.shape, dtype), float(ml_dtypes.finfo(TYPES[dtype]).max)
    attnc.append(found, found, x, x, 0)
    expected = np.clip(x.astype("f4"), -most, most).astype(TYPES[dtype])
    np.testing.assert_array_equal(found.astype("f4"), expected.astype("f4"))


@pytest.mark.parametrize("side", ["start", "end"])
def test_pages_and_packed_tokens(rng, side):
    k, table = (
        normal(rng, (9, 2, 16)),
        np.array([[-1, 5, 0, 99], [-1, -1, -1, -1], [3, 9, 9, 9]], "i4"),
    )
    pages = [guarded(blank((6, 2, 4, 16)), side) for _ in "kv"]
    attnc.append(*pages, guarded(k, side), 2 * k, [6, 2, 1], guarded(table, side), [0, 5, 5, 8])
    expected = blank((6, 2, 4, 16))
    expected[[5, 5, 0, 0, 0, 3, 3, 3], :, [2, 3, 0, 1, 2, 1, 2, 3]] = k[:8]
    assert_same_bits(pages[0], expected)
    np.testing.assert_array_equal(pages[1], 2 * expected)


@pytest.mark.parametrize("dtype", first(1, ["bf16", "f32", "f16", "f64"]))
@pytest.mark.parametrize(("bits", "block"), first(2, [(8, 32), (4, 32), (4, None), (8, 1), (4, 3)]))
def test_quantize_is_within_half_a_step(rng, bits, block, dtype):
    x = (normal(rng, (2, 3, 20, 192)) * np.logspace(-4, 3, 20)[:, None]).astype(TYPES[dtype])
    x[0, 0], x[0, 1] = 0, abs(x[0, 1])
    found, run = attnc.quantize(x, bits, block), block or 192
    assert (found.shape, found.scale.shape) == (x.shape, (2, 3, 20, 192 // run))
    runs = x.astype("f8").reshape(2, 3, 20, -1, run)
    spread = runs.max(-1, initial=0) - runs.min(-1, initial=0)
    step = abs(runs).max(-1) / 127 if bits == 8 else spread / 15
    np.testing.assert_allclose(found.scale.astype("f8"), step, rtol=0.004, atol=1e-7)
    errors = abs(stands_for(found).reshape(runs.shape) - runs).max(-1)
    assert (errors <= 0.54 * step + 1e-7).all()


def test_quantize_takes_any_rank_and_library(rng):
    x = normal(rng, (2, 3, 2, 5, 64), "bf16")
    whole = attnc.quantize(x, 4)
    for index in [(0,), (1, 2), (1, 2, 0), (1, 2, 0, 4), (..., slice(0), slice(None))]:
        for found, expected in zip(parts(attnc.quantize(x[index], 4)), parts(whole), strict=True):
            assert_same_bits(found, expected[index])
    in_torch = attnc.quantize(as_torch(x).transpose(0, 1), 4)
    assert isinstance(in_torch.dequantize(), torch.Tensor)
    assert_same_bits(in_torch.dequantize().transpose(0, 1), whole.dequantize())


def test_a_number_that_is_not_finite_spoils_its_block_alone(rng):
    x = normal(rng, (2, 64), "bf16")
    x[0, 3], x[1, 40] = np.nan, np.inf
    for bits in (8, 4):
        spoiled = np.isnan(attnc.quantize(x, bits).dequantize())
        np.testing.assert_array_equal(spoiled, np.eye(2, dtype=bool).repeat(32, 1))


@pytest.mark.parametrize("bits", [8, 4])
def test_appending_is_quantising(rng, bits):
    k = normal(rng, (2, 2, 10, 64), "bf16")
    caches = [attnc.quantize(np.zeros_like(k), bits) for _ in "kv"]
    for start, stop in [(0, 6), (6, 7), (7, 10)]:
        attnc.append(*caches, k[:, :, start:stop], k[:, :, start:stop], start)
    for found, expected in zip(parts(caches[1]), parts(attnc.quantize(k, bits)), strict=True):
        assert_same_bits(found, expected)


@pytest.mark.parametrize("code", first(1, ["uint8", "int8", "int4", "e4m3fn"]))
@pytest.mark.parametrize("runs", first(1, [[1, 1, 5, 1], [0, 0, 0, 0], [0, 1, 1, 8]]))
def test_shared_scales_stay_and_values_saturate(rng, code, runs):
    k = cache(rng, (2, 2, 10, 16), code, runs)
    k.scale = arrays.read_only(k.scale)
    before, x = (
        changed(k, np.copy),
        normal(rng, (2, 2, 10, 16)) * np.logspace(-1, 3, 16, dtype="f4"),
    )
    attnc.append(k, np.empty_like(x), x, x, 0)
    for found, expected in zip(parts(k)[1:], parts(before)[1:], strict=True):
        assert_same_bits(found, expected)
    every = np.arange(16 if code == "int4" else 256, dtype="u1") * (17 if code == "int4" else 1)
    nearest = np.inf
    for byte in every.view(k.values.dtype):
        before.values[...] = byte
        nearest = np.fmin(nearest, abs(stands_for(before) - x))
    np.testing.assert_allclose(abs(stands_for(k) - x), nearest, atol=1e-5)


@pytest.mark.parametrize(
    ("code", "runs", "zero_runs", "steps"),
    first(
        1,
        [
            ("uint8", (1, 0, 1, 0), (1, 0, 1, 0), 255),
            ("int4", (1, 1, 1, 4), (0, 0, 0, 0), 5),
            ("uint8", (1, 2, 1, 4), (1, 1, 1, 0), 127),
            ("e4m3fn", (1, 1, 1, 0), None, 14),
        ],
    ),
)
def test_scales_of_one_token_are_computed(rng, code, runs, zero_runs, steps):
    k, x = cache(rng, (2, 4, 3, 16), code, runs), normal(rng, (2, 4, 3, 16))
    k.zero = zero_runs and cache(rng, x.shape, code, zero_runs, zero="f4").zero
    k.scale[...] = np.nan
    attnc.append(k, np.empty_like(x), x, x, 0)
    assert abs(stands_for(k) - x).max() <= abs(x).max() / steps


@pytest.mark.parametrize("target", first(1, ["sm_80", "gfx942", "gfx1100"]))
@pytest.mark.parametrize("bits", first(1, [4, 8]))
def test_on_gpus(rng, target, bits):
    k, v = normal(rng, (2, 7, 2, 64), "f16")
    found = []
    for each in (None, Emulated(GPUS[target])):
        caches = attnc.quantize(np.ones((4, 2, 4, 64), "f2"), bits), blank((4, 2, 4, 64), "e4m3fn")
        append_on(each, *caches, k, v, [2, 0], np.array([[3, 1], [0, -1]]), [0, 5, 7])
        found.append([*parts(caches[0]), caches[1]])
    for on_host, emulated in zip(*found, strict=True):
        assert_same_bits(emulated, on_host)


def test_torch_notices_the_change():
    held, new = torch.zeros(2, 1, 1, 4, 8), torch.ones(1, 1, 1, 8)
    product = (held * torch.ones((), requires_grad=True)).sum()
    attnc.append(*held, new, new, torch.tensor([2]))
    assert held.sum((0, 1, 2, 4)).tolist() == [0, 0, 16, 0]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
    with pytest.raises(attnc.UnsupportedError, match="none flows through a cache"):
        attnc.append(*held, new.requires_grad_(), new, 0)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"kv_lengths": [0, 8]}, "Sequence 1 has 8 keys and 3 new ones"),
        ({"kv_lengths": [-1, 0]}, "Sequence 0 has -1 keys"),
        ({"kv_lengths": [0, 2**63 - 1]}, "Sequence 1 has"),
        ({"kv_lengths": [0, 0, 0]}, "one value for each sequence"),
        ({"kv_lengths": None}, "kv_lengths is None"),
        ({"v_cache": np.zeros((2, 2, 9, 16), "f4")}, "v_cache has room for 0 to 9"),
        ({"v_cache": arrays.read_only(np.zeros((2, 2, 10, 16), "f4"))}, "v_cache is read-only"),
        ({"v_cache": np.zeros((2, 2, 10, 8), "f4")}, "2 heads of 16"),
        ({"v_cache": np.zeros((3, 2, 10, 16), "f4")}, "is for 3 sequences"),
        ({"v_cache": np.zeros((2, 2, 10, 16), "i1")}, "give floats"),
        ({"v": np.zeros((2, 2, 2, 16), "f4")}, "give as many"),
        ({"v": np.zeros((2, 3, 16), "f4")}, "it needs"),
        ({"page_table": [[0], [2]]}, r"page_table\[1, 0\] is 2"),
        ({"page_table": [0, 1]}, r"needs \[batch, max_pages\]"),
        ({"q_starts": [0, 3]}, "with q_starts"),
    ],
)
def test_a_refused_call_writes_nothing(rng, change, words):
    x = normal(rng, (2, 2, 3, 16))
    k_cache = attnc.quantize(np.zeros((2, 2, 10, 16), "f4"), 8, 16)
    given = {
        "k_cache": k_cache,
        "v_cache": blank((2, 2, 10, 16)),
        "k": x,
        "v": x,
        "kv_lengths": LENGTHS,
    }
    with pytest.raises(attnc.InputError, match=words):
        attnc.append(**given | change)
    assert not any(as_numpy(part).any() for part in parts(k_cache))


@pytest.mark.parametrize(
    ("shape", "options", "words"),
    [
        ((3, 7), {"bits": 4, "block": 7}, "must be even"),
        ((3, 48), {}, "divides 48"),
        ((3, 32), {"block": 0}, "divides 32"),
        ((3, 32), {"bits": 3}, "give 8 or 4"),
        ((), {}, "no dimensions"),
    ],
)
def test_what_cannot_be_quantised(shape, options, words):
    with pytest.raises(attnc.InputError, match=words):
        attnc.quantize(np.ones(shape, "f4"), **options)


@pytest.mark.thorough
@pytest.mark.parametrize("block", [None, 32])
def test_v_may_be_the_first_columns_of_k(rng, block):
    x = normal(rng, (1, 1, 2, 96)) * np.repeat(np.float32([1, 1, 10]), 32)
    k = attnc.quantize(np.zeros((1, 1, 2, 96), "f4"), 8, block)
    v = attnc.Quantized(k.values[..., :64], k.scale[..., :2])
    attnc.append(k, v, x, x[..., :64], 0)
    assert np.abs(stands_for(k) - x).max() <= np.abs(x).max() / 253


@pytest.mark.thorough
@pytest.mark.parametrize("shared", ["values", "scale"])
def test_caches_that_share_only_values_or_computed_scales_are_refused(rng, shared):
    x, (k, v) = normal(rng, (1, 1, 2, 32)), (attnc.quantize(np.zeros((1, 1, 4, 32))) for _ in "kv")
    attnc.append(k, v, x * 0, x * 0, 0)  # which leaves a binder
    setattr(v, shared, getattr(k, shared))
    with pytest.raises(attnc.InputError, match=f"share their {shared} but not"):
        attnc.append(k, v, x, x, 0)
    assert not any(part.any() for part in parts(k) + parts(v))


@pytest.mark.filterwarnings("error")
def test_nothing_fits_pages_of_no_slots():
    x = np.zeros((1, 1, 0, 4), "f4")
    attnc.append(x, x, x, x, 0, [[0]])
