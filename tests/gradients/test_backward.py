"""The backward pass on arrays, against torch's autograd of the plain formula in float64."""

import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.arrays import assert_same_bits, normal, qkv
from support.differentiate import assert_near, both_passes, check_gradients, check_packed, exact
from support.marks import first, thorough
from support.random_calls import random_calls
from support.sparse_masks import SMALL_TILES, SPARSE

import attnc
from attnc.backends.targets.cpu import host
from attnc.calls import broadcasts, gradients
from attnc.calls import plan as execute
from attnc.compiler.search import search
from attnc.runtime.binder import effect, forget_calls
from attnc.runtime.checked_memory import CheckedMemory
from attnc.runtime.devices import processor
from attnc.runtime.interpreter import interpret

TWO_SWEEPS = attnc.Schedule(query_tile=16, key_tile=12, head_tile=8, value_tile=8)
SCHEDULES = pytest.mark.parametrize(
    "schedule", [None, thorough(TWO_SWEEPS)], ids=["one sweep", "pieces"]
)


@pytest.mark.parametrize("seed", first(1, range(5)))
def test_random_calls(seed):
    for q, k, v, options in random_calls(seed, 3, longest=200):
        schedule = options.pop("schedule")
        del options["return_lse"]
        # An fp8 Q has f32's tolerance here, and a matrix unit would round its weights to bf16.
        options["target"] = "scalar" if q.itemsize == 1 else None
        check_gradients(
            q, k, v, schedule=schedule and replace(schedule, key_splits=None), **options
        )


@SCHEDULES
@pytest.mark.parametrize(
    "options",
    [
        {"causal": True, "q_offset": "end"},
        {"causal": True, "q_offset": [-40, 7], "kv_lengths": [333, 600]},
        {"window": (70, 3), "q_offset": 200, "kv_lengths": [0, 290]},
    ],
)
def test_bands_over_several_parts(rng, options, schedule):
    check_gradients(*qkv(rng, 150, 600, group=2), schedule=schedule, **options)


def test_a_mask_mod_and_a_score_mod(rng):
    document, slopes = torch.arange(300) // 70, torch.tensor([0.5, 0.01])
    check_gradients(
        *qkv(rng, 300, 300),
        mask_mod=lambda b, h, p, key: (document[p] == document[key]) & (key != p),
        score_mod=lambda score, b, h, p, key: score * torch.sigmoid(score) - slopes[h] * (p - key),
        softcap=3.0,
    )


@pytest.mark.parametrize(
    "shape", [(37, 50), *map(thorough, [(2, 4, 37, 50), (2, 1, 1, 50), (2, 1, 1, 1)])], ids=str
)
def test_a_float_mask(rng, shape):
    mask = np.where(rng.random(shape) < 0.8, normal(rng, shape), -np.inf)
    q, k, v = qkv(rng, 37, 50, group=2)
    k[1, :, 41:] = v[1, :, 41:] = np.nan
    found, d_out, d_lse = both_passes(q, k, v, mask=mask, kv_lengths=[50, 41])
    clean = [np.nan_to_num(x) for x in (q, k, v)]
    assert_near(found, exact(*clean, d_out, d_lse, mask=mask, kv_lengths=[50, 41]), np.float32)


@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 2, 20, 16), (1, 2, 30, 16), (3, 2, 30, 16)],
        [(1, 1, 20, 16), (3, 2, 30, 16), (30, 16)],
    ],
)
def test_broadcast_operands_get_the_sum(rng, shapes):
    q, k, v = (normal(rng, shape) for shape in shapes)
    found, d_out, d_lse = both_passes(q, k, v, sinks=np.float32(0.5))
    expected = exact(q, k, v.reshape((1, 1, *v.shape)[-4:]), d_out, d_lse, sinks=np.float32(0.5))
    assert_near(found, expected | {"v": expected["v"].reshape(v.shape)}, np.float32)


@pytest.mark.parametrize("layout", [thorough("bqhd,bkhd,bvhk->hvbq"), "bhqd,hdk,bkv->bqhv"])
def test_layouts(rng, layout):
    *inputs, result = layout.replace("->", ",").split(",")
    sizes = {"b": 2, "h": 3, "q": 21, "k": 34, "d": 8, "v": 5}
    arrays = [normal(rng, [sizes[x] for x in letters]) for letters in inputs]
    sinks = normal(rng, 3)
    found, d_out, d_lse = both_passes(*arrays, layout=layout, sinks=sinks)
    usual = [
        np.einsum(f"{letters},bh->{wanted}", x, np.ones((2, 3)))
        for letters, wanted, x in zip(inputs, ["bhqd", "bhkd", "bhkv"], arrays, strict=True)
    ]
    seeds = np.einsum(f"{result}->bhqv", d_out), np.einsum(f"{result.replace('v', '')}->bhq", d_lse)
    expected = exact(*usual, *seeds, sinks=sinks)
    for name, held, letters in zip("qkv", ["bhqd", "bhkd", "bhkv"], inputs, strict=True):
        expected[name] = np.einsum(f"{held}->{letters}", expected[name])
    assert_near(found, expected, np.float32)


@pytest.mark.parametrize(
    ("queries", "keys"), [((70, 1, 0, 5, 130), (70, 40, 9, 0, 530)), ((0, 1, 0, 1), (0, 3, 0, 5))]
)
def test_packed_sequences(rng, queries, keys):
    check_packed(rng, queries, keys)


@pytest.mark.parametrize(
    "axis", ["batch", "heads", "queries", "keys", thorough("d"), thorough("dv")]
)
def test_an_axis_of_size_zero(rng, axis):
    sizes = {"batch": 2, "heads": 2, "queries": 20, "keys": 9, "d": 16, "dv": 16} | {axis: 0}
    q, k, v = qkv(rng, **sizes | {"batch": (sizes["batch"],)})
    if axis == "heads":
        found, *_ = both_passes(q, k, v)
        assert [x.shape for x in found.values()] == [q.shape, k.shape, v.shape]
    else:
        check_gradients(q, k, v, scale=0.25)


def test_one_query_and_one_key(rng):
    q, k, v = qkv(rng, 1, 1)
    out, lse = gradients.forward(q, k, v)
    d_out = normal(rng, out.shape)
    found = gradients.backward(q, k, v, out, lse, d_out)
    assert not found.q.any() and not found.k.any()
    np.testing.assert_allclose(found.v, d_out, rtol=1e-6)


@SCHEDULES
def test_hidden_keys_and_empty_rows_have_zero_gradients_whatever_they_hold(rng, schedule):
    q, k, v = qkv(rng, 40, 50)
    mask = rng.random((40, 50)) < 0.7
    mask[7] = mask[:, 11] = False
    out, lse = gradients.forward(q, k, v, mask=mask)
    d_out, d_lse = normal(rng, out.shape), normal(rng, lse.shape)
    expected = exact(q, k, v, d_out, d_lse, mask=mask)
    q[:, :, 7] = d_out[:, :, 7] = d_lse[:, :, 7] = k[0, :, 11] = v[0, :, 11] = np.nan
    k[1, :, 11] = v[1, :, 11] = np.inf
    found = gradients.backward(q, k, v, out, lse, d_out, d_lse, mask=mask, schedule=schedule)
    assert_near(found._asdict(), expected, np.float32)
    assert not (found.q[:, :, 7].any() or found.k[:, :, 11].any() or found.v[:, :, 11].any())


def test_a_row_that_sees_only_its_sink_may_hold_nan(rng):
    q, k, v = qkv(rng, 40, 50)
    options = {"mask": np.tri(40, 50, -3, dtype=bool), "sinks": normal(rng, q.shape[1:2])}
    d_out = normal(rng, q.shape)
    expected = exact(q, k, v, d_out, **options)
    q[:, :, 1] = np.nan
    found = gradients.backward(q, k, v, *gradients.forward(q, k, v, **options), d_out, **options)
    assert_near(found._asdict(), expected, np.float32)


def test_a_nan_that_a_row_sees_reaches_its_gradient(rng):
    q, k, v = qkv(rng, 40, 50)
    k[0, 0, 3, 0] = np.nan
    found, *_ = both_passes(q, k, v, mask=np.tri(40, 50, dtype=bool))
    assert np.isnan(found["q"][0, 0, 3:]).all() and np.isfinite(found["q"][0, 0, :3]).all()


@pytest.mark.parametrize("huge", [np.finfo(np.float32).min, -1e30])
def test_a_row_of_huge_negatives_is_still_a_softmax(rng, huge):
    mask = normal(rng, (37, 50))
    mask[5] = huge
    q, k, v = qkv(rng, 37, 50, group=2)
    out, lse = gradients.forward(q, k, v, mask=mask)
    d_out = normal(rng, out.shape)
    found = gradients.backward(q, k, v, out, lse, d_out, mask=mask, of_mask=True)
    assert_near(found._asdict(), exact(q, k, v, d_out, mask=mask), np.float32)


def test_slices_of_the_keys_add_up(rng):
    q, k, v = qkv(rng, 40, 90)
    q *= 40  # so that the lse is too large to be trusted, though it must be here
    out, lse = gradients.forward(q, k, v)
    d_out = normal(rng, out.shape)
    first, second = (
        gradients.backward(q, k[:, :, keys], v[:, :, keys], out, lse, d_out, partial=True)
        for keys in (slice(33), slice(33, None))
    )
    assert np.abs(lse).max() > 128
    for name, expected in exact(q, k, v, d_out).items():
        a, b = getattr(first, name), getattr(second, name)
        found = a + b if name == "q" else np.concatenate([a, b], 2)
        np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


def test_bits_depend_on_neither_the_threads_nor_the_rest_of_the_batch(rng):
    q, k, v = qkv(rng, 300, 900, batch=(5,), group=2)
    options = {"causal": True, "q_offset": "end"}
    out, lse = gradients.forward(q, k, v, **options)
    arrays = (q, k, v, out, lse, normal(rng, out.shape))
    attnc.set_num_threads(1)
    first = gradients.backward(*arrays, **options)
    for threads, batch in [(2, slice(None)), (3, slice(None)), (2, slice(3, 4))]:
        attnc.set_num_threads(threads)
        again = gradients.backward(*(x[batch] for x in arrays), **options)
        for a, b in zip(first[:3], again[:3], strict=True):
            assert_same_bits(a[batch], b)


@pytest.mark.parametrize(
    ("keys", "options"),
    first(
        2,
        [
            (768, {}),
            (900, {"window": (None, 5000)}),
            (2600, {"window": (70, 3)}),
            (2600, {"window": (1500, 0), "q_offset": -300}),
            (2600, {"window": (9, 9), "q_offset": 700}),
            (1400, {"mask_mod": lambda b, h, p, key: p // 500 == key // 200 - 1}),
        ],
    ),
    ids=["parts of one tile", "all", "window", "last keys unseen", "first keys unseen", "mod"],
)
def test_strips_of_a_long_sequence_change_no_bits(rng, keys, options):
    arrays = qkv(rng, 2300, keys, batch=(1,), heads=1, group=2)
    options = {"q_offset": 0} | options
    attnc.set_num_threads(3)
    in_strips = check_gradients(*arrays, **options)
    attnc.set_num_threads(1)
    for name, whole in both_passes(*arrays, **options)[0].items():
        assert_same_bits(whole, in_strips[name])


def interpreting(monkeypatch, level):
    """Backward passes run in the interpreter, which checks each access and poisons scratch."""

    def plan_for(call, options):
        plan = execute.plan_for(call, options)
        schedule, cpu = options.schedule or attnc.Schedule(), host()
        lowering = search(call.op, schedule, cpu, cpu.memory_limit_bytes).lowering

        @effect
        def launch(jobs, views):
            arena_bytes = lowering.arena_bytes if level == "lane" else 0
            scalars = jobs[0].scalars | {"threads": 2}
            interpret(getattr(lowering, level), views, scalars, arena_bytes)

        return plan._replace(device=SimpleNamespace(launch=launch))

    forget_calls()
    monkeypatch.setattr(broadcasts, "plan_for", plan_for)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("level", "schedule"), [("tile", None), ("tile", TWO_SWEEPS), ("lane", None)]
)
def test_no_access_strays(rng, monkeypatch, level, schedule):
    interpreting(monkeypatch, level)
    arrays = qkv(rng, 9, 19, heads=1, group=2, d=10, dv=3)
    options = {"mask": normal(rng, (9, 19)) * 300, "kv_lengths": [19, 4], "sinks": normal(rng, 2)}
    check_gradients(*(x.astype(np.float64) for x in arrays), schedule=schedule, **options)
    check_packed(rng, (5, 0, 3), (7, 2, 0), schedule=schedule)


def test_no_access_strays_between_strips(rng, monkeypatch):
    interpreting(monkeypatch, "tile")
    check_packed(rng, (1100, 0, 3), (1200, 600, 0))


@pytest.mark.parametrize("name", first(6, SPARSE))
def test_hidden_tiles_are_skipped(rng, monkeypatch, name):
    options, tiles = SPARSE[name]
    q, k, v = qkv(rng, 64, 64, batch=(1,), heads=1, d=4)
    out, lse = (x.astype(q.dtype) for x in attnc.reference(q, k, v, return_lse=True, **options))
    counts, read = [], CheckedMemory.read

    def counting(memory, offsets, dtype):
        counts.append(np.size(offsets) * (memory.view.owner is q))
        return read(memory, offsets, dtype)

    interpreting(monkeypatch, "tile")
    monkeypatch.setattr(CheckedMemory, "read", counting)
    found = gradients.backward(q, k, v, out, lse, out, schedule=SMALL_TILES, **options)
    assert 0 < sum(counts) <= tiles * 8 * 4
    visible = attnc.reference(q * 0, k, np.eye(64, dtype=q.dtype), **options) > 0
    assert_near(found._asdict(), exact(q, k, v, out, mask=visible), np.float32)


@pytest.mark.thorough
def test_memory_is_linear_in_the_length(rng):
    def peak_bytes(length):
        q, k, v = qkv(rng, length, length, batch=(1,), heads=1, group=2)
        options = {"mask": np.zeros(length, np.float32), "window": (64, 0)}
        processor._spare.clear()
        tracemalloc.start()
        try:
            both_passes(q, k, v, **options)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak_bytes(50)
    assert peak_bytes(8192) < 4.2 * peak_bytes(2048)


@pytest.mark.thorough
def test_new_lengths_reuse_the_kernels(rng, compiles):
    for length in (320, 256, 192, 17):
        both_passes(*qkv(rng, length, length, batch=(length % 3 + 1,)), window=(9, 0))
    assert compiles.count == 2


@pytest.mark.thorough
def test_the_widest_head(rng):
    check_gradients(
        *qkv(rng, 40, 40, batch=(1,), group=2, d=4096, dv=100, dtype="f64"), causal=True
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"d_out": np.zeros((2, 2, 5, 15), np.float32)}, r"d_out has shape \(2, 2, 5, 15\)"),
        ({"lse": np.zeros((2, 2, 5))}, "lse has type f64; convert it to f32"),
        ({"mask": np.ones(5, bool), "of_mask": True}, "only a float mask"),
        ({"schedule": attnc.Schedule(fused=False)}, "backward pass cannot follow fused=False"),
    ],
)
def test_bad_input(rng, changes, message):
    q, k, v = qkv(rng, 5, 5)
    with pytest.raises(attnc.Error, match=message):
        gradients.backward(q, k, v, **{"out": q, "lse": q[..., 0], "d_out": q} | changes)
