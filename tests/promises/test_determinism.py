"""The bits of a row do not depend on the thread count, the rest of the batch, or the run."""

import numpy as np
import pytest
from support.arrays import assert_same_bits, normal, pack, paginate, qkv
from support.marks import first

import attnc

DOCUMENT = attnc.table(np.arange(5000) // 77)
OPTIONS = {
    "plain": {},
    "causal": {"causal": True, "q_offset": "end"},
    "window": {"window": (1111, 13), "q_offset": "end"},
    "mod": {"mask_mod": lambda b, h, p, key: (DOCUMENT[p] + DOCUMENT[key]) % 3 == 0},
    "split": {"causal": True, "q_offset": "end", "schedule": attnc.Schedule(key_splits=3)},
}
SIZES = [(1, 5000), (4, 3000), (333, 1500)]


def assert_alike(results):
    first, *others = results
    for other in others:
        for a, b in zip(first, other, strict=True):
            assert_same_bits(a, b)


def on_threads(call):
    for threads in (1, 2, 3, 8, 2):
        attnc.set_num_threads(threads)
        yield call()


@pytest.mark.parametrize("name", first(2, OPTIONS))
@pytest.mark.parametrize(("queries", "keys"), SIZES)
def test_threads_and_batch(rng, queries, keys, name):
    q, k, v = qkv(rng, queries, keys, batch=(9,), heads=1, group=2)
    lengths = rng.integers(0, keys, 9)
    lengths[4] = keys - 7

    def entry(chosen):
        arrays, options = (x[chosen] for x in (q, k, v)), OPTIONS[name]
        result = attnc.attention(*arrays, kv_lengths=lengths[chosen], return_lse=True, **options)
        return [x[chosen.index(4)] for x in result]

    assert_alike([*on_threads(lambda: entry([4])), *on_threads(lambda: entry([*range(9)]))])


@pytest.mark.parametrize(("queries", "keys"), SIZES)
def test_spare_room_in_the_cache_changes_nothing(rng, queries, keys):
    q, k, v = qkv(rng, queries, 3 * keys, heads=1, group=2)
    options = {"return_lse": True, **OPTIONS["causal"]}
    exact = attnc.attention(q, k[:, :, :keys].copy(), v[:, :, :keys].copy(), **options)
    assert_alike([exact, attnc.attention(q, k, v, kv_lengths=keys, **options)])


@pytest.mark.parametrize("dtype", ["f32", "f16"])
@pytest.mark.parametrize(("queries", "keys"), SIZES)
def test_hidden_nans_change_no_bit(rng, queries, keys, dtype):
    q, k, v = qkv(rng, queries, keys, heads=1, group=2, dtype=dtype)
    hidden = rng.random(keys) < 0.1
    mask = (rng.random((queries, keys)) < 0.8) & ~hidden
    clean = attnc.attention(q, k, v, mask=mask, return_lse=True)
    k[:, :, hidden], v[:, :, hidden] = np.inf, np.nan
    assert_alike([clean, *on_threads(lambda: attnc.attention(q, k, v, mask=mask, return_lse=True))])


def test_a_nan_that_other_rows_see_changes_no_bit(rng):
    q, k, v = qkv(rng, 333, 333, heads=1, group=2)
    options = {"return_lse": True, **OPTIONS["causal"]}
    results = [attnc.attention(q, k, v, **options)]
    v[:, :, 200] = np.nan
    results += on_threads(lambda: attnc.attention(q, k, v, **options))
    assert_alike([[x[:, :, :200] for x in result] for result in results])


@pytest.mark.parametrize("paged", [True, False], ids=["paged", "varlen"])
def test_a_sequence_is_the_same_in_any_company(rng, paged):
    q_lengths, kv_lengths = np.array([1, 3, 150, 8, 40, 1]), np.array([4000, 2500, 900, 8, 3000, 5])
    q, k, v = qkv(rng, 150, 4000, batch=(6,), group=2)

    def sequences(chosen):
        (rows, starts), lengths = pack(q[chosen], q_lengths[chosen]), kv_lengths[chosen]
        if paged:
            arguments = *paginate(rng, k[chosen], v[chosen], lengths, 16), lengths, starts
        else:
            (keys, kv_starts), (values, _) = pack(k[chosen], lengths), pack(v[chosen], lengths)
            arguments = keys, values, starts, kv_starts
        call = attnc.paged_attention if paged else attnc.varlen_attention
        return call(rows, *arguments, causal=True, return_lse=True)

    alone = [np.concatenate(x) for x in zip(*(sequences([b]) for b in range(6)), strict=True)]
    assert_alike([alone, *on_threads(lambda: sequences([*range(6)]))])


@pytest.mark.parametrize("queries", [1, 37])
def test_the_number_of_heads_changes_nothing(rng, queries):
    q, k, v = qkv(rng, queries, 1500, heads=3)
    bias = normal(rng, (2, 3, queries, 1500))
    whole = attnc.attention(q, k, v, mask=bias)
    one = attnc.attention(*(x[1:, 2:] for x in (q, k, v)), mask=bias[1:, 2:])
    assert_same_bits(whole[1:, 2:], one)
