"""Inputs on which the order of sums, or the width of a type, decides the result."""

import numpy as np
import pytest
from support.accuracy import check
from support.arrays import normal, qkv

import attnc


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.mark.parametrize("queries", [1, 17])
def test_many_small_weights_after_a_large_one_all_count(random, queries):
    q, k = normal(random, (queries, 8)) * 0.3, normal(random, (1 << 15, 8))
    v = random.uniform(0.9, 1, k.shape).astype(np.float32)
    q[:, 0], k[:, 0], k[0, 0], v[0] = 1, 0, 20 * 8**0.5, -1
    assert np.abs(attnc.attention(q, k, v) - attnc.reference(q, k, v)).max() <= 4e-6


@pytest.mark.parametrize("queries", [1, 17])
def test_a_peak_that_rises_in_every_tile(random, queries):
    q, k = np.abs(normal(random, (queries, 8))) / 10, np.zeros((1 << 18, 8), np.float32)
    k[:, 0] = np.linspace(0, 1, len(k))
    v = np.repeat(np.linspace(-1, 1, len(k), dtype=np.float32)[:, None], 8, axis=1)
    assert np.abs(attnc.attention(q, k, v) - attnc.reference(q, k, v)).max() <= 4e-6


_times = attnc.table(1.7e9 + np.arange(700.0))


@pytest.mark.parametrize(
    ("rule", "whole_numbers"),
    [
        (lambda b, h, p, key: _times[key] <= _times[p], lambda p, key: key <= p),
        (lambda b, h, p, key: _times[key] < 1.7e9 + 4.5, lambda p, key: key < 5 + 0 * p),
        (lambda b, h, p, key: key < p**0.5, lambda p, key: key * key < p),
        (lambda b, h, p, key: (key * 1.0) ** 3 <= p, lambda p, key: key**3 <= p),
    ],
    ids=["f64 table", "f64 number", "square root", "cube"],
)
def test_a_rule_in_floats_hides_exactly_the_right_keys(random, rule, whole_numbers):
    q, k, v = qkv(random, 700, 700, batch=(), heads=1, d=4)
    mask = whole_numbers(np.arange(700)[:, None], np.arange(700))
    expected = attnc.reference(q, k, v, mask=mask)
    np.testing.assert_allclose(attnc.attention(q, k, v, mask_mod=rule), expected, atol=1e-5)


def test_a_score_too_negative_for_f32_hides_nothing(random):
    q, k, v = qkv(random, 3, 5)
    lowest = np.finfo(np.float64).min
    result = attnc.attention(q, k, v, score_mod=lambda score, b, h, p, key: lowest)
    np.testing.assert_allclose(result, np.repeat(v.mean(-2, keepdims=True), 3, -2), atol=1e-6)


@pytest.mark.thorough
def test_a_long_chain_compiles_and_a_longer_one_is_refused(random):
    def chain(length):
        def rule(b, h, p, key):
            visible = key == p
            for distance in range(length):
                visible = visible | (key == p - 2 * distance)
            return visible

        return rule

    q, k, v = qkv(random, 40, 40)
    check(q, k, v, mask_mod=chain(145))
    with pytest.raises(attnc.UnsupportedError, match="more than 150 operations"):
        attnc.attention(q, k, v, mask_mod=chain(300))
