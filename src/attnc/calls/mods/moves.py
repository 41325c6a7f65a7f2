"""What only moves the elements of rows: indexing, reshaping, cutting and joining.

A result is a view wherever its library gives one, so a change in place reaches both.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from attnc.calls.mods import elementwise as e
from attnc.calls.mods.promotion import Type
from attnc.calls.mods.stand_ins import Operand, StandIn, trace_of
from attnc.calls.mods.tables import Table, check_row, listed, operand, spelled_out
from attnc.calls.mods.traced import Untraceable
from attnc.ir.dtypes import BOOL, I64

_NUMPY_NAMES = {"dim": "axis", "dims": "axis", "shifts": "shift"}


def rearranged(function: Callable[..., Any]) -> Callable[..., StandIn]:
    """A function of NumPy's that only moves elements."""

    def apply(x: Any, *args: Any, **named: Any) -> StandIn:
        (value,) = e.operands(x)
        terms = function(value.array, *args, **{_NUMPY_NAMES.get(k, k): named[k] for k in named})
        check_row(terms.shape)
        return value.like(terms)

    return apply


def by_library(in_torch: Callable[..., Any], in_numpy: Callable[..., Any]) -> Callable[..., Any]:
    """A method that the two libraries mean differently."""
    return lambda x, *args, **named: (in_torch if trace_of(x).dialect.is_torch else in_numpy)(
        x, *args, **named
    )


def _sizes(given: Sequence[Any]) -> tuple[int, ...]:
    """torch takes them one by one, or as a sequence."""
    return tuple(given[0] if len(given) == 1 and isinstance(given[0], Sequence) else given)


@rearranged
def squeeze(terms: Any, axis: int | None = None) -> Any:
    is_idle = axis is not None and (not terms.shape or terms.shape[axis] != 1)
    return terms if is_idle else terms.squeeze(axis)


@rearranged
def flatten(terms: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    shape = terms.shape or (1,)
    return terms.reshape(*shape[:start_dim], -1, *shape[end_dim:][1:])


@rearranged
def unflatten(terms: Any, axis: int, sizes: Sequence[int]) -> Any:
    return terms.reshape(*terms.shape[:axis], *sizes, *terms.shape[axis:][1:])


@rearranged
def expand(terms: Any, *sizes: Any) -> Any:
    wanted = _sizes(sizes)
    kept = [terms.shape[at - len(wanted)] if n == -1 else n for at, n in enumerate(wanted)]
    return np.broadcast_to(terms, kept).copy()


@rearranged
def narrow(terms: Any, axis: int, start: int, length: int) -> Any:
    return np.moveaxis(np.moveaxis(terms, axis, 0)[start:][:length], 0, axis)


@rearranged
def select(terms: Any, axis: int, index: int) -> Any:
    return np.moveaxis(terms, axis, 0)[index, ...]


permute = rearranged(
    lambda terms, *order, axes=None: terms.transpose(axes or _sizes(order) or None)
)
swap = rearranged(lambda terms, dim0, dim1: terms.swapaxes(dim0, dim1))
tile = rearranged(lambda terms, *counts: np.tile(terms, _sizes(counts)))
repeat = rearranged(np.repeat)


def unbind(x: Any, dim: int = 0) -> tuple[StandIn, ...]:
    return tuple(rearranged(np.moveaxis)(x, dim, 0))


def numpy_split(x: Any, cuts: Any, axis: int = 0) -> list[StandIn]:
    (value,) = e.operands(x)
    return [value.like(terms) for terms in np.split(value.array, cuts, axis)]


def split(x: Any, sizes: Any, dim: int = 0) -> tuple[StandIn, ...]:
    cuts = range(sizes, x.shape[dim], sizes) if type(sizes) is int else np.cumsum(sizes)[:-1]
    return tuple(numpy_split(x, list(cuts), dim))


def chunk(x: Any, chunks: int, dim: int = 0) -> tuple[StandIn, ...]:
    return split(x, -(-x.shape[dim] // chunks), dim)


def joined(join: Callable[..., Any]) -> Callable[..., StandIn]:
    def apply(tensors: Sequence[Any], dim: int = 0, axis: int | None = None) -> StandIn:
        trace = trace_of(tensors)
        values = [listed(trace, x) for x in tensors]
        type, trace.has_rows = e.common(values), True
        terms = [e.converted(x, type.dtype).array for x in values]
        return values[0].like(join(terms, dim if axis is None else axis), Type(type.dtype))

    return apply


stack, concatenate = joined(np.stack), joined(np.concatenate)
hstack = joined(lambda terms, _: np.hstack(terms))


def _is_condition(key: Any) -> bool:
    return isinstance(key, Operand) and e.operands(key)[0].typed.dtype is BOOL


def part(x: StandIn, key: Any) -> StandIn:
    """`x[key]`. A traced index wraps and is clamped, as in a table."""
    if _is_condition(key) and not key.shape:  # it is right where the same condition assigns it
        x.trace.aliases.has_selected = True
        return e.clone(x)
    indices = spelled_out(key, len(x.shape))
    traced = [at for at, index in enumerate(indices) if isinstance(index, Operand)]
    if not traced:
        view = x.like(x.array[(*indices, ...)])
        is_element = not view.shape and ... not in (key if type(key) is tuple else [key])
        return e.clone(view) if is_element and not x.trace.dialect.is_torch else view
    at, index = traced[-1], operand(x.trace, indices[traced[-1]])
    if not index.typed.dtype.is_integer or (index.shape and len(traced) > 1):
        raise Untraceable("a row's index must be a single integer; use `where` to choose")
    size = x.shape[len([y for y in indices[:at] if y is not None])]
    if index.shape:
        axis = len([y for y in indices[:at] if y is None or type(y) is slice])
        return stack([part(x, (*indices[:at], y, *indices[at + 1 :])) for y in index], axis)
    index = e.converted(index, I64)
    index = e.where(e.lt(index, 0), e.add(index, size), index)

    def among(start: int, stop: int) -> StandIn:
        if stop - start == 1:
            return e.clone(part(x, (*indices[:at], start, *indices[at + 1 :])))
        middle = (start + stop) // 2
        is_low = e.lt(index, e.constant(x.trace, middle))
        return e.where(is_low, among(start, middle), among(middle, stop))

    return among(0, size)


def set_part(target: Operand, key: Any, value: Any) -> None:
    x = target.written()
    if _is_condition(key):
        x.trace.aliases.has_selected = False
        e.assign(x, e.masked_fill(x, key, value))
    elif any(isinstance(index, Operand) for index in spelled_out(key, len(x.shape))):
        raise Untraceable("it assigns to a traced index; use `where`")
    else:
        x.write(e.converted(operand(x.trace, value), x.typed.dtype).terms, key)


def indexable(array: Any) -> Any:
    return array if isinstance(array, Operand) else Table(array)


def take(array: Any, indices: Any, axis: int | None = None, mode: str = "raise") -> Any:
    if axis is None and array.ndim != 1:
        array = array.array if isinstance(array, Table) and array.is_whole else array
        array = array.reshape(-1)
    table = indexable(array)
    if mode != "raise":
        size = table.shape[axis or 0]
        indices = e.maximum(indices, 0) if mode == "clip" else indices % size
    return table[(*[slice(None)] * range(table.ndim)[axis or 0], indices)]


def index_select(array: Any, dim: int, index: Any) -> StandIn:
    picks = [take(array, at, dim) for at in flatten(index)]
    return stack(picks, dim) if index.shape else e.clone(picks[0])


def gather(array: Any, dim: int, index: Any) -> StandIn:
    table, index = indexable(array), operand(trace_of(array, index), index)
    places = index if index.shape else index[None]
    if places.ndim != table.ndim:
        raise Untraceable(f"it gathers from {table.ndim} dimensions with an index of {index.ndim}")
    dim = range(table.ndim)[dim]
    picks = [table[(*at[:dim], places[at], *at[dim + 1 :])] for at in np.ndindex(places.shape)]
    return rearranged(np.reshape)(stack(picks), index.shape)


def take_along(array: Any, indices: Any, dim: int = -1, axis: int | None = None) -> StandIn:
    dim, shape = dim if axis is None else axis, list(array.shape)
    shape[dim] = 1
    return gather(array, dim, expand(indices, np.broadcast_shapes(shape, indices.shape)))
