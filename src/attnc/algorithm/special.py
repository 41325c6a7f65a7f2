"""Functions for mods that tile IR lacks, made of those that it has."""

from __future__ import annotations

import math
from collections.abc import Callable

from attnc.ir import ops
from attnc.ir.builder import current
from attnc.ir.dtypes import F32, F64
from attnc.ir.nodes import Value
from attnc.ir.ops import fma, polynomial, where

# Chebyshev fits of erfc(x) exp(x**2) / t in 2t - 1, for t = 3 / (3 + x): to within 1.9e-9 and
# 2.9e-17, as far as erfc is a normal number.
_ERFC = {
    F32: (
        0.3580023018, 0.2944648232, 0.196742827, 0.1034887782, 0.0398423015, 0.008946265047,
        -0.0004059828872, -0.001027390306, -0.0001645428167, 0.0001106209403,
    ),
    F64: (
        0.3580023023627799, 0.2944648177232941, 0.1967427857013611, 0.10348908730023586,
        0.039842587096069304, 0.008942411540099067, -0.0004041388815745799,
        -0.0010113539808825466, -0.00018276984106957398, 9.225912846976401e-05,
        3.585352098152466e-05, -1.0131977866680997e-05, -5.82250820165134e-06,
        1.5807708763065808e-06, 9.197812170908619e-07, -3.2833958015118426e-07,
        -1.337049833558627e-07, 7.194711417316054e-08, 1.4191724315238332e-08,
        -1.2372526695740131e-08, -4.541946159587691e-10, 9.966573614704845e-10,
    ),
}  # fmt: skip


def _upper_tail(x: Value) -> Value:
    """erfc(|x|)"""
    size = ops.minimum(28, abs(x))
    t, square = 3 / (size + 3), size * size
    bell = current().apply("exp", -square) * (1 - fma(size, size, -square))
    return polynomial(fma(t, 2, -1), _ERFC[x.dtype]) * t * bell


def _erfc(x: Value) -> Value:
    return where(x < 0, 2 - _upper_tail(x), _upper_tail(x))


def _erf(x: Value) -> Value:
    terms = range(7 if x.dtype is F32 else 13)
    series = [(-1) ** n / (math.factorial(n) * (n + 0.5) * math.sqrt(math.pi)) for n in terms]
    small, rest = ops.clamp(x, -0.5, 0.5), _upper_tail(x)
    far = where(x < 0, rest - 1, 1 - rest)
    return where(abs(x) < 0.5, polynomial(small * small, series) * small, far)


def _atan(x: Value) -> Value:
    """Taylor's series, about the nearest of 0, 45 and 90 degrees."""
    size = abs(x)
    is_low, is_high = size < math.tan(math.pi / 8), size > math.tan(3 * math.pi / 8)
    top = where(is_low, size, where(is_high, -1, size - 1))
    rest = top / where(is_low, 1, where(is_high, size, size + 1))
    series = [(-1) ** n / (2 * n + 1) for n in range(9 if x.dtype is F32 else 20)]
    start = where(is_low, 0, where(is_high, math.pi / 2, ops.const(math.pi / 4, x.dtype)))
    angle = fma(polynomial(rest * rest, series), rest, start)
    return where(x < 0, -angle, where(x > 0, angle, x))


def _divmod(a: Value, b: Value) -> tuple[Value, Value]:
    """As Python, NumPy and torch do it: the remainder is exact, and the quotient follows."""
    rest = current().apply("fmod", a, b)
    too_far = rest.ne(0) & ((b < 0) ^ (rest < 0))
    near = (a - rest) / b - too_far.to(a.dtype)
    whole = current().apply("floor", near)
    whole = where(near - whole > 0.5, whole + 1, whole)
    by_zero = current().apply("div", a, b, meets_infinity=True)
    return where(b.eq(0), by_zero, whole), where(too_far, rest + b, rest)


OF_FLOATS: dict[str, Callable[..., Value]] = {
    "erf": _erf,
    "erfc": _erfc,
    "atan": _atan,
    "floordiv": lambda a, b: _divmod(a, b)[0],
    "mod": lambda a, b: _divmod(a, b)[1],
}
