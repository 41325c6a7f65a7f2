"""Contractions on a matrix unit: the third form that `products.py` describes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from attnc.backends.cpu.lower.evaluate import Context
from attnc.backends.cpu.lower.microkernel import MicroKernel
from attnc.backends.cpu.lower.permute import joined
from attnc.backends.cpu.lower.positions import At, Place, walk
from attnc.backends.cpu.lower.steps import Buffer, Nest
from attnc.ir import lane_ops, ops
from attnc.ir.dtypes import F32
from attnc.ir.lane_ops import ARENA, shuffle, splat
from attnc.ir.nodes import Axis, Value

_FIRST_A, _FIRST_B = 4, 6  # tile registers; the sums take those below
# The pieces of two factors, in an order that leaves one in its registers at each step.
_PAIRS = [(1, 1), (1, 0), (0, 0), (0, 1)]
_CHAINS = 4  # rows of sums that are finished together, so that their reductions overlap


class _UnitKernel(MicroKernel):
    def __init__(self, context: Context, nest: Nest) -> None:
        super().__init__(context, nest)
        product = self._product
        assert product.packing and product.rows and product.lane
        self._unit, self._over, pieces = product.packing
        # Where a factor may be rounded anyway, the product of two low pieces is too small to count.
        is_exact = all(x.dtype.is_storage_only for x in product.op.operands)
        self._terms = [(0, 0)] if pieces == 1 else _PAIRS[not is_exact :]
        self._rows, self._lane = product.rows, product.lane
        factors = sorted(product.op.operands, key=lambda x: product.lane in x.axes)
        self._a, self._b = (nest.sources[x] for x in factors)

    def _offset(self, buffer: Buffer, start: Value, step: int, term: Value, piece: int) -> Value:
        """Of the word that lies `step` positions past `start`, within one block."""
        free = self._rows if buffer is self._a else self._lane
        first = self._context.offset(buffer, {free: At(start), self._over: At(term)}, piece)
        return first + step * self._stride(buffer, free)

    def _stride(self, buffer: Buffer, axis: Axis) -> int:
        return self._context.slots[buffer].strides_bytes[axis]


class VectorKernel(_UnitKernel):
    """The sums stay in vector registers, m rows by n lanes to each."""

    def _outer(self, rows: Sequence[Place]) -> Sequence[Value]:
        unit, lanes = self._unit, self._product.block_lanes
        downs, acrosses = range(0, len(rows), unit.m), range(0, lanes, unit.n)

        def words(buffer: Buffer, axis: Axis, step: int, at: At, piece: int, count: int) -> Value:
            offset = self._offset(buffer, rows[0][axis].index, step, at.index, piece)
            return splat(lane_ops.read(ARENA, offset, unit.word, count), unit.n)

        def add(at: At, sums: Sequence[Value]) -> Sequence[Value]:
            for i, j in self._terms:
                b = [words(self._b, self._lane, step, at, j, unit.n) for step in acrosses]
                a = (words(self._a, self._rows, step, at, i, unit.m) for step in downs)
                pairs = zip(sums, ((x, y) for x in a for y in b), strict=True)
                sums = [lane_ops.multiply(unit, total, *pair) for total, pair in pairs]
            return sums

        zeros = [splat(self._zero, unit.m * unit.n)] * (len(downs) * len(acrosses))
        start, stop = self._context.span(self._over, rows[0])
        sums = walk(start, ops.round_up(stop, unit.k), unit.k, zeros, add)
        bands = [joined(sums[i : i + len(acrosses)]) for i in range(0, len(sums), len(acrosses))]
        picks = [
            [(lane // unit.n * unit.m + row) * unit.n + lane % unit.n for lane in range(lanes)]
            for row in range(unit.m)
        ]
        return [shuffle(band, band, each) for band in bands for each in picks][: len(rows)]


class TileKernel(_UnitKernel):
    """The sums are made in tile registers, and come to the vectors through a small buffer.

    Each block is finished while the unit works on the next.
    """

    def _strip(self, place: Place) -> None:
        product, reductions = self._product, self._nest.sinks[1:]
        (start, extent), height = self._rows_needed(place), product.block_rows

        def step(first: Value, totals: Sequence[Value]) -> Sequence[Value]:
            here = {**place, self._rows: At(first, height)}
            ops.when(first < extent, functools.partial(self._multiply, here))
            stop = ops.where(first > start, ops.minimum(first, extent), first - height)
            finish = functools.partial(self._finish, place, first - height)
            totals = walk(first - height, stop, _CHAINS, totals, finish, peel=True)
            ops.when(first < extent, self._land)
            return totals

        empty = [splat(sink.identity(), product.block_lanes) for sink in reductions] * _CHAINS
        totals = ops.loop(start, extent + height, height, empty, step)
        for number, sink in enumerate(reductions):
            total = functools.reduce(sink.combine, totals[number :: len(reductions)])
            self._evaluator().emit(sink, place, total)

    def _corners(self) -> list[tuple[int, int]]:
        """Of each tile of sums, counted in tiles."""
        product, unit = self._product, self._unit
        downs, acrosses = product.block_rows // unit.m, product.block_lanes // unit.n
        return list(itertools.product(range(downs), range(acrosses)))

    def _multiply(self, place: Place) -> None:
        unit, corners = self._unit, self._corners()
        for tile in self._reused:
            self._fetch_for_block(tile, place)
        for number in range(len(corners)):
            lane_ops.clear_tile(number)

        def add(term: Value) -> None:
            held: dict[int, int] = {}  # the piece in each register

            def load(tile: int, buffer: Buffer, axis: Axis, step: int, piece: int) -> int:
                if held.get(tile) != piece:
                    offset = self._offset(buffer, place[axis].index, step, term, piece)
                    down = buffer.order[0]
                    stride = self._stride(buffer, down) * (unit.group if down is self._over else 1)
                    lane_ops.load_tile(tile, offset, ops.const(stride))
                    held[tile] = piece
                return tile

            for i, j in self._terms:
                for number, (down, across) in enumerate(corners):
                    a = load(_FIRST_A + down, self._a, self._rows, down * unit.m, i)
                    b = load(_FIRST_B + across, self._b, self._lane, across * unit.n, j)
                    lane_ops.multiply_tiles(unit, number, a, b)

        ops.repeat(*self._context.span(self._over, place), unit.k, add)

    def _landing(self, row: Value, lane: int) -> Value:
        buffer = self._nest.landing
        assert buffer is not None
        place = dict(zip(buffer.order, (At(row), At(ops.const(lane))), strict=True))
        return self._context.offset(buffer, place)

    def _land(self) -> None:
        stride = self._landing(ops.const(1), 0) - self._landing(ops.const(0), 0)
        for number, (down, across) in enumerate(self._corners()):
            offset = self._landing(ops.const(down * self._unit.m), across * self._unit.n)
            lane_ops.store_tile(number, offset, stride)

    def _finish(self, place: Place, first: Value, at: At, totals: Sequence[Value]) -> list[Value]:
        reductions, totals = self._nest.sinks[1:], list(totals)
        for chain, row in enumerate(at.rows()):
            offset = self._landing(row.index - first, 0)
            sums = lane_ops.read(ARENA, offset, F32, self._product.block_lanes)
            (value,) = self._write([{**place, self._rows: row}], [sums])
            for number, sink in enumerate(reductions, chain * len(reductions)):
                totals[number] = self._fold(sink, [row], [value], totals[number])
        return totals


def unit_kernel(context: Context, nest: Nest) -> MicroKernel:
    return (TileKernel if nest.landing else VectorKernel)(context, nest)
