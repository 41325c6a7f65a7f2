"""Work and memory follow each sequence's own length, and no bit depends on its neighbours."""

import tracemalloc

import numpy as np
import pytest
import torch
from support.arrays import assert_same_bits, normal
from support.differentiate import both_passes, check_gradients

import attnc
from attnc.calls import broadcasts, gradients
from attnc.calls.dropout import Dropout
from attnc.runtime.binder import effect, forget_calls
from attnc.runtime.devices import processor

MB = 1 << 20
LENGTHS = [20] * 40 + [3000, 0, 1, 300] + [5] * 30 + [1200]


@pytest.fixture
def launches(monkeypatch):
    """The sequences, queries and keys that each launch is sized for."""
    sizes, launch = [], processor.Processor.launch

    def noting(device, jobs, tensors):
        for job in jobs:
            effect(sizes.append)([job.scalars.get(f"size_{axis}") for axis in "bqk"])
        launch(device, jobs, tensors)

    monkeypatch.setattr(processor.Processor, "launch", noting)
    return sizes


def peak_bytes(call):
    processor._spare.clear()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def packed(rng, lengths):
    starts = np.cumsum([0, *lengths])
    return normal(rng, (starts[-1], 4, 16)), *normal(rng, (2, starts[-1], 2, 16)), starts


@pytest.mark.thorough
@pytest.mark.parametrize("ahead_of_time", [False, True])
def test_packed_sequences_get_items_for_their_own_lengths(rng, launches, ahead_of_time):
    q, k, v, starts = packed(rng, LENGTHS)
    slopes = attnc.table(normal(rng, len(LENGTHS)) / 50)
    options = {"q_starts": starts, "kv_starts": starts, "window": (64, 0)}
    options["score_mod"] = lambda s, b, h, p, key: s + slopes[b] * (p - key)
    if ahead_of_time:
        found = attnc.compile(attnc.describe(q, k, v, **options))(q, k, v)
    else:
        found = attnc.varlen_attention(q, k, v, **options)
    np.testing.assert_allclose(found, attnc.reference(q, k, v, **options), atol=1e-5)
    assert sum(b * queries for b, queries, _ in launches) < 2 * sum(LENGTHS)


def test_a_sequence_has_the_bits_that_it_has_alone(rng):
    q, k, v, starts = packed(rng, LENGTHS)

    def results(rows, starts):
        leaves = [torch.tensor(x[rows], requires_grad=True) for x in (q, k, v)]
        out = attnc.varlen_attention(*leaves, starts, starts, causal=True)
        return [x.detach().numpy() for x in (out, *torch.autograd.grad(out, leaves, out))]

    together = results(slice(None), starts)
    for b in (3, 40, 42, 43, 50, 74):
        rows = slice(starts[b], starts[b + 1])
        for ours, alone in zip(together, results(rows, [0, LENGTHS[b]]), strict=True):
            assert_same_bits(ours[rows], alone)


def test_only_long_paged_sequences_have_parts(rng):
    lengths = np.array([16] * 700 + [131072] + [9] * 1299)
    q, pages = normal(rng, (2000, 8, 1, 64)), normal(rng, (2, 8, 2, 256, 64))
    table = rng.integers(0, 8, (2000, 512))

    def attend(rows=slice(None)):
        return attnc.paged_attention(q[rows], *pages, table[rows], lengths[rows])

    found = attend()
    assert peak_bytes(attend) < found.nbytes + table.nbytes + 2 * MB
    for rows in (slice(0, 2), slice(700, 701), slice(1999, 2000)):
        assert_same_bits(found[rows], attend(rows))


@pytest.mark.thorough
def test_shared_keys_take_about_their_own_size_for_their_gradients(rng):
    q, (k, v) = normal(rng, (128, 1, 1, 64)), normal(rng, (2, 1, 1, 16384, 64))
    out, lse = gradients.forward(q, k, v)
    gradients.backward(q[:1], k, v, out[:1], lse[:1], q[:1])  # so that nothing is compiled below
    assert peak_bytes(lambda: gradients.backward(q, k, v, out, lse, q)) < 2.5 * (2 * k.nbytes)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(broadcasts, "_SMALLEST_PIECE_ELEMENTS", 100)


@pytest.mark.thorough
@pytest.mark.parametrize("shared", [(1, 1), (3, 1), (1, 5)])
@pytest.mark.parametrize("mask_shape", [(1, 1, 4, 1, 9), (3, 5, 1, 6, 9)])
def test_gradients_in_pieces(rng, small_pieces, launches, shared, mask_shape):
    q, (k, v) = normal(rng, (3, 5, 4, 6, 16)), normal(rng, (2, *shared, 2, 9, 16))
    launches.clear()
    check_gradients(
        *(q, k, v),
        mask=normal(rng, mask_shape),
        sinks=normal(rng, 4),
        kv_lengths=rng.integers(0, 10, (3, 5)),
        score_mod=lambda s, b, h, p, key: s * (1 + b / 10 + h / 7),
    )
    assert len(launches) > 2


def test_pieces_drop_what_the_whole_does(rng, monkeypatch):
    q, (k, v) = normal(rng, (7, 4, 6, 16)), normal(rng, (2, 1, 2, 9, 16))
    whole, *_ = both_passes(q, k, v, dropout=Dropout(0.5, 3))
    monkeypatch.setattr(broadcasts, "_SMALLEST_PIECE_ELEMENTS", 100)
    forget_calls()
    pieces, *_ = both_passes(q, k, v, dropout=Dropout(0.5, 3))
    assert_same_bits(pieces["q"], whole["q"])
    for name in "kv":
        np.testing.assert_allclose(pieces[name], whole[name], atol=1e-5)
