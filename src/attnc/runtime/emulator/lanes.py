"""How the emulator holds the values of many threads.

A value is an array over [workgroup, thread, element]. Its first two dimensions have size 1 where
it does not vary, which makes addresses and loop bounds cheap. f16 and bf16 are held as their bits.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from attnc.ir.dtypes import UNSIGNED, Array, DType

# One NumPy element for each width of access. They are only ever copied.
WORDS = {size: np.dtype(f"u{size}" if size < 16 else "c16") for size in (1, 2, 4, 8, 16)}


class EmulationFault(Exception):
    """A kernel did something undefined. This is a fault in the compiler."""


class Violation(Exception):
    """What was wrong with one operation. The machine adds which operation that was."""


class Access(NamedTuple):
    """The threads that take part in one operation on memory. Each field is flat."""

    groups: Array  # the workgroup's place in its batch
    threads: Array
    offsets: Array
    size_bytes: int
    items: Array  # of the batch's workgroups

    def violation(self, position: int, text: str) -> Violation:
        return Violation(
            f"thread {self.threads[position]} of item {self.items[self.groups[position]]}, "
            f"at bytes {self.offsets[position]} to {self.offsets[position] + self.size_bytes}, "
            + text
        )

    def refuse(self, wrong: Array, text: str) -> None:
        """`wrong` has a row for each thread."""
        if wrong.any():
            raise self.violation(first(wrong)[0], text)


def first(wrong: Array) -> tuple[int, ...]:
    return tuple(np.argwhere(wrong)[0].tolist())


def held_as(dtype: DType) -> np.dtype[Any]:
    return (UNSIGNED[dtype.size_bytes] if dtype.is_storage_only else dtype).numpy


def spread(value: Array, groups: int, threads: int) -> Array:
    """`value` in full, and contiguous."""
    if value.shape[:2] == (groups, threads):
        return np.ascontiguousarray(value)
    full = np.empty((groups, threads, value.shape[2]), value.dtype)
    full[...] = value
    return full
