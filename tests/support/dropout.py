"""Reading dropout's mask from a result, and checking both passes against it."""

import numpy as np

from attnc.calls import gradients
from attnc.calls.dropout import Dropout
from support.arrays import qkv
from support.differentiate import assert_near, both_passes, double, exact, formula


def mask_of(dropout, heads, queries, keys, **options):
    """With equal scores, and V picking out 64 keys at a time, the result shows the mask."""
    q, k = (np.zeros((2, heads, length, 16), np.float32) for length in (queries, keys))
    pieces = []
    for first in range(0, keys, 64):
        v = np.broadcast_to(np.eye(keys, 64, -first, np.float32), (2, heads, keys, 64))
        pieces.append(gradients.forward(q, k, v, dropout=dropout, **options)[0])
    return np.concatenate(pieces, -1)[..., :keys] != 0


def check_dropout(rng, dtype="f32", **how):
    dropout, options = Dropout(0.3, -(2**40) - 9), {"causal": True, "q_offset": "end"}
    q, k, v = qkv(rng, 70, 100, group=2, dtype=dtype)
    keep = double(mask_of(dropout, 4, 70, 100)) / 0.7
    out, _ = gradients.forward(q, k, v, dropout=dropout, **options, **how)
    found, d_out, d_lse = both_passes(q, k, v, dropout=dropout, **options, **how)
    expected = exact(q, k, v, d_out, d_lse, keep=keep, **options)
    expected["out"] = formula(*map(double, (q, k, v)), keep=keep, **options)[0].numpy()
    assert_near(found | {"out": out}, expected, q.dtype)
