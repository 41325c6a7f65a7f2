"""An operand's way from one team to the other: slots that are filled and emptied in turn."""

from __future__ import annotations

from typing import NamedTuple

from attnc.backends.access import contiguous_axis, indices_of
from attnc.backends.gpu.lower.sheets import Shelves
from attnc.ir import ops
from attnc.ir.dtypes import I32, U64
from attnc.ir.nodes import Axis, Box, Op, Shared, Value
from attnc.ir.team_ops import (
    PANEL_COLUMNS,
    PANEL_ROW_BYTES,
    SIGNAL_BYTES,
    STEP_DEPTH,
    Panels,
    Signal,
    open_signal,
)

PIECE = 8  # elements of one copy
_MOST_BOX_DIMS, _MOST_BOX_ROWS = 5, 256


def can_be_fetched(tile: Value) -> bool:
    """Whether it is a matrix that is loaded as it is, in rows of whole pieces."""
    if tile.op is None or tile.kind != "load" or len(tile.axes) != 2:
        return False
    columns = contiguous_axis(tile.op)
    return tile.dtype.size_bytes == 2 and columns is not None and columns.size % PIECE == 0


def sides(tile: Value) -> tuple[Axis, Axis]:
    """Its rows and its columns, as it lies in its tensor."""
    columns = contiguous_axis(tile.op) if tile.op else None
    assert columns is not None
    return next(x for x in tile.axes if x is not columns), columns


def signals(shelves: Shelves, label: str, count: int) -> Shared:
    return shelves.buffer(label, U64, {"signal": count}, count * SIGNAL_BYTES)


class Stop(NamedTuple):
    number: Value
    full: Signal
    empty: Signal
    lap: Value  # modulo 2. It is the phase of `full` that is to end, and of `empty` that is open


class Slot(NamedTuple):
    panels: Panels
    full: Signal
    empty: Signal
    lap: Value


class Circuit:
    """Each team has a cursor, which counts the slots of two laps and then begins again."""

    def __init__(self, shelves: Shelves, label: str, slots: int) -> None:
        self._slots, self._signals = slots, signals(shelves, f"{label}_signals", 2 * slots)

    def open(self, readers: int, where: Value) -> None:
        for number in range(self._slots):
            stop = self.stop(ops.const(number, I32))
            open_signal(stop.full, 1, where)
            open_signal(stop.empty, readers, where)

    def stop(self, cursor: Value) -> Stop:
        if self._slots.bit_count() == 1:
            lap, number = cursor >> self._slots.bit_length() - 1, cursor & self._slots - 1
        else:
            lap = (cursor >= self._slots).to(I32)
            number = cursor - lap * self._slots
        full = number * SIGNAL_BYTES
        empty = full + self._slots * SIGNAL_BYTES
        return Stop(number, Signal(self._signals, full), Signal(self._signals, empty), lap)

    def after(self, cursor: Value) -> Value:
        last = 2 * self._slots - 1
        if self._slots.bit_count() == 1:
            return cursor + 1 & last
        return ops.where(cursor.eq(last), 0, cursor + 1)


class Ring(Circuit):
    """Its slots hold panels."""

    def __init__(self, shelves: Shelves, tile: Value, over: Axis, height: int, slots: int) -> None:
        assert tile.op is not None
        super().__init__(shelves, tile.label or "operand", slots)
        self.load, self.dtype, self.height = tile.op, tile.dtype, height
        self.rows, self.columns = _, columns = sides(tile)
        self.is_turned = over is self.rows
        self.strips = -(-columns.size // PANEL_COLUMNS)
        self.strip_bytes = height * PANEL_ROW_BYTES
        self.slot_bytes = self.strips * self.strip_bytes
        shape = {"slot": slots, self.rows.name: height, columns.name: self.strips * PANEL_COLUMNS}
        self.memory = shelves.buffer(tile.label, tile.dtype, shape, slots * self.slot_bytes)
        self.box = self._box(tile.op)
        self.is_looked_up = any(x.kind == "load" and x.axes for x in indices_of(tile.op))

    def _box(self, load: Op) -> Box | None:
        """If the tile is a block of its tensor."""
        tensor, indices = load.attrs["tensor"], indices_of(load)
        dims = [dim for dim, index in enumerate(indices) if self.rows in index.axes]
        is_too_large = tensor.rank > _MOST_BOX_DIMS or self.height > _MOST_BOX_ROWS
        if len(dims) != 1 or not _counts_up(indices[dims[0]]) or is_too_large:
            return None
        overhangs = not self.is_turned and self.columns.size % STEP_DEPTH
        if overhangs and indices[tensor.unit_dim].kind != "iota":
            return None  # a product would sum what lies beside the tile
        return Box(tensor.name, dims[0], tensor.unit_dim, self.height)

    def slot(self, cursor: Value) -> Slot:
        number, full, empty, lap = self.stop(cursor)
        return Slot(Panels(self.memory, number * self.slot_bytes, self.height), full, empty, lap)


def _counts_up(index: Value) -> bool:
    tiles = [x for x in index.operands if x.axes]
    if index.op and index.kind == "add" and not index.op.attrs and len(tiles) == 1:
        return _counts_up(tiles[0])
    return index.kind == "iota"
