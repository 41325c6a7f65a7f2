"""From a number to what a quantised cache stores for it. Numbers out of range saturate."""

from __future__ import annotations

import math
from typing import NamedTuple

from attnc.ir import ops
from attnc.ir.dtypes import E4M3FN, E4M3FNUZ, E5M2, F32, I32, U4X2, U32, DType
from attnc.ir.nodes import Value

_ROUNDER = 1.5 * 2.0**23  # a sum with it has no fraction


class _Fp8(NamedTuple):
    fraction_bits: int
    bias: int
    greatest: float
    nan: int


_FP8 = {
    E4M3FN: _Fp8(3, 7, 448, 0x7F),
    E4M3FNUZ: _Fp8(3, 8, 240, 0x80),
    E5M2: _Fp8(2, 15, 57344, 0x7F),
}


def range_of(dtype: DType) -> tuple[float, float]:
    if dtype in _FP8:
        return -_FP8[dtype].greatest, _FP8[dtype].greatest
    return (0, 15) if dtype is U4X2 else dtype.limits


def encoded(x: Value, dtype: DType) -> Value:
    """The nearest integer, or the bits of the nearest fp8, as an I32. Ties go to the even one."""
    if dtype in _FP8:
        return _as_fp8(x, _FP8[dtype]).bits_as(I32)
    low, high = range_of(dtype)
    return (ops.clamp(x, max(low, -(2**22)), min(high, 2**22)) + _ROUNDER - _ROUNDER).to(I32)


def _as_fp8(x: Value, form: _Fp8) -> Value:
    size, dropped = ops.minimum(abs(x), form.greatest), 23 - form.fraction_bits
    bits = size.bits_as(U32)
    rebased = bits - (127 - form.bias << 23)
    normal = rebased + ((1 << dropped - 1) - 1) + (bits >> dropped & 1) >> dropped
    steps = size * 2.0 ** (form.bias - 1 + form.fraction_bits)
    denormal = (steps + _ROUNDER).bits_as(U32) & 0xFF
    code = ops.where(size < math.ldexp(1, 1 - form.bias), denormal, normal)
    sign = x.to(F32).bits_as(U32) >> 24 & 0x80
    if form.nan == 0x80:  # it has no negative zero
        sign = ops.where(code.eq(0), 0, sign)
    return ops.where(x.ne(x), form.nan, code | sign)
