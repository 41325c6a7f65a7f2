"""Sines and remainders in lane IR. Whole periods are taken off in integers, so at any size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from attnc.ir import ops
from attnc.ir.dtypes import F32, F64, I32, I64, U32, U64, DType
from attnc.ir.nodes import Value
from attnc.ir.ops import polynomial, where

_TURNS_BITS = 1152
_TURNS = int(  # in a radian, times 2**_TURNS_BITS
    "28be60db9391054a7f09d5f47d4d377036d8a5664f10e4107f9458eaf7aef1586dc91b8e909374b801924bba82746487"
    "3f877ac72c4a69cfba208d7d4baed1213a671c09ad17df904e64758e60d4ce7d272117e2ef7e4a0ec7fe25fff7816603"
    "fbcbc462d6829b47db4d9fb3c9f2c26dd3d18fd9a797fa8b5d49eeb1faf97c5ecf41ce7de294a4ba9afed7ec47e35742",
    16,
)


class _Format(NamedTuple):
    integer: DType
    fraction_bits: int
    exponent_bits: int
    window_words: int  # a significand, the zeros that follow the nearest miss of pi, and a result
    series_terms: int

    @property
    def bias(self) -> int:
        return (1 << self.exponent_bits - 1) - 1


_FORMATS = {F32: _Format(I32, 23, 8, 3, 6), F64: _Format(I64, 52, 11, 5, 10)}


def _parts(x: Value) -> tuple[Value, Value]:
    """The significand, as a whole number, and the biased exponent."""
    form = _FORMATS[x.dtype]
    bits, one = abs(x).bits_as(form.integer), 1 << form.fraction_bits
    return bits & one - 1 | one, bits >> form.fraction_bits


def sine(x: Value, quarter_turns: int = 0) -> Value:
    """sin(x + quarter_turns * pi / 2), after Payne and Hanek."""
    form, is_small = _FORMATS[x.dtype], abs(x) < 1
    quarters, rest = _nearest_quarter(_turns(x), x.dtype)
    quarters = where(is_small, 0, where(x < 0, -quarters, quarters)) + quarter_turns
    rest = where(is_small, x, where(x < 0, -rest, rest))
    square, terms = rest * rest, range(form.series_terms)
    odd = polynomial(square, [(-1) ** n / math.factorial(2 * n + 1) for n in terms]) * rest
    even = polynomial(square, [(-1) ** n / math.factorial(2 * n) for n in terms])
    size = where((quarters & 1).eq(0), odd, even)
    return where(abs(x) < math.inf, where((quarters & 2).eq(0), size, -size), math.nan)


def _turns(x: Value) -> list[Value]:
    """The fraction of |x| / 2 pi, for |x| >= 1, in words. The highest is the first."""
    form, (significand, exponent) = _FORMATS[x.dtype], _parts(x)
    window = _window((exponent - form.bias).to(U32), form)
    wide = significand.to(U64)
    halves = [wide] if x.dtype is F32 else [wide & 0xFFFFFFFF, wide >> 32]
    words = [ops.const(0, U64)] * len(window)
    for up, half in enumerate(halves):
        carry = ops.const(0, U64)
        for at in reversed(range(len(window) - up)):
            total = half * window[at + up].to(U64) + words[at] + carry
            words[at], carry = total & 0xFFFFFFFF, total >> 32
    return [word.to(U32) for word in words]


def _window(start: Value, form: _Format) -> list[Value]:
    """The bits of 1 / 2 pi that matter at this exponent. Earlier ones give whole turns."""
    count = (form.bias + 1) // 32 + form.window_words
    bits = _TURNS >> _TURNS_BITS + form.fraction_bits - 32 * count
    words = [ops.const(bits >> 32 * n & 0xFFFFFFFF, U32) for n in reversed(range(count))]
    for level in reversed(range(form.exponent_bits - 6)):
        stays = (start & 32 << level).eq(0)
        words = [where(stays, a, b) for a, b in zip(words, words[1 << level :], strict=False)]
    shift = start & 31
    return [a << shift | b >> 1 >> 31 - shift for a, b in pairwise(words)]


def _nearest_quarter(turns: Sequence[Value], dtype: DType) -> tuple[Value, Value]:
    """Which quarter turn is the nearest, and the angle from there."""
    quarters = (turns[0] + (1 << 29)) >> 30
    first = (turns[0] - (quarters << 30)).bits_as(I32)
    flip = (first >> 31).bits_as(U32)  # so that nothing cancels below
    rest = ops.const(0, dtype)
    for word in reversed([first.bits_as(U32), *turns[1:4]]):
        rest = ops.fma(rest, 2.0**-32, (word ^ flip).to(dtype))
    angle = rest * (math.tau / 2**32)
    return quarters.bits_as(I32), where(first < 0, -angle, angle)


def fmod(a: Value, b: Value) -> Value:
    """For a = m * 2**d and b = n, it is m * (2**d mod n) mod n. Squaring finds the power."""
    form, dtype = _FORMATS[a.dtype], a.dtype
    (m, high), (n, low) = _parts(a), _parts(b)
    gap, inverse = ops.maximum(high - low, 0), 1 / n.to(dtype)

    def times(x: Value, y: Value) -> Value:
        """Hardly larger than n in size. The products wrap, but their difference is small."""
        rest = x * y - (x.to(dtype) * inverse * y.to(dtype)).to(form.integer) * n
        return rest - (rest.to(dtype) * inverse).to(form.integer) * n

    steps = form.exponent_bits - form.fraction_bits.bit_length() + 1
    power = ops.const(1, form.integer) << (gap >> steps)
    for bit in reversed(range(steps)):
        power = times(power << (gap >> bit & 1), power)
    rest = times(m, power) + n
    rest = where(rest < 0, rest + n, where(rest < n, rest, rest - n))
    rest = where(rest < n, rest, rest - n)
    size = rest.to(dtype) * 2.0**-form.fraction_bits * (low << form.fraction_bits).bits_as(dtype)
    is_defined = (abs(a) < math.inf) & (low > 0) & b.eq(b)
    return where(abs(a) < abs(b), a, where(is_defined, where(a < 0, -size, size), math.nan))
