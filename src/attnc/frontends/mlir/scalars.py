"""MLIR's elementwise ops, as terms of a formula.

A formula's integers have 64 bits and its floats at least 32, so the result of an op on a narrower
type is rounded to it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from attnc.calls.mods import functions as f
from attnc.calls.mods import real_functions as r
from attnc.calls.mods.traced import Traced, kind_of
from attnc.frontends.mlir.lexer import after, everything, first, inside
from attnc.frontends.mlir.structure import Op
from attnc.frontends.mlir.syntax import attributes, integer, parse_type, result_type
from attnc.ir.dtypes import BOOL, DType


def _is_nan(x: Traced) -> Traced:
    return f.ne(x, x)


def _ignoring_nan(function: f.Function) -> f.Function:
    return lambda a, b: f.where(_is_nan(a), b, f.where(_is_nan(b), a, function(a, b)))


def _never_negative(x: Traced) -> bool:
    term = x.trace.terms[x.position]
    return term.name == "axis" or (term.name == "const" and float(term.detail or 0) >= 0)


def _below(a: Traced, b: Traced) -> Traced:
    """a < b, where a negative number stands for a very large one."""
    result = f.lt(a, b)
    for x in (a, b):
        if not _never_negative(x):
            result = f.differ(result, f.lt(x, x.trace.const(0)))
    return result


def _round_away(x: Traced) -> Traced:
    is_half = f.eq(f.absolute(f.sub(x, f.trunc(x))), x.trace.const(0.5))
    return f.where(is_half, f.add(f.trunc(x), f.sign(x)), f.round_to_even(x))


def _same(x: Traced) -> Traced:
    return x


_FLOAT: dict[str, tuple[int, f.Function]] = {
    **{"addf": (2, f.add), "subf": (2, f.sub), "mulf": (2, f.mul), "divf": (2, f.divide)},
    **{"remf": (2, f.fmod), "negf": (1, f.neg), "absf": (1, f.absolute), "powf": (2, f.power)},
    **{"maximumf": (2, f.maximum), "minimumf": (2, f.minimum), "fpowi": (2, f.power)},
    **{"maxnumf": (2, _ignoring_nan(f.maximum)), "minnumf": (2, _ignoring_nan(f.minimum))},
    **{"roundeven": (1, f.round_to_even)},
    "fma": (3, lambda a, b, c: f.add(f.mul(a, b), c)),
    **{name: (1, getattr(f, name)) for name in ("exp", "exp2", "expm1", "tanh", "sqrt", "rsqrt")},
    **{name: (1, getattr(f, name)) for name in ("log", "log2", "log10", "log1p")},
    **{name: (1, getattr(f, name)) for name in ("floor", "ceil", "trunc")},
    **{name: (1, getattr(f, name)) for name in ("sin", "cos", "atan", "erf", "erfc")},
    **{name: (1, getattr(r, name)) for name in ("tan", "asin", "acos", "sinh", "cosh", "cbrt")},
    **{name: (1, getattr(r, name)) for name in ("asinh", "acosh", "atanh")},
    **{"atan2": (2, r.atan2), "copysign": (2, r.copysign), "round": (1, _round_away)},
    "clampf": (3, lambda x, low, high: f.minimum(f.maximum(x, low), high)),
}
_INTEGER: dict[str, tuple[int, f.Function]] = {
    **{"addi": (2, f.add), "subi": (2, f.sub), "muli": (2, f.mul), "absi": (1, f.absolute)},
    **{"andi": (2, f.both), "ori": (2, f.either), "xori": (2, f.differ)},
    **{"shli": (2, f.shl), "shrsi": (2, f.shr), "maxsi": (2, f.maximum), "minsi": (2, f.minimum)},
    "ipowi": (2, f.whole_power),
    "ceildivui": (2, lambda a, b: f.neg(f.floordiv(f.neg(a), b))),
    **{"floordivsi": (2, f.floordiv), "remsi": (2, f.fmod)},
    **{"divui": (2, f.floordiv), "remui": (2, f.mod), "shrui": (2, f.shr)},
    "divsi": (2, f.divide_toward_zero),
    "ceildivsi": (2, lambda a, b: f.neg(f.floordiv(f.neg(a), b))),
    "maxui": (2, lambda a, b: f.where(_below(a, b), b, a)),
    "minui": (2, lambda a, b: f.where(_below(a, b), a, b)),
}
_CASTS = (
    *("extf", "truncf", "extsi", "extui", "trunci", "index_cast", "index_castui"),
    *("sitofp", "uitofp", "fptosi", "fptoui"),
)
_ROUNDINGS = ("downward", "upward", "toward_zero", "to_nearest_away", "roundingmode")
_UNSIGNED = ("divui", "ceildivui", "remui", "shrui", "extui", "index_castui", "uitofp")
_ORDER: dict[str, f.Function] = {
    **{"eq": f.eq, "lt": f.lt, "le": f.le},
    **{"gt": lambda a, b: f.lt(b, a), "ge": lambda a, b: f.le(b, a)},
}
# In the order of their numbers in the generic form.
_CMPI: dict[str, f.Function] = {
    **{"eq": f.eq, "ne": f.ne},
    **{f"s{name}": _ORDER[name] for name in ("lt", "le", "gt", "ge")},
    **{"ult": _below, "ule": lambda a, b: f.invert(_below(b, a))},
    **{"ugt": lambda a, b: _below(b, a), "uge": lambda a, b: f.invert(_below(a, b))},
}
_CMPF: dict[str, f.Function] = {
    "false": lambda a, b: a.trace.const(False),
    **{f"o{name}": _ORDER[name] for name in ("eq", "gt", "ge", "lt", "le")},
    "one": lambda a, b: f.either(f.lt(a, b), f.lt(b, a)),
    "ord": lambda a, b: f.both(f.eq(a, a), f.eq(b, b)),
}
_OPPOSITES = {"ueq": "one", "ugt": "ole", "uge": "olt", "ult": "oge", "ule": "ogt", "une": "oeq"}


def _negated(function: f.Function) -> f.Function:
    return lambda a, b: f.invert(function(a, b))


_CMPF |= {a: _negated(_CMPF[b]) for a, b in (_OPPOSITES | {"uno": "ord", "true": "false"}).items()}
_ALL: dict[str, tuple[int, Callable[..., Traced]]] = {
    **_FLOAT,
    **_INTEGER,
    **dict.fromkeys(_CASTS, (1, _same)),
    **{"select": (3, f.where), "cmpi": (2, _same), "cmpf": (2, _same)},
}


def is_elementwise(op: Op) -> bool:
    dialect, _, name = op.name.partition(".")
    return dialect in ("arith", "math") and name in _ALL


def element_type(op: Op) -> DType:
    return BOOL if op.name.startswith("arith.cmp") else result_type(op).dtype


def apply(op: Op, operands: Sequence[Traced]) -> Traced:
    name, dtype = op.name.partition(".")[2], element_type(op)
    count, function = _ALL[name]
    if len(operands) != count:
        op.fail(f"{op.name} takes {count} operands, but has {len(operands)}.")
    if name in _FLOAT or name in _INTEGER:
        kinds = {x.kind == "float" for x in operands[: 1 if name == "fpowi" else None]}
        if kinds | {dtype.is_float} != {name in _FLOAT}:
            op.fail(f"{op.name} is given values of the wrong type.")
    if any(token.text in _ROUNDINGS for token in everything(op.tokens)):
        op.refuse(f"{op.name} has a rounding mode, and attnc rounds only to the nearest.")
    if name in _UNSIGNED:
        operands = [_zero_extended(op, x) for x in operands]
    elif name not in ("andi", "ori", "xori", "select"):  # as a signed integer, true is -1
        operands = [f.neg(x) if x.kind == "bool" else x for x in operands]
    if name in ("cmpi", "cmpf"):
        return _predicate(op, _CMPI if name == "cmpi" else _CMPF)(*operands)
    result = function(*operands)
    if dtype is BOOL and result.kind != "bool":
        return f.as_kind(f.both(f.as_kind(result, "int"), result.trace.const(1)), "bool")
    result = f.as_kind(result, kind_of(dtype))
    return result if name == "select" else narrowed(result, dtype)


def narrowed(x: Traced, dtype: DType) -> Traced:
    is_narrow = dtype.is_storage_only or (dtype.is_integer and dtype.size_bytes < 8)
    term = x.trace.terms[x.position]
    if not is_narrow or (term.name == "const" and term.detail in (0, -math.inf)):
        return x
    return x.trace.add("narrow", x.kind, [x], dtype.name)


def _zero_extended(op: Op, x: Traced) -> Traced:
    types = after(op.tokens, ":")
    bits = 8 * parse_type(op, inside(types[:1], "(") or types).dtype.size_bytes
    if bits == 64 or x.kind != "int" or _never_negative(x):
        return x
    return f.both(x, x.trace.const(2**bits - 1))


def _predicate(op: Op, choices: dict[str, f.Function]) -> f.Function:
    name = first(op.tokens)
    if op.is_generic:
        name = dict(enumerate(choices)).get(integer(op, attributes(op).get("predicate", ())), "")
    if name not in choices:
        op.fail(f"{op.name} has no predicate {name[:40]!r}.")
    return choices[name]
