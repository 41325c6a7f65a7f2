"""Contractions as register blocks, in the two forms that `products.py` describes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from attnc.ir import ops
from attnc.ir.lane_ops import splat
from attnc.ir.nodes import Axis, Value
from attnc.lower.evaluate import Context, Evaluator, existing_lanes
from attnc.lower.permute import sum_each
from attnc.lower.positions import At, Place, visit, walk
from attnc.lower.steps import Nest
from attnc.targets.cpu import CACHE_LINE_BYTES

_UNROLL = 4
_RUN = 128  # a longer sum is made of runs of this length, which keeps its rounding error down


class MicroKernel:
    def __init__(self, context: Context, nest: Nest) -> None:
        assert nest.product is not None
        self._context = context
        self._nest = nest
        self._product = nest.product
        self._zero = ops.const(0, nest.product.op.results[0].dtype)

    def emit(self) -> None:
        product, extent = self._product, self._context.extent
        plain = [axis for axis in self._nest.axes if axis not in (product.lane, product.rows)]
        steps = [(axis, extent(axis), 1, False) for axis in plain]
        if product.lane:
            from_tensor = not product.dot and any(product.lane in x.axes for x in product.direct)
            steps.append((product.lane, extent(product.lane), product.block_lanes, from_tensor))
        if product.rows:
            steps.append((product.rows, extent(product.rows), product.block_rows, False))
        visit(steps, {}, self._block)

    def _block(self, place: Place) -> None:
        rows = _one_by_one(place, self._product.rows)
        sums = self._dot(rows) if self._product.dot else self._outer(rows)
        evaluator, (sink,) = Evaluator(self._context, self._nest.sources), self._nest.sinks
        for row, total in zip(rows, sums, strict=True):
            evaluator.assume(self._product.op.results[0], row, total)
            value = evaluator.at(sink.value, row)
            if sink.into:
                evaluator.emit(sink, row, value)
            else:
                self._context.scalars[sink.value] = value

    def _step(self, places: Sequence[Place]) -> Callable[[At, Sequence[Value]], Sequence[Value]]:
        """Add one term, or one vector of terms, to the sum of each place."""

        def add(at: At, sums: Sequence[Value]) -> Sequence[Value]:
            evaluator, updated = Evaluator(self._context, self._nest.sources), []
            for place, total in zip(places, sums, strict=True):
                here = {**place, self._product.over: at}
                a, b, *conditions = (evaluator.at(x, here) for x in self._product.op.operands)
                grown = ops.fma(a, b, total)
                if at.count is not None:
                    conditions.append(existing_lanes(at))
                for condition in conditions:
                    grown = ops.where(condition, grown, total)
                updated.append(grown)
            return updated

        return add

    def _outer(self, rows: Sequence[Place]) -> Sequence[Value]:
        product = self._product
        zeros = [splat(self._zero, product.block_lanes)] * len(rows)
        extent = self._context.extent(product.over)
        unroll = _UNROLL if len(product.op.operands) == 2 else 1  # leaving terms out is rare

        def run(start: Value, stop: Value) -> Sequence[Value]:
            return walk(start, stop, 1, zeros, self._step(rows), unroll=unroll)

        def add_run(start: Value, sums: Sequence[Value]) -> Sequence[Value]:
            parts = run(start, ops.minimum(start + _RUN, extent))
            return [total + part for total, part in zip(sums, parts, strict=True)]

        if product.over.size <= 2 * _RUN or product.over.extent is not None:
            return run(ops.const(0), extent)
        return ops.loop(0, extent, _RUN, zeros, add_run)

    def _dot(self, rows: Sequence[Place]) -> Sequence[Value]:
        product, lanes = self._product, self._product.vector_lanes
        places = []
        for row in rows:
            columns = _one_by_one(row, product.lane)
            places += columns + columns[-1:] * (product.block_lanes - len(columns))
        # One trip covers a cache line of the narrowest operand, so each line is prefetched once.
        narrowest = min(x.dtype.size_bytes for x in _sources_of(product.op.operands[:2]))
        unroll = min(_UNROLL, max(1, CACHE_LINE_BYTES // (lanes * narrowest)))
        zeros = [splat(self._zero, lanes)] * len(places)
        start, stop = ops.const(0), self._context.extent(product.over)
        sums = walk(start, stop, lanes, zeros, self._step(places), unroll=unroll, peel=True)
        return sum_each(sums, product.block_lanes)


def _one_by_one(place: Place, axis: Axis | None) -> list[Place]:
    return [{**place, axis: at} for at in place[axis].rows()] if axis else [place]


def _sources_of(operands: Sequence[Value]) -> list[Value]:
    return [x.operands[0] if x.kind == "cast" else x for x in operands]
