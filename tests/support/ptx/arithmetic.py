"""The instructions that make one register from others of the same thread."""

import operator
from functools import cache

import ml_dtypes
import numpy as np

TYPES = {
    "pred": np.dtype(bool),
    **{f"{kind}{bits}": np.dtype(f"uint{bits}") for kind in "bu" for bits in (8, 16, 32, 64)},
    **{f"s{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f16x2": np.dtype(np.uint32),
    "bf16x2": np.dtype(np.uint32),
}
_ORDERS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_SIMPLE = {
    **{"mov": np.asarray, "cvta": np.asarray, "neg": np.negative, "abs": np.abs, "not": np.invert},
    **{"add": np.add, "sub": np.subtract, "rem": np.fmod, "sqrt": np.sqrt, "rcp": np.reciprocal},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    **{"min": np.fmin, "max": np.fmax, "copysign": lambda sign, x: np.copysign(x, sign)},
}
_HARMLESS = {"rn", "lo", "to", "global"}


def is_float(kind):
    return "f" in kind


@cache
def meaning(name, suffixes):
    """The types of an instruction's sources, and the function that gives its result."""
    kinds = [x for x in suffixes if x in TYPES]
    kind, modes = kinds[-1], {x for x in suffixes if x not in TYPES}
    if name == "cvt":
        return [kind] * (1 + kinds[0].endswith("x2")), _conversion(*kinds, modes)
    if kind.endswith("x2"):
        raise KeyError(name)
    if name in _SIMPLE and modes <= _HARMLESS:
        return [kind, kind], _SIMPLE[name]
    match name:
        case "mul" | "mad" if modes <= {"rn", "lo", "hi", "wide"}:
            wide = f"{kind[0]}{2 * int(kind[1:])}" if "wide" in modes else kind
            product = _high_product if "hi" in modes else lambda a, b: a.astype(TYPES[wide]) * b
            return [
                kind,
                kind,
                wide,
            ], lambda a, b, *c: sum(c, product(a, b)) if c else product(a, b)
        case "fma" if modes == {"rn"}:
            return [kind] * 3, lambda a, b, c: (a.astype(np.longdouble) * b + c).astype(a.dtype)
        case "div":
            return [kind, kind], np.divide if is_float(kind) else _quotient
        case "ex2" if modes == {"approx", "ftz"}:
            return [kind], lambda x: np.where(x < -126, 0, np.exp2(x))
        case "shl" | "shr":
            shift = np.left_shift if name == "shl" else np.right_shift
            return [kind, "u32"], lambda x, n: shift(x, np.minimum(n, 64).astype(x.dtype))
        case "shf" if "wrap" in modes:
            return [kind] * 3, lambda low, high, n: _funnel(low, high, n & 31, "l" in modes)
        case "selp":
            return [kind, kind, "pred"], lambda a, b, first: np.where(first, a, b)
        case "setp" if len(modes) == 1:
            return [kind, kind], _comparison(*modes, is_float(kind))
        case "prmt" if not modes:
            return [kind] * 3, _permute
        case "bfe":
            return [kind, "u32", "u32"], _field
        case "bfi":
            return [kind, kind, "u32", "u32"], _with_field
    raise KeyError(name)


def _high_product(a, b):
    return (a.astype(object) * b.astype(object) >> 8 * a.itemsize).astype(a.dtype)


def _quotient(a, b):
    return (a - np.fmod(a, b)) // b


def _funnel(low, high, count, leftwards):
    both = high.astype(np.uint64) << 32 | low
    return (both << count >> 32 if leftwards else both >> count).astype(np.uint32)


def _comparison(order, of_floats):
    if not of_floats:
        return _ORDERS[order]

    def compare(a, b):
        unordered = np.isnan(a) | np.isnan(b)
        if order in ("nan", "num"):
            return unordered == (order == "nan")
        return np.where(unordered, order.endswith("u"), _ORDERS[order[:2]](a, b))

    return compare


def _permute(a, b, picks):
    """Each digit of `picks` names one of the eight bytes; its top bit asks for just the sign."""
    both, result = b.astype(np.uint64) << 32 | a, np.zeros_like(a)
    for position in range(4):
        digit = picks >> 4 * position
        byte = (both >> 8 * (digit & 7) & 0xFF).astype(np.uint32)
        result |= np.where(digit & 8, (byte >> 7) * 0xFF, byte) << 8 * position
    return result


def _field(x, start, length):
    bits = 8 * x.itemsize
    start, end = start.astype(x.dtype), np.minimum(start + length, bits).astype(x.dtype)
    return x << bits - end >> bits - end + start


def _with_field(field, x, start, length):
    start = start.astype(x.dtype)
    place = (1 << length.astype(x.dtype)) - 1 << start
    return x & ~place | field << start & place


def _conversion(new, old, modes):
    if not modes <= {"rn", *_TO_INTEGER}:
        raise KeyError("cvt")
    whole = next((_TO_INTEGER[mode] for mode in modes if mode in _TO_INTEGER), np.asarray)

    def pair(high, low):
        halves = np.stack([low, high], -1).astype(TYPES[new[:-2]])
        return halves.view(np.uint32)[:, 0]

    def saturated(x):
        limits = np.iinfo(TYPES[new])
        x = np.nan_to_num(whole(x).astype(np.longdouble))
        return np.clip(x, limits.min, limits.max).astype(TYPES[new])

    if new.endswith("x2"):
        return pair
    if is_float(old) and not is_float(new):
        return saturated
    return lambda x: whole(x).astype(TYPES[new])
