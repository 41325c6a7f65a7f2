"""Fill one slot of a ring: by boxes where the tensor allows, and otherwise thread by thread."""

from __future__ import annotations

from attnc.backends.access import indices_of
from attnc.backends.gpu.lower import tensors
from attnc.backends.gpu.lower.elements import Elements, Place, Position
from attnc.backends.gpu.teams.rings import PIECE, Ring, Slot
from attnc.ir import gpu_ops, ops, team_ops
from attnc.ir.counts import round_up
from attnc.ir.dtypes import I32
from attnc.ir.nodes import Box, Value
from attnc.ir.team_ops import PANEL_COLUMNS, PANEL_ROW_BYTES, SQUAD_THREADS, STEP_DEPTH

_PIECES_IN_ROW = PANEL_COLUMNS // PIECE
_ROWS_AT_ONCE = SQUAD_THREADS // _PIECES_IN_ROW
_MOST_ROUNDS = 4  # written out, so that the loads of their rows' places overlap


def fill(here: Elements, ring: Ring, slot: Slot, leads: Value) -> None:
    """Only the subgroup that `leads` follows the signals. The others could lose count of laps."""
    team_ops.await_signal(slot.empty, slot.lap ^ 1, leads)
    if (box := ring.box) is None:
        _by_threads(here, ring, slot, leads)
        return
    origin = dict.fromkeys((ring.rows, ring.columns), Position(ops.const(0, I32), 0))
    corner = [here.at(index, origin).to(I32) for index in indices_of(ring.load)]
    rows = team_ops.box_rows(box)
    suits = (rows > 0) & (corner[box.column_dim] & PIECE - 1).eq(0)
    if ring.is_turned:  # the rows past the extent are summed too, so they must be zeros
        extent = ops.const(here.extent(ring.rows), I32)
        suits &= extent.eq(ring.height) | (corner[box.row_dim] + extent).eq(rows)
    elif ring.columns.extent is not None:  # and so are the columns
        extent = ops.const(here.extent(ring.columns), I32)
        suits &= extent.eq(round_up(ring.columns.size, STEP_DEPTH))
    ops.when(
        suits,
        lambda: _by_boxes(here, ring, box, slot, corner, leads),
        lambda: _by_threads(here, ring, slot, leads),
    )


def _by_boxes(
    here: Elements, ring: Ring, box: Box, slot: Slot, corner: list[Value], leads: Value
) -> None:
    tensor = here.tensor(ring.load)
    corner = [
        x if dim == box.column_dim else ops.where(ops.stride(tensor, dim).eq(0), 0, x)
        for dim, x in enumerate(corner)
    ]
    team_ops.signal(slot.full, leads, ring.slot_bytes)
    for strip in range(ring.strips):
        to = slot.panels._replace(offset=slot.panels.offset + strip * ring.strip_bytes)
        team_ops.copy_box(to, box, corner, slot.full, leads)
        corner[box.column_dim] += PANEL_COLUMNS


def _by_threads(here: Elements, ring: Ring, slot: Slot, leads: Value) -> None:
    """Where this is the rule, the team goes on while its copies travel, and the reader publishes
    them. Where it is the exception, the reader is spared that.
    """
    team_ops.team_barrier()
    # From a neighbour, or an assembler would work out addresses early, and run out of registers.
    thread = gpu_ops.exchange(gpu_ops.thread() & SQUAD_THREADS - 1, 1)
    ops.when(
        tensors.is_aligned(here, ring.load, PIECE),
        lambda: _copy(here, ring, slot, thread),
        lambda: _gather(here, ring, slot, thread),
    )
    if ring.box:
        gpu_ops.wait(ring.memory)
        team_ops.publish()
    else:
        team_ops.signal_copies(slot.full)
    team_ops.team_barrier()
    team_ops.signal(slot.full, leads)


def _piece(
    ring: Ring, slot: Slot, thread: Value, first_row: Value, strip: Value
) -> tuple[Place, Value]:
    """A thread's, in the tile and in shared memory."""
    row, piece = thread >> _PIECES_IN_ROW.bit_length() - 1, thread & _PIECES_IN_ROW - 1
    offset = row * PANEL_ROW_BYTES + (piece ^ row & 7) * gpu_ops.WIDEST_ACCESS_BYTES
    place = {
        ring.rows: Position(row + first_row, ring.height - 1),
        ring.columns: Position(piece * PIECE + strip * PANEL_COLUMNS, ring.strips * PANEL_COLUMNS),
    }
    start = slot.panels.offset + first_row * PANEL_ROW_BYTES + strip * ring.strip_bytes
    return place, offset + start


def _copy(outside: Elements, ring: Ring, slot: Slot, thread: Value) -> None:
    rounds = ring.height // _ROWS_AT_ONCE
    most = _MOST_ROUNDS if ring.is_looked_up else 1
    together = max(n for n in range(1, most + 1) if rounds % n == 0)

    def trip(start: Value) -> None:
        here, copies = outside.inner(), []
        for turn in range(together):
            first_row = start.to(I32) + turn * _ROWS_AT_ONCE
            place, offset = _piece(ring, slot, thread, first_row, ops.const(0, I32))
            address = tensors.address(here, ring.load, place)
            column = place[ring.columns]._replace(greatest_base=PANEL_COLUMNS - PIECE)
            for strip in range(ring.strips):
                moved = {**place, ring.columns: column.moved(strip * PANEL_COLUMNS)}
                to, source = offset + strip * ring.strip_bytes, address + strip * PANEL_ROW_BYTES
                copies.append((to, source, here.exists(moved, moved)))
        for to, source, exists in copies:
            size_bytes = gpu_ops.WIDEST_ACCESS_BYTES
            gpu_ops.copy(ring.memory, to, here.tensor(ring.load), source, size_bytes, exists)

    ops.repeat(0, ring.height, together * _ROWS_AT_ONCE, trip)


def _gather(outside: Elements, ring: Ring, slot: Slot, thread: Value) -> None:
    """For rows that do not start at multiples of 16 bytes."""

    def move(first_row: Value, strip: Value) -> None:
        place, offset = _piece(ring, slot, thread, first_row.to(I32), strip.to(I32))
        places = [{**place, ring.columns: place[ring.columns].moved(n)} for n in range(PIECE)]
        gpu_ops.put(
            ring.memory, offset, tensors.gather(outside.inner(), ring.load, places, ring.dtype)
        )

    ops.repeat(
        0,
        ring.height,
        _ROWS_AT_ONCE,
        lambda first_row: ops.repeat(0, ring.strips, 1, lambda strip: move(first_row, strip)),
    )
