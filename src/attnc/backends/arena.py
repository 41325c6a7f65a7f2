"""Pack buffers into one stretch of fast memory: a CPU thread's scratch, or a GPU's shared memory.

Where the last one ends is the one memory figure: the search tests it, the code declares it and the
report prints it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

B = TypeVar("B")


class Placed(NamedTuple):
    """A buffer, with the names that a report gives its fields."""

    kernel: str
    name: str
    type: str
    shape: dict[str, int]
    offset_bytes: int
    size_bytes: int

    def __str__(self) -> str:
        place = f"{self.kernel:8} at {self.offset_bytes:>9,} {self.size_bytes:>9,} bytes"
        return f"{place}  {self.name}: {self.type} {self.shape}"


def pack(sizes_bytes: Mapping[B, int], clash: Callable[[B, B], bool]) -> dict[B, int]:
    """Each buffer's offset: first fit, largest first. Two that `clash` share no byte."""
    offsets: dict[B, int] = {}
    for buffer in sorted(sizes_bytes, key=lambda x: -sizes_bytes[x]):
        offset = 0
        for rival in sorted(offsets, key=offsets.__getitem__):
            if offsets[rival] < offset + sizes_bytes[buffer] and clash(buffer, rival):
                offset = max(offset, offsets[rival] + sizes_bytes[rival])
        offsets[buffer] = offset
    return offsets
