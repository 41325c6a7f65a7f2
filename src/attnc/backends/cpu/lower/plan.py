"""Pack a kernel's buffers into one arena, by lifetime.

Two buffers clash if one is written while the other is still to be read. Buffers that a copy
joins, or where a nest can overwrite its own source, become one if they do not clash.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from attnc.backends.arena import pack
from attnc.backends.cpu.lower.products import Packing
from attnc.backends.cpu.lower.steps import Buffer, Control, Nest, Step, nests_in
from attnc.backends.targets.cpu import CACHE_LINE_BYTES
from attnc.ir.counts import round_up
from attnc.ir.nodes import Axis


class Panel(NamedTuple):
    lanes: int
    stride_bytes: int


class _Shape(NamedTuple):
    size_bytes: int
    strides_bytes: dict[Axis, int]
    panel: Panel | None = None


@dataclass(frozen=True, eq=False)
class Slot:
    """A stretch of the arena.

    A matrix may lie in panels: strips a few vectors wide, each contiguous, so that a register
    block reads and writes memory in order. Its strides then hold within one panel.
    """

    name: str
    buffer: Buffer  # one of those that live here; they all have its type and layout
    offset_bytes: int
    size_bytes: int
    strides_bytes: dict[Axis, int]
    panel: Panel | None


Plan: TypeAlias = dict[Buffer, Slot]


def plan(steps: Sequence[Step]) -> Plan:
    nests = list(nests_in(steps))
    liveness = _Liveness()
    liveness.before(steps, set())
    groups = _coalesce(nests, liveness)
    room = _room(nests)
    widest = _widest_steps(nests)
    shapes = {
        group: _shape(group[0], room, max(widest[buffer] for buffer in group))
        for group in dict.fromkeys(groups.values())
    }
    rivals = {
        group: {x for own in group for x in liveness.clashes[own] | liveness.touches[own]}
        for group in shapes
    }
    sizes_bytes = {group: shape.size_bytes for group, shape in shapes.items()}
    slots: Plan = {}
    for group, offset in pack(sizes_bytes, lambda a, b: not rivals[a].isdisjoint(b)).items():
        labels = dict.fromkeys(filter(None, (buffer.tile.label for buffer in group)))
        slot = Slot("/".join(labels) or "temporary", group[0], offset, *shapes[group])
        slots |= dict.fromkeys(group, slot)
    return slots


class _Liveness:
    def __init__(self) -> None:
        self.clashes: dict[Buffer, set[Buffer]] = defaultdict(set)
        # Pairs that may lie exactly on each other, but must not overlap in any other way.
        self.touches: dict[Buffer, set[Buffer]] = defaultdict(set)

    def before(self, steps: Sequence[Step], live: set[Buffer]) -> set[Buffer]:
        """The buffers that are live before `steps`, given those that are live after."""
        for step in reversed(steps):
            if isinstance(step, Nest):
                self._record(step, live)
                live = live - step.writes | set(step.sources.values())
            elif isinstance(step, Control) and step.op.name == "if":
                live = set().union(*(self.before(block, live) for block in step.blocks))
            elif isinstance(step, Control):
                live = live | self.before(step.blocks[0], live)
                self.before(step.blocks[0], live)  # what one trip reads must survive the one before
        return live

    def _record(self, nest: Nest, live: set[Buffer]) -> None:
        writes = nest.writes
        in_use = live | writes | set(nest.sources.values())
        for sink in nest.sinks:
            if sink.into is None:
                continue
            spare = nest.pointwise - live if sink.op is None and not sink.into.packing else set()
            spare = (spare | ({nest.copied} if nest.copied else set())) - writes
            for other in in_use - {sink.into}:
                table = self.touches if other in spare else self.clashes
                table[sink.into].add(other)
                table[other].add(sink.into)
        if nest.landing:
            for other in in_use - {nest.landing}:
                self.clashes[nest.landing].add(other)
                self.clashes[other].add(nest.landing)


def _coalesce(nests: list[Nest], liveness: _Liveness) -> dict[Buffer, tuple[Buffer, ...]]:
    groups: dict[Buffer, tuple[Buffer, ...]] = {
        buffer: (buffer,)
        for nest in nests
        for buffer in (*(sink.into for sink in nest.sinks), nest.landing)
        if buffer
    }
    copies = [(nest.copied, nest.sinks[0].into) for nest in nests if nest.copied]
    overwrites = [
        (source, sink.into)
        for nest in nests
        for source in nest.sources.values()
        for sink in nest.sinks
        if source in nest.pointwise
    ]
    for a, b in copies + overwrites:
        if b is None or groups[a] is groups[b]:
            continue
        alike = (a.tile.dtype, a.order, a.packing) == (b.tile.dtype, b.order, b.packing)
        if alike and all(liveness.clashes[x].isdisjoint(groups[b]) for x in groups[a]):
            joined = groups[a] + groups[b]
            groups |= dict.fromkeys(joined, joined)
    return groups


def _room(nests: list[Nest]) -> dict[Axis, int]:
    """Positions to allow for along each axis, so that no step at an edge needs a mask."""
    room: dict[Axis, int] = {}
    for nest in nests:
        steps = [(nest.lane, nest.width), (nest.turned, nest.height)]
        if product := nest.product:
            steps.append((product.rows, product.block_rows))
            steps.append((product.over, product.vector_lanes if product.dot else 1))
        steps += [(packing.over, packing.unit.k) for packing in nest.packings]
        for axis, step in steps:
            if axis is not None:
                room[axis] = max(room.get(axis, 0), round_up(axis.size, step))
    return room


def _widest_steps(nests: list[Nest]) -> dict[Buffer, int]:
    """The most lanes of each buffer that a nest takes at once."""
    widest: dict[Buffer, int] = defaultdict(int)
    for nest in nests:
        for buffer in (*nest.writes, *nest.sources.values()):
            dot_lanes = nest.product.vector_lanes if nest.product else 1
            lanes = nest.height if buffer.lane is nest.turned else nest.width
            widest[buffer] = max(widest[buffer], lanes, dot_lanes)
    return widest


def _packed_shape(buffer: Buffer, packing: Packing, room: dict[Axis, int], step: int) -> _Shape:
    """Along `over` a stride is a word's, shared out among its elements."""
    (other, lane), (unit, over, pieces) = buffer.order, packing
    element_bytes = unit.word.size_bytes // (unit.group if lane is over else 1)
    if lane is over:  # a tile register then loads one stretch
        width = max(step, unit.k) if unit.has_tiles else None
    else:
        width = step if lane.across_lanes else None
    row_bytes = element_bytes * (width or room[lane])
    if not width and row_bytes % (2 * CACHE_LINE_BYTES) == 0:
        row_bytes += CACHE_LINE_BYTES
    strides = {lane: element_bytes, other: row_bytes // (unit.group if other is over else 1)}
    size_bytes = round_up(strides[other] * room.get(other, other.size), CACHE_LINE_BYTES)
    if not width:
        return _Shape(size_bytes * pieces, strides)
    return _Shape(size_bytes * -(-room[lane] // width) * pieces, strides, Panel(width, size_bytes))


def _shape(buffer: Buffer, room: dict[Axis, int], step: int) -> _Shape:
    if buffer.packing:
        return _packed_shape(buffer, buffer.packing, room, step)
    strides: dict[Axis, int] = {}
    size_bytes = buffer.tile.dtype.size_bytes
    if buffer.lane.across_lanes and len(buffer.order) == 2:
        other, lane = buffer.order
        lanes = min(step, room.get(lane, lane.size))
        strides = {lane: size_bytes, other: size_bytes * lanes}
        panel_bytes = round_up(strides[other] * room.get(other, other.size), CACHE_LINE_BYTES)
        panel = Panel(step, panel_bytes)
        return _Shape(panel_bytes * -(-room.get(lane, lane.size) // step), strides, panel)
    for axis in reversed(buffer.order):
        if strides and axis.size > 8 and size_bytes % (2 * CACHE_LINE_BYTES) == 0:
            size_bytes += CACHE_LINE_BYTES  # an odd number of lines spreads a column over all sets
        strides[axis] = size_bytes
        size_bytes *= room.get(axis, axis.size)
    return _Shape(round_up(size_bytes, CACHE_LINE_BYTES), strides)
