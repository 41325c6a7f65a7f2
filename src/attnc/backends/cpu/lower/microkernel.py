"""Contractions as register blocks, in the first two forms that `products.py` describes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from attnc.backends.access import is_decoded, lookahead
from attnc.backends.cpu.lower.evaluate import Context, Evaluator, existing_lanes
from attnc.backends.cpu.lower.permute import sum_each
from attnc.backends.cpu.lower.positions import At, Place, visit, walk
from attnc.backends.cpu.lower.prefetch import Lookahead
from attnc.backends.cpu.lower.products import Product
from attnc.backends.cpu.lower.steps import Nest, Sink
from attnc.ir import ops
from attnc.ir.lane_ops import quotient, splat
from attnc.ir.nodes import Axis, Value

_RUN = 128  # a longer sum is made of runs of this length, which keeps its rounding error down
_LINES_PER_SHARE = 8


class MicroKernel:
    def __init__(self, context: Context, nest: Nest) -> None:
        assert nest.product is not None
        self._context = context
        self._nest = nest
        self._product = product = nest.product
        self._zero = ops.const(0, product.op.results[0].dtype)
        self._width = product.vector_lanes if product.dot else 1  # of one step along `over`
        is_rare = len(product.op.operands) > 2  # leaving terms out need not be quick
        # An operand that streams through in vectors is prefetched as fast as it is used up. One
        # that every block reads again is prefetched a part to each block.
        loads = {x: load for x in product.op.operands if not is_rare and (load := lookahead(x))}
        loads = {x: load for x, load in loads.items() if load not in context.prefetched}
        depth = product.op.results[0].depth  # a product in a deeper block may never run
        context.prefetched |= {load for load in loads.values() if load.results[0].depth == depth}
        streams = {x for x in loads if x in product.direct and product.lane in x.axes}
        ahead = [Lookahead(load, interleaves=True) for x, load in loads.items() if x in streams]
        self._streamed = {tile: tile.exists(self._evaluator()) for tile in ahead}
        self._reused = [
            Lookahead(load, interleaves=False) for x, load in loads.items() if x not in streams
        ]
        self._unroll = 1 if is_rare else _unroll(product, streams=bool(streams))
        # With a copy of the block for the edge, the others need not mind which rows exist.
        minds = len(nest.sinks) > 1 or any(product.rows in x.axes for x in product.direct)
        self._peels = minds and not (streams or is_rare)

    def emit(self) -> None:
        product, extent = self._product, self._context.extent
        plain = [axis for axis in self._nest.axes if axis not in (product.lane, product.rows)]
        steps = [(axis, extent(axis), 1, False) for axis in plain]
        if product.lane:
            from_tensor = not product.dot and any(product.lane in x.axes for x in product.direct)
            peels = from_tensor or any(map(is_decoded, product.direct))
            steps.append((product.lane, extent(product.lane), product.block_lanes, peels))
        visit(steps, {}, self._strip)

    def _strip(self, place: Place) -> None:
        """The blocks at these lanes. A nest's further sinks reduce the result over their rows."""
        product, reductions = self._product, self._nest.sinks[1:]
        if product.rows is None:
            self._block(place)
            return
        rows = product.rows

        def absorb(at: At, totals: Sequence[Value]) -> Sequence[Value]:
            values = self._block({**place, rows: at})
            pairs = zip(reductions, totals, strict=True)
            return [self._fold(sink, at.rows(), values, total) for sink, total in pairs]

        empty = [splat(sink.identity(), product.block_lanes) for sink in reductions]
        totals = walk(
            *self._rows_needed(place), product.block_rows, empty, absorb, peel=self._peels
        )
        for sink, total in zip(reductions, totals, strict=True):
            self._evaluator().emit(sink, place, total)

    def _rows_needed(self, place: Place) -> tuple[Value, Value]:
        """They begin with a whole block, so that the last ends within the buffers."""
        rows, height = self._product.rows, self._product.block_rows
        assert rows is not None
        start, stop = self._context.span(rows, place)
        return start if start.constant == 0 else quotient(start, height) * height, stop

    def _evaluator(self) -> Evaluator:
        return Evaluator(self._context, self._nest.sources, self._nest.offsets)

    def _number(self, place: Place, axis: Axis | None) -> Value:
        """Which step along `axis` this is."""
        return quotient(place[axis].index, place[axis].width) if axis else ops.const(0)

    def _block(self, place: Place) -> list[Value]:
        """Compute and write one block, and give its rows."""
        product = self._product
        for tile in self._reused:
            self._fetch_for_block(tile, place)
        rows = _one_by_one(place, product.rows)
        return self._write(rows, self._dot(rows) if product.dot else self._outer(rows))

    def _write(self, rows: Sequence[Place], sums: Sequence[Value]) -> list[Value]:
        """The first sink, from the sums."""
        evaluator, sink, values = self._evaluator(), self._nest.sinks[0], []
        for row, total in zip(rows, sums, strict=True):
            evaluator.assume(self._product.op.results[0], row, total)
            value = evaluator.at(sink.value, row)
            if sink.into:
                evaluator.emit(sink, row, value)
            else:
                self._context.scalars[sink.value] = value
            values.append(value)
        return values

    def _fetch_for_block(self, tile: Lookahead, place: Place) -> None:
        """The blocks that exist share out the upcoming tile, so the fewer, the more each takes."""
        product, context = self._product, self._context

        def count(axis: Axis | None, step: int) -> Value:
            return quotient(context.extent(axis) + (step - 1), step) if axis else ops.const(1)

        per_strip = count(product.rows, product.block_rows)
        blocks = ops.maximum(per_strip * count(product.lane, product.block_lanes), 1)
        share = _LINES_PER_SHARE * tile.line_elements
        shares = quotient(tile.wanted_elements(context) + (share - 1), share)
        each = quotient(shares + blocks - 1, blocks)
        block = self._number(place, product.lane) * per_strip + self._number(place, product.rows)

        def fetch(number: Value) -> None:
            tile.fetch_share(self._evaluator(), number, share, range(share))

        ops.repeat(block * each, ops.minimum(block * each + each, shares), 1, fetch)

    def _sums(self, places: Sequence[Place], start: Value, stop: Value) -> Sequence[Value]:
        """For each place, the sum of the terms from `start` up to `stop`."""
        product = self._product

        def add(at: At, sums: Sequence[Value]) -> Sequence[Value]:
            evaluator, updated = self._evaluator(), []
            if at.unrolled is not None:
                self._prefetch(places[0], at, at.unrolled)
            for place, total in zip(places, sums, strict=True):
                here = {**place, product.over: at}
                a, b = (evaluator.widened(x, here) for x in product.op.operands[:2])
                conditions = [evaluator.at(x, here) for x in product.op.operands[2:]]
                grown = ops.fma(a, b, total)
                if at.count is not None:
                    conditions.append(existing_lanes(at))
                for condition in conditions:
                    grown = ops.where(condition, grown, total)
                updated.append(grown)
            return updated

        zeros = [splat(self._zero, self._width if product.dot else product.block_lanes)]
        at_edge = self._peels and any(at.safe is not None for at in places[-1].values())
        unroll = 1 if at_edge else self._unroll
        steps = functools.partial(walk, unroll=unroll, peel=True)
        if not (lanes := self._panel_along_sum()):
            return steps(start, stop, self._width, zeros * len(places), add)

        def add_panel(first: Value, sums: Sequence[Value]) -> Sequence[Value]:
            end = ops.minimum(first + lanes, stop)
            return steps(first, end, 1, sums, lambda at, x: add(replace(at, anchor=first), x))

        return ops.loop(start, stop, lanes, zeros * len(places), add_panel)

    def _panel_along_sum(self) -> int:
        """A sum that crosses panels takes one at a time, so that its addresses advance evenly."""
        product, slots = self._product, self._context.slots
        along = (slots[x].panel for x in self._nest.sources.values() if x.lane is product.over)
        widths = [panel.lanes for panel in along if panel]
        starts_anywhere = product.over.reach or any(_RUN % width for width in widths)
        return 0 if product.dot or starts_anywhere else min(widths, default=0)

    def _prefetch(self, place: Place, at: At, past: int) -> None:
        """As many lines as this step uses up. It is `past` positions into a trip of the loop."""
        product, lanes = self._product, self._product.block_lanes

        def fetch(tile: Lookahead) -> None:
            evaluator = self._evaluator()
            if not product.dot:
                steps = self._number(place, product.lane) * product.over.size + (at.index - past)
                part = range(past * lanes, (past + 1) * lanes)
                tile.fetch_share(evaluator, steps // self._unroll, self._unroll * lanes, part)
            elif product.lane and past % tile.line_elements == 0:
                for row in range(lanes):
                    tile.fetch(evaluator, place[product.lane].index + row, at.index)

        for tile, exists in self._streamed.items():
            ops.when(exists, functools.partial(fetch, tile))

    def _outer(self, rows: Sequence[Place]) -> Sequence[Value]:
        over = self._product.over
        first, extent = self._context.span(over, rows[0])
        if over.size <= 2 * _RUN or over.extent is not None or over.reach:
            return self._sums(rows, first, extent)

        def add_run(start: Value, sums: Sequence[Value]) -> Sequence[Value]:
            parts = self._sums(rows, start, ops.minimum(start + _RUN, extent))
            return [total + part for total, part in zip(sums, parts, strict=True)]

        zeros = [splat(self._zero, self._product.block_lanes)] * len(rows)
        return ops.loop(0, extent, _RUN, zeros, add_run)

    def _dot(self, rows: Sequence[Place]) -> Sequence[Value]:
        product, places = self._product, []
        for row in rows:
            columns = _one_by_one(row, product.lane)
            places += columns + columns[-1:] * (product.block_lanes - len(columns))
        sums = self._sums(places, ops.const(0), self._context.extent(product.over))
        return sum_each(sums, product.block_lanes)

    @staticmethod
    def _fold(sink: Sink, rows: Sequence[At], values: Sequence[Value], total: Value) -> Value:
        """Reduce the rows that exist into `total`."""
        for row, value in zip(rows, values, strict=True):
            if row.safe is not None:
                value = ops.where(row.safe.eq(row.index), value, sink.identity())
            total = sink.combine(total, value)
        return total


def _unroll(product: Product, *, streams: bool) -> int:
    """A trip that streams should use up whole lines or rows, to keep its prefetches cheap."""
    if not streams:
        return 2
    if product.dot:  # only whole trips prefetch, so leave no steps over
        steps = max(1, product.over.size // product.vector_lanes)
        return next((n for n in range(10, 3, -1) if steps % n == 0), min(steps, 8))
    return 4 if product.block_lanes > 16 else 8


def _one_by_one(place: Place, axis: Axis | None) -> list[Place]:
    return [{**place, axis: at} for at in place[axis].rows()] if axis else [place]
