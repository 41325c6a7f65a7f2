"""Checking calls on packed and paged sequences."""

import numpy as np

from support.accuracy import assert_accurate, plain

# Every option that changes the scores, for four heads.
EVERYTHING = {
    "causal": True,
    "window": (70, None),
    "softcap": 5.0,
    "sinks": np.array([0.5, -np.inf, 3, -2], np.float32),
    "kv_scale": (0.5, 2.0),
    "score_mod": lambda score, b, h, p, key: score - (p - key) * (h + 1) / 256,
    "mask_mod": lambda b, h, p, key: (key + b) % 7 != 3,
}


def assert_sequences(result, q, k, v, q_lengths, kv_lengths, **options):
    """`result` is packed, and the inputs are padded."""
    offsets = options.pop("q_offset", np.subtract(kv_lengths, q_lengths))
    exact = plain(q, k, v, kv_lengths=kv_lengths, q_offset=offsets, **options)
    padded = [exact[0].astype(result[0].dtype), exact[1].astype(result[1].dtype)]
    for b, stop in enumerate(np.cumsum(q_lengths)):
        for whole, packed in zip(padded, result, strict=True):
            whole[b, :, : q_lengths[b]] = packed[stop - q_lengths[b] : stop].swapaxes(0, 1)
    options |= {"kv_lengths": kv_lengths, "q_offset": offsets}
    assert_accurate(tuple(padded), q, k, v, oracle=plain, **options)
