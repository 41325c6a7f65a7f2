"""Apply arithmetic on terms to stand-ins, in the types that the mod's library would use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from attnc.calls.mods import functions as f
from attnc.calls.mods.precision import INNER
from attnc.calls.mods.promotion import GRID, NUMBER, SCALAR, Type
from attnc.calls.mods.stand_ins import Operand, StandIn, trace_of
from attnc.calls.mods.tables import each, operand
from attnc.calls.mods.traced import KINDS, Trace, Traced, Untraceable, kind_of
from attnc.ir.dtypes import BOOL, F32, F64, I64, U64, DType
from attnc.op.formula import NOT_OPERATIONS
from attnc.runtime.arrays.library import is_array
from attnc.runtime.arrays.tracers import symbol_kind
from attnc.runtime.arrays.view import element_type

Function = Callable[..., StandIn]
# What operands are converted to: their common type, or at least an integer, a float, or the
# type of a quotient.
Domain = Literal["any", "count", "real", "quotient"]
_NEVER_WRAP = ("and", "or", "xor", "min", "max", "shr", "mod", "cast")
_MARKS = {F32: "f32", F64: "f64"}
_TRUTHS = [Type(BOOL, standing) for standing in (NUMBER, SCALAR, GRID)]
_NEVER_ROUND = ("neg", "abs", "min", "max", "floor")


def operands(*values: Any) -> list[StandIn]:
    trace = trace_of(*values)
    return [operand(trace, value) for value in values]


def number_in(x: StandIn) -> Any:
    """None unless it is a captured number whose value is known."""
    term = x.trace.terms[x.terms.position] if type(x.terms) is Traced else None
    number = x.trace.numbers[str(term.detail)] if term and term.name in ("number", "wide") else None
    return None if symbol_kind(number) else number


def _fits(x: StandIn, dtype: DType) -> bool:
    number = number_in(x) if x.typed.dtype is not U64 else None
    low, high = x.typed.dtype.limits if number is None else (number, number)
    return bool(dtype.limits[0] <= low and high <= dtype.limits[1])


def common(values: Sequence[StandIn], domain: Domain = "any") -> Type:
    dialect, types = values[0].trace.dialect, [x.typed for x in values]
    if domain == "real" and not dialect.is_torch and all(x.standing != NUMBER for x in types):
        types = [Type(dialect.floating(x.dtype)) for x in types]
    dtype, standing = dialect.common(*types)
    is_narrow = dtype.is_integer and (dtype is not I64 or Type(U64, NUMBER) in types)
    if is_narrow and domain != "real":
        fit = all(x.typed.standing != NUMBER or _fits(x, dtype) for x in values)
        if not fit and not dialect.is_torch:  # NumPy compares these rightly, and refuses the rest
            dtype = dialect.common(*[Type(x.dtype) for x in types]).dtype
    if domain == "count":
        dtype = dialect.counting(dtype)
    elif domain != "any":
        dtype = dialect.floating(dtype, divides=domain == "quotient")
    return Type(dtype, standing)


def converted(x: StandIn, dtype: DType, *, stated: bool = False) -> StandIn:
    """Unless the conversion is `stated`, an operation follows that rounds a number to f32."""
    old = x.typed.dtype
    if old is dtype and not stated:
        return x
    trace, kind, name = x.trace, kind_of(dtype), dtype.name
    if dtype.is_float and dtype.size_bytes == 1:
        raise Untraceable(f"it rounds to {dtype}; keep values in a wider type")
    if kind == "int":
        narrows = dtype.size_bytes < 8 and (stated or not _fits(x, dtype))
    elif dtype is F32:
        narrows = old is F64 and (stated or x.typed.standing == GRID)
    else:
        narrows = dtype.is_storage_only and (stated or old.is_float)

    def convert(term: Traced) -> Traced:
        if old is U64 and kind == "float":
            term = _marked(_unsigned_as_float, [term], F64, dtype)
        elif old.is_float and dtype is U64:
            term = _marked(_float_as_unsigned, [term], old, old)
        elif term.kind != kind:
            floats = old if old.is_float else dtype
            floats = F32 if floats.is_storage_only and (narrows or old.is_float) else floats
            term = trace.add("cast", kind, [term], floats.name if floats.is_float else None)
        return trace.add("narrow", kind, [term], name) if narrows else term

    return x.like(each(convert, x), Type(dtype, x.typed.standing))


def _unsigned_as_float(x: Traced) -> Traced:
    const = x.trace.const
    high, low = (f.both(part, const(0xFFFFFFFF)) for part in (f.shr(x, const(32)), x))
    return f.add(f.mul(high, const(2.0**32)), low)


def _float_as_unsigned(x: Traced) -> Traced:
    const = x.trace.const
    return f.as_kind(f.where(f.lt(x, const(2.0**63)), x, f.sub(x, const(2.0**64))), "int")


def _marked(function: f.Function, inputs: Sequence[Traced], steps: Any, dtype: DType) -> Traced:
    """`function`, with `dtype` named in its result. `steps` is the type of the terms before."""
    terms = inputs[0].trace.terms
    start, result = len(terms), function(*inputs)
    for at in range(start, len(terms)):
        term = terms[at]
        if term.name in NOT_OPERATIONS:
            continue
        is_result, kinds = at == result.position, [terms[x].kind for x in term.inputs]
        if term.kind == "float" or "float" in kinds:
            mark = str(dtype if is_result else steps)
            is_exact = term.kind != "float" or (term.name in _NEVER_ROUND and start == at)
            mark = "f32" if is_exact and mark in ("f16", "bf16") else mark
        elif dtype is U64 and "int" in kinds:
            mark = dtype.name
        elif is_result and term.kind == "int" and dtype.size_bytes < 8 and dtype.is_integer:
            if term.name in _NEVER_WRAP:
                continue
            mark = dtype.name
        else:
            continue
        terms[at] = term._replace(detail=mark)
    return result


def applied(
    function: f.Function, values: Sequence[StandIn], type: Type, *, rounds_once: bool = False
) -> StandIn:
    """`values` are converted already."""
    dtype = type.dtype
    steps = INNER + ("f64" if dtype is F64 else "f32") if rounds_once else dtype
    terms = each(lambda *inputs: _marked(function, inputs, steps, dtype), *values)
    first = terms if isinstance(terms, Traced) else terms.flat[0]
    return values[0].like(terms, Type(BOOL, type.standing) if first.kind == "bool" else type)


def elementwise(
    function: f.Function, count: int, domain: Domain = "any", *, rounds_once: bool = False
) -> Function:
    def apply(*given: Any) -> StandIn:
        if len(given) != count:
            raise TypeError
        type = common(values := operands(*given), domain)
        values = [converted(x, type.dtype) for x in values]
        return applied(function, values, type, rounds_once=rounds_once)

    return apply


def real(function: f.Function, count: int = 1) -> Function:
    """A function of real numbers, which its library computes in one step."""
    return elementwise(function, count, "real", rounds_once=True)


def _scaling(function: f.Function, domain: Domain, *, commutes: bool = False) -> Function:
    """torch does not round a single factor or divisor to the other's 16 bits."""

    def apply(a: Any, b: Any) -> StandIn:
        type = common(values := operands(a, b), domain)
        types, (x, y) = [type.dtype] * 2, values
        if type.dtype.is_storage_only and x.trace.dialect.is_torch:
            types[0] = F32 if commutes and x.typed.standing == NUMBER else type.dtype
            types[1] = F32 if y.typed.standing != GRID else type.dtype
        return applied(function, list(map(converted, values, types)), type)

    return apply


def _quick(name: str, general: Function) -> Function:
    """`general`, with a short way for the commonest types, since a mod is traced at every call."""
    compares = name in ("lt", "le", "eq", "ne")
    whole = {"and": BOOL, "or": BOOL, "div": None}.get(name, I64)
    marks = {} if whole is BOOL else _MARKS

    def apply(a: Any, b: Any) -> StandIn:
        trace = a.trace if type(a) is StandIn else b.trace if type(b) is StandIn else trace_of(a, b)
        a, b = operand(trace, a), operand(trace, b)
        x, y, result = a.terms, b.terms, trace.dialect.common(a.typed, b.typed)
        if type(x) is not Traced or type(y) is not Traced:
            return general(a, b)
        if (mark := marks.get(result.dtype)) and U64 not in a.typed + b.typed:
            x = x if x.kind == "float" else trace.add("cast", "float", (x,), mark)
            y = y if y.kind == "float" else trace.add("cast", "float", (y,), mark)
        elif result.dtype is not whole or x.kind != y.kind:
            return general(a, b)
        if compares:
            return StandIn(trace, trace.add(name, "bool", (x, y), mark), _TRUTHS[result.standing])
        return StandIn(trace, trace.add(name, x.kind, (x, y), mark), result)

    return apply


def primitive(name: str) -> Function:
    """A function of one real number that is a single term."""
    general = real(getattr(f, name))

    def apply(x: Any) -> StandIn:
        if type(x) is StandIn and type(x.terms) is Traced and (mark := _MARKS.get(x.typed.dtype)):
            return StandIn(x.trace, x.trace.add(name, "float", (x.terms,), mark), x.typed)
        return general(x)

    return apply


add = _quick("add", elementwise(f.add, 2))
sub = _quick("sub", elementwise(f.sub, 2, "count"))
mul = _quick("mul", _scaling(f.mul, "any", commutes=True))
both, either = _quick("and", elementwise(f.both, 2)), _quick("or", elementwise(f.either, 2))
lt, le, eq, ne = (_quick(x, elementwise(getattr(f, x), 2)) for x in ("lt", "le", "eq", "ne"))
divide, floordiv = _quick("div", _scaling(f.divide, "quotient")), _scaling(f.floordiv, "count")
maximum, minimum = elementwise(f.maximum, 2), elementwise(f.minimum, 2)
absolute = elementwise(lambda x: x if x.kind == "bool" else f.absolute(x), 1)
invert = elementwise(f.invert, 1)
exp, exp2, log, sqrt, tanh, sin = map(primitive, ("exp", "exp2", "log", "sqrt", "tanh", "sin"))


def divide_number(x: Any, number: Any) -> StandIn:
    """`number / x`"""
    a, b = operands(number, x)
    type = common([a, b], "quotient")
    if not a.trace.dialect.is_torch or a.typed.standing != NUMBER:
        return divide(a, b)
    values = [converted(a, F64 if type.dtype is F64 else F32), converted(b, type.dtype)]
    return applied(lambda *terms: a.trace.add("rdiv", "float", terms), values, type)


def torch_divide(a: Any, other: Any, *, rounding_mode: str | None = None) -> StandIn:
    if rounding_mode not in (None, "floor", "trunc"):
        raise Untraceable(f"{rounding_mode!r} is no rounding mode; give 'floor' or 'trunc'")
    if rounding_mode == "trunc":
        return _scaling(f.divide_toward_zero, "count")(a, other)
    return floordiv(a, other) if rounding_mode else divide(a, other)


def _inverse(x: StandIn) -> StandIn:
    return divide(constant(x.trace, 1.0), x)


# torch rounds these powers step by step.
_PLAIN_POWERS: dict[float, Function] = {
    3: lambda x: mul(mul(x, x), x),
    0.5: sqrt,
    -0.5: lambda x: _inverse(sqrt(x)),
    -1: _inverse,
    -2: lambda x: _inverse(mul(x, x)),
}


def power(base: Any, exponent: Any) -> StandIn:
    if type(exponent) in (int, float) and exponent == 2:
        (x,) = operands(base)
        number = Type(F64 if type(exponent) is float else I64, NUMBER)
        x = converted(x, x.trace.dialect.common(x.typed, number).dtype)
        return mul(x, x)
    result = common(values := operands(base, exponent), "count")
    dtype = result.dtype
    is_plain = type(exponent) in (int, float) and exponent in _PLAIN_POWERS
    if is_plain and dtype in _MARKS and values[0].trace.dialect.is_torch:
        return _PLAIN_POWERS[exponent](converted(values[0], dtype))
    if dtype.is_float:
        values = [converted(x, dtype, stated=x.typed.dtype is F64) for x in values]
        return applied(f.power, values, result, rounds_once=True)
    is_short = type(exponent) is int and exponent < 64 and dtype is not U64
    values = [converted(x, dtype) for x in values]
    return applied(f.power if is_short else f.whole_power, values, result)


def where(condition: Any, input: Any, other: Any) -> StandIn:
    trace = trace_of(condition, input, other)
    values = operand(trace, input), operand(trace, other)
    dtype = trace.dialect.common(values[0].typed, values[1].typed).dtype
    a, b = (converted(x, dtype) for x in values)
    test = converted(operand(trace, condition), BOOL)
    mark = ("f64" if dtype is F64 else "f32") if dtype.is_float else None
    terms = each(lambda *inputs: trace.add("select", kind_of(dtype), inputs, mark), test, a, b)
    return a.like(terms, Type(dtype, max(x.typed.standing for x in (test, a, b))))


def masked_fill(x: Any, mask: Any, value: Any) -> StandIn:
    trace = trace_of(x, mask, value)
    x = operand(trace, x)
    return where(mask, converted(operand(trace, value), x.typed.dtype), x)


def type_named(dtype: Any) -> DType | None:
    """None for a device."""
    if isinstance(dtype, Operand) or is_array(dtype) or hasattr(dtype, "is_sparse"):
        dtype = dtype.dtype
    if str(dtype).startswith(("cpu", "cuda", "meta")):
        return None
    return element_type("a cast", dtype if str(dtype).startswith("torch.") else np.dtype(dtype))


def cast_to(x: Any, dtype: DType, *, copy: bool = False) -> StandIn:
    (value,) = operands(x)
    result = converted(value, dtype, stated=True)
    if copy or value.typed.dtype is not dtype:
        return clone(result)
    if not value.shape:
        value.terms = result.terms
    return value  # as torch gives the tensor itself


def cast(x: Any, *wanted: Any, dtype: Any = None, copy: bool = False, **_placement: Any) -> StandIn:
    (value,) = operands(x, *[y for y in wanted if isinstance(y, Operand)])[:1]
    named = [y for y in wanted if type(y) is not bool] if dtype is None else [dtype]
    for target in filter(None, map(type_named, named)):
        value = cast_to(value, target, copy=copy)
    return value


def clone(x: Any, **_layout: Any) -> StandIn:
    (value,) = operands(x)
    return value.like(value.array.copy())


def assign(target: Any, value: Any) -> Any:
    """What an operation in place does with its result."""
    if not isinstance(target, Operand):
        raise Untraceable("it writes a traced value into an array; compute a new value instead")
    x = target.written()
    value, dtype = operand(x.trace, value), x.typed.dtype
    if KINDS.index(kind_of(value.typed.dtype)) > KINDS.index(kind_of(dtype)):
        raise Untraceable(
            f"it writes {value.typed.dtype.long_name} into {dtype.long_name} in place; write "
            "`x = x + y` for `x += y`, or convert x first"
        )
    terms = converted(value, dtype).terms
    if not value.shape or np.broadcast_shapes(x.shape, value.shape) == x.shape:
        x.write(terms)
    else:
        x.terms = terms.copy()
    return target


def constant(trace: Trace, number: float) -> StandIn:
    """A number that belongs to a function's definition."""
    dtype = BOOL if type(number) is bool else I64 if type(number) is int else F64
    return StandIn(trace, trace.const(number), Type(dtype, NUMBER))
