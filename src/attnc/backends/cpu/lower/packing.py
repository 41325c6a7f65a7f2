"""Loop nests that lay operands out for a matrix unit, as `Packing` describes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from attnc.backends.convert import convert
from attnc.backends.cpu.lower.evaluate import Context, Evaluator, existing_lanes
from attnc.backends.cpu.lower.permute import joined, transpose
from attnc.backends.cpu.lower.positions import At, Place, visit, walk
from attnc.backends.cpu.lower.products import Packing
from attnc.backends.cpu.lower.steps import Buffer, Nest
from attnc.backends.elementary import coarsen, exp_by_scaling
from attnc.ir import lane_ops, ops
from attnc.ir.dtypes import BF16, F32, U16, U32, DType
from attnc.ir.lane_ops import ARENA, shuffle, splat
from attnc.ir.nodes import Value

# Of a number: too little to show in any sum, and enough to keep a piece from zero.
_TRACE = 2.0**-40
_LEAST_NORMAL = 2.0**-126


def emit_packing(context: Context, nest: Nest) -> None:
    """Besides its packed sinks, the nest may have plain ones, and reductions across its rows."""
    if nest.turned:
        _turn(context, nest)
        return
    assert nest.lane is not None
    lane, (across,) = nest.lane, (axis for axis in nest.axes if axis is not nest.lane)
    unit = nest.packings[0].unit
    height = unit.group if any(x.over is across for x in nest.packings) else 1
    reductions = [sink for sink in nest.sinks if sink.how]
    packed = [sink.into for sink in nest.sinks if sink.into and sink.into.packing]
    evaluator_type = _Rough if "avx512dq" in context.target.features else Evaluator
    stacked = [x for x in packed if x.packing and x.packing.over is across]

    def step(place: Place, at: At, totals: Sequence[Value]) -> Sequence[Value]:
        totals, rows = list(totals), {buffer: list[list[Value]]() for buffer in stacked}
        for row in at.rows():
            here, evaluator = {**place, across: row}, evaluator_type(context, nest.sources)
            exists = None if row.safe is None else row.safe.eq(row.index)
            # Everything is read before anything is written, since a result may replace its source.
            values = [splat(evaluator.at(sink.value, here), nest.width) for sink in nest.sinks]
            for sink, value in zip(nest.sinks, values, strict=True):
                if sink.how:
                    number = reductions.index(sink)
                    totals[number] = sink.combine(
                        totals[number], _or(exists, value, sink.identity())
                    )
                elif sink.into in rows:
                    rows[sink.into].append(_pieces(context, sink.into, _or(exists, value, 0)))
                elif sink.into in packed:
                    _write_along(context, sink.into, here, value)
                else:
                    evaluator.emit(sink, here, value)
        for buffer, each in rows.items():
            for piece, parts in enumerate(zip(*each, strict=True)):
                offset = context.offset(buffer, {**place, across: at}, piece)
                lane_ops.write(ARENA, offset, _stacked(parts, unit.word))
        return totals

    def pad(place: Place, index: Value) -> None:
        zeros = splat(ops.const(0, unit.word), nest.width)
        for buffer in stacked:
            for piece in range(_packing(buffer).pieces):
                offset = context.offset(buffer, {**place, across: At(index)}, piece)
                lane_ops.write(ARENA, offset, zeros)

    def strip(place: Place) -> None:
        start, extent = context.span(across, place)
        empty = [splat(sink.identity(), nest.width) for sink in reductions]
        totals = walk(start, extent, height, empty, functools.partial(step, place), peel=True)
        for sink, total in zip(reductions, totals, strict=True):
            Evaluator(context, nest.sources).emit(sink, place, total)
        if stacked and unit.k > height:
            ends = ops.round_up(extent, height), ops.round_up(extent, unit.k)
            ops.repeat(*ends, height, functools.partial(pad, place))

    visit([(lane, context.extent(lane), nest.width, False)], {}, strip)


class _Rough(Evaluator):
    """For weights that are about to lose most of their bits."""

    def _compute(self, tile: Value, place: Place) -> Value:
        if tile.kind != "exp_nonpositive" or (x := self.at(tile.operands[0], place)).lanes < 16:
            return super()._compute(tile, place)
        parts = (shuffle(x, x, range(first, first + 16)) for first in range(0, x.lanes, 16))
        return joined([exp_by_scaling(part) for part in parts])


def _packing(buffer: Buffer) -> Packing:
    assert buffer.packing is not None
    return buffer.packing


def _or(exists: Value | None, value: Value, otherwise: Value | int) -> Value:
    return value if exists is None else ops.where(exists, value, otherwise)


def _pieces(context: Context, buffer: Buffer, value: Value) -> list[Value]:
    """Each is the bits of a narrow float: alone, or in the upper half of a wider lane.

    Pieces keep the number's sign, and only those of a zero or after an infinity are zero. So the
    products of pieces make an infinity or a NaN just where the whole numbers would.
    """
    (unit, _, count), dtype = _packing(buffer), buffer.tile.dtype
    if dtype in unit.types:
        return [value]
    if BF16 not in unit.types:
        return [convert(value, dtype, unit.types[0], context.target)]
    whole = convert(value, dtype, F32, context.target)
    if count == 1:
        return [(whole if buffer.tile.kind == "coarsen" else coarsen(whole)).bits_as(U32)]
    high = whole.bits_as(U32) & 0xFFFF0000
    low = whole - high.bits_as(F32)
    if _is_weight(buffer.tile):  # it is never infinite, but may be too small to leave a trace
        return [high, ops.maximum(ops.minimum(whole, _LEAST_NORMAL), low).bits_as(U32)]
    low = ops.fma(whole, _TRACE, low)
    return [high, ops.where(low.eq(low), low, 0).bits_as(U32)]


def _is_weight(tile: Value) -> bool:
    if tile.kind == "select" and tile.operands[2].constant == 0:
        return _is_weight(tile.operands[1])
    return tile.kind == "exp_nonpositive"


def _stacked(parts: Sequence[Value], word: DType) -> Value:
    """Words, from a vector for each of their places. Those that are missing are zero."""

    def placed(number: int, part: Value) -> Value:
        if part.dtype is U16:
            return part.to(word) << 16 * number
        return (
            (part & 0xFFFF0000).to(word) << 16 * (number - 1) if number else (part >> 16).to(word)
        )

    return functools.reduce(operator.or_, (placed(*each) for each in enumerate(parts)))


def _write_along(context: Context, buffer: Buffer, place: Place, value: Value) -> None:
    """The lanes run along `over`, so neighbours already lie side by side."""
    at = place[buffer.lane]
    value = _or(None if at.count is None else existing_lanes(at), value, 0)
    for piece, bits in enumerate(_pieces(context, buffer, value)):
        narrow = bits if bits.dtype is U16 else (bits >> 16).to(U16)
        lane_ops.write(ARENA, context.offset(buffer, place, piece), narrow)


def _turn(context: Context, nest: Nest) -> None:
    """Transpose squares of words from one packed buffer into another."""
    (source,), (into,), side = nest.sources.values(), nest.writes, min(nest.width, nest.height)
    unit, over, pieces = _packing(into)
    apart = {axis: unit.group if axis is over else 1 for axis in nest.axes}

    def square(piece: Value, place: Place) -> None:
        def offset(buffer: Buffer, row: int) -> Value:
            axis = buffer.order[0]
            return (
                context.offset(buffer, place, piece)
                + row * apart[axis] * (context.slots[buffer].strides_bytes[axis])
            )

        rows = [lane_ops.read(ARENA, offset(source, row), unit.word, side) for row in range(side)]
        for row, words in enumerate(transpose(rows)):
            lane_ops.write(ARENA, offset(into, row), words)

    def one(piece: Value) -> None:
        ends = {axis: ops.round_up(context.extent(axis), side * apart[axis]) for axis in nest.axes}
        steps = [(axis, ends[axis], side * apart[axis], False) for axis in source.order]
        visit(steps, {}, functools.partial(square, piece))

    ops.repeat(0, pieces, 1, one)
