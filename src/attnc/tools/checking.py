"""Compare a call's results with the float64 reference."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from attnc.backends.targets.cpu import Cpu
from attnc.backends.targets.gpu import Gpu
from attnc.calls.call import Call
from attnc.calls.reference import reference_results
from attnc.ir.dtypes import Array

_MOST_OPERATIONS = 1 << 29  # the reference works out every row of a problem up to this size
_MOST_ELEMENTS = 1 << 24  # of K and V that it reads
_SAMPLED_ROWS = 256
_MOST_NOISE = 2.0**-9  # or large enough scores would let any result pass
_ROUNDING = {"f64": 2.0**-52, "f32": 2.0**-23, "f16": 2.0**-10, "bf16": 2.0**-7}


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
    """`reference` saves working it out, if the caller already has."""
    op, (wanted, wanted_lse) = call.op, reference or sampled_reference(call)
    chosen, chosen_rows = ~np.ma.getmaskarray(wanted), ~np.ma.getmaskarray(wanted_lse)
    wanted, wanted_lse = np.ma.getdata(wanted), np.ma.getdata(wanted_lse)
    got, got_lse, expected_noise = results["out"], results.get("lse"), _noise(call)
    noise = min(expected_noise, _MOST_NOISE)
    if op.running:
        old = {name: call.tensors[f"old_{name}"].numpy() for name in results}
        got, got_lse, wanted, wanted_lse = _continued(call, results, old, wanted, wanted_lse)
    values = _largest(call.tensors["v"].numpy()) * abs(call.scalars["v_scale"])
    error = differences(got[chosen], wanted[chosen]).max(initial=0)
    rounding = _ROUNDING[op.out.dtype.name] + noise * bool(op.running)
    allowed = noise * values + (rounding + _weight_rounding(call, target)) * _largest(
        wanted[chosen], sample=False
    )
    passed, count = bool(error <= allowed), int(chosen_rows.sum())
    text = f"largest error {error:.2g}, allowed {allowed:.2g}"
    offset = _ROUNDING[op.sum_type.name] * _largest(wanted_lse[chosen_rows], sample=False)
    if not passed and noise < max(expected_noise, offset):
        text += f"; the scores, with any mask, may be too large for {op.sum_type}"
    if got_lse is not None:
        sums = wanted_lse[chosen_rows]
        relative = differences(got_lse[chosen_rows], sums) / np.nan_to_num(1 + abs(sums), nan=1)
        if (worst := relative.max(initial=0)) > max(noise, rounding):
            passed, text = False, f"{text}; the lse is off by {worst:.2g}"
    scope = f"{count:,} sampled of" if count < chosen_rows.size else "all"
    return Verdict(passed, f"{text} ({scope} {chosen_rows.size:,} rows, against float64)")


def _weight_rounding(call: Call, target: Cpu | Gpu) -> float:
    """A matrix instruction takes the weights in a type of two bytes."""
    types = {call.op.operands[name].dtype.name for name in "qkv"}
    if not (isinstance(target, Gpu) and target.matrix) or "f32" in types:
        return 0
    return _ROUNDING["bf16" if "bf16" in types else "f16"]


def _noise(call: Call) -> float:
    """The relative error to expect of sums. Large scores lose more when they are rounded."""
    q, k = (_largest(call.tensors[name].numpy()) for name in "qk")
    score = abs(call.scalars["scale"]) * math.sqrt(call.op.head_dim) * q * k
    return _ROUNDING[call.op.sum_type.name] * (32 + score)


def _largest(array: Array, *, sample: bool = True) -> float:
    """The largest finite magnitude, of a sample if the array is large."""
    step = (array.size >> 18) | 1 if sample else 1
    with np.errstate(invalid="ignore"):
        magnitudes = np.abs(array.flat[::step].astype(np.float64))
    return float(magnitudes[np.isfinite(magnitudes)].max(initial=0))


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
    decay, gain = np.exp2(old_max - new_max), np.exp(lse - new_max * math.log(2))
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
