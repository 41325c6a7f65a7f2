"""Turn a traced mod into tile IR.

Integers mean 64 bits, but each term carries the range that it can reach, and is computed in 32
bits where that is enough. A term that may overflow is marked, so no bound is derived through it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from attnc.algorithm.addressing import Problem
from attnc.algorithm.special import OF_FLOATS
from attnc.ir import ops
from attnc.ir.builder import COMPARISONS, current
from attnc.ir.derivatives import slope_of
from attnc.ir.dtypes import BOOL, BY_NAME, F32, F64, I32, I64, U64, DType
from attnc.ir.nodes import Value
from attnc.op.formula import INEXACT, SMALL, Formula, Term, working_type

Range = tuple[float, float]
_SMALL: Range = (-SMALL, SMALL)


class _Ranged(NamedTuple):
    value: Value
    range: Range = I64.limits  # of an integer
    counts_from: Value | None = None  # if it is this scalar plus 0, 1, 2, ... along its axis


def apply_formula(problem: Problem, formula: Formula, leaf: Callable[[Term], Value]) -> Value:
    """`leaf` gives the score and the coordinates."""
    return _in_type(_results(problem, formula, leaf)[-1], problem.op.sum_type).value


def formula_slope(
    problem: Problem, formula: Formula, leaf: Callable[[Term], Value], score_slope: Value
) -> Value:
    """The slope of the formula's result, where that of the score is `score_slope`."""
    values = [x.value for x in _results(problem, formula, leaf)]
    slopes: list[Value | None] = []
    for term, value in zip(formula, values, strict=True):
        known = [slopes[each] for each in term.inputs]
        if term.kind != "float" or term.name == "score" or not any(x is not None for x in known):
            slopes.append(score_slope if term.name == "score" else None)
            continue
        floats = value.dtype
        known = [None if x is None else narrowed(x, floats) for x in known]
        operands = [_in_type(_Ranged(values[each]), floats).value for each in term.inputs]
        passes = term.name in ("narrow", "steer")
        slopes.append(known[-1] if passes else slope_of(term.name, value, operands, known))
    floats = problem.op.sum_type
    return ops.const(0, floats) if slopes[-1] is None else narrowed(slopes[-1], floats)


def _results(problem: Problem, formula: Formula, leaf: Callable[[Term], Value]) -> list[_Ranged]:
    results: list[_Ranged] = []
    decisive = _decisive(problem, formula)
    for position, term in enumerate(formula):
        if term.name in ("score", "coordinate", "axis"):
            value = leaf(term)
            results.append(_coordinate(value) if term.kind == "int" else _Ranged(value))
            continue
        inputs = [results[each] for each in term.inputs]
        if term.type:
            results.append(_typed(problem, term, inputs, working_type(formula, term)))
            continue
        floats = F64 if position in decisive else problem.op.sum_type
        if term.name != "narrow":
            inputs = [_in_type(x, floats) for x in inputs]
        results.append(_term(problem, term, inputs, floats))
    return results


def _typed(problem: Problem, term: Term, inputs: list[_Ranged], floats: DType) -> _Ranged:
    """An operation that names its type."""
    dtype = term.type
    assert dtype
    if dtype is U64 and any(x.range[0] < 0 for x in inputs if x.value.dtype is not BOOL):
        return _unsigned(problem, term, inputs)
    if dtype.is_integer:
        return _through(_term(problem, term, inputs, floats), dtype, I64)
    inputs = [_Ranged(_as_float(x.value, floats)) if x.value.dtype.is_float else x for x in inputs]
    if dtype is F32 and term.name in INEXACT:  # the nearest f32 is what libraries nearly all give
        inputs, floats = [_Ranged(x.value.to(F64)) for x in inputs], F64
    result = _term(problem, term, inputs, floats)
    if term.kind != "float" or dtype is floats:
        return result
    return _Ranged(result.value.to(dtype).to(F32))


def _unsigned(problem: Problem, term: Term, inputs: list[_Ranged]) -> _Ranged:
    if term.name == "abs":
        return inputs[0]
    if term.name not in ("lt", "le", "min", "max", "floordiv", "mod", "shr"):
        return _term(problem, term, inputs, F64)
    operands = [x.value.to(I64).bits_as(U64) for x in inputs]
    if term.name == "shr":
        value, count = operands
        result = ops.where(count < 64, value >> (count & 63), 0)
    else:
        result = current().apply(term.name, *operands, wraps=True)
    return _Ranged(result if term.kind == "bool" else result.bits_as(I64))


def _through(x: _Ranged, narrow: DType, dtype: DType) -> _Ranged:
    if narrow.is_integer and (_holds(narrow, x.range) or narrow is U64):
        return x
    return _converted(current().apply("cast", x.value, dtype=narrow, wraps=True), dtype)


def _as_float(x: Value, dtype: DType) -> Value:
    """A constant has kept all of its digits."""
    return x.to(dtype) if x.constant is None else ops.const(x.constant, dtype)


def _decisive(problem: Problem, formula: Formula) -> set[int]:
    """The terms to compute in f64, because a comparison or a rounding hangs on them.

    There a rounding error would hide another key, not just move a weight. What comes from the
    score, or from a table of narrower floats, has no more precision to keep.
    """
    coarse: set[int] = set()
    for position, term in enumerate(formula):
        stored = problem.op.tables[int(term.detail or 0)][0] if term.name == "lookup" else F64
        inherits = any(each in coarse and formula[each].kind == "float" for each in term.inputs)
        if term.name == "score" or inherits or (stored.is_float and stored is not F64):
            coarse.add(position)
    decisive: set[int] = set()
    for position, term in reversed(list(enumerate(formula))):
        decides = term.kind != "float" or term.name in ("floor", "floordiv", "mod")
        if position not in coarse and not term.type and (decides or position in decisive):
            decisive.update([position, *term.inputs])
    return decisive


def _in_type(x: _Ranged, floats: DType) -> _Ranged:
    return _Ranged(narrowed(x.value, floats)) if x.value.dtype.is_float else x


def narrowed(x: Value, dtype: DType) -> Value:
    """`x.to(dtype)`, but a huge finite value stays finite: only minus infinity hides a key."""
    if x.dtype.size_bytes <= dtype.size_bytes:
        return x.to(dtype)
    largest = float(np.finfo(dtype.numpy).max)
    return ops.where(abs(x).eq(math.inf), x, ops.clamp(x, -largest, largest)).to(dtype)


def _coordinate(value: Value) -> _Ranged:
    start, counter = value.operands if value.kind == "add" else (value, value)
    counts = counter.kind == "iota" and not start.axes
    return _fitted(value, _SMALL)._replace(counts_from=start if counts else None)


def _holds(dtype: DType, reach: Range) -> bool:
    return dtype.limits[0] <= reach[0] and reach[1] <= dtype.limits[1]


def _type_for(*ranges: Range) -> DType:
    return I32 if all(_holds(I32, reach) for reach in ranges) else I64


def _fitted(value: Value, reach: Range) -> _Ranged:
    return _Ranged(value.to(_type_for(reach)), reach)


def _term(problem: Problem, term: Term, inputs: list[_Ranged], floats: DType) -> _Ranged:
    dtype = {"bool": BOOL, "int": I64, "float": floats}[term.kind]
    values = [x.value for x in inputs]
    match term.name:
        case "const":
            assert isinstance(term.detail, int | float)
            reach = (term.detail, term.detail)
            fitting = _type_for(reach) if dtype is I64 else dtype
            return _Ranged(ops.const(term.detail, fitting), reach)
        case "number" if dtype is I64:
            return _fitted(problem.scalar(str(term.detail)), _SMALL)
        case "number" | "wide":
            return _Ranged(problem.scalar(str(term.detail), F64 if dtype.is_float else dtype))
        case "lookup":
            found = _look_up(problem, f"table{term.detail}", inputs)
            return _Ranged(found) if found.dtype is F64 else _converted(found, dtype)
        case "steer":
            return inputs[0]
        case "cast":
            return _converted(values[0], dtype)
        case "narrow":
            return _through(inputs[0], BY_NAME[str(term.detail)], dtype)
        case "pow":
            return _power(*inputs)
        case "min" | "max" if dtype.is_float:
            first = values[0]
            return _Ranged(ops.where(first.ne(first), first, current().apply(term.name, *values)))
        case name if name in OF_FLOATS and dtype.is_float:
            return _Ranged(OF_FLOATS[name](*values))
    if values[-1].dtype.is_integer:
        return _integer(term.name, inputs)
    if term.name in ("add", "sub", "mul", "div") and dtype.is_float:
        return _Ranged(current().apply(term.name, *values, meets_infinity=True))
    return _Ranged(current().apply(term.name, *values))


def _converted(value: Value, dtype: DType) -> _Ranged:
    if dtype is BOOL:
        return _Ranged(value if value.dtype is BOOL else value.ne(0))
    if dtype is I64 and _holds(I64, value.dtype.limits):
        return _fitted(value, value.dtype.limits)
    return _Ranged(current().apply("cast", value, dtype=dtype, wraps=True))


def _look_up(problem: Problem, name: str, indices: list[_Ranged]) -> Value:
    table = problem.tensors[name]
    sizes = [problem.scalar(f"{name}_size{dim}") for dim in range(table.rank)]
    wide = [index.value.to(I64) for index in indices]
    safe = [
        ops.clamp(ops.where(i < 0, i + n, i), 0, n - 1) for i, n in zip(wide, sizes, strict=True)
    ]
    start = indices[-1].counts_from
    if start is None or any(index.axes for index in safe[:-1]):
        return ops.load(table, safe)
    # `ids[key]` is read for every tile, skipped or not. Nearly always that needs no gather.
    last, (axis,) = table.rank - 1, safe[-1].axes
    inside = (start >= 0) & (start + ops.extent_of(axis) <= sizes[last])
    return ops.branch(
        inside & ops.stride(table, last).eq(table.dtype.size_bytes),
        lambda: [ops.load(replace(table, unit_dim=last), [*safe[:-1], start + ops.iota(axis)])],
        lambda: [ops.load(table, safe)],
    )[0]


def _integer(name: str, inputs: list[_Ranged]) -> _Ranged:
    conditions = [x.value for x in inputs if x.value.dtype is BOOL]
    numbers = [x for x in inputs if x.value.dtype is not BOOL]
    reach = (0, 1) if name in COMPARISONS else _range_of(name, *(x.range for x in numbers))
    on_the_way = _range_of("floordiv", numbers[0].range) if name == "mod" else reach
    dtype = _type_for(reach, on_the_way, *(x.range for x in numbers))
    operands = [x.value.to(dtype) for x in numbers]
    if name in ("shl", "shr"):
        result = _shifted(name, *operands)
    elif name in ("floordiv", "mod") and dtype is I64 and _holds(I64, reach):
        result = current().apply(name, *operands, wide=True)  # unlike a division of positions
    elif _holds(I64, reach):
        result = current().apply(name, *conditions, *operands)
    else:
        result = current().apply(name, *operands, wraps=True)
    if name in COMPARISONS or not _holds(I64, reach):
        return _Ranged(result)
    return _fitted(result, reach)


def _power(base: _Ranged, exponent: _Ranged) -> _Ranged:
    """It wraps. A negative exponent gives the whole part."""
    x, y = base.value.to(I64), exponent.value
    result, square = ops.const(1), x
    for bit in range(int(exponent.range[1]).bit_length()):
        factor = ops.where((y & 1 << bit).ne(0), square, 1)
        result = current().apply("mul", result, factor, wraps=True)
        square = current().apply("mul", square, square, wraps=True)
    inverse = ops.where(x.eq(1) | x.eq(-1), ops.where((y & 1).ne(0), x, 1), 0)
    return _Ranged(ops.where(y < 0, inverse, result))


def _shifted(name: str, value: Value, count: Value) -> Value:
    """A count outside the width shifts every bit out."""
    last = 8 * value.dtype.size_bytes - 1
    inside = (count >= 0) & (count <= last)
    if name == "shr":
        return value >> ops.where(inside, count, last)
    return ops.where(inside, value << (count & last), 0)


def _range_of(name: str, a: Range, b: Range = (0, 0)) -> Range:
    size_a, size_b = max(map(abs, a)), max(map(abs, b))
    match name:
        case "add":
            return a[0] + b[0], a[1] + b[1]
        case "sub":
            return a[0] - b[1], a[1] - b[0]
        case "mul":
            products = [x * y for x in a for y in b]
            return min(products), max(products)
        case "neg" | "abs" | "floordiv":
            return -size_a, size_a
        case "mod":
            return -size_b, size_b
        case "shr":
            return min(a[0], 0), max(a[1], 0)
        case "min" | "max" | "select":
            return min(a[0], b[0]), max(a[1], b[1])
        case "and" | "or" | "xor" | "not":
            bound = 1 << max(int(x if x >= 0 else -x - 1).bit_length() for x in (*a, *b))
            return -bound, bound - 1
    assert name == "shl"
    return I64.limits
