"""The operations that each thread does by itself, as functions of NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TypeAlias

import numpy as np

from attnc.ir.dtypes import F32, Array, DType, saturated
from attnc.ir.nodes import Op
from attnc.runtime.emulator.lanes import Violation, first, held_as
from attnc.runtime.interpreter import ELEMENTWISE

Function: TypeAlias = Callable[..., Array]
_MOVES = ("const", "select", "bitcast", "shuffle", "pack")


@cache
def _every_value(dtype: DType) -> Array:
    bits = np.arange(256**dtype.size_bytes, dtype=held_as(dtype))
    return bits.view(dtype.numpy).astype(np.float32)


def widened(x: Array, dtype: DType) -> Array:
    return _every_value(dtype).take(x) if dtype.is_storage_only else x


def converted(x: Array, dtype: DType) -> Array:
    return saturated(x, dtype.numpy).view(held_as(dtype))


def _quick_exp2(x: Array) -> Array:
    return np.where(x < -126, np.float32(0), np.exp2(x))


def _quotient(a: Array, b: Array) -> Array:
    if not b.all():
        raise Violation("it divides by zero")
    return np.asarray(ELEMENTWISE["quotient"](a, b))


def _fma_f32(a: Array, b: Array, c: Array) -> Array:
    return np.asarray(np.multiply(a, b, dtype=np.float64) + c, np.float32)


def _rescale(rows: Array, factors: Array) -> Array:
    return np.asarray(rows * factors.repeat(rows.shape[2] // factors.shape[2], axis=2))


def _pack(*parts: Array) -> Array:
    groups, threads = (max([part.shape[dim] for part in parts]) for dim in (0, 1))
    packed = np.empty((groups, threads, sum([part.shape[2] for part in parts])), parts[0].dtype)
    start = 0
    for part in parts:
        packed[..., start : start + part.shape[2]] = part
        start += part.shape[2]
    return packed


def _shuffle(picks: tuple[int, ...], lanes: int) -> Function:
    start, stop = picks[0], picks[-1] + 1
    if stop <= lanes and picks == tuple(range(start, stop)):
        return lambda a, b: a[..., start:stop]
    return lambda a, b: _pack(a, b).take(picks, axis=2)


_FUNCTIONS: dict[str, Function] = {
    **ELEMENTWISE,
    **{"quick_exp2": _quick_exp2, "quick_reciprocal": np.reciprocal},
    **{"fmax": np.fmax, "fmin": np.fmin},
    **{"quotient": _quotient, "pack": _pack, "rescale": _rescale},
}


def function_of(op: Op, is_ieee: bool) -> Function | None:
    """None if the operation needs more than its operands."""
    function = _plain(op) if op.results else None
    computes = op.name not in _MOVES and any(x.dtype.is_float for x in (*op.operands, *op.results))
    return _finite(op, function) if function and computes and not is_ieee else function


def _plain(op: Op) -> Function | None:
    dtype = op.results[0].dtype
    match op.name:
        case "const":
            number = op.attrs["value"]
            array = np.full((1, 1, 1), number if dtype.is_float else number % 2**64)
            constant = converted(array, dtype)
            return lambda: constant
        case "cast":
            source = op.operands[0].dtype
            return lambda x: converted(widened(x, source), dtype)
        case "bitcast":
            held = held_as(dtype)
            return lambda x: x.view(held)
        case "shuffle":
            return _shuffle(op.attrs["picks"], op.operands[0].lanes)
        case "fma" if dtype is F32:
            return _fma_f32
    return _FUNCTIONS.get(op.name)


def _finite(op: Op, function: Function) -> Function:
    def check(x: Array, dtype: DType, verb: str) -> None:
        if dtype.is_float and not (finite := np.isfinite(x := widened(x, dtype))).all():
            place = first(~finite)
            raise Violation(
                f"thread {place[1]} {verb} {x[place]}, which this target leaves undefined"
            )

    # Arithmetic has checked its own results, so only what came another way is checked again.
    unsure = [
        (place, value.dtype)
        for place, value in enumerate(op.operands)
        if value.kind in _MOVES or value.kind not in _FUNCTIONS
    ]
    result_type = op.results[0].dtype

    def checked(*operands: Array) -> Array:
        for place, dtype in unsure:
            check(operands[place], dtype, "computes with")
        check(result := function(*operands), result_type, "produces")
        return result

    return checked
