import pickle

import numpy as np
import pytest
import torch
from support import arrays
from support.accuracy import assert_accurate
from support.arrays import as_torch, assert_same_bits, guarded, normal
from support.caches import CODES, cache, changed, check_cache, stands_for
from support.gpus import Lowered, assert_fits
from support.in_torch import assert_close
from support.marks import first, thorough
from support.running import emulated, interpreted, lowering_of, native
from support.vulkan import on_vulkan, use

import attnc

RUNS = {
    "block": (1, 1, 1, 32),
    "token": (1, 1, 1, 0),
    "channel": (1, 1, 0, 1),
    "tensor": (0, 0, 0, 0),
    "head": (0, 1, 0, 0),
    "tokens by channel": (1, 1, 25, 1),
    "element": (1, 1, 1, 1),
    "short block": (1, 0, 1, 4),
    "odd block": (1, 1, 5, 3),
    "long block": (1, 1, 1, 48),
}


def inputs(rng, queries, code="int8", runs="block", dtype="f32", d=96, keys=75, **how):
    q = normal(rng, (2, 4, queries, d), dtype)
    return q, *(cache(rng, (2, 2, keys, d), code, RUNS[runs], **how) for _ in "kv")


@pytest.mark.parametrize("queries", [1, thorough(5), 40])
@pytest.mark.parametrize("code", first(3, ["int8", "int4", "e4m3fn", "uint8", "e5m2"]))
def test_every_code(rng, code, queries):
    check_cache(*inputs(rng, queries, code), causal=True, q_offset="end", kv_lengths=[75, 47])


@pytest.mark.parametrize("queries", [1, thorough(40)])
@pytest.mark.parametrize("code", ["int4", thorough("int8")])
@pytest.mark.parametrize("runs", first(4, [x for x in RUNS if x != "block"]))
def test_scales_of_every_shape(rng, runs, code, queries):
    check_cache(*inputs(rng, queries, code, runs))


@pytest.mark.parametrize("queries", [thorough(1), thorough(6), 40])
@pytest.mark.parametrize("dtype", first(1, ["bf16", "f16", "f64", "e4m3fn"]))
def test_types_of_q_and_of_the_scales(rng, dtype, queries):
    scale_type = dtype if dtype != "e4m3fn" else "f32"
    given = inputs(rng, queries, "int4", dtype=dtype, scale_type=scale_type, zero="f2")
    check_cache(*given, window=(30, 0), q_offset="end")


@pytest.mark.parametrize("target", first(0, ["scalar", "16-byte", "64-byte"]))
@pytest.mark.parametrize("queries", [1, 40])
def test_other_widths_of_vector(rng, target, queries):
    for code, runs in [("int4", "block"), ("int8", "long block"), ("int4", "short block")]:
        check_cache(*inputs(rng, queries, code, runs), run=native(target))


@pytest.mark.parametrize(
    ("level", "target"), first(1, [("lane", "host"), ("tile", "host"), ("lane", "sapphirerapids")])
)
def test_no_access_strays(rng, level, target):
    for queries, d in [(1, 12), (20, 24)]:
        given = inputs(rng, queries, "int4", "short block", "bf16", d=d, keys=21)
        check_cache(*given, run=interpreted(level, target))


@pytest.mark.parametrize("tiles", first(1, [[40, 24], [7, 9], [16, 64]]))
@pytest.mark.parametrize("queries", [1, thorough(40)])
def test_pieces_of_a_head_that_cut_blocks_and_bytes(rng, tiles, queries):
    schedule = attnc.Schedule(head_tile=tiles[0], value_tile=tiles[1])
    check_cache(*inputs(rng, queries, "int4"), schedule=schedule)


@pytest.mark.parametrize("place", first(1, arrays.PLACEMENTS))
def test_any_strides(rng, place):
    q, k, v = inputs(rng, 3, "int4")
    check_cache(q, changed(k, place), changed(v, place))


def test_only_one_of_them_and_kv_scale(rng):
    q, k, v = inputs(rng, 1)
    check_cache(q, k, stands_for(v).astype("f2"), kv_scale=(0.5, 3))


@pytest.mark.thorough
def test_keys_along_the_last_axis(rng):
    q, k, _ = inputs(rng, 3, "int4", keys=74)
    v = cache(rng, (2, 2, 16, 74), "int4", (1, 1, 1, 37))
    check_cache(q, k, v, layout="bhqd,bhkd,bhvk->bhqv", window=(20, 0), q_offset="end")


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("side", ["start", "end"])
def test_unused_slots_may_hold_nan_and_nothing_is_read_outside(rng, queries, side):
    q, k, v = inputs(rng, queries, "int4")
    options = {"causal": True, "q_offset": "end", "kv_lengths": [75, 47]}
    clean = attnc.attention(q, k, v, **options)
    k.scale[1, :, 47:] = v.scale[1, :, 47:] = np.nan
    k, v = (changed(x, lambda array: guarded(array, side)) for x in (k, v))
    assert_same_bits(attnc.attention(q, k, v, **options), clean)


def test_a_hidden_keys_scale_has_no_effect(rng):
    q, k, v = inputs(rng, 40)
    mask = np.arange(75) % 7 != 3
    clean = attnc.attention(q, k, v, mask=mask)
    k.scale[:, :, ~mask] = v.scale[:, :, ~mask] = np.nan
    assert_same_bits(attnc.attention(q, k, v, mask=mask), clean)


@pytest.mark.parametrize("run", [attnc.attention, thorough(emulated("sm_80"))])
@pytest.mark.parametrize("runs", [(1, 1, 1, 32), thorough((1, 1, 0, 0)), thorough((2, 0, 4, 1))])
def test_pages(rng, runs, run):
    k, v = (cache(rng, (10, 2, 8, 64), "int4", runs) for _ in "kv")
    q, table = normal(rng, (9, 4, 64)), rng.permutation(10).reshape(2, 5)
    options = {"page_table": table, "kv_lengths": [37, 20], "q_starts": [0, 1, 9], "causal": True}
    paged = attnc.paged_attention if run is attnc.attention else run
    check_cache(q, k, v, run=paged, **options)


def test_packed_sequences(rng):
    k, v = (cache(rng, (50, 2, 64), "int8", (1, 1, 32)) for _ in "kv")
    starts = {"q_starts": [0, 20, 40], "kv_starts": [0, 20, 50]}
    check_cache(normal(rng, (40, 4, 64)), k, v, run=attnc.varlen_attention, **starts)


def test_the_reference_and_dequantize_follow_the_formula(rng):
    for code, runs in zip(CODES * 2, RUNS, strict=True):
        q, k, v = inputs(rng, 3, code, runs, dtype="f64")
        expected = attnc.reference(q, stands_for(k), stands_for(v))
        np.testing.assert_allclose(attnc.reference(q, k, v), expected, atol=1e-13)
        for each in (k, changed(k, as_torch)):
            found = arrays.as_numpy(each.dequantize())
            assert (found.dtype, found.shape) == (np.float32, k.shape)
            np.testing.assert_allclose(found, stands_for(k), rtol=1e-6)


def test_decoding_keeps_no_tile_of_the_cache(rng):
    for code in ("int8", "int4"):
        buffers = lowering_of(*inputs(rng, 1, code, d=128)).buffers
        assert not [x for x in buffers if {"key", "head_dim"} <= set(x.shape)]
        assert not [x for x in buffers if {"key", "value_dim"} <= set(x.shape)]


def test_new_lengths_compile_nothing(rng, compiles):
    for keys in (50, 75, 200):
        check_cache(*inputs(rng, 1, runs="tokens by channel", d=16, keys=keys))
    assert compiles.count == 1


GPUS = ["sm_80", "gfx942", "gfx1100", "sm_75", "sm_90a", "gfx1201", "vulkan"]


@pytest.mark.parametrize("target", first(1, GPUS))
@pytest.mark.parametrize(
    ("code", "runs", "dtype", "queries"),
    first(
        1,
        [
            ("int4", "block", "f16", 1),
            ("int8", "token", "bf16", 40),
            ("e4m3fn", "channel", "f16", 5),
            ("uint8", "odd block", "f32", 20),
        ],
    ),
)
def test_on_gpus(rng, target, code, runs, dtype, queries):
    q, k, v = inputs(rng, queries, code, runs, dtype)
    k.scale[1, :, 50:] = v.scale[1, :, 50:] = np.nan
    check_cache(q, k, v, run=emulated(target), kv_lengths=[75, 47])
    k.values, v.values = arrays.unaligned(k.values), arrays.padded_rows(v.values)
    check_cache(q, k, v, run=emulated(target), kv_lengths=[75, 47])


@pytest.mark.parametrize("target", first(1, ["sm_80", "gfx942"]))
@pytest.mark.parametrize("code", first(1, ["int4", "int8"]))
def test_a_gpu_fits_and_loads_whole_words(rng, target, code):
    lowering = Lowered(target, *inputs(rng, 1, code, dtype="f16", d=128)).lowering
    assert_fits(lowering, lowering.target.memory_limit_bytes)
    gets = [op for op in lowering.lane.kernels[0].body.walk() if op.name == "get"]
    assert max(op.results[0].size_bytes for op in gets if op.attrs["memory"].name == "k") == 16


def test_on_vulkan_in_pieces(rng, monkeypatch):
    use(monkeypatch, binding_bytes=8192)
    check_cache(*inputs(rng, 2, "int4"), run=on_vulkan)


def test_a_kernel_is_saved_and_takes_only_its_own_form(rng, tmp_path):
    q, k, v = inputs(rng, 1, "int4")
    kernel = attnc.compile(attnc.describe(q, k, v))
    kernel.save(tmp_path / "kernel")
    for each in (attnc.load(tmp_path / "kernel"), pickle.loads(pickle.dumps(kernel))):
        check_cache(*inputs(rng, 1, "int4", keys=9), run=each)
    for other, words in [
        (inputs(rng, 1, "int4", "token")[1], "other runs"),
        (inputs(rng, 1, "uint8")[1], "type u8"),
        (stands_for(k).astype("f4"), "whether k is Quantized"),
    ]:
        with pytest.raises(attnc.InputError, match=words):
            kernel(q, other, v)


@pytest.mark.thorough
def test_tuning(rng, compiles):
    given = inputs(rng, 1, "int4", d=32)
    check_cache(*given, schedule=attnc.tune(attnc.describe(*given)))


@pytest.mark.thorough
def test_the_gradients_of_all_else(rng):
    q, k, v = inputs(rng, 20, "int4", d=32)
    q, k, v = as_torch(q).requires_grad_(), changed(k, as_torch), changed(v, as_torch)
    values = v.dequantize().requires_grad_()
    found, expected = (
        torch.autograd.grad(attnc.attention(q, x, values, softcap=9).sin().sum(), [q, values])
        for x in (k, k.dequantize())
    )
    assert_close(found, expected)
    found, expected = (
        torch.autograd.grad(attnc.attention(q, x, y).sin().sum(), q)
        for x, y in [(k, v), (k.dequantize(), values)]
    )
    assert_close(found, expected)
    with torch.no_grad():
        assert_accurate(attnc.attention(q, k, v), q, k.dequantize(), v.dequantize())
    k.scale.requires_grad_()
    with pytest.raises(attnc.UnsupportedError, match="requires a gradient"):
        attnc.attention(q, k, v)


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"scale": np.ones((2, 5, 3), "f4")}, "3 must divide 8, in dimension 2"),
        ({"scale": np.ones((2, 2, 1), "f4")}, "2 must divide 5"),
        ({"scale": np.ones((2, 0, 1), "f4")}, "0 must divide 5"),
        ({"scale": np.ones((5, 1), "f4")}, "needs the 3 dimensions"),
        ({"scale": np.ones((1, 1, 1), "i4")}, "give floats"),
        ({"scale": 0.5}, "scale"),
        ({"zero": np.ones((1, 1, 16), "f4")}, "zero has shape"),
        ({"values": np.ones((2, 5, 8), "f2")}, "int8, uint8 or fp8"),
        ({"bits": 4}, "4 bits take uint8"),
        ({"bits": 2}, "give 8 or 4"),
    ],
)
def test_bad_parts(parts, words):
    good = {"values": np.ones((2, 5, 8), "i1"), "scale": np.ones((1, 1, 1), "f4")}
    with pytest.raises(attnc.InputError, match=words):
        attnc.Quantized(**good | parts)
    k = attnc.Quantized(**good)
    vars(k).update(parts)
    with pytest.raises(attnc.InputError, match=words):
        attnc.attention(np.ones((2, 1, 8), "f4"), k, k)


def test_integers_alone_and_an_odd_head_are_refused(rng):
    q, k, _ = inputs(rng, 1, "int4", "token", d=8)
    with pytest.raises(attnc.InputError, match=r"wrap it in attnc\.Quantized"):
        attnc.attention(q, k.values, k.values)
    with pytest.raises(attnc.InputError, match="head_dim: 7 against 8"):
        attnc.attention(q[..., :7], k, k)
