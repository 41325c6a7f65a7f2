"""sm_90a's PTX, interpreted so that whatever is not waited for comes too late."""

import functools

import numpy as np
import pytest
from support.accuracy import assert_accurate, check, plain
from support.arrays import negative, pack, padded_rows, paginate, qkv, unaligned
from support.marks import first
from support.ptx.card import InterpretedCard
from support.sequences import EVERYTHING, assert_sequences

import attnc


@pytest.fixture(autouse=True)
def card(monkeypatch):
    return InterpretedCard(monkeypatch)


def in_teams(q, k, v, schedule=None, **options):
    kernel = attnc.compile(attnc.describe(q, k, v, **options), "sm_90a", schedule=schedule)
    assert kernel.report["matrix_instruction"] == "wgmma_m64k16"
    return kernel(q, k, v, mask=options.get("mask"))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("d", "dtype", "causal", "producers_first"),
    [
        (64, "f16", False, True),
        (128, "bf16", True, False),
        (256, "f16", True, True),
        (80, "bf16", False, False),
    ],
)
def test_rings_go_round_more_than_once(rng, card, d, dtype, causal, producers_first):
    card.producers_first = producers_first
    q, k, v = qkv(rng, 200, 600, batch=(), heads=3, d=d, dtype=dtype)
    check(q, k, v, run=in_teams, causal=causal, q_offset="end")
    assert 0 <= card.declared_bytes - card.shared_end <= 8  # a signal has 8 bytes of its 16


@pytest.mark.thorough
def test_ragged_sizes_with_every_option(rng):
    q, k, v = qkv(rng, 37, 150, heads=1, group=4, d=40, dv=72, dtype="f16")
    options = EVERYTHING | {"q_offset": "end", "kv_lengths": [150, 61], "return_lse": True}
    assert_accurate(in_teams(q, k, v, **options), q, k, v, oracle=plain, **options)


def test_what_lies_past_a_length_stays_out(rng):
    q, k, v = qkv(rng, 70, 300, heads=1, d=64, dtype="f16")
    k[0, :, 141:] = v[0, :, 141:] = k[1] = v[1] = np.nan
    check(q, k, v, run=in_teams, kv_lengths=[141, 0])


@pytest.mark.parametrize("place", first(1, [padded_rows, negative, unaligned]))
def test_operands_that_boxes_cannot_be_cut_from(rng, place):
    arrays = qkv(rng, 70, 150, batch=(), heads=1, d=64, dtype="f16")
    check(*map(place, arrays), run=functools.partial(attnc.attention, target="sm_90a"))


@pytest.mark.thorough
def test_a_mask_that_hides_whole_tiles(rng):
    q, k, v = qkv(rng, 70, 700, batch=(), heads=1, d=64, dtype="f16")
    mask = rng.random((70, 700)) < 0.5
    mask[:, :130] = mask[:, 250:520] = mask[3] = False
    check(q, k, v, run=in_teams, mask=mask)


@pytest.mark.thorough
def test_pages_with_prefill_and_decoding_in_one_call(rng):
    q_lengths, kv_lengths = [1, 41, 0], [300, 290, 5]
    q, k, v = qkv(rng, 41, 300, batch=(3,), heads=1, group=2, d=64, dtype="f16")
    pages, (packed, starts) = paginate(rng, k, v, kv_lengths, 7), pack(q, q_lengths)
    options = {"causal": True, "return_lse": True, "target": "sm_90a"}
    result = attnc.paged_attention(packed, *pages, kv_lengths, starts, **options)
    assert_sequences(result, q, k, v, q_lengths, kv_lengths, causal=True)
