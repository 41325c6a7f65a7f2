"""What the indices of a load or a store say about the memory that it touches."""

from __future__ import annotations

from attnc.ir.dtypes import INDEX
from attnc.ir.nodes import Axis, Op, Value


def indices_of(access: Op) -> tuple[Value, ...]:
    rank = access.attrs["tensor"].rank
    return access.operands[:rank] if access.name == "load" else access.operands[1:]


def upcoming_of(load: Op) -> tuple[Value, ...]:
    return load.operands[load.attrs["tensor"].rank :]


def contiguous_axis(access: Op) -> Axis | None:
    """The axis along which neighbouring elements of the tile are neighbours in memory."""
    unit_dim = access.attrs["tensor"].unit_dim
    if unit_dim is None:
        return None
    indices = indices_of(access)
    index: Value = indices[unit_dim]
    while index.kind == "add" and sum(bool(term.axes) for term in index.operands) == 1:
        index = next(term for term in index.operands if term.axes)
    if index.kind != "iota" or sum(index.axes[0] in other.axes for other in indices) > 1:
        return None
    return index.axes[0]


def source_load(value: Value) -> Op | None:
    """The load that `value` is, give or take a change of type."""
    while value.kind == "cast":
        value = value.operands[0]
    return value.op if value.kind == "load" else None


def lookahead(value: Value) -> Op | None:
    """The load behind `value`, if it is of a matrix and names a later one to prefetch."""
    while value.kind in ("keep", "select"):  # a select puts something else in place of a few
        value = value.operands[-1]
    load = source_load(value)
    return (
        load
        if load and upcoming_of(load) and contiguous_axis(load) and len(value.axes) == 2
        else None
    )


def is_free(value: Value) -> bool:
    """Whether computing an element afresh is as quick as reading it back from a buffer."""
    if not value.axes or value.kind == "iota":
        return True
    affine = value.dtype is INDEX and value.kind in ("add", "sub", "mul")
    return (affine or value.kind == "broadcast") and all(map(is_free, value.operands))
