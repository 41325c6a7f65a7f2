"""What a mod may do to traced values, under the names that Python, NumPy and torch give it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from attnc.calls.mods.traced import KINDS, Trace, Traced, Untraceable, kind_of
from attnc.ir.dtypes import BY_LONG_NAME, DType
from attnc.op.formula import Kind
from attnc.runtime.arrays.library import is_array
from attnc.runtime.arrays.view import element_type

Function = Callable[..., Traced]


def trace_of(*values: Any) -> Trace:
    for value in values:
        if isinstance(value, Traced):
            return value.trace
    raise Untraceable("it gives a traced value where none is taken; pass it as an operand")


def as_kind(x: Traced, kind: Kind) -> Traced:
    return x if x.kind == kind else x.trace.add("cast", kind, [x])


def _alike(trace: Trace, values: tuple[Any, ...], least: Kind = "bool") -> list[Traced]:
    terms, kind = list(map(trace.lift, values)), least
    for term in terms:
        kind = term.kind if kind == "bool" or term.kind == "float" else kind
    return [x if x.kind == kind else trace.add("cast", kind, [x]) for x in terms]


def _primitive(name: str, count: int, least: Kind, result: Kind | None = None) -> Function:
    def apply(*values: Any) -> Traced:
        if len(values) != count:
            raise Untraceable(f"`{name}` takes {count} value(s) here, and was given {len(values)}")
        terms = _alike(trace := trace_of(*values), values, least)
        if terms[0].kind == "float" and name in ("and", "or", "xor", "not", "shl", "shr"):
            raise Untraceable("it applies a bit operation to a float; bracket each comparison")
        return trace.add(name, result or terms[0].kind, terms)

    return apply


def _or_logic(arithmetic: str, logic: str) -> Function:
    """On two booleans, `+` and `maximum` mean or, and `*` and `minimum` mean and."""

    def apply(a: Any, b: Any) -> Traced:
        terms = _alike(trace := trace_of(a, b), (a, b))
        return trace.add(logic if terms[0].kind == "bool" else arithmetic, terms[0].kind, terms)

    return apply


def _swapped(function: Function) -> Function:
    return lambda a, b: function(b, a)


both, either, differ = (_primitive(name, 2, "bool") for name in ("and", "or", "xor"))
invert = _primitive("not", 1, "bool")
add, maximum = (_or_logic(name, "or") for name in ("add", "max"))
mul, minimum = (_or_logic(name, "and") for name in ("mul", "min"))
sub, shl, shr = (_primitive(name, 2, "int") for name in ("sub", "shl", "shr"))
floordiv, mod = (_primitive(name, 2, "int") for name in ("floordiv", "mod"))
neg, absolute = (_primitive(name, 1, "int") for name in ("neg", "abs"))
lt, le, eq, ne = (_primitive(name, 2, "int", "bool") for name in ("lt", "le", "eq", "ne"))
divide = _primitive("div", 2, "float")
exp, exp2, log, log2, tanh, sqrt, _floor = (
    _primitive(name, 1, "float") for name in ("exp", "exp2", "log", "log2", "tanh", "sqrt", "floor")
)


def where(condition: Any, input: Any, other: Any) -> Traced:
    trace = trace_of(condition, input, other)
    a, b = _alike(trace, (input, other))
    return trace.add("select", a.kind, [as_kind(trace.lift(condition), "bool"), a, b])


def _steered(value: Traced, guide: Traced) -> Traced:
    """`value`, with the derivative of `guide`."""
    return value.trace.add("steer", "float", [value, guide]) if value.kind == "float" else value


def _favouring_first(pick: Function) -> Function:
    """`maximum` or `minimum`, but at a tie the first operand has all of the derivative."""

    def apply(a: Any, b: Any) -> Traced:
        x, y = _alike(trace_of(a, b), (a, b))
        value = pick(x, y)
        if all(term.name != "score" for term in x.trace.formula(value)):
            return value
        return _steered(value, where(eq(value, x), x, y))

    return apply


_at_least, _at_most = _favouring_first(maximum), _favouring_first(minimum)


def floor(x: Traced) -> Traced:
    return _floor(x) if x.kind == "float" else x


def ceil(x: Traced) -> Traced:
    return neg(floor(neg(x)))


def trunc(x: Traced) -> Traced:
    return where(lt(x, x.trace.const(0)), ceil(x), floor(x))


def round_to_even(x: Traced) -> Traced:
    if x.kind != "float":
        return x
    low, half = floor(x), x.trace.const(0.5)
    odd = ne(floor(mul(low, half)), mul(low, half))
    return add(low, either(lt(half, sub(x, low)), both(eq(sub(x, low), half), odd)))


def sign(x: Traced) -> Traced:
    zero = x.trace.const(0)
    return as_kind(sub(lt(zero, x), lt(x, zero)), max(x.kind, "int", key=KINDS.index))


def fmod(a: Any, b: Any) -> Traced:
    x, y = _alike(trace_of(a, b), (a, b), "int")
    return mul(sign(x), mod(absolute(x), absolute(y)))


def torch_divide(a: Any, other: Any, *, rounding_mode: str | None = None) -> Traced:
    if rounding_mode is None:
        return divide(a, other)
    x, y = _alike(trace_of(a, other), (a, other), "int")
    if rounding_mode == "floor":
        return floordiv(x, y)
    return trunc(divide(x, y)) if x.kind == "float" else floordiv(sub(x, fmod(x, y)), y)


def power(base: Any, exponent: Any) -> Traced:
    trace = trace_of(base, exponent)
    if type(exponent) in (int, float) and exponent == 2:
        x = as_kind(base, "float") if isinstance(exponent, float) else base
        return mul(x, x)
    x, y = _alike(trace, (base, exponent), "int")
    zero, one = trace.const(0), trace.const(1)
    odd = eq(mod(y, trace.const(2)), one)
    if x.kind == "float":
        size = exp2(mul(y, log2(absolute(x))))
        smooth = where(both(lt(x, zero), odd), neg(size), size)
        smooth = where(both(eq(x, zero), eq(y, one)), x, smooth)
        # Whole results must come out exactly, since a mod may compare or truncate them.
        whole = both(both(eq(floor(x), x), eq(floor(y), y)), lt(zero, y))
        size = where(whole, round_to_even(size), size)
        size = where(both(eq(absolute(x), one), eq(y, y)), one, size)  # even if y is infinite
        size = where(eq(y, trace.const(0.5)), sqrt(absolute(x)), size)
        negative = where(eq(floor(y), y), where(odd, neg(size), size), trace.const(math.nan))
        exact = where(either(eq(y, zero), eq(x, one)), one, where(lt(x, zero), negative, size))
        return _steered(exact, smooth)
    result, square = one, x
    for bit in range(6):  # any larger power overflows
        result = where(both(y, trace.const(1 << bit)), mul(result, square), result)
        square = mul(square, square)
    small = where(eq(y, zero), one, where(odd, x, absolute(x)))
    return where(le(absolute(x), one), small, where(lt(y, zero), zero, result))


def clamp(x: Any, min: Any = None, max: Any = None, **numpy_names: Any) -> Traced:
    low, high = numpy_names.pop("a_min", min), numpy_names.pop("a_max", max)
    if numpy_names:
        raise Untraceable(f"`clamp` cannot be traced with {', '.join(numpy_names)}; leave it out")
    trace = trace_of(x, low, high)
    raised = trace.lift(x) if low is None else _at_least(trace.lift(x), low)
    return raised if high is None else _at_most(raised, high)


def log1p(x: Traced) -> Traced:
    """The factor undoes the rounding of 1 + x."""
    one = x.trace.const(1.0)
    grown = add(x, one)
    exact = either(eq(grown, one), eq(x, x.trace.const(math.inf)))
    return where(exact, x, mul(log(grown), divide(x, sub(grown, one))))


def expm1(x: Traced) -> Traced:
    one = x.trace.const(1.0)
    near_zero = mul(tanh(mul(x, x.trace.const(0.5))), add(exp(x), one))
    return where(lt(absolute(x), one), near_zero, sub(exp(x), one))


def _sine(x: Traced, quarter_turns: int) -> Traced:
    """sin(x + quarter_turns * pi / 2), by Taylor's series once half turns are taken off."""
    const = x.trace.const
    half_turns = floor(add(mul(x, const(1 / math.pi)), const(quarter_turns / 2 + 0.5)))
    turned = sub(half_turns, const(quarter_turns / 2))
    # The first part of pi is short enough for its products to be exact.
    rest = sub(sub(x, mul(turned, const(3.140625))), mul(turned, const(9.676535897932384e-4)))
    series, square = const(0.0), mul(rest, rest)
    for n in range(10, -1, -1):
        series = add(mul(series, square), const((-1) ** n / math.factorial(2 * n + 1)))
    sine = mul(series, rest)
    return where(eq(mod(half_turns, const(2)), const(0)), sine, neg(sine))


def _on_floats(function: Function) -> Function:
    return lambda *values: function(*_alike(trace_of(*values), values, "float"))


def _signbit(x: Traced) -> Traced:
    return either(lt(x, x.trace.const(0)), lt(_reciprocal(x), x.trace.const(0)))


def _copysign(x: Traced, y: Traced) -> Traced:
    return where(_signbit(y), neg(absolute(x)), absolute(x))


def _logaddexp(x: Traced, y: Traced) -> Traced:
    gap = where(eq(x, y), x.trace.const(0.0), absolute(sub(x, y)))  # both may be infinite
    return add(maximum(x, y), log1p(exp(neg(gap))))


def _past_nan(pick: Function) -> Function:
    def apply(a: Any, b: Any) -> Traced:
        x, y = _alike(trace_of(a, b), (a, b))
        return where(ne(x, x), y, where(ne(y, y), x, pick(x, y)))

    return apply


def _type_named(dtype: Any) -> DType | None:
    if isinstance(dtype, Traced) or is_array(dtype):
        dtype = dtype.dtype
    if str(dtype).startswith("cpu"):  # a device
        return None
    return element_type("a cast", dtype if str(dtype).startswith("torch.") else np.dtype(dtype))


def cast(x: Traced, *wanted: Any, dtype: Any = None, **_placement: Any) -> Traced:
    for target in filter(None, map(_type_named, wanted if dtype is None else [dtype])):
        x = _cast_to(x, target)
    return x


def _cast_to(x: Traced, dtype: DType) -> Traced:
    x = as_kind(x, kind_of(dtype))
    if dtype.is_float and dtype.size_bytes == 1:
        raise Untraceable(f"it rounds to {dtype}; keep values in a wider type")
    held_bytes = {"bool": 1, "int": 8, "float": x.trace.float_type.size_bytes}[x.kind]
    narrow = dtype.size_bytes < held_bytes
    return x.trace.add("narrow", x.kind, [x], dtype.name) if narrow else x


def _caster(long_name: str) -> Function:
    return lambda x: _cast_to(x, BY_LONG_NAME[long_name])


def full_like(x: Traced, fill_value: Any, dtype: Any = None, **_placement: Any) -> Traced:
    return cast(x.trace.lift(fill_value), x if dtype is None else dtype)


def _filler(number: int) -> Function:
    return lambda x, *_size, dtype=None, **_placement: full_like(x, x.trace.const(number), dtype)


def _logical(function: Function) -> Function:
    return lambda *values: function(*(as_kind(trace_of(*values).lift(x), "bool") for x in values))


def _with_alpha(function: Function) -> Function:
    return lambda a, other, alpha=None: function(
        a, other if alpha is None else mul(trace_of(a, other).lift(other), alpha)
    )


def _reciprocal(x: Traced) -> Traced:
    return divide(x.trace.const(1.0), x)


def _relu(x: Traced, inplace: bool = False) -> Traced:
    return _at_least(x.trace.const(0), x)


_OPERATORS: dict[str, Function] = {
    **{"add": add, "sub": sub, "mul": mul, "truediv": divide, "floordiv": floordiv, "mod": mod},
    **{"pow": power, "and": both, "or": either, "xor": differ, "lshift": shl, "rshift": shr},
}
_SPECIAL: dict[str, Function] = {
    **{f"__{name}__": function for name, function in _OPERATORS.items()},
    **{f"__i{name}__": function for name, function in _OPERATORS.items()},
    **{f"__r{name}__": _swapped(function) for name, function in _OPERATORS.items()},
    **{"__lt__": lt, "__le__": le, "__gt__": _swapped(lt), "__ge__": _swapped(le)},
    **{"__eq__": eq, "__ne__": ne, "__neg__": neg, "__abs__": absolute, "__invert__": invert},
    **{"__pos__": lambda x: x, "__floor__": floor, "__ceil__": ceil, "__round__": round_to_even},
}
_NAMED: dict[str, Callable[..., Any]] = {
    "add": _with_alpha(add),
    "sub subtract": _with_alpha(sub),
    "mul multiply": mul,
    "div divide true_divide": torch_divide,
    "floor_divide": floordiv,
    "remainder": mod,
    "fmod": fmod,
    "divmod __divmod__": lambda a, b: (floordiv(a, b), mod(a, b)),
    "pow power": power,
    "square": lambda x: mul(x, x),
    "neg negative": neg,
    "abs absolute fabs": absolute,
    "sign sgn": sign,
    "ufunc_sign": lambda x: where(ne(x, x), x, sign(x)),
    "min minimum": minimum,
    "max maximum": maximum,
    "clamp clip clamp_min": clamp,
    "clamp_max": lambda x, max: _at_most(x, max),
    "relu": _relu,
    "lt less": lt,
    "le less_equal": le,
    "gt greater": _swapped(lt),
    "ge greater_equal": _swapped(le),
    "eq equal": eq,
    "ne not_equal": ne,
    "isnan": lambda x: ne(x, x),
    "isinf": lambda x: eq(absolute(x), x.trace.const(math.inf)),
    "isfinite": lambda x: lt(absolute(x), x.trace.const(math.inf)),
    "bitwise_and": both,
    "bitwise_or": either,
    "bitwise_xor": differ,
    "bitwise_not invert": invert,
    "bitwise_left_shift left_shift": shl,
    "bitwise_right_shift right_shift": shr,
    "logical_and": _logical(both),
    "logical_or": _logical(either),
    "logical_xor": _logical(differ),
    "logical_not": _logical(invert),
    "where": where,
    "method_where": lambda x, condition, other: where(condition, x, other),
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "exp": exp,
    "exp2 special_exp2": exp2,
    "expm1": expm1,
    "log": log,
    "log2": log2,
    "log10": lambda x: mul(log2(x), x.trace.const(math.log10(2))),
    "log1p": log1p,
    "tanh": tanh,
    "sinh": lambda x: mul(sub(expm1(x), expm1(neg(x))), x.trace.const(0.5)),
    "cosh": lambda x: mul(add(exp(x), exp(neg(x))), x.trace.const(0.5)),
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 1),
    "logaddexp": _on_floats(_logaddexp),
    "hypot": _on_floats(lambda x, y: sqrt(add(mul(x, x), mul(y, y)))),
    "float_power": _on_floats(power),
    "signbit": _signbit,
    "copysign": _on_floats(_copysign),
    "fmin": _past_nan(_at_most),
    "fmax": _past_nan(_at_least),
    "sigmoid special_expit": lambda x: _reciprocal(add(exp(neg(x)), x.trace.const(1.0))),
    "softplus": lambda x: add(maximum(x, x.trace.const(0)), log1p(exp(neg(absolute(x))))),
    "sqrt": sqrt,
    "rsqrt": lambda x: _reciprocal(sqrt(x)),
    "reciprocal": _reciprocal,
    "floor": floor,
    "ceil": ceil,
    "trunc fix": trunc,
    "round rint": round_to_even,
    "to astype type type_as": cast,
    "float": _caster("float32"),
    "double": _caster("float64"),
    "half": _caster("float16"),
    "bfloat16": _caster("bfloat16"),
    "int": _caster("int32"),
    "long": _caster("int64"),
    "bool": _caster("bool"),
    "zeros_like new_zeros": _filler(0),
    "ones_like new_ones": _filler(1),
    "full_like new_tensor": full_like,
    "new_full": lambda x, size, fill_value, **options: full_like(x, fill_value, **options),
    "detach": lambda x: _steered(x, x.trace.const(0.0)),
    "positive clone contiguous squeeze": lambda x: x,
}

Traced.functions.update(_SPECIAL)
Traced.functions.update({name: f for names, f in _NAMED.items() for name in names.split()})
for _name in filter(lambda name: name.startswith("__"), Traced.functions):
    setattr(Traced, _name, Traced.functions[_name])
