"""A placed kernel: loop nests over buffers, inside the control flow of the tile program."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from attnc.backends.cpu.lower.products import Packing, Product
from attnc.ir import ops
from attnc.ir.builder import current
from attnc.ir.nodes import Axes, Axis, Op, Tensor, Value


@dataclass(frozen=True, eq=False)
class Buffer:
    """Room for one tile."""

    tile: Value
    lane: Axis  # the contiguous axis
    packing: Packing | None = None

    @property
    def order(self) -> Axes:
        return (*(axis for axis in self.tile.axes if axis is not self.lane), self.lane)


@dataclass(frozen=True, eq=False)
class Sink:
    """One thing that a nest produces.

    `value` goes to the buffer `into`. If `op` is a reduce, it is reduced on the way, and a
    scalar result needs no buffer. If `op` is a store, it goes to that store's tensor.
    """

    value: Value
    into: Buffer | None
    op: Op | None = None

    @property
    def how(self) -> str | None:
        """The kind of reduction, if there is one."""
        return self.op.attrs.get("how") if self.op else None

    def identity(self) -> Value:
        assert self.how is not None
        return ops.const(ops.identity(self.how, self.value.dtype), self.value.dtype)

    def combine(self, total: Value, value: Value) -> Value:
        assert self.how is not None
        return current().apply(self.how, value, total)


# A tensor and indices into it. Where several of those are stored tiles, a nest may have the sum
# of their byte offsets as one more source, and so not multiply them out in its inner loop.
Access: TypeAlias = tuple[Tensor, tuple[Value, ...]]


@dataclass(eq=False)
class Nest:
    """Loops over `axes`, taking `width` positions of `lane` at a time."""

    axes: Axes
    lane: Axis | None
    width: int
    sinks: list[Sink]
    sources: dict[Value, Buffer]  # the tiles that it reads back instead of computing
    reduced: Axis | None = None
    turned: Axis | None = None  # results are transposed, to be written along this axis
    height: int = 1  # the positions of `turned` that it takes at a time
    product: Product | None = None  # computed first, in register blocks
    # Sources that are read only at the position being written, so a result may overwrite them.
    pointwise: set[Buffer] = field(default_factory=set)
    offsets: dict[Access, Value] = field(default_factory=dict)
    landing: Buffer | None = None  # where a block of sums goes on its way from tiles to vectors

    @property
    def writes(self) -> set[Buffer]:
        return set(filter(None, [self.landing, *(sink.into for sink in self.sinks)]))

    @property
    def packings(self) -> list[Packing]:
        return [x.into.packing for x in self.sinks if x.into and x.into.packing]

    @property
    def copied(self) -> Buffer | None:
        """The source, if this nest does nothing but copy it."""
        sink, *others = self.sinks
        does_more = others or sink.op or self.turned or self.packings
        return None if does_more else self.sources.get(sink.value)


@dataclass(frozen=True, eq=False)
class Control:
    """A `for` or an `if`, with the steps of each of its blocks."""

    op: Op
    blocks: Sequence[Sequence[Step]]


Step: TypeAlias = Nest | Control | Op  # a bare operation works on scalars


def nests_in(steps: Sequence[Step]) -> Iterator[Nest]:
    for step in steps:
        if isinstance(step, Nest):
            yield step
        elif isinstance(step, Control):
            for block in step.blocks:
                yield from nests_in(block)
