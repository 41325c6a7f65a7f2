"""The plain formula, written without any of attnc, and the accuracy that attnc promises."""

import ml_dtypes
import numpy as np

import attnc
from support.arrays import as_numpy, as_torch

_NOT_MATHEMATICS = ("return_lse", "schedule", "target", "out")


@np.errstate(all="ignore")
def plain(q, k, v, dtype=np.float64, **options):
    """(out, lse) for [..., heads, length, dim], with every step rounded to `dtype`.

    Mods are run eagerly on whole grids of positions, in torch if `q` is a tensor.
    """
    option, in_torch = options.get, not isinstance(q, np.ndarray)
    working = np.float64 if dtype == np.float64 else np.float32

    def rounded(x):
        return np.asarray(x).astype(dtype).astype(working)

    def eagerly(mod, *grids):
        grids = np.broadcast_arrays(*grids)
        return as_numpy(mod(*(map(as_torch, grids) if in_torch else grids)))

    def per_entry(values):
        return np.broadcast_to(as_numpy(values), batch)[..., None, None, None]

    q, k, v = (as_numpy(x).astype(working) for x in (q, k, v))
    headless = max(q.ndim, k.ndim, v.ndim) == 2
    q, k, v = (x[None] if x.ndim == 2 else x for x in (q, k, v))
    heads = max(x.shape[-3] for x in (q, k, v))
    q, k, v = (np.repeat(x, heads // x.shape[-3], -3) for x in (q, k, v))
    batch = np.broadcast_shapes(*(x.shape[:-3] for x in (q, k, v)))
    queries, keys = q.shape[-2], k.shape[-2]

    lengths = per_entry(keys if option("kv_lengths") is None else option("kv_lengths"))
    offset = option("q_offset", 0)
    offset = lengths - queries if isinstance(offset, str) else per_entry(offset)
    b = per_entry(np.arange(np.prod(batch, dtype=int)).reshape(batch))
    h, p, key = (
        np.arange(heads)[:, None, None],
        np.arange(queries)[:, None] + offset,
        np.arange(keys),
    )

    k_scale, v_scale = option("kv_scale", (1, 1))
    scale = q.shape[-1] ** -0.5 if option("scale") is None else option("scale")
    scores = rounded(rounded(q @ (k * k_scale).swapaxes(-1, -2)) * scale)
    scores = np.broadcast_to(scores, (*batch, heads, queries, keys))
    if cap := option("softcap"):
        scores = rounded(cap * np.tanh(scores / cap))
    if option("score_mod"):
        scores = rounded(eagerly(option("score_mod"), scores, b, h, p, key))
    visible = np.broadcast_to(key < lengths, (*batch, heads, queries, keys))
    if option("mask") is not None:
        mask = as_numpy(option("mask"))
        if mask.dtype != bool:
            scores, mask = rounded(scores + mask.astype(working)), mask.astype(float) != -np.inf
        visible = visible & mask
    left, right = option("window") or (None, None)
    visible = visible & (True if left is None else key >= p - left)
    visible = visible & (True if right is None else key <= p + right)
    visible = visible & (key <= p if option("causal") else True)
    if option("mask_mod"):
        visible = visible & eagerly(option("mask_mod"), b, h, p, key)
    scores = np.where(visible, scores, -np.inf).astype(working)

    sinks = -np.inf if option("sinks") is None else as_numpy(option("sinks"))[:, None, None]
    sinks = np.broadcast_to(sinks, (*scores.shape[:-1], 1)).astype(working)
    logits = np.concatenate([scores, sinks], -1)
    peak = logits.max(-1, keepdims=True)
    weights = np.exp(logits - np.where(peak == -np.inf, 0, peak))
    total = weights.sum(-1, keepdims=True)
    weights = rounded(weights / np.where(total == 0, 1, total))[..., :-1]
    if np.isfinite(v).all():
        out = weights @ v
    else:
        terms = weights[..., None] * v[..., None, :, :]
        out = np.where(scores[..., None] == -np.inf, 0, terms).sum(-2)
    out, lse = rounded(out * v_scale), (peak + np.log(total))[..., 0]
    return (out[0], lse[0]) if headless else (out, lse)


def _largest(array):
    array = np.abs(as_numpy(array).astype(np.float64))
    return array[np.isfinite(array)].max(initial=0)


@np.errstate(invalid="ignore")
def assert_accurate(result, q, k, v, *, oracle=attnc.reference, **options):
    """The error is at most twice the plain formula's in the input type, plus one rounding.

    Or 4e-6 of the largest V, if that is more. `result` may be a pair with the lse.
    """
    options = {name: x for name, x in options.items() if name not in _NOT_MATHEMATICS}
    out, lse = result if isinstance(result, tuple) else (result, None)
    out, dtype = as_numpy(out), as_numpy(q).dtype
    exact, exact_lse = oracle(q, k, v, return_lse=True, **options)
    assert out.dtype == (np.float32 if dtype.itemsize == 1 else dtype)
    floor = 1e-14 if dtype == np.float64 else 4e-6
    least = floor * _largest(v) * abs(options.get("kv_scale", (1, 1))[1])
    rounding = float(ml_dtypes.finfo(out.dtype).eps) / 2 * _largest(exact)
    error = _error(out, exact)
    if error > max(least, rounding):  # only then is the plain formula's own error needed
        rough = plain(q, k, v, ml_dtypes.bfloat16 if dtype.itemsize == 1 else dtype, **options)[0]
        assert error <= max(least, 2 * _largest(rough - exact) + rounding)
    if lse is not None:
        assert as_numpy(lse).dtype == (np.float64 if dtype == np.float64 else np.float32)
        assert _error(as_numpy(lse), exact_lse) <= floor * max(1, _largest(exact_lse))


def _error(values, exact):
    values, special = values.astype(np.float64), ~np.isfinite(exact)
    assert values.shape == exact.shape
    np.testing.assert_array_equal(~np.isfinite(values), special)
    np.testing.assert_array_equal(values[special], exact[special])
    return _largest(values - exact)


def check(q, k, v, *, run=attnc.attention, oracle=attnc.reference, **options):
    result = run(q, k, v, **options)
    assert_accurate(result, q, k, v, oracle=oracle, **options)
    return result
