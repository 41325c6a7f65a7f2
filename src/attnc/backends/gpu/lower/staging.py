"""Bring a product's operand from a tensor into a sheet, in two steps that may lie far apart.

`begin` starts wide loads, into registers or, where the target can, straight into the sheet.
`finish` completes them, converting and transposing on the way. Positions that do not exist become
zeros. Strides arrive at run time, so a loop that moves single elements stands by for any tile
that turns out not to be aligned.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from attnc.backends import convert
from attnc.backends.access import contiguous_axis, indices_of
from attnc.backends.gpu.lower import tensors
from attnc.backends.gpu.lower.elements import Elements, Place, Position
from attnc.backends.gpu.lower.layout import ByThread, Grid, Side
from attnc.backends.gpu.lower.sheets import Pattern, Shelves
from attnc.backends.gpu.lower.strided import Strided, is_strided
from attnc.ir import gpu_ops, ops
from attnc.ir.counts import log2
from attnc.ir.dtypes import BOOL, F32, I32, DType
from attnc.ir.lane_ops import quotient
from attnc.ir.nodes import Axis, Op, Value

_SINGLES_AT_ONCE = 4
_LINE_BYTES = 128  # of a cache
_PHASE_BITS = 3  # shared memory serves eight wide accesses at once
_SECTOR_BITS = 2  # four threads side by side use all that memory delivers at once


def plain_load(tile: Value) -> Op | None:
    """The load that `tile` is, give or take the cast to its product's type."""
    for kind in ("keep", "cast"):
        tile = tile.operands[0] if tile.kind == kind else tile
    is_narrow_float = tile.dtype.is_float and tile.dtype.size_bytes <= F32.size_bytes
    return tile.op if tile.kind == "load" and is_narrow_float else None


def axis_in_memory(tile: Value) -> Axis | None:
    """The axis along which a loaded tile's elements are likeliest to be neighbours."""
    load = plain_load(tile)
    unit_dim = load.attrs["tensor"].unit_dim if load else None
    if load is None or unit_dim is None:
        return None
    return next(iter(indices_of(load)[unit_dim].axes), None)


class _Shape(NamedTuple):
    """How threads share the copying: each takes a block of `block` vectors in each round."""

    along: ByThread
    across: ByThread
    block: int
    rounds: tuple[tuple[int, int], ...]  # where each starts, along and across


def _dealt_anew(order: Side) -> Iterator[Side]:
    """Each way in which the threads of a phase of short accesses can lie among the first rows."""
    inside = [bit for bit in order if bit <= _PHASE_BITS]
    for steps in itertools.combinations(range(min(len(order), _PHASE_BITS + 1)), len(inside)):
        near, far = iter(inside), iter(order[len(inside) :])
        yield tuple(next(near if step in steps else far) for step in range(len(order)))


class Stage:
    def __init__(
        self,
        grid: Grid,
        shelves: Shelves,
        tile: Value,
        dtype: DType,
        rooms: dict[Axis, int],
        read: Pattern,
        may_write_early: bool = True,
    ) -> None:
        """`rooms` names the sheet's rows, then its columns."""
        self._grid, self._tile, self._rooms = grid, tile, rooms
        self._load, self._dtype = plain_load(tile), dtype
        rows, columns = rooms
        self._along = self._axis_in_memory() or columns
        self._across = rows if self._along is columns else columns
        self._turns = self._along is rows
        self._source = self._load.results[0].dtype if self._load else F32
        self._raw = dtype if self._source is dtype else convert.in_memory(self._source)
        self._lanes = self._widest()
        shapes = list(self._shapes())
        writes = [
            Pattern(x.along, x.across, x.block)
            if self._turns
            else Pattern(x.across, x.along, self._lanes)
            for x in shapes
        ]
        may_swap = self._turns and grid.instruction is not None and not grid.target.gets_matrices
        self.sheet, chosen = shelves.sheet(tile.label, dtype, rooms, read, writes, may_swap)
        self._shape = shapes[chosen]
        self.is_wide = self._lanes > 1 and grid.target.unrolls
        is_direct = (
            bool(self._load) and self._source is dtype and not self._turns and may_write_early
        )
        self.is_async = grid.target.copies_async and self.is_wide and is_direct
        self._is_in_loop = False
        self._strided: Strided | None = None

    def _axis_in_memory(self) -> Axis | None:
        return axis_in_memory(self._tile)

    @property
    def _element_bytes(self) -> float:
        return self._source.size_bytes

    def _widest(self) -> int:
        if self._load is None or contiguous_axis(self._load) is not self._along:
            return 1
        size_bytes = max(self._source.size_bytes, self._dtype.size_bytes)
        whole = self._rooms[self._along] | self._along.size
        return min(
            gpu_ops.WIDEST_ACCESS_BYTES // size_bytes, self._grid.target.vector, whole & -whole
        )

    def _shapes(self) -> Iterator[_Shape]:
        """Those with the fewest loads. The first has the most neighbouring threads side by side."""
        bits, length, width = log2(self._grid.threads), *map(self._rooms.get, self._order)
        assert length and width

        def rounds(block: int, along: int) -> tuple[range, range]:
            return range(0, length, self._lanes << along), range(0, width, block << bits - along)

        line_bits = log2(int(_LINE_BYTES / (self._lanes * self._element_bytes)))

        def loads(choice: tuple[int, int]) -> tuple[int, int, int]:
            block, along = choice
            first, second = rounds(block, along)
            # A thread's loads from one row share an address, so rows go a line at a time.
            side_by_side = along if self._turns else -abs(along - line_bits)
            return len(first) * len(second) * block, -block, -side_by_side

        blocks = [x for x in (2, 4, 8) if self._turns and x <= self._lanes and width % x == 0]
        most = min(bits, log2(length // self._lanes))
        choices = itertools.product(blocks or [1], range(min(_SECTOR_BITS, most), most + 1))
        block, along = min(choices, key=loads)
        starts = tuple(itertools.product(*rounds(block, along)))
        lows = range(along, min(along, 1) - 1, -1)
        orders = [tuple(range(low, low + bits - along)) for low in lows]
        # Rows shorter than a phase share it. Padded neighbours would meet in a bank, so the
        # threads of a phase may take rows that lie further apart.
        near, far = orders[0][:_PHASE_BITS], orders[0][_PHASE_BITS:]
        orders += [near[turn:] + near[:turn] + far for turn in range(1, len(near))]
        if self._grid.target.lanes == 64:  # there, short accesses have phases of 16 lanes
            orders += [x for order in orders[: len(lows)] for x in _dealt_anew(order)]
        for across in dict.fromkeys(orders):
            side = tuple(bit for bit in range(bits) if bit not in across)
            yield _Shape(
                ByThread.along(side, self._lanes), ByThread.along(across, block), block, starts
            )

    @property
    def _order(self) -> tuple[Axis, Axis]:
        return self._along, self._across

    def _blocks(self) -> Iterator[list[Place]]:
        shape = self._shape
        along, across = Position.of(shape.along), Position.of(shape.across)
        for first, second in shape.rounds:
            yield [
                {self._along: along.moved(first), self._across: across.moved(second + row)}
                for row in range(shape.block)
            ]

    def _inside(self, place: Place) -> Value:
        first, second = (place[axis].below(room) for axis, room in self._rooms.items())
        return first & second

    def _is_aligned(self, here: Elements) -> Value:
        if self._load is None or not self.is_wide:
            return ops.const(False, BOOL)
        if self._strided:
            return self._strided.is_aligned
        return tensors.is_aligned(here, self._load, self._lanes)

    def nothing(self) -> list[Value]:
        """Values of the types that `begin` gives."""
        if self.is_async or not self.is_wide:
            return []
        zero = ops.const(0, F32).to(self._raw) if self._raw.is_float else ops.const(0, self._raw)
        return [gpu_ops.pack([zero] * self._lanes)] * (len(self._shape.rounds) * self._shape.block)

    def prepare(self, outside: Elements, loop: Op) -> None:
        """Before a loop that stages the tile on each trip, work out what all trips share."""
        self._is_in_loop = True
        if self._load and is_strided(self._load, loop, self._along):
            first = next(self._blocks())[0]
            self._strided = Strided(outside, self._load, loop, first, self._lanes)

    def begin(self, here: Elements) -> list[Value]:
        """Gives what `finish` takes."""
        load = self._load
        if load is None or not self.is_wide:
            return []

        def start(is_whole: bool) -> list[Value]:
            inner, places = here.inner(), [x for block in self._blocks() for x in block]
            pairs = zip(places, self._addresses(inner, load, places), strict=True)
            return [x for pair in pairs for x in self._start(inner, load, *pair, is_whole)]

        def unaligned() -> list[Value]:
            if self.is_async:
                self._singly(here)
            return self.nothing()

        def with_care() -> Sequence[Value]:
            return ops.branch(self._is_aligned(here), lambda: start(False), unaligned)

        if self._strided is None:
            return list(with_care())
        is_quick = self._is_aligned(here)
        for axis in self._order:
            extent = here.extent(axis)
            is_quick &= True if isinstance(extent, int) else extent.eq(axis.size)
        return list(ops.branch(is_quick, lambda: start(True), with_care))

    def finish(self, here: Elements, vectors: Sequence[Value]) -> None:
        if self.is_async:
            gpu_ops.wait(self.sheet.memory)
        elif not self._grid.target.unrolls:
            self._in_turns(here)
        else:
            ops.when(
                self._is_aligned(here), lambda: self._put(here, vectors), lambda: self._singly(here)
            )

    def _addresses(self, here: Elements, load: Op, places: Sequence[Place]) -> list[Value]:
        """All before the first access, so that any loads which they take overlap."""
        if self._strided:
            return list(self._strided.addresses(here, places))
        return [tensors.address(here, load, place) for place in places]

    def _start(
        self, here: Elements, load: Op, place: Place, address: Value, is_whole: bool
    ) -> list[Value]:
        """One wide load. If the tile `is_whole`, no position need be tested at run time."""
        tensor, exists = here.tensor(load), ops.const(True, BOOL)
        for axis in self._order:
            extent = here.extent(axis)
            is_known = is_whole and not isinstance(extent, int)
            exists &= place[axis].below(axis.size if is_known else extent)
        if not self.is_async:
            return [gpu_ops.get(tensor, address, self._raw, self._lanes, exists)]
        memory, offset, inside = self.sheet.memory, self.sheet.offset(place), self._inside(place)
        if inside.constant:
            size_bytes = self._lanes * self._dtype.size_bytes
            gpu_ops.copy(memory, offset, tensor, address, size_bytes, exists)
        else:  # a copy cannot be switched off, and this round overhangs the sheet
            vector = gpu_ops.get(tensor, address, self._raw, self._lanes, exists)
            gpu_ops.put(memory, offset, vector, inside)
        return []

    def _rows(self, here: Elements, vectors: Sequence[Value]) -> Iterator[list[Value]]:
        """The elements of each vector, as the sheet holds them."""
        for vector in vectors:
            yield [self._converted(gpu_ops.element(vector, lane)) for lane in range(self._lanes)]

    def _put(self, here: Elements, vectors: Sequence[Value]) -> None:
        rows = self._rows(here, vectors)
        for places in self._blocks():
            block = list(itertools.islice(rows, len(places)))
            first, inside = places[0], self._inside(places[0])
            for step, row in enumerate(zip(*block, strict=True) if self._turns else block):
                place = {**first, self._along: first[self._along].moved(step)}
                self.sheet.put(place, row, inside)

    def _converted(self, x: Value) -> Value:
        if self._source is self._dtype:
            return x
        return convert.convert(x, self._source, F32, self._grid.target).to(self._dtype)

    def _singly(self, outside: Elements) -> None:
        threads, (length, width) = self._grid.threads, map(self._rooms.__getitem__, self._order)
        count = length * width
        at_once = min(_SINGLES_AT_ONCE, -(-count // threads))
        thread = gpu_ops.thread()
        if self._is_in_loop:  # or compilers would prepare this before it, and hold it in registers
            thread = gpu_ops.exchange(thread, 1)

        def move(start: Value) -> None:
            here, moves = outside.inner(), []
            for turn in range(at_once):
                number = thread + (start.to(I32) + turn * threads)
                row = quotient(number, length)
                place = {
                    self._along: Position(number - row * length, length - 1),
                    self._across: Position(row, (count + at_once * threads) // length),
                }
                moves.append((self.sheet.offset(place), self._single(here, place), number < count))
            for move in moves:
                gpu_ops.put(self.sheet.memory, *move)

        ops.repeat(0, count, at_once * threads, move)

    def _in_turns(self, outside: Elements) -> None:
        """All of the work as one short loop, in which each thread puts one vector."""
        assert not self._turns
        load, lanes, threads = self._load, self._lanes, self._grid.threads
        length, width = map(self._rooms.__getitem__, self._order)
        per_row, count = length // lanes, length // lanes * width
        is_aligned = tensors.is_aligned(outside, load, lanes) if load and lanes > 1 else None

        def move(start: Value) -> None:
            here, number = outside.inner(), gpu_ops.thread() + start.to(I32)
            row = quotient(number, per_row)
            along = Position((number - row * per_row) * lanes, length - lanes)
            place = {self._along: along, self._across: Position(row, (count + threads) // per_row)}
            places = [place | {self._along: along.moved(lane)} for lane in range(lanes)]
            if load is None or is_aligned is None:
                row_of = [self._single(here, place)]
            else:
                (vector,) = ops.branch(
                    is_aligned,
                    lambda: [tensors.get(here.inner(), load, place, self._raw, lanes)],
                    lambda: [tensors.gather(here.inner(), load, places, self._raw)],
                )
                row_of = [self._converted(gpu_ops.element(vector, lane)) for lane in range(lanes)]
            inside = True if count % threads == 0 else number < count
            self.sheet.put(place, row_of, inside)

        ops.repeat(0, count, threads, move)

    def _single(self, here: Elements, place: Place) -> Value:
        if self._load and self._strided:
            address, exists = self._strided.address(here, place), here.exists(self._order, place)
            return self._converted(
                gpu_ops.get(here.tensor(self._load), address, self._raw, 1, exists)
            )
        if self._load and len(self._load.results[0].axes) == len(self._order):
            return self._converted(tensors.get(here, self._load, place, self._raw))
        x = ops.where(here.exists(self._order, place), here.at(self._tile, place), 0)
        return x.bits_as(self._dtype) if self._tile.dtype is self._dtype else x.to(self._dtype)
