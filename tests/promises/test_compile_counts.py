"""A new length, batch size or head count reuses compiled code."""

import numpy as np
import pytest
import torch
from support.accuracy import assert_accurate, check
from support.arrays import normal, pack, paginate, qkv, transposed

import attnc


def decode(rng, step, place=np.asarray, **sizes):
    """`step(q, k, v, position)` is causal attention for one query at that position."""
    q, k, v = qkv(rng, 500, 500, batch=(1,), **sizes)
    k, v = place(k), place(v)
    rows = [np.asarray(step(q[:, :, p : p + 1], k, v, p)) for p in range(500)]
    assert_accurate(np.concatenate(rows, 2), q, k, v, causal=True)


@pytest.mark.parametrize("place", [np.asarray, transposed])
@pytest.mark.parametrize("grow", [np.asarray, np.copy, torch.tensor], ids=["view", "copy", "torch"])
def test_decoding_over_a_growing_cache(rng, compiles, grow, place):
    def step(q, k, v, p):
        return attnc.attention(q, grow(k[:, :, : p + 1]), grow(v[:, :, : p + 1]))

    decode(rng, step, place, group=4)
    assert 1 <= compiles.count <= 3


@pytest.mark.parametrize("holder", [int, torch.tensor])
def test_decoding_with_a_captured_position(rng, compiles, holder):
    def step(q, k, v, p):
        position = holder(p)
        return attnc.attention(q, k, v, mask_mod=lambda b, h, i, key: key <= i + position)

    decode(rng, step)
    assert 1 <= compiles.count <= 3


def test_decoding_with_a_growing_mask(rng, compiles):
    def step(q, k, v, p):
        mask = np.ones((1, 1, 1, p + 1), bool)
        return attnc.attention(q, k[:, :, : p + 1], v[:, :, : p + 1], mask=mask)

    decode(rng, step)
    assert 1 <= compiles.count <= 3


def test_one_window_mask_at_many_lengths(rng, compiles):
    for length in (320, 256, 192, 128):
        check(*qkv(rng, length, length), mask_mod=lambda b, h, p, key: abs(p - key) < 64)
    assert compiles.count == 1


def test_sizes_and_run_time_options_share_one_kernel(rng, compiles):
    for batch, heads, queries, keys in [
        (2, 2, 40, 40),
        (1, 1, 17, 1),
        (5, 3, 300, 7),
        (1, 7, 18, 900),
    ]:
        arrays = qkv(rng, queries, keys, batch=(batch,), heads=heads)
        check(*arrays, causal=True, q_offset="end", scale=0.1)
        check(*arrays, window=(5, keys), q_offset=rng.integers(0, 9, batch), kv_scale=(0.5, 2))
        check(*arrays, causal=True, q_offset=3, kv_lengths=keys // 2, sinks=normal(rng, (heads,)))
    assert compiles.count == 1


def test_every_number_of_queries(rng, compiles):
    for queries in range(1, 40):
        check(*qkv(rng, queries, 9))
    assert compiles.count <= 3


def test_serving_a_changing_mix_of_sequences(rng, compiles):
    for sequences in rng.integers(1, 6, 30):
        q, k, v = qkv(rng, 30, 60, batch=(sequences,))
        lengths = rng.integers(0, 61, sequences)
        rows, starts = pack(q, rng.choice([0, 1, 1, 2, 9, 30], sequences))
        attnc.paged_attention(rows, *paginate(rng, k, v, lengths, 16), lengths, starts, causal=True)
    assert compiles.count <= 3
