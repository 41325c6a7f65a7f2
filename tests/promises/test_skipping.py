"""Skipping never changes a result, and hidden tiles really are skipped."""

import numpy as np
import pytest
from support.accuracy import assert_accurate, check, plain
from support.arrays import assert_same_bits, qkv
from support.marks import first
from support.random_masks import check_random_mask
from support.running import interpreted
from support.sparse_masks import SMALL_TILES, SPARSE

import attnc
from attnc.runtime import interpreter
from attnc.runtime.checked_memory import CheckedMemory


@pytest.mark.parametrize("seed", range(100))
def test_random_expressions_in_the_interpreter(seed):
    check_random_mask(seed, interpreted("tile"), [SMALL_TILES], 19)


@pytest.mark.parametrize("seed", first(8, range(100, 125)))
def test_random_expressions_natively(seed):
    schedules = [None, SMALL_TILES, attnc.Schedule(query_tile=24, key_tile=10)]
    check_random_mask(seed, attnc.attention, schedules, 150)


@pytest.mark.parametrize(
    "mod",
    [
        lambda b, h, p, key: (p == 5) & (key == 21),
        lambda b, h, p, key: (p != 5) | (key != 21),
        lambda b, h, p, key: (p - 12) * (key - 20) == 0,
        lambda b, h, p, key: (p - key) * 2**61 > 0,
        lambda b, h, p, key: abs((p + key) * 2**62) < 0,
        lambda b, h, p, key: (p + key) + (2**63 - 30) < 0,
        lambda b, h, p, key: (p * 2**26 + key * 2**26).astype(np.int32) < 0,
        lambda b, h, p, key: np.sqrt(p - key) >= 0,
        lambda b, h, p, key: ~(np.sqrt(p - key) < 3),
    ],
)
def test_masks_that_the_corners_of_a_tile_would_get_wrong(rng, mod):
    check(*qkv(rng, 40, 40), mask_mod=mod, schedule=SMALL_TILES, oracle=plain)


BOUNDED = {
    "add": lambda p, key: p + key,
    "sub": lambda p, key: p - key,
    "sub of sums": lambda p, key: (p + key) - (3 * key - p),
    "mul": lambda p, key: (p - 11) * (key - 13),
    "neg": lambda p, key: -(p + key),
    "abs": lambda p, key: abs(p - 2 * key),
    "min": lambda p, key: np.minimum(p, 20 - key),
    "max": lambda p, key: np.maximum(p - key, key),
    "where": lambda p, key: np.where(p > key, p + 30, -key),
    "where of bools": lambda p, key: np.where(p > 11, p < key, p + key < 9) + p - key,
    "logic": lambda p, key: np.where(~((p < key) & (p + key > 20)) | (p == 2 * key), key, -p),
}


@pytest.mark.parametrize("comparison", [np.less, np.greater_equal, np.equal, np.not_equal])
@pytest.mark.parametrize("name", BOUNDED)
def test_each_rule_for_bounds_across_its_range(rng, name, comparison):
    """Each head has its own threshold, so that the mask's edge cuts tiles in many ways."""
    values = BOUNDED[name](*np.ogrid[:24, :24])
    limits = np.linspace(values.min(), values.max(), 7).astype(int)
    q, k, v = qkv(rng, 24, 24, batch=(), heads=7, d=4)

    def mod(b, h, p, key):
        return comparison(BOUNDED[name](p, key), attnc.table(limits)[h])

    out = interpreted("tile")(q, k, v, mask_mod=mod, schedule=SMALL_TILES)
    assert_accurate(out, q, k, v, mask=comparison(values, limits[:, None, None]))


@pytest.mark.parametrize("queries", [1, 4, 200])
def test_a_mod_and_its_dense_mask_agree_to_the_bit(rng, queries):
    q, k, v = qkv(rng, queries, 500)
    options = {"q_offset": 250, "schedule": attnc.Schedule(key_tile=32)}
    p, key = np.ogrid[250 : 250 + queries, :500]
    dense = attnc.attention(q, k, v, mask=(abs(p - key) < 70) & (key % 5 > 0), **options)
    mod = attnc.attention(
        q, k, v, mask_mod=lambda b, h, p, key: (abs(p - key) < 70) & (key % 5 > 0), **options
    )
    assert_same_bits(mod, dense)


@pytest.mark.parametrize("name", SPARSE)
def test_hidden_tiles_are_never_read(rng, monkeypatch, name):
    options, tiles = SPARSE[name]
    q, k, v = qkv(rng, 64, 64, batch=(1,), heads=1, d=4)
    elements, read = {"k": 0, "v": 0}, CheckedMemory.read

    def counting(memory, offsets, dtype):
        for operand, array in (("k", k), ("v", v)):
            elements[operand] += np.size(offsets) * (memory.view.owner is array)
        return read(memory, offsets, dtype)

    monkeypatch.setattr(CheckedMemory, "read", counting)
    check(q, k, v, run=interpreted("tile"), schedule=SMALL_TILES, **options)
    assert 0 < elements["k"] <= tiles * 8 * 4
    assert 0 < elements["v"] <= tiles * 8 * 4


STRIPED = {
    "window": {"window": (9, 0)},
    "mod": {"mask_mod": lambda b, h, p, key: (p // 16 == key // 16) & (p % 48 < 40)},
    "mask": {"mask": np.equal.outer(np.arange(96) // 32, 2 - np.arange(96) // 32)},
}


@pytest.mark.thorough
@pytest.mark.parametrize(("target", "dtype"), [("64-byte", "f32"), ("sapphirerapids", "bf16")])
@pytest.mark.parametrize("name", STRIPED)
def test_strips_of_rows_skip_what_only_the_others_see(rng, monkeypatch, name, target, dtype):
    """One tile holds everything. Scratch memory starts as NaN, so what is skipped is not used."""
    q, k, v = qkv(rng, 96, 96, batch=(), heads=1, d=2, dtype=dtype)
    lanes, subtract = [], interpreter.ELEMENTWISE["sub"]

    def counting(a, b):
        lanes.append(np.size(a) * (np.asarray(a).dtype == np.float32))
        return subtract(a, b)

    monkeypatch.setitem(interpreter.ELEMENTWISE, "sub", counting)
    run, schedule, counts = interpreted("lane", target), attnc.Schedule(96, 96), []
    for options in ({}, STRIPED[name]):
        lanes.clear()
        check(q, k, v, run=run, schedule=schedule, **options)
        counts.append(sum(lanes))
    assert 0 < counts[1] < 0.7 * counts[0]
