"""The elements of tiles, as one thread computes them.

An element is computed when it is first asked for, at whatever position the asker names. So a tile
of indices or of loaded values has no layout of its own: staging reads it in one, and the products'
results meet it in another. Only results of products, reductions and control flow are tied to
their home, the layout of their axes.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from attnc.ir import gpu_ops, ops
from attnc.ir.dtypes import BOOL, I32, INDEX, DType
from attnc.ir.nodes import Axes, Axis, Op, Tensor, Value
from attnc.lower.access import contiguous_axis, indices_of
from attnc.lower.gpu import numbers
from attnc.lower.gpu.layout import ByThread, Layout


class Position(NamedTuple):
    """`base + offset` along an axis. Only the base differs between threads."""

    base: Value
    greatest_base: int
    offset: int = 0

    @classmethod
    def of(cls, base: ByThread, offset: int = 0) -> Position:
        return cls(base.value(), base.greatest, offset)

    def moved(self, steps: int) -> Position:
        return Position(self.base, self.greatest_base, self.offset + steps)

    def below(self, limit: Value | int) -> Value:
        if isinstance(limit, int) and not self.offset < limit <= self.offset + self.greatest_base:
            return ops.const(self.offset < limit, BOOL)
        return self.base < limit - self.offset


Place: TypeAlias = Mapping[Axis, Position]


class Elements:
    """What is known in one block of lane IR. An inner block gets its own from `inner`."""

    def __init__(self, layout: Layout, tensors: Mapping[str, Tensor]) -> None:
        self.layout, self.target = layout, layout.grid.target
        self._tensors = tensors
        self._known: dict[tuple[Any, ...], Value] = {}
        self._owed: dict[Value, Callable[[], Sequence[Value]]] = {}
        self._filled: dict[tuple[Value, Axis], float] = {}
        self._homes: dict[Axis, list[Position]] = {}

    def inner(self, layout: Layout | None = None) -> Elements:
        inner = copy.copy(self)
        inner.layout = layout or self.layout
        inner._known, inner._owed = dict(self._known), dict(self._owed)
        inner._filled, inner._homes = dict(self._filled), dict(self._homes)
        return inner

    def home(self, axis: Axis) -> list[Position]:
        """The positions in this thread's registers."""
        if axis not in self._homes:
            spread = self.layout.spread(axis)
            first = Position.of(spread.base)
            self._homes[axis] = [first.moved(spread.offset(r)) for r in range(spread.registers)]
        return self._homes[axis]

    def places(self, axes: Axes) -> list[Place]:
        """This thread's places in a tile. The major axis is the slowest."""
        order = sorted(axes, key=lambda axis: axis not in self.layout.major)
        sides = [axis in self.layout.major for axis in order]
        assert len(sides) < 2 or sides == [True, False], f"{axes} do not lie across each other"
        return [
            dict(zip(order, at, strict=True)) for at in itertools.product(*map(self.home, order))
        ]

    def all_of(self, tile: Value) -> list[Value]:
        return [self.at(tile, place) for place in self.places(tile.axes)]

    def define(self, tile: Value, values: Iterable[Value]) -> None:
        """Takes from `values` as many as `all_of` will give."""
        for place, value in zip(self.places(tile.axes), values, strict=False):
            self._known[_key(tile, place)] = value

    def owe(self, tile: Value, values: Callable[[], Sequence[Value]]) -> None:
        """Define a tile when it is first needed."""
        self._owed[tile] = values

    def at(self, tile: Value, place: Place) -> Value:
        key = _key(tile, place)
        if key not in self._known:
            if tile in self._owed:
                self.define(tile, self._owed.pop(tile)())
            else:
                self._known[key] = self._compute(tile, place)
        return self._known[key]

    def scalar(self, value: Value) -> Value:
        return self.at(value, {})

    def extent(self, axis: Axis) -> Value | int:
        if axis.extent is None:
            return axis.size
        known = axis.extent.constant
        return self.scalar(axis.extent).to(I32) if known is None else int(known)

    def exists(self, axes: Iterable[Axis], place: Place) -> Value:
        exists = ops.const(True, BOOL)
        for axis in axes:
            exists &= place[axis].below(self.extent(axis))
        return exists

    def fill(self, tile: Value, axis: Axis, number: float) -> None:
        """Set the positions past the extent of `axis`. Nothing else may rely on what they held."""
        if self._filled.get((tile, axis)) == number:
            return
        self._filled[tile, axis] = number
        values, places, extent = self.all_of(tile), self.places(tile.axes), self.extent(axis)

        def masked() -> list[Value]:
            pairs = zip(places, values, strict=True)
            return [ops.where(place[axis].below(extent), x, number) for place, x in pairs]

        if isinstance(extent, int):
            self.define(tile, masked())
        else:  # only an edge tile pays
            is_short = extent < self.layout.spread(axis).room
            self.define(tile, ops.branch(is_short, masked, lambda: values))

    def _compute(self, tile: Value, place: Place) -> Value:
        op = tile.op
        assert op is not None and not op.blocks, f"{tile.label} is needed away from its home"
        match op.name:
            case "const":
                return ops.const(tile.constant, numbers.in_registers(tile.dtype, self.target))
            case "param":
                return numbers.parameter(op.attrs["name"], tile.dtype, self.target)
            case "present":
                return ops.present(self.tensor(op))
            case "stride":
                return ops.stride(self.tensor(op), op.attrs["dim"])
            case "iota":
                position = place[tile.axes[0]]
                return position.base.to(tile.dtype) + position.offset
            case "load":
                return numbers.loaded(self._load(op, place), tile.dtype, self.target)
        return numbers.apply(op, [self.at(x, place) for x in op.operands], self.target)

    def tensor(self, op: Op) -> Tensor:
        return self._tensors[op.attrs["tensor"].name]

    def address(self, access: Op, place: Place) -> Value:
        """In bytes. What all threads share is summed apart, since a GPU does that only once."""
        tensor = access.attrs["tensor"]
        common, own = ops.const(0), ops.const(0)
        for dim, index in enumerate(indices_of(access)):
            stride = ops.const(tensor.dtype.size_bytes)
            stride = stride if dim == tensor.unit_dim else ops.stride(self.tensor(access), dim)
            for term in _terms(index):
                if term.kind == "iota":
                    common += stride * place[term.axes[0]].offset
                    own += stride * place[term.axes[0]].base.to(INDEX)
                elif term.axes:
                    own += stride * self.at(term, place)
                else:
                    common += stride * self.scalar(term)
        return common + own

    def is_aligned(self, access: Op, lanes: int) -> Value:
        """Whether the contiguous axis can be moved `lanes` elements at a time."""
        tensor, axis = access.attrs["tensor"], contiguous_axis(access)
        assert axis is not None
        size_bytes, memory = tensor.dtype.size_bytes, self.tensor(access)
        bits = gpu_ops.address(memory)
        for dim, index in enumerate(indices_of(access)):
            if dim != tensor.unit_dim:
                bits |= ops.stride(memory, dim)
                continue
            for term in _terms(index):
                bits |= 0 if term.axes else self.scalar(term) * size_bytes
        in_step = (ops.const(self.extent(axis), I32) & lanes - 1).eq(0)
        is_aligned: Value = in_step & (bits.to(I32) & lanes * size_bytes - 1).eq(0)
        return is_aligned

    def get(self, load: Op, place: Place, dtype: DType, lanes: int = 1) -> Value:
        where = self.exists(load.results[0].axes, place)
        return gpu_ops.get(self.tensor(load), self.address(load, place), dtype, lanes, where)

    def gather(self, load: Op, places: Sequence[Place], dtype: DType) -> Value:
        return gpu_ops.pack([self.get(load, place, dtype) for place in places])

    def _run(self, access: Op, axes: Axes) -> int:
        """How many neighbouring registers of a matrix may be neighbours in memory."""
        axis, size_bytes = contiguous_axis(access), access.attrs["tensor"].dtype.size_bytes
        if axis is None or len(axes) < 2 or size_bytes > 4:
            return 1
        return min(self.layout.spread(axis).run, gpu_ops.WIDEST_ACCESS_BYTES // size_bytes)

    def _load(self, load: Op, place: Place) -> Value:
        (tile,) = load.results
        stored, run = numbers.in_memory(tile.dtype, self.target), self._run(load, tile.axes)
        if run == 1 or any(place[axis] not in self.home(axis) for axis in tile.axes):
            return self.get(load, place, stored)
        if (load, *_key(tile, place)) not in self._known:
            places, is_aligned = self.places(tile.axes), self.is_aligned(load, run)

            def vectors_at(outer: Elements, some: list[Place], _: object) -> Sequence[Value]:
                runs = [some[first : first + run] for first in range(0, len(some), run)]

                def whole() -> list[Value]:
                    here = outer.inner()
                    return [here.get(load, each[0], stored, run) for each in runs]

                def singly() -> list[Value]:
                    here = outer.inner()
                    return [here.gather(load, each, stored) for each in runs]

                return ops.branch(is_aligned, whole, singly)

            nothing = [gpu_ops.pack([ops.const(0, stored)] * run)] * (len(places) // run)
            vectors = self._by_rows(tile.axes, nothing, vectors_at)
            for number, at in enumerate(places):
                self._known[load, *_key(tile, at)] = vectors[number // run]
        axis = contiguous_axis(load)
        assert axis is not None
        return gpu_ops.element(self._known[load, *_key(tile, place)], place[axis].offset % run)

    def store(self, store: Op) -> None:
        tile, grid = store.operands[0], self.layout.grid
        values = [numbers.to_store(x, tile.dtype, self.target) for x in self.all_of(tile)]
        run = self._run(store, tile.axes)
        # Threads along a side that the tile lacks hold copies, and the first of them stores.
        held = [bit for axis in tile.axes for bit in self.layout.spread(axis).side]
        spare = tuple(bit for bit in grid.major + grid.minor if bit not in held)
        is_first = ByThread.along(tuple(sorted(spare))).value().eq(0)

        is_wide = self.is_aligned(store, run) if run > 1 else ops.const(False, BOOL)

        def put_at(outer: Elements, places: list[Place], own: Sequence[Value]) -> Sequence[Value]:
            def put(lanes: int) -> None:
                here = outer.inner()
                for first in range(0, len(places), lanes):
                    place, vector = places[first], gpu_ops.pack(own[first : first + lanes])
                    where = is_first & here.exists(tile.axes, place)
                    gpu_ops.put(self.tensor(store), here.address(store, place), vector, where)

            ops.when(is_wide, lambda: put(run), lambda: put(1))
            return own

        self._by_rows(tile.axes, values, put_at)

    def _by_rows(
        self,
        axes: Axes,
        values: Sequence[Value],
        visit: Callable[[Elements, list[Place], Sequence[Value]], Sequence[Value]],
    ) -> Sequence[Value]:
        """`visit` this thread's places and their `values`, and give what it makes of those.

        Where code must be short, that is a loop over rows. Registers cannot be indexed, so each
        trip takes the first row's values, and its own join the end of the queue.
        """
        places = self.places(axes)
        if self.target.unrolls or len(axes) < 2:
            return visit(self, places, values)
        major = next(axis for axis in axes if axis in self.layout.major)
        spread, home = self.layout.spread(major), self.home(major)
        assert spread.run == 1
        width = len(values) // len(home)

        def trip(offset: Value, queue: Sequence[Value]) -> Sequence[Value]:
            row = Position(home[0].base + offset.to(I32), spread.room - 1)
            some: list[Place] = [{**x, major: row} for x in places[: len(places) // len(home)]]
            return [*queue[width:], *visit(self.inner(), some, queue[:width])]

        return ops.loop(0, spread.room, spread.offset(1), values, trip)


def _key(tile: Value, place: Place) -> tuple[Any, ...]:
    return (tile, *[place[axis] for axis in tile.axes])


def _terms(index: Value) -> list[Value]:
    if index.kind == "add" and index.axes and not (index.op and index.op.attrs):
        return [term for operand in index.operands for term in _terms(operand)]
    return [index]
