"""`attnc.reference` shares its front end with the compiler, so it needs oracles of its own."""

import numpy as np
import pytest
import torch
from support.accuracy import plain
from support.arrays import as_torch, normal, pack, paginate, qkv
from support.random_calls import random_calls

import attnc
from attnc.calls.bind import views_of
from attnc.calls.prepare import prepare
from attnc.calls.reference import reference_results
from attnc.op.parameters import Options


def assert_equal(a, b):
    np.testing.assert_allclose(a, b, rtol=1e-12, atol=1e-12, strict=True)


@pytest.mark.parametrize("seed", range(60))
def test_against_the_plain_formula(seed):
    for q, k, v, options in random_calls(seed, 3, longest=65):
        options["return_lse"] = True
        pairs = zip(attnc.reference(q, k, v, **options), plain(q, k, v, **options), strict=True)
        for ours, theirs in pairs:
            assert_equal(ours, theirs)


@pytest.mark.parametrize("group", [1, 3])
@pytest.mark.parametrize("hiding", ["none", "causal", "bool", "float"])
def test_against_torch(rng, group, hiding):
    q, k, v = map(as_torch, qkv(rng, 7, 11, group=group, dv=5, dtype="f64"))
    bias = as_torch(normal(rng, (2, 1, 7, 11), "f64"))
    mask, causal = {"bool": bias > -1, "float": bias}.get(hiding), hiding == "causal"
    theirs = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal, scale=0.4, enable_gqa=True
    )
    ours = attnc.reference(q, k, v, mask=mask, causal=causal, q_offset=0, scale=0.4)
    assert_equal(np.asarray(ours), theirs.numpy())


def test_mods_see_the_flat_batch_the_query_head_and_the_shifted_position(rng):
    q, k, v = qkv(rng, 5, 9, batch=(2, 3), group=2)
    options = {
        "score_mod": lambda score, b, h, p, key: score * (h + 1) + (p - key) / (b + 1),
        "mask_mod": lambda b, h, p, key: (b + 2 * h + p - key) % 3 != 0,
        "q_offset": rng.integers(-3, 5, (2, 3)),
        "softcap": 2.0,
        "mask": normal(rng, (5, 9)),
    }
    assert_equal(attnc.reference(q, k, v, **options), plain(q, k, v, **options)[0])


def test_a_sample_of_the_rows(rng):
    q, k, v = qkv(rng, 50, 9)
    call = prepare(views_of(q, k, v, Options()), Options())
    for sample, whole in zip(reference_results(call, most_rows=16), plain(q, k, v), strict=True):
        assert sample.count() == whole.size * 16 // 200
        assert_equal(sample.compressed(), whole[~sample.mask])


def test_pages_and_packing(rng):
    q, k, v = qkv(rng, 4, 9, group=2)
    expected = plain(q, k, v, kv_lengths=[9, 5], causal=True, q_offset="end")[0]
    k_pages, v_pages, table = paginate(rng, k, v, [9, 5], 4)
    paged = attnc.reference(q, k_pages, v_pages, page_table=table, kv_lengths=[9, 5], causal=True)
    assert_equal(paged, expected)
    (q, q_starts), (k, kv_starts), (v, _) = pack(q, [4, 4]), pack(k, [9, 5]), pack(v, [9, 5])
    packed = attnc.reference(q, k, v, q_starts=q_starts, kv_starts=kv_starts, causal=True)
    assert_equal(packed, pack(expected, [4, 4])[0])
