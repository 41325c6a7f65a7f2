"""`describe`, `compile`, and the kernels that they give."""

import json

import numpy as np
import pytest
from support.accuracy import assert_accurate, check
from support.arrays import assert_same_bits, normal, qkv, transposed
from support.random_calls import random_calls

import attnc
from attnc.backends.targets.cpu import PORTABLE, host


@pytest.mark.parametrize("described", [1, 4, 40])
def test_one_kernel_serves_any_sizes(rng, described):
    options = {"causal": True, "q_offset": "end", "return_lse": True}
    kernel = attnc.compile(attnc.describe(*qkv(rng, described, 9, group=2), **options))
    for batch, heads, queries, keys in [
        (1, 1, 1, 2500),
        (3, 2, 210, 77),
        (2, 3, 5, 0),
        (0, 1, 3, 3),
    ]:
        arrays = qkv(rng, queries, keys, batch=(batch,), heads=heads, group=2)
        assert_accurate(kernel(*arrays), *arrays, **options)


def test_run_time_options_default_to_the_described_ones(rng):
    arrays = qkv(rng, 20, 30)
    options = {
        "scale": 0.5,
        "window": (4, 2),
        "q_offset": 3,
        "softcap": 2,
        "mask": normal(rng, (20, 30)),
    }
    kernel = attnc.compile(attnc.describe(*arrays, **options))
    assert_same_bits(kernel(*arrays, options["mask"]), check(*arrays, **options))
    changes = {"scale": -1, "q_offset": [0, 9], "kv_lengths": [30, 11], "sinks": normal(rng, (2,))}
    changes |= {"softcap": 7, "window": (None, 1), "mask": normal(rng, (2, 1, 20, 30))}
    assert_accurate(kernel(*arrays, **changes), *arrays, **changes)


@pytest.mark.parametrize("shape", [(1, 30), (20, 1), (1, 1)], ids=str)
def test_masks_that_broadcast_unlike_the_described_one(rng, shape):
    arrays, whole, small = qkv(rng, 20, 30), normal(rng, (20, 30)), normal(rng, shape)
    kernel = attnc.compile(attnc.describe(*arrays, mask=small))
    assert_accurate(kernel(*arrays, small), *arrays, mask=small)
    with pytest.raises(attnc.InputError, match="describe and compile"):
        kernel(*arrays, whole)
    kernel = attnc.compile(attnc.describe(*arrays, mask=whole))
    dense_rows = np.broadcast_to(small, (len(small), 30)).copy()
    assert_accurate(kernel(*arrays, dense_rows), *arrays, mask=small)


@pytest.mark.parametrize("seed", range(50, 60))
def test_static_lengths(seed):
    ((q, k, v, options),) = random_calls(seed, 1)
    kernel = attnc.compile(attnc.describe(q, k, v, **options), static=True)
    assert_accurate(kernel(q, k, v, options.get("mask")), q, k, v, **options)
    with pytest.raises(attnc.InputError, match="compiled for"):
        kernel(q[..., 1:, :], k, v, options.get("mask"))


@pytest.mark.parametrize("axis", ["batch", "heads", "queries", "keys"])
def test_static_lengths_of_zero(rng, axis):
    arrays = qkv(rng, **{"queries": 3, "keys": 7, axis: (0,) if axis == "batch" else 0})
    assert_accurate(attnc.compile(attnc.describe(*arrays), static=True)(*arrays), *arrays)


def test_a_kernel_refuses_what_it_was_not_compiled_for(rng):
    q, k, v = qkv(rng, 20, 20, group=2)
    kernel = attnc.compile(attnc.describe(q, k, v))
    for arrays in [
        qkv(rng, 20, 20, group=2, d=8),
        qkv(rng, 20, 20, group=2, dv=8),
        qkv(rng, 20, 20, group=2, dtype="f16"),
        qkv(rng, 20, 20, group=1),
        qkv(rng, 20, 20, group=3, heads=1),
        qkv(rng, 20, 20, group=2, batch=(2, 2)),
        (q, transposed(k), v),
        (q, k, v[:, :, 1:]),
        (q, k, v, np.ones((20, 20), bool)),
    ]:
        with pytest.raises(attnc.InputError):
            kernel(*arrays)
    for options in [
        {"causal": True},
        {"softcap": 1},
        {"return_lse": True},
        {"q_starts": [0]},
        {"x": 1},
    ]:
        with pytest.raises(attnc.InputError):
            kernel(q, k, v, **options)


def test_the_report(rng):
    schedule = attnc.Schedule(query_tile=24, key_tile=10, head_tile=8, value_tile=5, key_splits=2)
    report = attnc.compile(attnc.describe(*qkv(rng, 40, 40)), schedule=schedule).report
    assert json.loads(json.dumps(report)) == report
    assert {"name", "target", "buffers", "registers", "spills", "notes"} <= set(report)
    assert attnc.Schedule(**report["schedule"] | {"fused": None}) == schedule
    assert report["score_repeats"] == 4
    assert 0 < max(x["size_bytes"] for x in report["buffers"]) <= report["memory_bytes"]


def test_the_scalar_target(rng):
    check(*qkv(rng, 20, 30), target="scalar")


@pytest.mark.parametrize("name", PORTABLE)
def test_a_named_target_runs_or_says_why_it_cannot(rng, name):
    arrays, target = qkv(rng, 20, 30, dtype="f16"), PORTABLE[name]
    if target.architecture == host().architecture and target.features <= host().features:
        check(*arrays, target=name)
    else:
        with pytest.raises(attnc.DeviceError, match="host"):
            attnc.attention(*arrays, target=name)


def test_dumping_writes_one_numbered_file_per_stage(rng, compiles, tmp_path, monkeypatch):
    arrays = qkv(rng, 1, 9, d=4)
    check(*arrays)  # so that it is in the disk cache
    compiles.forget()
    monkeypatch.setenv("ATTNC_DUMP", str(tmp_path / "dump"))
    check(*arrays)
    files = sorted((tmp_path / "dump").iterdir())
    assert [file.stem.rpartition("-")[2] for file in files] == [
        "tile",
        "placed",
        "plan",
        "lane",
        "llvm",
        "assembly",
    ]
    assert all(file.read_text() for file in files)
    monkeypatch.setenv("ATTNC_DUMP", str(files[0]))
    with pytest.raises(attnc.InputError, match="ATTNC_DUMP"):
        attnc.attention(*arrays, return_lse=True)


def test_heads_that_do_not_fill_the_compiled_group_are_refused():
    q, k = np.ones((4, 3, 8), np.float32), np.ones((1, 3, 8), np.float32)
    with pytest.raises(attnc.InputError, match="groups of 4"):
        attnc.compile(attnc.describe(q, k, k))(q[:1], k, k)


def test_a_kernel_for_a_transposed_out_is_not_given_a_dense_one(rng):
    q, k, v = qkv(rng, 4, 9)
    out = np.empty((2, 2, 16, 4), np.float32).swapaxes(-1, -2)
    kernel = attnc.compile(attnc.describe(q, k, v, out=out))
    assert_accurate(kernel(q, k, v, out=out), q, k, v)
    with pytest.raises(attnc.InputError, match="pass such an array as out"):
        kernel(q, k, v)


def test_an_array_inside_a_described_pair_is_read_by_every_call(rng):
    (q, k, v), factor = qkv(rng, 5, 9), np.array(1.0)
    kernel = attnc.compile(attnc.describe(q, k, v, kv_scale=(1.0, factor)))
    first = kernel(q, k, v)
    factor[...] = 2
    np.testing.assert_array_equal(kernel(q, k, v), 2 * first)
