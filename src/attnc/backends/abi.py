"""How a compiled program is called. On a CPU:

    int64 NAME_workspace(const int64 *block)           bytes of workspace that this call needs
    void  NAME(int64 thread, int64 unused, int64 *block)

Any number of threads may call NAME with one block, each with its own `thread`. They share the
work through counters in the block, and each returns when all of it is done. The middle argument
makes the signature that of a parallel-for callback. Once STOP is set, the rest of the work is
given up, and each thread returns as soon as no other is still at an item.

The block is a row of 8-byte words: the header below; then each tensor's address and its strides
in bytes; then the scalars, as int64 or float64.

A GPU kernel takes the same words without the header, each as a parameter of its own. Workspaces
are tensors there, after the others. The last word is `first_item`, and workgroup x of a launch
runs item `first_item + x`. All kernels of a program take the same parameters.

If the program copies boxes, more follow: a word for each box, and then a tensor map for each, of
128 bytes. The word is the tensor's size along the box's rows. If it is 0, the map is not read, and
the kernel loads that tensor in a slower way.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from attnc.ir.nodes import Box, Program
from attnc.lazy import lazy_property

ENTRY = "attnc_run"
FIRST_ITEM = "first_item"
MAP_BYTES, MAP_ALIGNMENT_BYTES = 128, 64
CLAIMED = 0  # items handed out; starts at zero
FINISHED = 1  # items done; starts at zero
ARENAS = 2  # address of the first thread's arena, on a cache line
ARENA_STRIDE = 3  # bytes from one thread's arena to the next
WORKSPACE = 4  # address of the workspace, on a cache line
RELAX = 5  # a `void f(void)` for a waiting thread to call, or zero
STOP = 15  # starts at zero, and may be set at any time; code from before this word ignores it
HEADER_WORDS = 16  # the counters change all the time, so the rest keeps clear of their line


@dataclass(frozen=True)
class Signature:
    tensors: tuple[tuple[str, int], ...]  # name and rank
    scalars: tuple[tuple[str, bool], ...]  # name, and whether it is a float
    header_words: int = HEADER_WORDS

    @classmethod
    def of(
        cls,
        tensors: Iterable[Iterable[Any]],
        scalars: Iterable[Iterable[Any]],
        header_words: int = HEADER_WORDS,
    ) -> Signature:
        """From any nested sequences, such as those that JSON gives back."""
        lists: list[Any] = [tuple(map(tuple, each)) for each in (tensors, scalars)]
        return cls(lists[0], lists[1], header_words)

    @lazy_property
    def words(self) -> dict[str, int]:
        """Where each parameter starts in the block."""
        sizes = [(name, 1 + rank) for name, rank in self.tensors]
        words, position = {}, self.header_words
        for name, size in sizes + [(name, 1) for name, _ in self.scalars]:
            words[name] = position
            position += size
        return words

    @lazy_property
    def letters(self) -> str:
        """The type of each word after the header, as the `struct` module spells it."""
        integers = sum(1 + rank for _, rank in self.tensors)
        return "q" * integers + "".join("d" if is_float else "q" for _, is_float in self.scalars)

    @lazy_property
    def format(self) -> str:
        return f"={8 * self.header_words}x{self.letters}"


def gpu_signature(program: Program) -> Signature:
    tensors = [(x.name, x.rank) for x in (*program.tensors, *program.workspaces)]
    scalars = [(name, dtype.is_float) for name, dtype in program.scalars.items()]
    return Signature.of(tensors, [*scalars, (FIRST_ITEM, False)], header_words=0)


def boxes_of(program: Program) -> tuple[Box, ...]:
    return tuple(op.attrs["box"] for op in program.prelude.ops if op.name == "box_rows")


def gpu_symbol(kernel: str) -> str:
    return f"attnc_{kernel}"
