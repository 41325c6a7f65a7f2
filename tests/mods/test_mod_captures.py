"""The numbers and arrays that mods capture."""

import numpy as np
import pytest
import torch
from support.accuracy import assert_accurate, check, plain
from support.arrays import PLACEMENTS, TYPES, as_torch, guarded, normal, qkv

import attnc

pytestmark = pytest.mark.filterwarnings("ignore:.*The index is clamped")


def assert_adds(rng, bias, mod, queries=20):
    q, k, v = qkv(rng, queries, 30)
    out = attnc.attention(q, k, v, score_mod=lambda s, b, h, p, key: s + mod(b, h, p, key))
    assert_accurate(out, q, k, v, mask=np.asarray(bias, np.float64), oracle=plain)


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("step", [1, -1, 2**31 + 1, -(2**58)])
@pytest.mark.parametrize("queries", [1, 20])
def test_negative_indices_wrap_and_others_are_clamped(rng, queries, step, side):
    values = normal(rng, (3, 7))
    table, (p, key) = attnc.table(guarded(values, side)), np.ogrid[:queries, :30]
    bias = values[np.clip((p - 5) * step, -3, 2), np.clip((key - p) * step, -7, 6)]
    assert_adds(rng, bias, lambda b, h, p, key: table[(p - 5) * step, (key - p) * step], queries)


@pytest.mark.parametrize("place", PLACEMENTS)
def test_a_table_may_have_any_strides(rng, place):
    values = normal(rng, (20, 30))
    table = attnc.table(place(values))
    assert_adds(rng, values, lambda b, h, p, key: table[p, key])


def test_a_table_may_have_any_type(rng):
    dtypes = [*TYPES.values(), bool, np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint64]
    arrays = [(rng.random(30) * 2).astype(dtype) for dtype in dtypes]
    bias = sum(array.astype(float) for array in arrays) / 8
    assert_adds(rng, bias, lambda b, h, p, key: sum(attnc.table(x)[key] / 8 for x in arrays))


@pytest.mark.parametrize("wrap", [attnc.table, as_torch], ids=["table", "tensor"])
@pytest.mark.parametrize(
    "look_up",
    [
        lambda t, b, h, p, key: t[b][h][p][key],
        lambda t, b, h, p, key: t[b, h][p, key],
        lambda t, b, h, p, key: t[..., key][b, h, p],
        lambda t, b, h, p, key: t[:, h][b, :, key][p],
    ],
)
def test_chained_look_ups(rng, wrap, look_up):
    values = normal(rng, (2, 2, 20, 30))
    table = wrap(values)
    assert_adds(rng, values, lambda *at: look_up(table, *at))


@pytest.mark.parametrize("wrap", [attnc.table, as_torch], ids=["table", "tensor"])
def test_plain_indices_and_sizes(rng, wrap):
    values = normal(rng, (3, 30))
    t = wrap(values)

    def mod(b, h, p, key):
        return (
            t[-1][key]
            + t[1, key] * t[0, 2]
            + t[b][t.shape[1] - 1 - key] / len(t)
            + t[b].shape[0] / 30
        )

    bias = values[-1] + values[1] * values[0, 2] + values[:2, None, None, ::-1] / 3 + 1
    assert_adds(rng, bias, mod)


def test_lists_can_be_tables(rng):
    slopes = attnc.table([0.5, -0.25])
    bias = np.array([0.5, -0.25])[:, None, None] * np.arange(30) / 8
    assert_adds(rng, bias, lambda b, h, p, key: slopes[h] * key / 8)


def test_a_plain_index_gives_an_entry_of_the_same_kind(rng):
    wide, flags = attnc.table([2**53 + 1, 7]), attnc.table([False])
    assert_adds(rng, np.arange(30) > 2, lambda b, h, p, key: key + wide[0] - 2**53 > 3)
    assert_adds(rng, np.arange(30) > 2, lambda b, h, p, key: (key > 2) * ~flags[0])


@pytest.mark.parametrize("holder", [int, np.int32, np.array, torch.tensor])
def test_a_changing_number_changes_the_result_and_compiles_nothing(rng, compiles, holder):
    q, k, v = qkv(rng, 20, 30)

    def mod(b, h, p, key):
        return key < limit

    for count in (0, 1, 2, 17, 30):
        limit = holder(count)
        assert_accurate(attnc.attention(q, k, v, mask_mod=mod), q, k, v, kv_lengths=count)
    assert compiles.count == 1


def test_a_number_of_any_size_costs_at_most_one_more_compile(rng, compiles):
    q, k, v = qkv(rng, 20, 30)
    for number in (1, 2, 3, 0, -1, 2**40, 2**62, 5):
        check(q, k, v, mask_mod=lambda b, h, p, key, n=number: (key + n) % 3 == 0, oracle=plain)
    assert compiles.count <= 2


def test_a_changing_array_changes_the_result_and_compiles_nothing(rng, compiles):
    q, k, v = qkv(rng, 20, 30)
    for size in (1, 30, 50):
        values = normal(rng, (size,))
        table = attnc.table(values)
        for _ in range(2):
            values *= -1
            out = attnc.attention(q, k, v, score_mod=lambda s, b, h, p, key, t=table: s + t[key])
            assert_accurate(out, q, k, v, mask=values[np.minimum(np.arange(30), size - 1)])
    assert compiles.count == 1


def test_a_compiled_kernel_reads_what_its_mod_captures_now(rng):
    q, k, v = qkv(rng, 20, 30)
    limits = [30]
    kernel = attnc.compile(attnc.describe(q, k, v, mask_mod=lambda b, h, p, key: key < limits[0]))
    limits[0] = 4
    assert_accurate(kernel(q, k, v), q, k, v, kv_lengths=4)
    with pytest.raises(attnc.InputError, match="compile"):
        kernel(q, k, v, mask_mod=lambda b, h, p, key: p < 4)


@pytest.mark.parametrize("answer", [True, False])
def test_a_mask_may_ignore_its_arguments(rng, answer):
    check(*qkv(rng, 20, 30), mask_mod=lambda b, h, p, key: answer, oracle=plain)


def test_a_score_may_ignore_its_arguments(rng):
    q, k, v = qkv(rng, 20, 30)
    assert_accurate(attnc.attention(q, k, v, score_mod=lambda *_: 3), q, k, v, scale=0)
    assert not attnc.attention(q, k, v, score_mod=lambda *_: -np.inf).any()


def test_a_table_follows_a_tensor_whose_memory_is_replaced():
    q, k, v = qkv(np.random.default_rng(0), 3, 300_000, batch=(), heads=1, d=2)
    bias = torch.zeros(300_000)
    looked_up = attnc.table(bias)
    bias.data = torch.linspace(0, 9, 300_000).half()
    result = attnc.attention(q, k, v, score_mod=lambda score, b, h, p, key: score + looked_up[key])
    np.testing.assert_allclose(result, attnc.reference(q, k, v, mask=bias), atol=1e-5)


def test_an_empty_batch_may_capture_an_empty_array():
    q, k, v = qkv(np.random.default_rng(0), 3, 5, batch=(0,))
    lengths = attnc.table(np.zeros(0, int))
    result = attnc.attention(q, k, v, mask_mod=lambda b, h, p, key: key < lengths[b])
    assert result.shape == q.shape
