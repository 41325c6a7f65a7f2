"""How a compiled CPU program is called.

    int64 NAME_workspace(const int64 *block)           bytes of workspace that this call needs
    void  NAME(int64 thread, int64 unused, int64 *block)

Any number of threads may call NAME with one block, each with its own `thread`. They share the
work through counters in the block, and each returns when all of it is done. The middle argument
makes the signature that of a parallel-for callback.

The block is a row of 8-byte words: the header below; then each tensor's address and its strides
in bytes; then the scalars, as int64 or float64.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from attnc.lazy import lazy_property

ENTRY = "attnc_run"
CLAIMED = 0  # items handed out; starts at zero
FINISHED = 1  # items done; starts at zero
ARENAS = 2  # address of the first thread's arena, on a cache line
ARENA_STRIDE = 3  # bytes from one thread's arena to the next
WORKSPACE = 4  # address of the workspace, on a cache line
RELAX = 5  # a `void f(void)` for a waiting thread to call, or zero
HEADER_WORDS = 16  # the counters change all the time, so the rest keeps clear of their line


@dataclass(frozen=True)
class Signature:
    tensors: tuple[tuple[str, int], ...]  # name and rank
    scalars: tuple[tuple[str, bool], ...]  # name, and whether it is a float

    @classmethod
    def of(
        cls, tensors: Iterable[Iterable[object]], scalars: Iterable[Iterable[object]]
    ) -> Signature:
        """From any nested sequences, such as those that JSON gives back."""
        return cls(tuple(map(tuple, tensors)), tuple(map(tuple, scalars)))  # type: ignore[arg-type]

    @lazy_property
    def words(self) -> dict[str, int]:
        """Where each parameter starts in the block."""
        sizes = [(name, 1 + rank) for name, rank in self.tensors]
        words, position = {}, HEADER_WORDS
        for name, size in sizes + [(name, 1) for name, _ in self.scalars]:
            words[name] = position
            position += size
        return words

    @lazy_property
    def format(self) -> str:
        """The block, for the `struct` module."""
        integers = HEADER_WORDS + sum(1 + rank for _, rank in self.tensors)
        return f"={integers}q" + "".join("d" if is_float else "q" for _, is_float in self.scalars)
