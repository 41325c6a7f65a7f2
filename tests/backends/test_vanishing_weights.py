"""An infinite value under a weight of zero gives NaN, whether or not its tile hides a key.

Which tiles hide one depends on their height, and so on the thread count.
"""

import numpy as np
import pytest
from support.arrays import TYPES
from support.running import interpreted

import attnc


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("target", "dtype", "zero_from"),
    [
        (None, "bf16", 88),
        (None, "f32", 88),
        ("sapphirerapids", "bf16", 88),
        ("sapphirerapids", "f16", 88),
        ("graniterapids", "f16", 18),
        ("neoverse-v1", "bf16", 88),
    ],
)
@pytest.mark.parametrize("fused", [True, False])
def test_a_hidden_key_in_the_tile_changes_nothing(target, dtype, zero_from, fused):
    gaps = np.array([0, 1, 2, 5, 10, 15, 17, 18, 20, 25, 30, 40, 50, 59, 110, 150, 200, 1000])
    q, k, v = (np.zeros((length, 32), TYPES[dtype]) for length in (len(gaps), 4, 4))
    q[:, 0], k[1, 0], v[1, 0] = gaps, -1, np.inf
    run = interpreted("lane", target) if target else attnc.attention
    for mask in ([True, True, True, True], [True, True, False, True]):
        out = run(q, k, v, scale=1, mask=np.array(mask), schedule=attnc.Schedule(fused=fused))
        expected = np.where(gaps < zero_from, np.inf, np.nan)
        np.testing.assert_array_equal(out[:, 0].astype(np.float32), expected)
