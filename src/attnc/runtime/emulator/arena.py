"""The bytes of shared memory, and which buffer last held each. Buffers may share bytes."""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np

from attnc.ir.counts import round_up
from attnc.ir.dtypes import Array
from attnc.ir.gpu_ops import access_bytes
from attnc.ir.nodes import Kernel, Shared
from attnc.ir.prune import TEAM_EFFECTS
from attnc.runtime.emulator.lanes import Access, Violation, first


class Arena(ABC):
    def __init__(self, kernel: Kernel, groups: int) -> None:
        self._offsets = kernel.offsets_bytes
        self._numbers = {buffer: number for number, buffer in enumerate(self._offsets, 1)}
        self._arena_bytes = round_up(kernel.shared_bytes, 16)
        # Records are kept for cells, which are as large as the narrowest access.
        own = (op for op in kernel.body.walk() if op.name not in TEAM_EFFECTS)
        sharing = (op for op in own if isinstance(op.attrs.get("memory"), Shared))
        self._cell_bytes = min(map(access_bytes, sharing), default=16)
        self._bytes = np.zeros(groups * self._arena_bytes, np.uint8)
        # A buffer's number. It may be negative while a copy is in flight.
        self._holders = np.zeros(self._bytes.size // self._cell_bytes, np.int16)

    @abstractmethod
    def read(self, buffer: Shared, access: Access, *, together: bool = False) -> Array:
        """If `together`, a subgroup reads as one, and so no lane may count on its own writes."""

    @abstractmethod
    def write(self, buffer: Shared, access: Access, data: Array, *, later: bool = False) -> None:
        """If `later`, the data are in flight until `wait`."""

    def _words(self, buffer: Shared, access: Access) -> Array:
        if buffer not in self._offsets:
            raise Violation(f"{buffer} has no place in the kernel's shared memory")
        size, offsets = access.size_bytes, access.offsets
        if offsets.min() < 0 or offsets.max() > buffer.size_bytes - size:
            outside = (offsets < 0) | (offsets > buffer.size_bytes - size)
            access.refuse(outside, f"is out of bounds of {buffer}, of {buffer.size_bytes} bytes")
        places = access.groups * self._arena_bytes + (offsets + self._offsets[buffer])
        access.refuse(places & (size - 1), f"is misaligned in {buffer}")
        return np.asarray(places >> (size.bit_length() - 1))

    def _cells(self, record: Array, access: Access) -> Array:
        """`record`, with a row for each word of the access's size."""
        return record.reshape(-1, access.size_bytes // self._cell_bytes)

    def _held(self, buffer: Shared, access: Access) -> Array:
        """The words of an access, all of which must have been written as part of `buffer`."""
        words = self._words(buffer, access)
        holders = self._cells(self._holders, access).take(words, axis=0)
        if (wrong := holders != self._numbers[buffer]).any():
            place = first(wrong)
            raise access.violation(place[0], f"reads {buffer} {self._state(holders[place])}")
        return words

    def _state(self, holder: int) -> str:
        if holder < 0:
            return "while a copy is in flight, with no wait"
        if holder == 0:
            return "where it is unwritten"
        return f"where it is unwritten since {list(self._offsets)[holder - 1]} took its place"
