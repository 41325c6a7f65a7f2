"""One `contract`: how each operand reaches the threads that multiply it."""

from __future__ import annotations

from collections.abc import Collection

from attnc.backends.gpu.lower.decoding import DecodingStage, decoded_along
from attnc.backends.gpu.lower.elements import Elements
from attnc.backends.gpu.lower.layout import Layout
from attnc.backends.gpu.lower.multiply import Multiplication
from attnc.backends.gpu.lower.numbers import as_operand
from attnc.backends.gpu.lower.operands import FromRegisters, FromSheet, Reading, Source
from attnc.backends.gpu.lower.renaming import through_sheet
from attnc.backends.gpu.lower.sheets import Pattern, Shelves
from attnc.backends.gpu.lower.staging import Stage, axis_in_memory, plain_load
from attnc.ir import ops
from attnc.ir.dtypes import F16, F32
from attnc.ir.nodes import Op, Value


class Product:
    """An operand that is loaded goes through a sheet. One that is computed stays in its registers
    if a matrix instruction can take it from there, and otherwise goes through a sheet too.
    """

    def __init__(
        self,
        contract: Op,
        layout: Layout,
        shelves: Shelves,
        tied: Collection[Value],
        is_alone: bool,
    ) -> None:
        """If it `is_alone` in its loop, its sheets are never free to receive the next trip's."""
        self._grid, self._shelves = layout.grid, shelves
        self._dtype = min((x.dtype for x in contract.operands), key=lambda x: x.size_bytes)
        assert (self._dtype is F32) == (layout.grid.instruction is None), "only `mma` is narrow"
        (self.result,), over = contract.results, contract.attrs["over"]
        major, minor = sorted(self.result.axes, key=lambda axis: axis not in layout.major)
        self._resident, self._streamed = sorted(
            contract.operands, key=lambda x: major not in x.axes
        )
        # Only the operand with the major axis may be computed, unless the other has lost it.
        assert self._streamed not in tied or self._streamed.kind == "rename"
        self._multiplication = plan = Multiplication(layout, major, minor, over)
        self._readings = {self._resident: plan.resident, self._streamed: plan.streamed}
        self.stages = {
            tile: self._stage(tile, reading, is_alone)
            for tile, reading in self._readings.items()
            if tile not in tied
        }
        self._held: FromSheet | None = None

    def _stage(self, tile: Value, reading: Reading, is_alone: bool) -> Stage:
        grid, load = self._grid, plain_load(tile)
        reads_either_way = grid.instruction is None or grid.target.gets_matrices
        decoded = decoded_along(tile) if grid.target.unrolls else None
        columns = ((decoded or axis_in_memory(tile)) if reads_either_way else None) or reading.over
        is_half = load is not None and load.results[0].dtype is F16 and not grid.target.is_ieee
        dtype = F16 if is_half and grid.target.converts_f16 else self._dtype
        rooms, pattern = reading.rooms_of_sheet(columns), reading.pattern(grid, columns)
        kind = DecodingStage if decoded else Stage
        return kind(grid, self._shelves, tile, dtype, rooms, pattern, not is_alone)

    def hold(self, tile: Value) -> None:
        """Read a staged operand into registers now, for all the trips of a loop to come."""
        if tile is self._resident and self._grid.instruction:
            self._held = self._from_sheet(tile)
            self._held.read(self._multiplication.resident_offsets())

    def share(self, here: Elements) -> None:
        """Make a computed operand ready. Its positions past the extent must add nothing."""
        tile, reading, grid = self._resident, self._readings[self._resident], self._grid
        if self._streamed not in self.stages:
            moved = self._streamed, self._dtype, self._readings[self._streamed]
            self._renamed = through_sheet(here, self._shelves, *moved)
        if tile in self.stages:
            return
        here.fill(tile, reading.over, 0)
        values = [as_operand(x, tile.dtype, self._dtype, grid.target) for x in here.all_of(tile)]
        if grid.instruction and not grid.across_subgroups(grid.minor):
            self._computed: Source = FromRegisters(here, tile, reading, values)
            return
        down, across = here.layout.spread(reading.kept), here.layout.spread(reading.over)
        sheet, _ = self._shelves.sheet(
            tile.label,
            self._dtype,
            {reading.kept: down.room, reading.over: across.room},
            reading.pattern(grid, reading.over),
            [Pattern(down.base, across.base, across.run)],
        )
        places = here.places(tile.axes)
        for first in range(0, len(places), across.run):
            sheet.put(places[first], values[first : first + across.run])
        self._computed = FromSheet(grid, sheet, reading)

    def multiply(self, here: Elements, sums: list[Value] | None) -> list[Value]:
        """After `share`, and with every stage finished."""
        sums = sums or [ops.const(0, F32)] * len(here.places(self.result.axes))
        is_renamed, is_staged = self._streamed not in self.stages, self._resident in self.stages
        streamed = self._renamed if is_renamed else self._from_sheet(self._streamed)
        resident = (self._held or self._from_sheet(self._resident)) if is_staged else self._computed
        if self._grid.instruction:
            return self._multiplication.by_matrices(resident, streamed, sums)
        assert isinstance(resident, FromSheet)
        return self._multiplication.by_fmas(resident, streamed, sums)

    def _from_sheet(self, tile: Value) -> FromSheet:
        return FromSheet(self._grid, self.stages[tile].sheet, self._readings[tile])
