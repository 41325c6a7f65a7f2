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
_SMALLEST_NORMAL = {
    TYPES[x]: ml_dtypes.finfo(TYPES[x]).smallest_normal for x in ("f16", "bf16", "f32", "f64")
}
_ORDERS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_ORDERS |= {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}
_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_SIMPLE = {
    **{"mov": np.asarray, "neg": np.negative, "abs": np.abs, "not": np.invert},
    **{"add": np.add, "sub": np.subtract, "rem": np.fmod, "sqrt": np.sqrt, "rcp": np.reciprocal},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    **{"min": np.fmin, "max": np.fmax, "copysign": lambda sign, x: np.copysign(x, sign)},
}
_HARMLESS = {"rn", "lo"}
# These are exact here. A card's differ in their last bits.
_APPROXIMATE = {
    **{"ex2": np.exp2, "lg2": np.log2, "tanh": np.tanh, "sin": np.sin, "cos": np.cos},
    **{"rcp": np.reciprocal, "sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x)},
}


def is_float(kind):
    return "f" in kind


def flushed(x):
    """With zeros for the subnormal numbers, if it is of floats. Other types pass."""
    if x.dtype.kind in "biu":
        return x
    is_tiny = np.abs(x) < _SMALLEST_NORMAL[x.dtype]
    return np.where(is_tiny, np.copysign(np.zeros_like(x), x), x) if is_tiny.any() else x


@cache
def meaning(name, suffixes):
    """The types of an instruction's sources, and the function that gives its result."""
    kinds = [x for x in suffixes if x in TYPES]
    kind, modes = kinds[-1], {x for x in suffixes if x not in TYPES}
    if name == "cvt":
        if len(kinds) != 2:
            raise KeyError(name)
        return [kind] * (1 + kinds[0].endswith("x2")), _conversion(*kinds, modes)
    if kind.endswith("x2") and name != "setp":
        return _by_halves(name, suffixes, kind)
    if "ftz" in modes:
        sources, exact = meaning(name, tuple(x for x in suffixes if x != "ftz"))
        return sources, lambda *values: flushed(exact(*map(flushed, values)))
    if name in _SIMPLE and modes <= _HARMLESS:
        return [kind, kind], _SIMPLE[name]
    if name in _APPROXIMATE and modes == {"approx"}:
        return [kind], _APPROXIMATE[name]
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
        case "div" if modes == {"approx"}:
            return [kind, kind], lambda a, b: a * flushed(np.reciprocal(b))
        case "div" if modes <= {"rn", "full"}:
            return [kind, kind], np.divide if is_float(kind) else _quotient
        case "min" | "max" if modes == {"NaN"}:
            return [kind, kind], np.minimum if name == "min" else np.maximum
        case "popc":
            return [kind], lambda x: np.bitwise_count(x).astype(np.uint32)
        case "clz":
            return [kind], lambda x: np.uint32([8 * x.itemsize - int(n).bit_length() for n in x])
        case "shl" | "shr":
            shift = np.left_shift if name == "shl" else np.right_shift
            return [kind, "u32"], lambda x, n: shift(x, np.minimum(n, 64).astype(x.dtype))
        case "shf" if "wrap" in modes:
            return [kind] * 3, lambda low, high, n: _funnel(low, high, n & 31, "l" in modes)
        case "shf" if "clamp" in modes:
            return [kind] * 3, lambda low, high, n: _funnel(low, high, n.clip(0, 32), "l" in modes)
        case "selp":
            return [kind, kind, "pred"], lambda a, b, first: np.where(first, a, b)
        case "setp" if len(modes) == 1 and not kind.endswith("x2"):
            return [kind, kind], _comparison(*modes, is_float(kind))
        case "prmt" if not modes:
            return [kind] * 3, _permute
        case "bfe":
            return [kind, "u32", "u32"], _field
        case "bfi":
            return [kind, kind, "u32", "u32"], _with_field
    raise KeyError(name)


def _by_halves(name, suffixes, kind):
    half = kind.removesuffix("x2")
    sources, function = meaning(name, tuple(half if x == kind else x for x in suffixes))

    def both(*words):
        return function(*(x.view(TYPES[half]) for x in words)).astype(TYPES[half]).view(np.uint32)

    return [kind] * len(sources), both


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
