"""A computed operand whose major axis is renamed: it crosses the grid through a sheet."""

from __future__ import annotations

from attnc.backends.gpu.lower.elements import Elements, Position
from attnc.backends.gpu.lower.layout import Spread
from attnc.backends.gpu.lower.numbers import as_operand
from attnc.backends.gpu.lower.operands import FromSheet, Reading
from attnc.backends.gpu.lower.sheets import Pattern, Shelves
from attnc.ir import ops
from attnc.ir.dtypes import DType
from attnc.ir.nodes import Value


def through_sheet(
    here: Elements, shelves: Shelves, renamed: Value, dtype: DType, reading: Reading
) -> FromSheet:
    """Its new axis is the one that the product sums over."""
    assert renamed.op is not None and renamed.op.attrs["new"] is reading.over
    (tile,), old, grid = renamed.operands, renamed.op.attrs["old"], here.layout.grid
    here.fill(tile, old, 0)
    across = here.layout.spread(reading.kept)
    # A product may run over more positions than the threads hold. Those get zeros too.
    down = Spread.of(max(here.layout.spread(old).room, reading.rooms[1]), grid.major, 1, 1)
    values = here.all_of(tile)
    values += [ops.const(0, values[0].dtype)] * (down.registers * across.registers - len(values))
    values = [as_operand(x, tile.dtype, dtype, grid.target) for x in values]

    if grid.instruction is None or grid.target.gets_matrices:  # it can be read either way
        columns, write = reading.kept, Pattern(down.base, across.base, across.run)
    else:
        columns, write = reading.over, Pattern(across.base, down.base, 1)
    rooms = reading.rooms_of_sheet(columns) | {reading.over: down.room}
    sheet, _ = shelves.sheet(renamed.label, dtype, rooms, reading.pattern(grid, columns), [write])
    for first in range(0, len(values), write.lanes):
        row, column = divmod(first, across.registers)
        place = {
            reading.over: Position.of(down.base, down.offset(row)),
            reading.kept: here.home(reading.kept)[column],
        }
        sheet.put(place, values[first : first + write.lanes])
    return FromSheet(grid, sheet, reading)
