"""Compare a call's results with the float64 reference, row by row."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from attnc.backends.targets.cpu import Cpu
from attnc.backends.targets.gpu import Gpu
from attnc.backends.targets.matrix import common_type
from attnc.calls.call import Call
from attnc.calls.quantized import Quantized
from attnc.calls.reference import reference_results
from attnc.ir.dtypes import U4X2, Array

_MOST_OPERATIONS = 1 << 29  # the reference works out every row of a problem up to this size
_MOST_ELEMENTS = 1 << 24  # of K and V that it reads
_SAMPLED_ELEMENTS = 1 << 20  # of K or V, to find how large their values are
_SAMPLED_ROWS = 256
_MOST_NOISE = 2.0**-9  # or large enough scores would let any result pass
_ROUNDING = {"f64": 2.0**-52, "f32": 2.0**-23, "f16": 2.0**-10, "bf16": 2.0**-7}
_LEAST_NORMAL = {"f16": 2.0**-14}  # below it, results are spaced no more finely


class Verdict(NamedTuple):
    passed: bool
    text: str


def sampled_reference(call: Call) -> tuple[Array, Array]:
    """The result and the lse. Of a large problem, all but some evenly spread rows are masked."""
    op = call.op
    entries, rows, keys = map(call.count, op.roles[:3])
    per_entry, most_rows = max(1, keys * (op.head_dim + op.value_dim)), None
    if entries * per_entry > _MOST_ELEMENTS:
        affordable = max(2, _MOST_ELEMENTS // per_entry)
        most_rows = affordable if affordable < entries else _SAMPLED_ROWS
    elif entries * (rows * per_entry + (1 << 18)) > _MOST_OPERATIONS:
        most_rows = _SAMPLED_ROWS
    return reference_results(call, most_rows)


def against_reference(
    call: Call,
    results: Mapping[str, Array],
    target: Cpu | Gpu,
    reference: tuple[Array, Array] | None = None,
) -> Verdict:
    """Each row has its own allowance, so that a row of large numbers excuses no other.

    `reference` saves working it out, if the caller already has.
    """
    op, (wanted, wanted_lse) = call.op, reference or sampled_reference(call)
    columns, chosen = _columns(call), ~np.ma.getmaskarray(wanted_lse)
    wanted, wanted_lse = np.ma.getdata(wanted), np.ma.getdata(wanted_lse)
    got, got_lse = results["out"], results.get("lse")
    if op.running:
        old = {name: call.tensors[f"old_{name}"].numpy() for name in results}
        got, got_lse, wanted, wanted_lse = _continued(call, results, old, wanted, wanted_lse)
    last = range(-len(columns), 0)
    got, wanted = (np.moveaxis(x, columns, last)[chosen] for x in (got, wanted))
    sums, within_row = wanted_lse[chosen], tuple(last)

    q, k, v = (_largest_read(call, name, chosen) for name in "qkv")
    expected_noise, largest = _noise(call, q, k), _largest(wanted, within_row)
    noise = np.minimum(expected_noise, _MOST_NOISE)
    # The sample of V may have missed what the result shows.
    values = np.maximum(v * abs(call.scalars["v_scale"]), 0 if op.running else largest)
    rounding = _ROUNDING[op.out.dtype.name] + noise * bool(op.running)
    sum_rounding = _ROUNDING[op.operands["sum"].dtype.name] if op.running else 0
    least = _LEAST_NORMAL.get(op.out.dtype.name, 0)
    allowed = noise * values + rounding * np.maximum(largest, least)
    # A row's values may cancel, though the errors of their weights do not.
    allowed += _weight_rounding(call, target) * np.minimum(values, largest.max(initial=0))
    errors = differences(got, wanted).max(within_row, initial=0)

    wrong, text = ~(errors <= allowed), _worst_row(errors, allowed)
    offset = _ROUNDING[op.sum_type.name] * _largest(sums, ())
    if (noise < np.maximum(expected_noise, offset))[wrong].any():
        text += f"; the scores, with any mask, may be too large for {op.sum_type}"
    if got_lse is not None:
        relative = differences(got_lse[chosen], sums) / np.nan_to_num(1 + abs(sums), nan=1)
        if (off := relative > np.maximum(noise, rounding) + sum_rounding).any():
            wrong, text = wrong | off, f"{text}; the lse is off by {relative[off].max():.2g}"
    scope = f"{len(sums):,} sampled of" if len(sums) < chosen.size else "all"
    return Verdict(not wrong.any(), f"{text} ({scope} {chosen.size:,} rows, against float64)")


def _worst_row(errors: Array, allowed: Array) -> str:
    if not errors.size:
        return "nothing to compare"
    with np.errstate(all="ignore"):
        row = np.nan_to_num(errors / allowed).argmax()
    return f"the worst row's error is {errors[row]:.2g}, allowed {allowed[row]:.2g}"


def _columns(call: Call) -> list[int]:
    """The positions of the result's dimensions that lie within a row."""
    op = call.op
    return [place for place, dim in enumerate(op.out.dims) if set(dim) & set(op.roles.value_dim)]


def _weight_rounding(call: Call, target: Cpu | Gpu) -> float:
    """A matrix instruction takes the weights in a type of two bytes."""
    dtype = common_type(map(call.op.value_type, "qkv"), target.widens_fp8_to)
    return _ROUNDING[dtype.name] if target.matrices and dtype and dtype.size_bytes == 2 else 0


def _noise(call: Call, largest_q: Array, largest_k: Array) -> Array:
    """The relative error to expect of sums. Large scores lose more when they are rounded."""
    with np.errstate(over="ignore"):
        score = abs(call.scalars["scale"]) * math.sqrt(call.op.head_dim) * largest_q * largest_k
    noise: Array = _ROUNDING[call.op.sum_type.name] * (32 + score)
    return noise


def _largest_read(call: Call, name: str, chosen: Array) -> Array:
    """For each chosen row, the largest magnitude in its row of Q, or in its head of K or V."""
    op, array, columns = call.op, _values(call, name), _columns(call)
    row_dims = [dim for place, dim in enumerate(op.out.dims) if place not in columns]
    rows = np.argwhere(chosen)
    # The result's head dimension is that of K and V, followed by the group.
    at = {
        own: rows[:, place] * array.shape[own] // max(1, chosen.shape[place])
        for own, dim in enumerate(op.operands[name].dims)
        for place, row_dim in enumerate(row_dims)
        if dim and row_dim[: len(dim)] == dim
    }
    numbers = np.zeros(len(rows), np.int64)
    for own, indices in at.items():
        numbers = numbers * array.shape[own] + indices
    _, firsts, part_of_row = np.unique(numbers, return_index=True, return_inverse=True)
    others = sorted(set(range(array.ndim)) - set(at), key=lambda own: array.shape[own])
    array = array.transpose([*at, *others])[None]
    if name != "q" and others:
        elements = len(firsts) * math.prod(array.shape[1 + len(at) :])
        array = array[..., :: elements // _SAMPLED_ELEMENTS | 1]
    parts = array[np.zeros_like(firsts), *(indices[firsts] for indices in at.values())]
    return _largest(parts, tuple(range(1, parts.ndim)))[part_of_row]


def _values(call: Call, name: str) -> Array:
    stored = call.tensors[name]
    if not call.op.is_quantised(name):
        return stored.numpy()
    scale, zero = (call.tensors.get(f"{name}_{part}") for part in ("scales", "zeros"))
    cache = Quantized(stored.numpy(), scale, zero, 4 if stored.dtype is U4X2 else 8)
    return np.asarray(cache.dequantize())


def _largest(array: Array, axes: tuple[int, ...]) -> Array:
    """The largest finite magnitudes."""
    with np.errstate(invalid="ignore"):
        magnitudes = np.abs(array.astype(np.float64))
    return np.asarray(magnitudes.max(axes, initial=0, where=np.isfinite(magnitudes)))


@np.errstate(all="ignore")
def _continued(
    call: Call, new: Mapping[str, Array], old: Mapping[str, Array], out: Array, lse: Array
) -> tuple[Array, Array, Array, Array]:
    """The new state, and the old one joined with the reference, both in units of the new max."""
    op = call.op
    assert op.running
    rows = [dim for dim in op.out.dims if dim in op.running.dims]
    order = [op.running.dims.index(dim) for dim in rows]
    columns = [position for position, dim in enumerate(op.out.dims) if dim not in rows]
    new_max, new_sum, old_max, old_sum = (
        state[name].astype(np.float64).transpose(order)
        for state in (new, old)
        for name in ("max", "sum")
    )
    unit = 1 if op.natural_max else math.log(2)
    decay, gain = np.exp((old_max - new_max) * unit), np.exp(lse - new_max * unit)
    total = np.expand_dims(np.maximum(abs(new_sum), 1), columns)
    wanted = old["out"].astype(np.float64) * np.expand_dims(decay, columns)
    wanted += out * np.expand_dims(gain, columns)
    return new["out"] / total, new_sum, wanted / total, old_sum * decay + gain


def differences(got: Array, wanted: Array) -> Array:
    """Zero where both are NaN or the same infinity, and infinite where only one is NaN."""
    a, b = got.astype(np.float64), wanted.astype(np.float64)
    with np.errstate(invalid="ignore"):
        gaps = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, gaps)
