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
from math import inf
from typing import Any, NamedTuple, TypeAlias

from attnc.backends.gpu.lower import numbers
from attnc.backends.gpu.lower.layout import ByThread, Layout
from attnc.ir import ops
from attnc.ir.dtypes import BOOL, I32
from attnc.ir.nodes import Axes, Axis, Op, Tensor, Value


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

    def __init__(
        self,
        layout: Layout,
        tensors: Mapping[str, Tensor],
        load: Callable[[Elements, Op, Place], Value],
    ) -> None:
        self.layout, self.target = layout, layout.grid.target
        self._tensors, self._load = tensors, load
        self._known: dict[tuple[Any, ...], Value] = {}
        self._owed: dict[Value, Callable[[], Sequence[Value]]] = {}
        self._filled: dict[tuple[Value, Axis], float] = {}
        self._homes: dict[Axis, list[Position]] = {}
        self.runs: dict[Op, Sequence[Value]] = {}  # the vectors that a load has brought home

    def inner(self, layout: Layout | None = None) -> Elements:
        inner = copy.copy(self)
        inner.layout = layout or self.layout
        inner._known, inner._owed = dict(self._known), dict(self._owed)
        inner._filled, inner._homes = dict(self._filled), dict(self._homes)
        inner.runs = dict(self.runs)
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

    def assume(self, load: Value, place: Place, stored: Value) -> None:
        """One element of a load, which has been fetched by other means."""
        self._known[_key(load, place)] = numbers.loaded(stored, load.dtype, self.target)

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
        if self._past(tile, axis) == number:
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

    def _past(self, tile: Value, axis: Axis) -> float | None:
        """What the positions past the extent hold, if that is known."""
        if (tile, axis) in self._filled or tile.op is None:
            return self._filled.get((tile, axis))
        if tile.op.attrs.get("keeps_hidden") or tile.kind == "exp2":
            is_hidden = self._past(tile.operands[0], axis) == -inf
            return None if not is_hidden else 0 if tile.kind == "exp2" else -inf
        return None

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
                return numbers.loaded(self._load(self, op, place), tile.dtype, self.target)
        return numbers.apply(op, [self.at(x, place) for x in op.operands], self.target)

    def tensor(self, op: Op) -> Tensor:
        return self._tensors[op.attrs["tensor"].name]


def _key(tile: Value, place: Place) -> tuple[Any, ...]:
    return (tile, *[place[axis] for axis in tile.axes])
