"""The shared memory of one workgroup of teams, with a stamp of each cell's write and its reads."""

from __future__ import annotations

import numpy as np

from attnc.ir.dtypes import Array
from attnc.ir.nodes import Kernel, Shared
from attnc.ir.team_ops import PANEL_ALIGNMENT_BYTES
from attnc.runtime.emulator.arena import Arena
from attnc.runtime.emulator.lanes import WORDS, Access, Violation, first
from attnc.runtime.emulator.teams.clocks import (
    COPIES,
    LANES,
    PRODUCTS,
    PUBLISHED,
    SEEN,
    THREADS,
    Clocks,
    Stamp,
)
from attnc.runtime.emulator.teams.panels import PIECE_BYTES

_NOBODY = -1  # in place of a thread: a box, or several threads
_SIGNAL = -1  # in place of a buffer's number


class TeamMemory(Arena):
    def __init__(self, kernel: Kernel, clocks: Clocks) -> None:
        super().__init__(kernel, 1)
        self._clocks, cells = clocks, self._holders.size
        self._agents, self._times, self._writers = np.zeros((3, cells), np.int32)
        # For each subgroup: when it last read a cell, and which thread did.
        self._read_times, self._readers = np.zeros((2, clocks.subgroups, cells), np.int32)
        self._was_read = np.zeros(cells, np.bool_)
        self._products = np.zeros((self._arena_bytes // PIECE_BYTES, clocks.subgroups), np.int32)

    def _state(self, holder: int) -> str:
        return "where a signal lies" if holder == _SIGNAL else super()._state(holder)

    def _cell_numbers(self, words: Array, access: Access) -> Array:
        count = access.size_bytes // self._cell_bytes
        return np.asarray(words[:, None] * count + np.arange(count))

    def address_of_signal(self, buffer: Shared, access: Access) -> int:
        return int(self._words(buffer, access)[0]) * access.size_bytes

    def reserve(self, address: int, size_bytes: int) -> None:
        last = (address + size_bytes - 1) // self._cell_bytes
        self._holders[address // self._cell_bytes : last + 1] = _SIGNAL

    def check_panels(self, buffer: Shared, offset: int) -> None:
        if (self._offsets.get(buffer, 0) + offset) % PANEL_ALIGNMENT_BYTES:
            raise Violation(f"the panels at byte {offset} of {buffer} are misaligned")

    def _unseen(self, access: Access, cells: Array, *, alone: bool) -> Array:
        """The writes that a thread does not know of. If `alone`, it knows its own."""
        threads, agents, times = access.threads[:, None], self._agents[cells], self._times[cells]
        unseen = times > self._clocks.known[threads // LANES, SEEN, agents]
        if alone and unseen.any():
            is_own = self._writers[cells] == threads
            unseen &= ~is_own | (times > self._clocks.own[threads // LANES, agents])
        return np.asarray(unseen)

    def _refuse_unseen(self, access: Access, cells: Array, unseen: Array, verb: str) -> None:
        if unseen.any():
            place = first(unseen)
            writer, kind = self._writers[cells[place]], self._agents[cells[place]]
            if writer == _NOBODY:
                text = "while a box is in flight: its signal has not been awaited"
            elif self._clocks.kind(kind) == COPIES:
                text = f"while thread {writer}'s copy is in flight, with no wait or signal"
            else:
                text = f"where thread {writer} wrote, with no barrier or signal between: a race"
            raise access.violation(place[0], f"{verb} {text}")

    def read(self, buffer: Shared, access: Access, *, together: bool = False) -> Array:
        words, subgroups = self._held(buffer, access), access.threads // LANES
        cells, threads = self._cell_numbers(words, access), access.threads[:, None]
        unseen = self._unseen(access, cells, alone=not together)
        self._refuse_unseen(access, cells, unseen, f"reads {buffer}")

        at, seen = (subgroups[:, None], cells), self._clocks.known[subgroups, SEEN, subgroups]
        several = (self._read_times[at] > seen[:, None]) & (self._readers[at] != threads)
        self._readers[at] = threads
        rows, columns = np.nonzero(several | together | (self._readers[at] != threads))
        self._readers[subgroups[rows], cells[rows, columns]] = _NOBODY
        self._read_times[at] = np.reshape(self._clocks.begin(THREADS, subgroups).time, (-1, 1))
        self._was_read[cells] = True
        return self._bytes.view(WORDS[access.size_bytes]).take(words)

    def read_panels(self, buffer: Shared, access: Access, subgroups: Array) -> Array:
        """For the newest product of each of `subgroups`."""
        words, clocks = self._held(buffer, access), self._clocks
        agents, times, writers = (
            self._cells(x, access).take(words, axis=0)
            for x in (self._agents, self._times, self._writers)
        )
        known, verb = clocks.known[subgroups].min(axis=0), f"multiplies {buffer}"
        if (unseen := times > known[SEEN].take(agents)).any():
            self._refuse_unseen(access, self._cell_numbers(words, access), unseen, verb)
        unpublished = (times > known[PUBLISHED].take(agents)) & (writers != _NOBODY)
        access.refuse(unpublished, f"{verb} where threads wrote, with no publish between")
        self._products[words[:, None], subgroups] = clocks.now[clocks.agent(PRODUCTS, subgroups)]
        return self._bytes.view(WORDS[PIECE_BYTES]).take(words)

    def write(self, buffer: Shared, access: Access, data: Array, *, later: bool = False) -> None:
        stamp = self._clocks.begin(COPIES if later else THREADS, access.threads // LANES)
        self._write(buffer, access, data, stamp, access.threads[:, None])

    def write_box(self, buffer: Shared, access: Access, data: Array, stamp: Stamp) -> None:
        self._write(buffer, access, data, stamp, np.array(_NOBODY))

    def _write(
        self, buffer: Shared, access: Access, data: Array, stamp: Stamp, writers: Array
    ) -> None:
        words, verb = self._words(buffer, access), f"writes to {buffer}"
        cells = self._cell_numbers(words, access)
        access.refuse(self._holders[cells] == _SIGNAL, f"{verb} where a signal lies")
        self._refuse_readers(access, words, cells, verb)
        memory, cell = self._bytes.view(data.dtype), WORDS[min(self._cell_bytes, 8)]
        agents, times = (np.reshape(x, (-1, 1)) for x in stamp)

        def differs() -> Array:
            unlike = memory.take(words).view(cell) != data.view(cell)
            return np.asarray(unlike.reshape(*cells.shape, -1).any(axis=2))

        if (unseen := self._unseen(access, cells, alone=True)).any():
            # Threads may put the same bits in any order.
            is_late = np.maximum(self._agents[cells], agents) >= self._clocks.subgroups
            self._refuse_unseen(access, cells, unseen & (is_late | differs()), verb)
        memory[words], self._holders[cells] = data, self._numbers[buffer]
        self._agents[cells], self._times[cells], self._writers[cells] = agents, times, writers
        if (self._writers[cells] != writers).any():
            access.refuse(differs(), f"{verb} with other bits than another thread writes: a race")

    def _refuse_readers(self, access: Access, words: Array, cells: Array, verb: str) -> None:
        clocks, threads = self._clocks, access.threads
        everyone, seen = np.arange(clocks.subgroups), clocks.known[threads // LANES, SEEN]
        products = self._products.take(words * access.size_bytes // PIECE_BYTES, axis=0)
        if (reading := products > seen[:, clocks.agent(PRODUCTS, everyone)]).any():
            row, reader = first(reading)
            text = f"{verb} where an unfinished product of subgroup {reader} may still read"
            raise access.violation(row, text)
        if self._was_read[cells].any():
            racing = self._read_times[:, cells] > seen.T[everyone, :, None]
            racing &= self._readers[:, cells] != threads[:, None]
            if racing.any():
                reader, row, _ = first(racing)
                text = f"over what subgroup {reader} read, with no barrier or signal between"
                raise access.violation(row, f"{verb} {text}: a race")
