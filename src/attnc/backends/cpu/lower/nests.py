"""Loop nests without a contraction: elementwise, reducing and transposing."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from attnc.backends.convert import in_memory
from attnc.backends.cpu.lower.evaluate import Context, Evaluator, existing_lanes
from attnc.backends.cpu.lower.permute import fold_lanes, transpose
from attnc.backends.cpu.lower.positions import At, Place, visit, walk
from attnc.backends.cpu.lower.steps import Nest
from attnc.ir import ops
from attnc.ir.dtypes import U16, U32
from attnc.ir.lane_ops import regroup, splat
from attnc.ir.nodes import Axis, Value


def emit_nest(context: Context, nest: Nest) -> None:
    def step(axis: Axis) -> tuple[Axis, Value, int, bool]:
        width = nest.width if axis is nest.lane else nest.height if axis is nest.turned else 1
        return axis, context.extent(axis), width, False

    axes = [axis for axis in nest.axes if axis is not nest.reduced]
    axes.sort(key=lambda axis: (axis is nest.lane, axis is nest.turned))
    if nest.turned and nest.sinks[0].into is None:  # a tensor is written in the order of memory
        axes.sort(key=lambda axis: axis is nest.turned)
    body = _turn if nest.turned else _reduce if nest.reduced else _compute
    visit([step(axis) for axis in axes], {}, functools.partial(body, context, nest))


def _compute(context: Context, nest: Nest, place: Place) -> list[Value]:
    """Write the sinks that are not reduced, and give the values of those that are."""
    evaluator = Evaluator(context, nest.sources)
    # Everything is read before anything is written, since a result may replace its source.
    values = [(sink, evaluator.at(sink.value, place)) for sink in nest.sinks]
    for sink, value in values:
        if sink.how is None:
            evaluator.emit(sink, place, value)
    return [value for sink, value in values if sink.how]


def _reduce(context: Context, nest: Nest, place: Place) -> None:
    axis = nest.reduced
    assert axis is not None
    reductions = [sink for sink in nest.sinks if sink.how]

    def absorb(at: At, totals: Sequence[Value]) -> Sequence[Value]:
        values = _compute(context, nest, {**place, axis: at})
        grown = [
            sink.combine(*pair) for sink, *pair in zip(reductions, totals, values, strict=True)
        ]
        if at.count is None:
            return grown
        return [ops.where(existing_lanes(at), *pair) for pair in zip(grown, totals, strict=True)]

    empty = [splat(sink.identity(), nest.width) for sink in reductions]
    width = nest.width if axis is nest.lane else 1
    totals = walk(*context.span(axis, place), width, empty, absorb)
    for sink, total in zip(reductions, totals, strict=True):
        value = fold_lanes(total, sink.combine) if axis is nest.lane else total
        assert sink.op is not None
        if sink.into:
            Evaluator(context, nest.sources).emit(sink, place, value)
        else:
            context.scalars[sink.op.results[0]] = value


def _turn(context: Context, nest: Nest, place: Place) -> None:
    """Compute a square along one axis, transpose it in registers, write it along the other."""
    (sink,), lane, turned = nest.sinks, nest.lane, nest.turned
    assert lane is not None and turned is not None
    evaluator = Evaluator(context, nest.sources)
    rows = [evaluator.at(sink.value, {**place, turned: at}) for at in place[turned].rows()]
    rows = [splat(row.to(in_memory(row.dtype)), nest.width) for row in rows]
    rows += rows[-1:] * (nest.height - len(rows))
    if nest.height > nest.width:
        halves = [row.bits_as(U16).to(U32) for row in rows]
        words = [low | high << 16 for low, high in zip(halves[::2], halves[1::2], strict=True)]
        columns = [regroup(column, rows[0].dtype) for column in transpose(words)]
    else:
        columns = transpose(rows)
    for at, column in zip(place[lane].rows(), columns, strict=False):
        writer = Evaluator(context, nest.sources)
        write = functools.partial(writer.emit, sink, {**place, lane: at}, column)
        if sink.into or at.safe is None:
            write()
        else:
            ops.when(at.safe.eq(at.index), write)
