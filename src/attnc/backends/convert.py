"""Conversions between element types, in lane IR.

Lane IR holds a narrow float as its bits. Widening is exact, and narrowing rounds to the nearest
even. None of it relies on denormal arithmetic, which kernels run without.
"""

from __future__ import annotations

from attnc.backends.targets import Target
from attnc.ir.dtypes import (
    BF16,
    BOOL,
    E4M3FN,
    E5M2,
    F16,
    F32,
    I8,
    I16,
    I32,
    U8,
    U16,
    U32,
    UNSIGNED,
    DType,
)
from attnc.ir.nodes import Value
from attnc.ir.ops import minimum, where


def in_registers(dtype: DType) -> DType:
    return UNSIGNED[dtype.size_bytes] if dtype.is_storage_only else dtype


def in_memory(dtype: DType) -> DType:
    return U8 if dtype is BOOL else in_registers(dtype)


def convert(x: Value, source: DType, result: DType, target: Target) -> Value:
    if source.is_storage_only:
        x = _widen(x, source, target)
    if result is BF16:
        return _to_bf16(x.to(F32))
    if result is F16:
        x = x.to(F32)
        return x.to(F16).bits_as(U16) if target.converts_f16 else _to_f16(x)
    assert not result.is_storage_only, f"nothing is written as {result}"
    return x.ne(0) if result is BOOL else x.to(result)


def _widen(bits: Value, source: DType, target: Target) -> Value:
    if source is BF16:
        return (bits.to(U32) << 16).bits_as(F32)
    if source is F16:
        return bits.bits_as(F16).to(F32) if target.converts_f16 else _from_f16(bits)
    if source is E5M2:  # the upper byte of an f16
        return _widen(bits.to(U16) << 8, F16, target)
    # Four exponent bits: set them into an f16's five, then make up for the larger bias.
    half = (bits.bits_as(I8).to(I16) << 7).bits_as(U16) & 0xBF80
    is_nan, factor = (
        ((half & 0x3F80).eq(0x3F80), 256) if source is E4M3FN else (half.eq(0x8000), 128)
    )
    return _widen(where(is_nan, 0x7E00, half), F16, target) * factor


def _to_bf16(x: Value) -> Value:
    bits = x.bits_as(U32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return where(x.ne(x), 0x7FC0, rounded).to(U16)


def _from_f16(half: Value) -> Value:
    bits = half.to(U32)
    size = bits & 0x7FFF
    normal = (size << 13) + ((127 - 15) << 23)
    denormal = (size.bits_as(I32).to(F32) * 2.0**-24).bits_as(U32)
    wide = where(size < 0x400, denormal, where(size < 0x7C00, normal, normal | 0x7F800000))
    return (wide | (bits & 0x8000) << 16).bits_as(F32)


def _to_f16(x: Value) -> Value:
    size = abs(x).bits_as(U32)
    normal = (size - ((127 - 15) << 23) + 0xFFF + (size >> 13 & 1)) >> 13
    # Adding one half leaves an f16 denormal's count of 2**-24 in the lowest bits, rounded.
    denormal = (abs(x) + 0.5).bits_as(U32) & 0xFFFF
    half = where(abs(x) < 2.0**-14, denormal, minimum(normal, 0x7C00))
    return (where(x.ne(x), 0x7E00, half) | x.bits_as(U32) >> 16 & 0x8000).to(U16)
