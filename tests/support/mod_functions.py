"""Comparing functions in a mod with the same functions run eagerly.

With one key, a row's lse is its score. So a score_mod that looks its operands up by position
shows its value for each, and one kernel can pick from many functions by head.
"""

import numpy as np
import torch

import attnc
from support.running import interpreted

TORCH_FLOAT_UNARY = (
    "neg negative positive abs absolute square sign sgn relu exp exp2 expm1 log log2 log10 log1p "
    "tanh sigmoid sqrt rsqrt reciprocal floor ceil trunc fix round isnan isinf isfinite "
    "logical_not clone detach squeeze"
)


def traced_values(functions, x, y, run=attnc.attention, dtype=torch.float64):
    xs, ys = (attnc.table(a) if isinstance(a, np.ndarray) else a for a in (x, y))

    def score_mod(score, b, h, p, key):
        for index, function in enumerate(functions):
            score = np.where(h == index, function(xs[p], ys[p]), score)
        return score

    q, k = torch.zeros(len(functions), len(x), 1, dtype=dtype), torch.zeros(1, 1, 1, dtype=dtype)
    q, k = (q.numpy(), k.numpy()) if isinstance(x, np.ndarray) else (q, k)
    return np.asarray(run(q, k, k, score_mod=score_mod, return_lse=True)[1], np.float64)


def compare(functions, values, dtype, *, others=None, exact=False, runs=None, sums=torch.float64):
    """`functions` maps a name to f(x, y). The library of `dtype` is the one that they run in."""
    pairs = zip(*((a, b) for a in values for b in others or values), strict=True)
    make = np.array if isinstance(dtype, type) else torch.tensor
    x, y = (make(column, dtype=dtype) for column in pairs)
    with np.errstate(all="ignore"):
        expected = [np.asarray(function(x, y) * 1, np.float64) for function in functions.values()]
    rtol = 0 if exact else 1e-13 if sums == torch.float64 else 2e-6
    for run in runs or (attnc.attention, attnc.reference, interpreted("tile")):
        found = traced_values(list(functions.values()), x, y, run, sums)
        for name, ours, theirs in zip(functions, found, expected, strict=True):
            theirs = np.where(theirs == np.inf, np.nan, theirs)  # as any softmax makes of it
            ours = np.where(ours == np.inf, np.nan, ours)
            np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=rtol / 1e6, err_msg=name)


def named(module, names, arity):
    def bound(name):
        return lambda *values: getattr(module, name)(*values[:arity])

    return {name: bound(name) for name in names.split()}
