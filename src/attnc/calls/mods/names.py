"""What a mod may do, under the names that Python, NumPy and torch give it.

A name that starts with "numpy.", "torch." or "method." has that meaning only there.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from attnc.calls.mods import elementwise as e
from attnc.calls.mods import functions as f
from attnc.calls.mods import moves, rows
from attnc.calls.mods import real_functions as r
from attnc.calls.mods.elementwise import Function, elementwise, real
from attnc.calls.mods.promotion import GRID, NUMBER, SCALAR, Type
from attnc.calls.mods.stand_ins import Operand, StandIn, trace_of
from attnc.calls.mods.tables import NUMBERS, indexed, listed, operand
from attnc.calls.mods.traced import Traced, Untraceable
from attnc.ir.dtypes import BOOL, BY_LONG_NAME, F32, F64, I64, U64, DType


def _swapped(function: Function) -> Function:
    return lambda a, b: function(b, a)


def _in_place(function: Function) -> Function:
    return lambda a, b: e.assign(a, function(a, b))


def _logical(function: Function) -> Function:
    return lambda *values: function(*(e.converted(x, BOOL) for x in e.operands(*values)))


def _with_alpha(function: Function) -> Function:
    return lambda a, other, alpha=None: function(
        a, other if alpha is None else e.mul(operand(trace_of(a, other), other), alpha)
    )


def _with_settings(function: f.Function, **defaults: float) -> Function:
    """An activation. Its settings are numbers, which have no say in its type."""

    def apply(x: Any, *args: Any, **named: Any) -> StandIn:
        settings = defaults | dict(zip(defaults, args, strict=False)) | named
        if len(settings) > len(defaults) or len(args) > len(defaults):
            raise TypeError
        value, *rest = e.operands(x, *settings.values())
        type = e.common([value], "real")
        rest = [e.converted(y, F64 if type.dtype is F64 else F32) for y in rest]
        return e.applied(function, [e.converted(value, type.dtype), *rest], type, rounds_once=True)

    return apply


def _dtype_of(x: Any) -> DType:
    return e.operands(x)[0].typed.dtype


_at_least, _at_most = (elementwise(x, 2, rounds_once=True) for x in (f.at_least, f.at_most))
_neg, _mod = elementwise(f.neg, 1, "count"), elementwise(f.mod, 2, "count")
_differ, _round = elementwise(f.differ, 2), elementwise(f.round_to_even, 1)
_shl, _shr = elementwise(f.shl, 2, "count"), elementwise(f.shr, 2, "count")
_floor, _ceil, _trunc = (
    elementwise(lambda x, g=g: g(x) if x.kind == "float" else x, 1)
    for g in (f.floor, f.ceil, f.trunc)
)
_sign = elementwise(lambda x: x if x.kind == "bool" else f.sign(x), 1)


def _clamp(x: Any, min: Any = None, max: Any = None, a_min: Any = None, a_max: Any = None) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    trace = trace_of(x, low, high)
    given: list[Any] = [
        y if y is None or type(y) in NUMBERS else operand(trace, y) for y in (x, low, high)
    ]
    value, bounds = operand(trace, given[0]), given[1:]
    if (own := value.typed.dtype).is_integer and own is not I64 and not trace.dialect.is_torch:
        bounds = [
            None if type(y) is int and y * side > side * limit else y
            for y, side, limit in zip(bounds, (-1, 1), own.limits, strict=True)
        ]
    types = [NUMBERS.get(type(y)) or y.typed for y in bounds if y is not None]
    if {y.standing for y in types} == {NUMBER, SCALAR} and trace.dialect.is_torch:
        types = [y._replace(standing=NUMBER) for y in types]  # it takes two numbers, or two tensors
    dtype = trace.dialect.common(value.typed, *types).dtype
    value = e.converted(value, dtype)
    for bound, pick in zip(bounds, (_at_least, _at_most), strict=True):
        if isinstance(bound, StandIn):
            bound = e.converted(bound, dtype)
        value = value if bound is None else pick(value, bound)
    return e.clone(e.converted(value, dtype))


def _rounded(x: Any, decimals: int | None = None) -> StandIn:
    (value,) = e.operands(x)
    dtype = value.typed.dtype
    if dtype is BOOL:
        return e.converted(value, value.trace.dialect.floating(dtype))
    if not decimals or (decimals > 0 and not dtype.is_float):
        return _round(value)
    if dtype.is_storage_only and value.trace.dialect.is_torch:
        value = e.converted(value, F32)
    there, back = (e.mul, e.divide) if decimals > 0 else (e.divide, e.mul)
    scale = 10.0 ** abs(decimals)
    return e.converted(back(_round(there(value, scale)), scale), dtype)


def _softplus(x: Any, beta: float = 1, threshold: float = 20) -> StandIn:
    if (beta, threshold) == (1, 20) and _dtype_of(x) is not F64:  # past 20 it rounds to x anyway
        return real(r.softplus)(x)
    return _with_settings(r.scaled_softplus, beta=beta, threshold=threshold)(x)


def _gelu(x: Any, approximate: str = "none") -> StandIn:
    return real({"none": r.gelu, "tanh": r.gelu_by_tanh}[approximate])(x)


def _logit(x: Any, eps: float | None = None) -> StandIn:
    return real(r.logit)(x if eps is None else _clamp(x, eps, 1 - eps))


def _log10(x: Any) -> StandIn:
    return real(r.exact_log10 if e.common(e.operands(x), "real").dtype is F64 else f.log10)(x)


def _ldexp(x: Any, other: Any) -> StandIn:
    value, exponent = e.operands(x, other)
    is_scaled = value.typed.dtype.is_float or not value.trace.dialect.is_torch
    if exponent.typed.dtype.is_float or not is_scaled:
        return e.mul(value, e.power(2.0, exponent))
    dtype = value.trace.dialect.floating(value.typed.dtype)
    whole = e.minimum(e.converted(exponent, I64), 2046)
    result, half = e.converted(value, F64), _shr(whole, 1)
    for part in (half, e.sub(whole, half)):  # a single power may leave the range
        result = e.mul(result, e.exp2(e.converted(part, F64)))
    return e.converted(result, dtype, stated=True)


def _numpy_sinc(x: Any) -> StandIn:
    angle = e.mul(x, math.pi)
    return e.where(e.eq(x, 0), 1, e.divide(e.sin(angle), angle))


def _hardtanh(x: Any, min_val: float = -1, max_val: float = 1) -> StandIn:
    if not _dtype_of(x).is_float:
        return e.converted(_clamp(x, int(min_val), int(max_val)), _dtype_of(x))
    return _with_settings(r.hardtanh, low=min_val, high=max_val)(x)


def _numpy_reciprocal(x: Any) -> StandIn:
    if _dtype_of(x).is_float:
        return real(f.reciprocal)(x)
    return e.torch_divide(1, x, rounding_mode="trunc")


def _nan_to_num(
    x: Any, nan: Any = None, posinf: Any = None, neginf: Any = None, copy: bool = True
) -> StandIn:
    (value,) = e.operands(x)
    if not (dtype := value.typed.dtype).is_float:
        return e.clone(value)
    largest = float(np.nextafter(*np.array([math.inf, 0], dtype.numpy)))
    result = e.masked_fill(value, e.ne(value, value), nan or 0.0)
    result = e.masked_fill(result, e.eq(value, math.inf), largest if posinf is None else posinf)
    return e.masked_fill(result, e.eq(value, -math.inf), -largest if neginf is None else neginf)


def _numpy_nan_to_num(x: Any, copy: bool = True, *args: Any, **named: Any) -> Any:
    result = _nan_to_num(x, *args, **named)
    return result if copy else e.assign(x, result)


def _polyval(coefficients: Any, x: Any) -> StandIn:
    x = operand(trace := trace_of(coefficients, x), x)
    steps = listed(trace, coefficients)
    return functools.reduce(lambda y, c: e.add(e.mul(y, x), c), steps, _like(0)(x))


def _unravel_index(indices: Any, shape: Sequence[int]) -> tuple[StandIn, ...]:
    strides = [math.prod(shape[at + 1 :]) for at in range(len(shape))]
    return tuple(_mod(e.floordiv(indices, x), n) for x, n in zip(strides, shape, strict=True))


def _ufunc(
    function: Function, kept: Any, /, *given: Any, dtype: Any = None, where: Any = True
) -> StandIn:
    """One of NumPy's, with its options. `kept` is its `out`."""
    values = [operand(trace_of(*given, where, kept), x) for x in given]
    result = function(*(values if dtype is None else [e.cast(x, dtype, copy=True) for x in values]))
    if where is not True and kept is None:
        raise Untraceable("`where=` leaves values undefined; give `out=` too")
    return result if where is True else e.where(where, result, kept)


def _bitwise_count(x: Any) -> StandIn:
    bits = e.cast_to(e.absolute(e.cast_to(x, I64) if _dtype_of(x) is not U64 else x), U64)
    for width, pattern in ((1, 0x55), (2, 0x33), (4, 0x0F)):
        mask = int.from_bytes(bytes([pattern] * 8), "little")
        bits = e.add(e.both(bits, mask), e.both(_shr(bits, width), mask))
    return e.cast(_shr(e.mul(bits, 0x0101010101010101), 56), np.uint8)


def _glu(x: Any, dim: int = -1) -> StandIn:
    values, gates = moves.numpy_split(x, 2, dim)
    return real(lambda a, b: f.mul(a, r.sigmoid(b)), 2)(values, gates)


def _detach(x: Any) -> StandIn:
    """Only a float has a derivative to lose."""
    (value,) = e.operands(x)
    flat = elementwise(lambda y: f.steered(y, y.trace.const(0.0)), 1)
    return flat(value) if value.typed.dtype.is_float else value


def _isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> StandIn:
    x, y = e.operands(a, b)
    y = e.converted(y, y.trace.dialect.floating(y.typed.dtype, divides=True))
    gap = e.absolute(e.sub(x, y))
    is_near = e.le(gap, e.add(e.mul(e.absolute(y), rtol), atol))
    return e.either(e.eq(x, y), e.both(is_near, e.lt(gap, math.inf)))


def _heaviside(x: Traced, values: Traced) -> Traced:
    return f.where(r.equals(x, 0), values, f.lt(x.trace.const(0), x))


def _select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Any:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = e.where(condition, choice, default)
    return default


def _full_like(x: Any, fill_value: Any, dtype: Any = None, **_placement: Any) -> StandIn:
    like, fill = e.operands(x, fill_value)
    fill = e.cast(fill, like if dtype is None else dtype, copy=True)
    return fill.like(np.full(like.shape, fill.terms), Type(fill.typed.dtype))


def _new(x: Any, size: Any, fill_value: Any, dtype: Any = None, **_placement: Any) -> StandIn:
    like, fill = operand(trace := trace_of(x), x), listed(trace, fill_value)
    fill = e.cast(fill, like if dtype is None else dtype, copy=True)
    return fill.like(fill.terms, Type(fill.typed.dtype, GRID if fill.shape else SCALAR))


def _like(number: int) -> Function:
    return lambda x, **named: _full_like(x, e.constant(trace_of(x), number), **named)


def _new_of(number: int) -> Function:
    return lambda x, *_, size=(), **named: _new(x, size, e.constant(trace_of(x), number), **named)


def _caster(long_name: str) -> Function:
    return lambda x, **_layout: e.cast_to(x, BY_LONG_NAME[long_name])


def _broadcast(*given: Any) -> tuple[StandIn, ...]:
    values = e.operands(*given)
    shape = np.broadcast_shapes(*(x.shape for x in values))
    return tuple(x.like(np.broadcast_to(x.array, shape).copy()) for x in values)


def _dropout(x: Any, p: float = 0.5, training: bool = True) -> Any:
    if training and p:
        raise Untraceable("it draws random numbers for dropout; put the module in eval mode")
    return x


def _divmod(a: Any, b: Any) -> tuple[StandIn, StandIn]:
    return e.floordiv(a, b), _mod(a, b)


def _real_ones(module: Any, names: str, count: int = 1) -> dict[str, Function]:
    return {name: real(getattr(module, name), count) for name in names.split()}


def _same(x: Any) -> Any:
    return x


_OPERATORS: dict[str, Function] = {
    **{"add": e.add, "sub": e.sub, "mul": e.mul, "truediv": e.divide, "floordiv": e.floordiv},
    **{"mod": _mod, "pow": e.power, "matmul": rows.matmul},
    **{"and": e.both, "or": e.either, "xor": _differ, "lshift": _shl, "rshift": _shr},
}
_SPECIAL: dict[str, Callable[..., Any]] = {
    **{f"__{name}__": function for name, function in _OPERATORS.items()},
    **{f"__i{name}__": _in_place(function) for name, function in _OPERATORS.items()},
    **{f"__r{name}__": _swapped(function) for name, function in _OPERATORS.items()},
    **{"__lt__": e.lt, "__le__": e.le, "__gt__": _swapped(e.lt), "__ge__": _swapped(e.le)},
    **{"__eq__": e.eq, "__ne__": e.ne, "__rtruediv__": e.divide_number},
    **{"__neg__": _neg, "__abs__": e.absolute, "__invert__": e.invert},
    **{"__floor__": _floor, "__ceil__": _ceil, "__trunc__": _trunc, "__round__": _rounded},
    **{"__divmod__": _divmod, "__rdivmod__": lambda a, b: _divmod(b, a)},
    "__pos__": lambda x: x if trace_of(x).dialect.is_torch else e.clone(x),
    "__setitem__": moves.set_part,
}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": _with_alpha(e.add),
    "sub subtract": _with_alpha(e.sub),
    "rsub": lambda a, other, **named: _with_alpha(e.sub)(other, a, **named),
    "mul multiply": e.mul,
    "div divide true_divide": e.torch_divide,
    "floor_divide": e.floordiv,
    "remainder": _mod,
    "fmod": elementwise(f.sloped_fmod, 2, "count"),
    "divmod": _divmod,
    "pow power": e.power,
    "float_power": lambda *values: e.power(*(e.converted(x, F64) for x in e.operands(*values))),
    "square": elementwise(lambda x: f.mul(x, x), 1, "count"),
    "addcmul": lambda x, a, b, value=1: e.add(x, e.mul(e.mul(a, value), b)),
    "addcdiv": lambda x, a, b, value=1: e.add(x, e.divide(e.mul(a, value), b)),
    "lerp": lambda x, end, weight: real(r.lerp, 3)(x, end, weight),
    "neg negative": _neg,
    "abs absolute": e.absolute,
    "fabs": real(f.absolute),
    "sign sgn": _sign,
    "numpy.sign": elementwise(lambda x: f.where(f.ne(x, x), x, f.sign(x)), 1),
    "signbit": elementwise(r.signbit, 1, "real"),
    "copysign": elementwise(r.copysign, 2, "real"),
    "minimum": e.minimum,
    "maximum": e.maximum,
    "fmin": elementwise(f.past_nan(f.at_most), 2, rounds_once=True),
    "fmax": elementwise(f.past_nan(f.at_least), 2, rounds_once=True),
    "clamp clip clamp_min": _clamp,
    "clamp_max": lambda x, max: _at_most(x, max),
    "heaviside": lambda x, values: elementwise(_heaviside, 2)(x, values),
    "numpy.heaviside": elementwise(
        lambda x, y: f.where(f.ne(x, x), x, _heaviside(x, y)), 2, "real"
    ),
    "nan_to_num": _nan_to_num,
    "numpy.nan_to_num": _numpy_nan_to_num,
    "polyval": _polyval,
    "unravel_index": _unravel_index,
    "floor": _floor,
    "ceil": _ceil,
    "trunc fix": _trunc,
    "round around": _rounded,
    "rint": elementwise(f.round_to_even, 1, "real"),
    "frac": lambda x: e.sub(x, _trunc(x)),
}
_LOGIC: dict[str, Callable[..., Any]] = {
    "lt less": e.lt,
    "le less_equal": e.le,
    "gt greater": _swapped(e.lt),
    "ge greater_equal": _swapped(e.le),
    "eq numpy.equal": e.eq,
    "equal array_equal": lambda a, b: rows.all_of(e.eq(a, b)[..., None]),
    "ne not_equal": e.ne,
    "isclose": _isclose,
    "isnan": lambda x: e.ne(x, x),
    "isinf": elementwise(lambda x: r.equals(f.absolute(x), math.inf), 1, "quotient"),
    "isposinf": elementwise(lambda x: r.equals(x, math.inf), 1, "quotient"),
    "isneginf": elementwise(lambda x: r.equals(x, -math.inf), 1, "quotient"),
    "isfinite": elementwise(lambda x: f.lt(f.absolute(x), x.trace.const(math.inf)), 1, "quotient"),
    "bitwise_and": e.both,
    "bitwise_or": e.either,
    "bitwise_xor": _differ,
    "bitwise_not invert": e.invert,
    "bitwise_count": _bitwise_count,
    "bitwise_left_shift left_shift": _shl,
    "bitwise_right_shift right_shift": _shr,
    "logical_and": _logical(e.both),
    "logical_or": _logical(e.either),
    "logical_xor": _logical(_differ),
    "logical_not": _logical(e.invert),
    "where": e.where,
    "method.where": lambda x, condition, other: e.where(condition, x, other),
    "numpy.select": _select,
    "choose": lambda index, choices: listed(trace_of(index, choices), choices)[index],
    "masked_fill": e.masked_fill,
}
_REAL: dict[str, Callable[..., Any]] = {
    **{x: e.primitive(x) for x in ("exp", "exp2", "log", "log2", "sqrt", "tanh")},
    **{x: e.primitive(x) for x in ("sin", "cos", "atan", "erf", "erfc")},
    **_real_ones(f, "expm1 log1p rsqrt reciprocal"),
    **_real_ones(r, "tan sinh cosh sinc cbrt ndtr"),
    **_real_ones(r, "logaddexp logaddexp2 hypot", 2),
    **{f"{x} arc{x[1:]}": y for x, y in _real_ones(r, "asin acos asinh acosh atanh").items()},
    "arctan": e.primitive("atan"),
    "atan2 arctan2": real(r.atan2, 2),
    "log10": _log10,
    "ldexp": _ldexp,
    "numpy.sinc": _numpy_sinc,
    "xlogy": real(r.xlogy(f.log), 2),
    "xlog1py": real(r.xlogy(f.log1p), 2),
    "logit": _logit,
    "numpy.reciprocal": _numpy_reciprocal,
    "deg2rad radians": elementwise(lambda x: r.times(x, math.pi / 180), 1, "real"),
    "rad2deg degrees": elementwise(lambda x: r.times(x, 180 / math.pi), 1, "real"),
}
_ACTIVATIONS: dict[str, Callable[..., Any]] = {
    **_real_ones(r, "silu mish selu hardsigmoid hardswish"),
    **{x: elementwise(getattr(r, x), 1, rounds_once=True) for x in ("relu", "relu6")},
    "sigmoid expit": real(r.sigmoid),
    "logsigmoid log_sigmoid": real(r.logsigmoid),
    "softplus": _softplus,
    "gelu": _gelu,
    "glu": _glu,
    "dropout": _dropout,
    "leaky_relu": _with_settings(r.leaky_relu, negative_slope=0.01),
    "prelu": real(r.leaky_relu, 2),
    "elu": _with_settings(r.elu, alpha=1.0),
    "celu": _with_settings(r.celu, alpha=1.0),
    "hardtanh": _hardtanh,
    "softsign": lambda x: e.divide(x, e.add(e.absolute(x), 1)),
    "hardshrink": _with_settings(r.hardshrink, lambd=0.5),
    "softshrink": _with_settings(r.softshrink, lambd=0.5),
    "tanhshrink": lambda x: e.sub(x, e.tanh(x)),
    "threshold": lambda x, threshold, value: e.masked_fill(x, e.le(x, threshold), value),
}
_CASTS = {
    **{"float": "float32", "double": "float64", "half": "float16", "bfloat16": "bfloat16"},
    **{"long": "int64", "int": "int32", "short": "int16", "char": "int8", "byte": "uint8"},
    "bool": "bool",
}
_COPIES: dict[str, Callable[..., Any]] = {
    **{name: _caster(long_name) for name, long_name in _CASTS.items()},
    "to type type_as": e.cast,
    "astype": lambda x, dtype, copy=True: e.cast(x, dtype, copy=copy),
    "zeros_like": _like(0),
    "ones_like": _like(1),
    "full_like": _full_like,
    "new_zeros": _new_of(0),
    "new_ones": _new_of(1),
    "new_full": _new,
    "new_tensor": lambda x, data, **named: _new(x, (), data, **named),
    "detach": _detach,
    "empty_like": _like(0),
    "is_floating_point": lambda x: _dtype_of(x).is_float,
    "clone copy numpy.positive": e.clone,
    "method.copy fill": lambda x, value=None: e.clone(x) if value is None else _full_like(x, value),
    "zero": _like(0),
    "broadcast_tensors broadcast_arrays": _broadcast,
    "expand_as": lambda x, other: _broadcast(x, other)[0],
    "positive contiguous cpu real": _same,
    "ufunc": _ufunc,
    "assign": e.assign,
}
_MOVES: dict[str, Callable[..., Any]] = {
    "__getitem__": indexed,
    "part": moves.part,
    "take": moves.take,
    "index_select": moves.index_select,
    "gather": moves.gather,
    "take_along_dim take_along_axis": moves.take_along,
    "shape": lambda x: x.shape,
    "dim ndim": lambda x: x.ndim,
    "numel": lambda x: math.prod(x.shape),
    "squeeze": moves.squeeze,
    "unsqueeze expand_dims": moves.rearranged(np.expand_dims),
    "reshape view": moves.rearranged(np.ndarray.reshape),
    "ravel": lambda x: moves.flatten(x),
    "flatten": moves.by_library(moves.flatten, lambda x: e.clone(moves.flatten(x))),
    "unflatten": moves.unflatten,
    "expand broadcast_to": moves.expand,
    "t permute": moves.permute,
    "transpose": moves.by_library(moves.swap, moves.permute),
    "swapaxes": moves.swap,
    "movedim moveaxis": moves.rearranged(np.moveaxis),
    "flip": moves.rearranged(lambda *args, **named: np.flip(*args, **named).copy()),
    "numpy.flip": moves.rearranged(np.flip),
    "roll": moves.rearranged(np.roll),
    "tile": moves.tile,
    "repeat": moves.by_library(moves.tile, moves.repeat),
    "repeat_interleave": moves.repeat,
    "select": moves.select,
    "narrow": moves.narrow,
    "unbind": moves.unbind,
    "split": moves.split,
    "numpy.split": moves.numpy_split,
    "chunk": moves.chunk,
    "stack": moves.stack,
    "hstack": moves.hstack,
    "cat concat concatenate": moves.concatenate,
}
_ROWS: dict[str, Callable[..., Any]] = {
    "sum add.reduce": rows.total,
    "prod multiply.reduce": rows.product,
    "cumsum": rows.running(e.add),
    "cumprod": rows.running(e.mul),
    "diff": rows.diff,
    "mean": rows.mean,
    "var": rows.spread(root=False),
    "std": rows.spread(root=True),
    "any logical_or.reduce": rows.any_of,
    "all logical_and.reduce": rows.all_of,
    "count_nonzero": rows.count,
    "max": rows.extreme(e.maximum, rows.largest, rows.argmax),
    "min": rows.extreme(e.minimum, rows.smallest, rows.argmin),
    "amax numpy.max maximum.reduce": rows.largest,
    "amin numpy.min minimum.reduce": rows.smallest,
    "argmax": rows.argmax,
    "argmin": rows.argmin,
    "logsumexp": rows.logsumexp,
    "softmax": rows.softmax,
    "log_softmax": rows.log_softmax,
    "layer_norm": rows.layer_norm,
    "rms_norm": rows.rms_norm,
    "norm vector_norm": rows.norm,
    "linalg_norm numpy.norm": rows.linalg_norm,
    "dist": lambda a, b, p=2: rows.norm(e.sub(a, b), p),
    "normalize": rows.normalize,
    "cosine_similarity": rows.cosine_similarity,
    "pairwise_distance": rows.pairwise_distance,
    "dot vdot matmul mv mm": rows.matmul,
    "inner": rows.inner,
    "vecdot": lambda a, b, dim=-1, axis=None: rows.total(e.mul(a, b), dim, axis=axis),
    "outer": lambda a, b: rows.einsum("i,j", a, b),
    "einsum": rows.einsum,
    "cross": rows.cross,
    "linear": rows.linear,
    "bilinear": rows.bilinear,
    "embedding": rows.embedding,
    "one_hot": rows.one_hot,
    "interp": rows.interp,
    "isin": rows.isin,
    "bucketize": rows.bucketize,
    "searchsorted": rows.searchsorted,
    "digitize": rows.digitize,
}

Operand.functions.update(_SPECIAL)
for _group in (_ARITHMETIC, _LOGIC, _REAL, _ACTIVATIONS, _COPIES, _MOVES, _ROWS):
    Operand.functions.update({name: x for names, x in _group.items() for name in names.split()})
for _name, _function in _SPECIAL.items():
    setattr(Operand, _name, _function)
