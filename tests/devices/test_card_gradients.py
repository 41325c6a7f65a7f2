"""torch's autograd through attnc on a card, against the plain formula in float64."""

import numpy as np
import pytest
import torch
from support.arrays import normal, qkv
from support.cards import REAL, opened
from support.differentiate import assert_near, double, exact, formula
from support.dropout import mask_of
from support.marks import thorough

from attnc.calls.dropout import Dropout
from attnc.torch import scaled_dot_product_attention


@pytest.fixture(params=[thorough("gfx942"), *REAL])
def card(request):
    with opened(request) as found:
        yield found


def next_seed(card):
    """The one that the next call with dropout will draw."""
    torch.manual_seed(0)
    seed = torch.randint(2**63 - 1, (), device=card.device).item()
    torch.manual_seed(0)
    return seed


@pytest.mark.parametrize(
    ("dtype", "d", "group", "causal", "p"),
    [
        ("f16", 64, 1, False, 0.0),
        ("bf16", 128, 4, True, 0.0),
        ("f16", 128, 1, True, 0.1),
        ("bf16", 64, 2, False, 0.3),
    ],
)
def test_both_passes(rng, card, dtype, d, group, causal, p):
    heads, queries, keys = (2, 333, 450) if card.is_real else (1, 20, 37)
    given = qkv(rng, queries, keys, heads=heads, group=group, d=d, dtype=dtype)
    inputs, seeds = card.leaves(*given), normal(rng, given[0].shape, dtype)
    options = {"causal": causal}
    if p:
        mask = mask_of(Dropout(p, next_seed(card)), heads * group, queries, keys)
        options["keep"] = double(mask) / (1 - p)
    out = scaled_dot_product_attention(*inputs, dropout_p=p, is_causal=causal, enable_gqa=True)
    found = card.fetch(out, *card.gradients(out, inputs, *card.send(seeds)))
    expected = {"out": formula(*map(double, given), **options)[0].numpy()}
    expected |= exact(*given, seeds, **options)
    assert_near(dict(zip(expected, found, strict=True)), expected, seeds.dtype)


def test_what_a_padded_key_holds_reaches_no_gradient(rng, card):
    queries, keys = (333, 450) if card.is_real else (20, 37)
    q, k, v = qkv(rng, queries, keys, d=64, dtype="f16")
    seeds, is_kept = normal(rng, q.shape, "f16"), np.arange(keys) < keys - 10
    expected = exact(q, k, v, seeds, mask=is_kept)
    k[0, :, -10:], k[1, 0, -1], v[1, :, -5:] = np.nan, np.inf, np.nan
    inputs = card.leaves(q, k, v)
    out = scaled_dot_product_attention(*inputs, *card.send(is_kept))
    found = card.fetch(*card.gradients(out, inputs, *card.send(seeds)))
    assert_near(dict(zip("qkv", found, strict=True)), expected, q.dtype)
