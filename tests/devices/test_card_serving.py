"""A server's steps with every array on a card, where nothing may wait for it."""

from contextlib import contextmanager

import numpy as np
import pytest
from support.accuracy import assert_accurate
from support.arrays import assert_same_bits, normal, qkv
from support.caches import masked, some_blocks, stands_for
from support.cards import REAL, opened
from support.differentiate import assert_near, exact
from support.marks import thorough

import attnc


@pytest.fixture(params=[thorough("gfx942"), *REAL])
def card(request):
    with opened(request) as found:
        yield found


@contextmanager
def without_waits(card):
    waits = [] if card.is_real else card.mode.waits
    waits.clear()
    yield
    assert not waits


def test_a_captured_step_appends_and_attends(rng, card):
    q, k, v = qkv(rng, 1, 40, d=64, dtype="f16")
    on_card = card.send(q, k, v, np.array([20, 7], "i4"), *(x[:, :, 39:] for x in (k, v)))
    caches, lengths = [attnc.quantize(x, 4) for x in on_card[1:3]], on_card[3]

    def step():
        attnc.append(*caches, *on_card[4:], lengths)
        return attnc.attention(on_card[0], *caches, kv_lengths=lengths + 1)

    card.warm_up(step)
    with without_waits(card), card.capture() as graph:
        out = step()
    graph.replay()
    for x in (k, v):
        x[[0, 1], :, [20, 7]] = x[:, :, 39]
    held = [attnc.Quantized(*card.fetch(x.values, x.scale, x.zero), 4) for x in caches]
    assert (abs(stands_for(held[0]) - k) <= 0.54 * held[0].scale.repeat(32, -1)).all()
    assert_accurate(
        *card.fetch(out), q, *(stands_for(x).astype("f2") for x in held), kv_lengths=[21, 8]
    )


@pytest.mark.parametrize(
    ("lengths", "table", "starts"),
    [
        ([3, 7], [[0, 1], [2, 3]], [0, 2, 4]),
        ([3, -9], [[0, 1], [2, 3]], [0, 2, 4]),
        ([3, 0], [[0, 1], [4, 3]], [0, 2, 4]),
        ([3, 0], [[0, 1], [2, 3]], [0, 2, 2**30]),
    ],
)
def test_a_sequence_that_does_not_fit_is_left_out(rng, card, lengths, table, starts):
    new, expected = normal(rng, (4, 1, 64), "f16"), np.zeros((4, 1, 4, 64), "f2")
    k, pages, *indices = card.send(new, expected, lengths, table, starts)
    with without_waits(card):
        attnc.append(pages, pages, k, k, *indices)
    expected[[0, 1], :, [3, 0]] = new[:2]
    assert_same_bits(*card.fetch(pages), expected)


def test_lists_are_sorted_where_they_lie(rng, card):
    operands, d_out = qkv(rng, 40, 100, d=64, dtype="f16"), normal(rng, (2, 2, 40, 64), "f16")
    options = {"key_blocks": some_blocks(rng, (2, 2, 2, 5), 7), "block_size": (32, 16)}
    leaves, (lists, seeds) = card.leaves(*operands), card.send(options["key_blocks"], d_out)
    with without_waits(card):
        out = attnc.attention(*leaves, **options | {"key_blocks": lists})
        gradients = card.gradients(out, leaves, seeds)
    assert_accurate(*card.fetch(out), *operands, **masked(options, 2, 40, 100))
    found = dict(zip("qkv", card.fetch(*gradients), strict=True))
    assert_near(found, exact(*operands, d_out, **masked(options, 2, 40, 100)), "f2")
