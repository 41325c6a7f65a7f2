"""Give every stored tile a buffer and a loop nest that fills it.

Afterwards every buffer exists, but none has an address and none is shared. Values cross the
edges of loops and branches by explicit copies; `plan` makes most of those vanish.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from attnc.backends.access import (
    contiguous_axis,
    indices_of,
    is_free,
    lookahead,
    source_load,
    stored_along,
    upcoming_of,
)
from attnc.backends.cpu.lower.fuse import fuse
from attnc.backends.cpu.lower.orient import Orientation
from attnc.backends.cpu.lower.products import Product
from attnc.backends.cpu.lower.steps import Access, Buffer, Control, Nest, Sink, Step, nests_in
from attnc.backends.targets.cpu import Cpu
from attnc.backends.targets.cpu_units import Unit
from attnc.ir import ops
from attnc.ir.builder import building
from attnc.ir.counts import log2
from attnc.ir.dtypes import F32, INDEX
from attnc.ir.nodes import Axis, Block, Op, Value, union

_WIDEST_TURN = 16  # a square of this side is transposed in registers
_WIDEST_NEST = 32


def place(body: Block, target: Cpu, unit: Unit | None) -> list[Step]:
    steps = _Placer(body, target, unit).block(body, ())
    read = {buffer for nest in nests_in(steps) for buffer in nest.sources.values()}
    for nest in nests_in(steps):  # a tile may have all its uses in the nest that computes it
        if nest.packings:
            nest.sinks = [x for x in nest.sinks if x.op or x.into in read]
    return steps


class _Placer:
    def __init__(self, body: Block, target: Cpu, unit: Unit | None) -> None:
        self._target = target
        self._fusion = fuse(body, target, unit)
        self._orientation = Orientation(body, self._fusion)
        self._buffers: dict[Value, Buffer] = {}
        self._packed: dict[Product, dict[Value, Buffer]] = defaultdict(dict)

    def block(self, block: Block, results: Sequence[Value]) -> list[Step]:
        steps: list[Step] = []
        for op in block.ops:
            self._operation(op, steps)
            for value in op.results:
                for product in self._fusion.packed_for.get(value, ()):
                    self._packed[product][value] = self._pack(value, product, steps)
        self._copy(block.yields, results, steps)
        return steps

    def _operation(self, op: Op, steps: list[Step]) -> None:
        result = op.results[0] if op.results else None
        if op.blocks:
            self._control(op, steps)
        elif result in self._fusion.products:
            self._product(result, self._fusion.products[result], steps)
        elif op.name == "reduce":
            sink = Sink(op.operands[0], self._allocate(op.results[0]), op)
            lane = self._orientation.reduced_along(op)
            self._nest(sink, self._fusion.reads(sink.value), lane, lane, steps)
        elif op.name == "store" and op.operands[0].axes:
            value, written_along = op.operands[0], contiguous_axis(op)
            lane = self._orientation.used_along(value, written_along)
            parts = [part for x in op.operands if x.axes for part in self._fusion.reads(x)]
            self._nest(Sink(value, None, op), parts, lane, written_along or lane, steps)
        elif result in self._fusion.stored:
            sink = Sink(result, self._allocate(result))
            lane = self._orientation.computed_along(result)
            kept = self._orientation.kept_along(result)
            self._nest(sink, self._fusion.parts(result), lane, kept, steps, computes=result)
        elif result is None or not result.axes:
            steps.append(op)

    def _allocate(self, value: Value) -> Buffer | None:
        if value.axes:
            self._buffers[value] = Buffer(value, self._orientation.kept_along(value))
        return self._buffers.get(value)

    def _control(self, op: Op, steps: list[Step]) -> None:
        for result in op.results:
            self._allocate(result)
        if op.name == "for":
            self._copy(op.operands[2:], op.results, steps)
            for argument, result in zip(op.blocks[0].arguments[1:], op.results, strict=True):
                if result.axes:
                    self._buffers[argument] = self._buffers[result]
        steps.append(Control(op, [self.block(block, op.results) for block in op.blocks]))

    def _copy(self, values: Sequence[Value], into: Sequence[Value], steps: list[Step]) -> None:
        for value, result in zip(values, into, strict=True):
            is_read = not (value.op and value.op.attrs.get("unread"))
            if is_read and (buffer := self._buffers.get(result)):
                lane = self._orientation.used_along(value, buffer.lane)
                parts = self._fusion.reads(value)
                self._nest(Sink(value, buffer), parts, lane, buffer.lane, steps)

    def _pack(self, value: Value, product: Product, steps: list[Step]) -> Buffer:
        """Words are made along the axis that `value` comes in, and then turned if need be."""
        lane, packing = self._orientation.used_along(value), product.packing
        assert packing is not None
        buffer = Buffer(value, lane, packing)
        self._nest(Sink(value, buffer), self._fusion.reads(value), lane, lane, steps)
        if (wanted := product.wanted_lane(value) or lane) is lane:
            return buffer
        turned = Buffer(value, wanted, packing)
        side = self._target.lanes(packing.unit.word)
        width, height = (
            side * (packing.unit.group if x is packing.over else 1) for x in (lane, wanted)
        )
        nest = Nest(value.axes, lane, width, [Sink(value, turned)], {value: buffer})
        nest.turned, nest.height = wanted, height
        steps.append(nest)
        return turned

    def _product(self, end: Value, product: Product, steps: list[Step]) -> None:
        loads = filter(None, map(lookahead, product.op.operands))
        used = [x for x in product.op.operands if not product.packing]
        used += [x for load in loads for x in upcoming_of(load) if x.axes]
        inputs = [part for x in used for part in self._fusion.reads(x)]
        factors = self._sources(inputs, None) | self._packed[product]
        epilogue = self._sources(self._fusion.parts(end), end)
        sink = Sink(end, self._allocate(end))
        nest = Nest(end.axes, product.lane, product.block_lanes, [sink], factors | epilogue)
        nest.product = product
        if product.packing and product.packing.unit.has_tiles:
            axes = Axis("row", product.block_rows), Axis("lane", product.block_lanes)
            nest.landing = Buffer(Value(end.dtype, axes, end.depth).named("sums"), axes[1])
        nest.pointwise = _pointwise(epilogue, end) - set(factors.values())
        for load in (source_load(x) for x in product.op.operands if x in product.direct):
            assert load is not None
            for indices in (indices_of(load), upcoming_of(load)):
                self._sum_offsets((load.attrs["tensor"], indices), nest, steps)
        steps.append(nest)

    def _sum_offsets(self, access: Access, nest: Nest, steps: list[Step]) -> None:
        tensor, indices = access
        stored = [(dim, index) for dim, index in enumerate(indices) if index in nest.sources]
        if len(stored) < 2 or len(union(index.axes for _, index in stored)) > 1:
            return
        with building():
            first, *others = (index * ops.stride(tensor, dim) for dim, index in stored)
            total = sum(others, first).named("offsets")
        (axis,) = total.axes
        buffer = Buffer(total, axis)
        self._nest(Sink(total, buffer), self._fusion.parts(total), axis, axis, steps)
        nest.sources[total], nest.offsets[access] = buffer, total

    def _sources(self, parts: Iterable[Value], computes: Value | None) -> dict[Value, Buffer]:
        stored = self._fusion.stored
        return {x: self._buffers[x] for x in parts if x in stored and x is not computes}

    def _nest(
        self,
        sink: Sink,
        tiles: Iterable[Value],
        lane: Axis,
        written_along: Axis,
        steps: list[Step],
        computes: Value | None = None,
    ) -> None:
        parts = list(tiles)
        sources = self._sources(parts, computes)
        for part in parts:
            if part not in sources and part.kind == "load" and lane in part.axes:
                sources |= self._turned_load(part, lane, steps)
        nest = Nest(sink.value.axes, lane, self._width(lane, sink.value, parts), [sink], sources)
        if written_along is not lane:
            lanes = self._target.lanes(max(F32, sink.value.dtype, key=lambda t: t.size_bytes))
            nest.turned, nest.width = written_along, min(lanes, _WIDEST_TURN)
            # Halves are turned in pairs, as whole words.
            nest.height = nest.width * (2 if sink.value.dtype.size_bytes == 2 and lanes > 1 else 1)
        else:
            nest.pointwise = _pointwise(sources, sink.value)
        for packing in nest.packings:  # a step makes whole vectors of words
            words = self._target.lanes(packing.unit.word)
            nest.width = max(
                nest.width, words * (packing.unit.group if lane is packing.over else 1)
            )
        if sink.op and sink.op.name == "reduce":
            nest.reduced = sink.op.attrs["over"]
        if not (steps and isinstance(steps[-1], Nest) and _merge(steps[-1], nest)):
            steps.append(nest)

    def _turned_load(self, load: Value, lane: Axis, steps: list[Step]) -> dict[Value, Buffer]:
        """Reading whole rows and transposing them is several times quicker than a gather."""
        assert load.op is not None
        along, _ = stored_along(load.op)
        if along is None or along is lane:
            return {}
        buffer = Buffer(load, lane)
        self._nest(Sink(load, buffer), self._fusion.parts(load), along, lane, steps, load)
        return {load: buffer}

    def _width(self, lane: Axis, value: Value, parts: list[Value]) -> int:
        types = [part.dtype for part in parts if part.dtype is not INDEX or not is_free(part)]
        widest = max(types or [INDEX], key=lambda dtype: dtype.size_bytes)
        panel = self._target.panel(value.dtype if value.dtype.is_float else widest)
        return min(panel, _WIDEST_NEST, 1 << log2(lane.size))


def _pointwise(sources: dict[Value, Buffer], value: Value) -> set[Buffer]:
    return {buffer for tile, buffer in sources.items() if tile.axes == value.axes}


def _merge(first: Nest, second: Nest) -> bool:
    """Let `first` do the work of `second` as well, if they run the same loops."""
    if first.product:
        return _merge_reduction(first, first.product, second)
    if any(nest.turned or nest.copied for nest in (first, second)):
        return False
    if (first.axes, first.lane) != (second.axes, second.lane):
        return False
    if first.reduced and second.reduced and first.reduced is not second.reduced:
        return False
    packs = first.packings or second.packings
    if packs and first.lane in (first.reduced, second.reduced):
        return False
    (sink,) = second.sinks
    stores = any(each.op and each.op.name == "store" for each in first.sinks)
    in_registers = {x.value for x in first.sinks if x.into and not (x.op or x.into.packing)}
    sources = {tile: buffer for tile, buffer in second.sources.items() if tile not in in_registers}
    # A scalar that `first` reduces to is not among the sources, so never merge after one.
    to_scalar = any(each.into is None for each in first.sinks)
    if stores or to_scalar or first.writes & {*sources.values(), sink.into}:
        return False
    first.sinks.append(sink)
    first.sources |= sources
    first.pointwise |= second.pointwise & set(sources.values())
    first.reduced = first.reduced or second.reduced
    first.width = max(first.width, second.width)
    return True


def _merge_reduction(nest: Nest, product: Product, second: Nest) -> bool:
    """A product's result can be reduced over the rows of its blocks while it is in registers."""
    (sink,) = second.sinks
    same_loops = {product.rows, product.lane} == set(nest.axes) and second.lane is product.lane
    is_ours = second.reduced is product.rows and sink.value is nest.sinks[0].value
    if merges := same_loops and is_ours and not product.dot:
        nest.sinks.append(sink)
    return merges
