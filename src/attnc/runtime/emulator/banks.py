"""Count the bank conflicts of accesses to shared memory, which has 32 banks of 4 bytes.

A subgroup's access is served in phases of at most 128 bytes. A phase takes one cycle for each
different word that it wants from its busiest bank. On gfx950, reads of 8 and 16 bytes have twice
the banks, and phases of twice the size.
"""

from __future__ import annotations

from collections import Counter

import numpy as np

from attnc.backends.targets.gpu import Gpu
from attnc.ir.dtypes import Array
from attnc.ir.nodes import Shared
from attnc.runtime.emulator.lanes import Access

_BANKS = 32
_WORD_BYTES = 4
# On CDNA, 16-byte reads pair lanes 0-3 with 20-23, 4-7 with 16-19, 8-11 with 28-31, and so on.
_CDNA_PHASE_OF_QUAD = np.array([0, 1, 2, 3, 1, 0, 3, 2])
# With 64 banks, lanes 0-3, 12-15 and 20-27 form one phase, and the others of each 32 another.
_CDNA4_PHASE_OF_QUAD = np.array([0, 1, 1, 0, 1, 0, 0, 1])


class Banks:
    """Both counts go by a buffer's name and "read" or "write"."""

    def __init__(self) -> None:
        self.phases: Counter[tuple[str, str]] = Counter()
        self.conflicts: Counter[tuple[str, str]] = Counter()  # cycles beyond one for each phase

    def count(self, target: Gpu, buffer: Shared, verb: str, access: Access) -> None:
        width = max(access.size_bytes, _WORD_BYTES)  # a wide access covers aligned runs of banks
        is_doubled = target.name == "gfx950" and verb == "read" and width > _WORD_BYTES
        slots = (_BANKS << is_doubled) * _WORD_BYTES // width
        phase: Array = access.threads // slots
        if target.lanes == 64 and verb == "read" and width == 16:
            of_quad = _CDNA4_PHASE_OF_QUAD if is_doubled else _CDNA_PHASE_OF_QUAD
            phase = access.threads // 32 * 4 + of_quad[access.threads % 32 // 4]
        phase = access.groups.astype(np.int64) * target.most_threads + phase
        room = -(-buffer.size_bytes // width)
        phase, word = np.divmod(np.unique(phase * room + access.offsets // width), room)
        phases, phase = np.unique(phase, return_inverse=True)
        wanted = np.bincount(phase * slots + word % slots, minlength=phases.size * slots)
        self.phases[buffer.name, verb] += phases.size
        self.conflicts[buffer.name, verb] += int((wanted.reshape(-1, slots).max(1) - 1).sum())
