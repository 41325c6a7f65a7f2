"""The plain formula, written without any of attnc, and the accuracy that attnc promises."""

import ml_dtypes
import numpy as np

import attnc
from support.arrays import as_numpy, as_torch

_NOT_MATHEMATICS = ("return_lse", "schedule", "target", "out")
_NOT_PLAIN = {"layout", "page_table", "q_starts"}
# In a shorter row the plain formula may be nearly exact by luck, so its weights count as rounded.
_LEAST_SAMPLE = 16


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
            # A huge negative hides no key, even if `dtype` cannot hold it.
            lowest = np.where(scores == -np.inf, scores, float(ml_dtypes.finfo(dtype).min))
            scores = rounded(np.maximum(scores + mask.astype(working), lowest))
            mask = mask.astype(float) != -np.inf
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


def plain_merge(outs, lses):
    """(out, lse) in float64."""
    outs, lses = np.asarray(outs, np.float64), np.asarray(lses, np.float64)
    lse = np.logaddexp.reduce(lses)
    weights = np.exp(lses - np.where(lse == -np.inf, 0, lse))
    return (outs * weights[..., None]).sum(0), lse


def _largest(array, axes):
    array = np.abs(as_numpy(array).astype(np.float64))
    return np.where(np.isfinite(array), array, 0).max(axes, initial=0)


def _half_eps(dtype):
    return float(ml_dtypes.finfo(dtype).eps) / 2


def _value_axes(layout):
    if layout is None:
        return -1
    q, k, *_, out = layout.replace("->", ",").replace(" ", "").split(",")
    return tuple(axis for axis, letter in enumerate(out) if letter not in q + k)


@np.errstate(invalid="ignore")
def assert_accurate(result, q, k, v, *, oracle=attnc.reference, **options):
    """The promised accuracy, of each row by itself, so that a hard row excuses no other.

    A row's error is at most twice the plain formula's in the input type, plus one rounding; or
    4e-6 of the values that it averages, if that is more. `result` may be a pair with the lse.
    """
    options = {name: x for name, x in options.items() if name not in _NOT_MATHEMATICS}
    out, lse = result if isinstance(result, tuple) else (result, None)
    out, dtype, row = as_numpy(out), as_numpy(q).dtype, _value_axes(options.get("layout"))
    exact, exact_lse = oracle(q, k, v, return_lse=True, **options)
    assert out.dtype == (np.float32 if dtype.itemsize == 1 else dtype)
    floor = 1e-14 if dtype == np.float64 else 4e-6
    errors, largest = _largest(_errors(out, exact), row), _largest(exact, row)
    rounding = _half_eps(out.dtype) * largest
    # Each step allows more than the last and costs another evaluation, so it is taken at need.
    allowed = np.maximum(floor * largest, rounding)
    if (errors > allowed).any():
        values = _largest(oracle(q, k, abs(as_numpy(v)), return_lse=True, **options)[0], row)
        allowed = np.maximum(allowed, floor * values)
    if (errors > allowed).any() and not _NOT_PLAIN & options.keys():
        narrow = ml_dtypes.bfloat16 if dtype.itemsize == 1 else dtype
        promised = 2 * _largest(plain(q, k, v, narrow, **options)[0] - exact, row) + rounding
        if out.shape[-1] < _LEAST_SAMPLE:
            promised = np.minimum(promised + _half_eps(narrow) * values, promised.max())
        allowed = np.maximum(allowed, promised)
    _assert_within(errors, allowed, "result")
    if lse is not None:
        assert as_numpy(lse).dtype == (np.float64 if dtype == np.float64 else np.float32)
        allowed = floor * np.maximum(1, _largest(exact_lse, ()))
        _assert_within(_errors(as_numpy(lse), exact_lse), allowed, "lse")


def _assert_within(errors, allowed, name):
    wrong = [tuple(x) for x in np.argwhere(errors > allowed).tolist()]
    assert not wrong, (
        f"the {name} is wrong in {len(wrong)} of {errors.size} rows: "
        f"row {wrong[0]} by {errors[wrong[0]]:.3g}, where {allowed[wrong[0]]:.3g} is allowed"
    )


def _errors(values, exact):
    values, special = values.astype(np.float64), ~np.isfinite(exact)
    assert values.shape == exact.shape
    np.testing.assert_array_equal(~np.isfinite(values), special)
    np.testing.assert_array_equal(values[special], exact[special])
    return np.where(special, 0, np.abs(values - exact))


def check(q, k, v, *, run=attnc.attention, oracle=attnc.reference, **options):
    result = run(q, k, v, **options)
    assert_accurate(result, q, k, v, oracle=oracle, **options)
    return result
