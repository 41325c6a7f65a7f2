"""The functions that have no instruction, spelled out in lane IR."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from attnc.backends.periodic import fmod, sine
from attnc.ir import ops
from attnc.ir.builder import current
from attnc.ir.dtypes import F32, F64, I32, I64, U32, DType
from attnc.ir.nodes import Value
from attnc.ir.ops import clamp, fma, maximum, polynomial, where

_LN2 = math.log(2)
_LOG2E = 1 / _LN2
_LOG2E_REST = 2.0355273740931033e-17  # what the nearest f64 misses of log2(e)
_LOG2E_REST_F32 = 1.925963e-08


@dataclass(frozen=True)
class _Format:
    integer: DType
    fraction_bits: int
    bias: int
    quick: Sequence[float]  # (2**f - 1) / f on [-1/2, 1/2], good relative to 2**f
    careful: Sequence[float]  # the same, good relative to itself
    log_terms: int


def _taylor(terms: int) -> list[float]:
    return [_LN2**n / math.factorial(n) for n in range(1, terms + 1)]


# A minimax fit: 2**f to within 9.2e-8.
_QUICK_F32 = (0.6931470037, 0.2402224243, 0.05550733581, 0.009671512991, 0.001326472731)
# The same on [0, 1], to within 9.4e-8.
_ABOVE_FLOOR_F32 = (0.6931512952, 0.2401644439, 0.05579991266, 0.009017029777, 0.001867130166)
_FORMATS = {
    F32: _Format(I32, 23, 127, _QUICK_F32, _taylor(7), 5),
    F64: _Format(I64, 52, 1023, _taylor(13), _taylor(13), 11),
}


def _split(x: Value, log2_base: float = _LOG2E) -> tuple[Value, Value]:
    """Write x * log2_base as n + f, with n whole and |f| <= 1/2. Gives n + bias as bits, and f."""
    form = _FORMATS[x.dtype]
    # Adding 1.5 * 2**fraction_bits rounds to a whole number, and leaves it in the lowest bits.
    magic = 1.5 * 2.0**form.fraction_bits + form.bias
    rounded = fma(x, log2_base, magic)
    fraction = fma(x, log2_base, magic - rounded)
    if x.dtype is F64 and log2_base == _LOG2E:
        fraction = fma(x, _LOG2E_REST, fraction)
    return rounded.bits_as(form.integer), fraction


def _power_of_two(biased: Value, dtype: DType) -> Value:
    return (biased << _FORMATS[dtype].fraction_bits).bits_as(dtype)


def _exp_nonpositive(x: Value) -> Value:
    form = _FORMATS[x.dtype]
    # At the lower bound the exponent field is 0, so the factor, and the result, is exactly zero.
    biased, fraction = _split(maximum(-form.bias * _LN2, x))
    return polynomial(fraction, [1, *form.quick]) * _power_of_two(biased, x.dtype)


def exp_by_scaling(x: Value) -> Value:
    """`exp_nonpositive` in f32, a quarter shorter, where `fraction` and `scale` are instructions.

    Rounding the power first moves a result by |x| units in its last place, which is less than one
    unit of the largest result, 1.
    """
    power = x * _LOG2E
    fraction = current().apply("fraction", power)
    return current().apply("scale", polynomial(fraction, [1, *_ABOVE_FLOOR_F32]), power)


def _exp(x: Value, log2_base: float) -> Value:
    form = _FORMATS[x.dtype]
    reach = (form.bias + 2) / log2_base
    biased, fraction = _split(inside := clamp(x, -reach, reach), log2_base)
    if x.dtype is F32 and log2_base == _LOG2E:
        fraction = fma(inside, _LOG2E_REST_F32, fraction)
    # The largest results need 2**n one past the largest float, so apply it in two parts.
    shift = where(x > 0, ops.const(2, form.integer), -2)
    rest = where(x > 0, ops.const(4, x.dtype), 0.25)
    return polynomial(fraction, [1, *form.careful]) * _power_of_two(biased - shift, x.dtype) * rest


def _tanh(x: Value) -> Value:
    """m / (m + 2) with m = e**2x - 1, which loses nothing near zero."""
    biased, fraction = _split(clamp(x + x, -40, 40))
    power = _power_of_two(biased, x.dtype)
    grown = fma(power, polynomial(fraction, _FORMATS[x.dtype].careful) * fraction, power - 1)
    return grown / (grown + 2)


def _log(x: Value, log_of_two: float) -> Value:
    """n log(2) + 2 atanh((m - 1) / (m + 1)), for x = m * 2**n with m within sqrt(2) of 1."""
    form = _FORMATS[x.dtype]
    bits = x.bits_as(form.integer)
    exponent = (
        bits - ops.const(math.sqrt(0.5), x.dtype).bits_as(form.integer)
    ) >> form.fraction_bits
    mantissa = (bits - (exponent << form.fraction_bits)).bits_as(x.dtype)
    ratio = (mantissa - 1) / (mantissa + 1)
    terms = [2 / (2 * n + 1) * log_of_two / _LN2 for n in range(form.log_terms)]
    series = polynomial(ratio * ratio, terms)
    result = fma(exponent.to(I32).to(x.dtype), log_of_two, ratio * series)
    special = where(x.eq(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), result, special)


def coarsen(x: Value) -> Value:
    """Round an f32 to bf16's precision in two steps. NaN stays NaN.

    Cutting off its lower half costs a number 0.72 / 256 of itself, on average over a binade, so it
    is made that much larger first.
    """
    return ((x * (1 + 1 / (512 * _LN2))).bits_as(U32) & 0xFFFF0000).bits_as(F32)


def _floordiv(a: Value, b: Value) -> Value:
    if a.dtype is I32 and b.constant is None and (a.axes or b.axes):
        # There is no vector division of integers, but an f64 holds this quotient exactly enough.
        quotient = current().apply("floor", a.to(F64) / b.to(F64))
        return where(b.eq(0), 0, quotient.to(I32))
    if a.dtype.kind == "uint":
        return where(b.eq(0), 0, current().apply("quotient", a, where(b.eq(0), 1, b)))
    divisor = where(b.eq(0) | b.eq(-1), 1, b)  # the two that can trap
    quotient = current().apply("quotient", a, divisor)
    rest = a - quotient * divisor
    quotient -= (rest.ne(0) & ((rest ^ divisor) < 0)).to(a.dtype)
    return where(b.eq(0), 0, where(b.eq(-1), -a, quotient))


def _mod(a: Value, b: Value) -> Value:
    return where(b.eq(0), 0, a - _floordiv(a, b) * b)


EXPANSIONS: dict[str, Callable[..., Value]] = {
    "exp_nonpositive": _exp_nonpositive,
    "exp": lambda x: _exp(x, _LOG2E),
    "exp2": lambda x: _exp(x, 1),
    "tanh": _tanh,
    "coarsen": coarsen,
    "log": lambda x: _log(x, _LN2),
    "log2": lambda x: _log(x, 1),
    "sin": sine,
    "cos": lambda x: sine(x, 1),
    "fmod": fmod,
    "floordiv": _floordiv,
    "mod": _mod,
    "nibble": lambda byte, position: byte >> (position & 1) * 4 & 15,
}
