"""The shared memory of a batch of workgroups, with a record of who touched what, and when.

The time between two barriers is an epoch. Within one, threads run in no order, so a cell that
one thread writes belongs to that thread alone. Buffers that share bytes share their records too.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from attnc.ir.dtypes import Array
from attnc.ir.nodes import Kernel, Shared
from attnc.runtime.emulator.arena import Arena
from attnc.runtime.emulator.lanes import WORDS, Access, first

# A stamp is an epoch plus a thread. Epochs are multiples of _EPOCH.
_EPOCH = 2048
_SEVERAL = _EPOCH - 1


class _Read(NamedTuple):
    buffer: Shared
    access: Access
    words: Array
    stamps: Array


class SharedMemory(Arena):
    def __init__(self, kernel: Kernel, groups: int) -> None:
        super().__init__(kernel, groups)
        cells = self._holders.size
        self._writers = np.zeros(cells, np.int32)
        self._readers = np.zeros(cells, np.int32)
        self._epochs = np.full(groups, _EPOCH, np.int32)
        # Most reads meet a barrier before any write, so they are recorded only if one comes.
        self._reads: list[_Read] = []
        self._written: set[Shared] = set()  # since the last barrier of the whole batch
        self._copied: set[Shared] = set()

    def read(self, buffer: Shared, access: Access, *, together: bool = False) -> Array:
        words = self._held(buffer, access)
        epochs = self._epochs.take(access.groups)
        stamps = epochs + (_SEVERAL if together else access.threads)
        if buffer in self._written:
            writers = self._cells(self._writers, access).take(words, axis=0)
            racing = (writers >= epochs[:, None]) & ((writers != stamps[:, None]) | together)
            _refuse_race(access, racing, writers, f"reads what {{}} wrote to {buffer}")
        self._reads.append(_Read(buffer, access, words, stamps))
        return self._bytes.view(WORDS[access.size_bytes]).take(words)

    def write(self, buffer: Shared, access: Access, data: Array, *, later: bool = False) -> None:
        words, epochs = self._words(buffer, access), self._epochs.take(access.groups)[:, None]
        stamps = epochs + access.threads[:, None]
        self._record_reads(buffer)
        readers = self._cells(self._readers, access).take(words, axis=0)
        racing = (readers >= epochs) & (readers != stamps)
        _refuse_race(access, racing, readers, f"writes to {buffer} over what {{}} read")

        memory, cell = self._bytes.view(data.dtype), WORDS[min(self._cell_bytes, 8)]

        def differs() -> Array:
            unlike = memory.take(words).view(cell) != data.view(cell)
            return np.asarray(unlike.reshape(*readers.shape, -1).any(axis=2))

        writers, holders = self._cells(self._writers, access), self._cells(self._holders, access)
        earlier, flying = writers.take(words, axis=0), holders.take(words, axis=0) < 0
        others = (earlier >= epochs) & (earlier != stamps)
        if flying.any():
            access.refuse(flying & (differs() | (not later)), f"writes to {buffer} during a copy")
        if others.any():
            text = f"writes to {buffer} over other bits that {{}} wrote"
            _refuse_race(access, others & differs(), earlier, text)
        memory[words], writers[words] = data, stamps
        winners = writers.take(words, axis=0)
        if (lost := winners != stamps).any():
            text = f"writes to {buffer} with other bits than {{}} writes"
            _refuse_race(access, differs(), winners, text)
        _stamp_several(writers, words, others | lost, epochs)
        holders[words] = -self._numbers[buffer] if later else self._numbers[buffer]
        (self._copied if later else self._written).add(buffer)

    def _record_reads(self, written: Shared) -> None:
        start = self._offsets[written]
        gaps = ((read.buffer, self._offsets[read.buffer] - start) for read in self._reads)
        if not any(-buffer.size_bytes < gap < written.size_bytes for buffer, gap in gaps):
            return
        for _, access, words, stamps in self._reads:
            readers, stamps = self._cells(self._readers, access), stamps[:, None]
            epochs, earlier = stamps & -_EPOCH, readers.take(words, axis=0)
            readers[words] = stamps
            lost = readers.take(words, axis=0) != stamps
            _stamp_several(readers, words, lost | (earlier >= epochs) & (earlier != stamps), epochs)
        self._reads.clear()

    def wait(self, groups: Array) -> None:
        """A copy counts as its thread's write, made now."""
        holders, writers = (
            x.reshape(self._epochs.size, -1) for x in (self._holders, self._writers)
        )
        for buffer in self._copied:
            start = self._offsets[buffer] // self._cell_bytes
            cells = groups, slice(start, start + buffer.size_bytes // self._cell_bytes)
            flying, stamps = holders[cells] == -self._numbers[buffer], writers[cells]
            now = self._epochs[groups, None] + (stamps & _SEVERAL)
            writers[cells] = np.where(flying, now, stamps)
            holders[cells] = np.where(flying, self._numbers[buffer], holders[cells])
        self._written |= self._copied
        if groups.size == self._epochs.size:
            self._copied.clear()

    def barrier(self, groups: Array) -> None:
        self._epochs[groups] += _EPOCH
        self._reads = [
            read
            for read in (self._reads if groups.size < self._epochs.size else ())
            if (read.stamps >= self._epochs.take(read.access.groups)).any()
        ]
        if groups.size == self._epochs.size:
            self._written.clear()


def _stamp_several(record: Array, words: Array, shared: Array, epochs: Array) -> None:
    if shared.any():
        rows, columns = np.nonzero(shared)
        record[words[rows], columns] = epochs[rows, 0] + _SEVERAL


def _refuse_race(access: Access, racing: Array, stamps: Array, text: str) -> None:
    if racing.any():
        place = first(racing)
        thread = stamps[place] % _EPOCH
        other = "other threads" if thread == _SEVERAL else f"thread {thread}"
        raise access.violation(place[0], f"{text.format(other)}, with no barrier between: a race")
