"""Pack a program's arguments once, and run it as often as wanted."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterable, Mapping

import numpy as np

from attnc.backends import abi
from attnc.runtime.arrays.view import View
from attnc.runtime.cores import thread_limit
from attnc.runtime.jit import Executable
from attnc.runtime.threads import LONG_NANOSECONDS, relax_address, run_entry

_PAGE_BYTES = 4096
_LARGEST_KEPT_BYTES = 16 << 20
_NANOSECONDS_PER_THREAD = 25_000  # less work than this is not worth waking a thread for


class _Scratch:
    def __init__(self, size_bytes: int) -> None:
        self.size_bytes = size_bytes
        self._memory = np.empty(size_bytes + _PAGE_BYTES, np.uint8)
        self.address = _whole_pages(self._memory.ctypes.data)


_spare: list[_Scratch] = []  # a call takes one out, so concurrent calls never share


def _whole_pages(size_bytes: int) -> int:
    return -(-size_bytes // _PAGE_BYTES) * _PAGE_BYTES


def pack(
    signature: abi.Signature, tensors: Mapping[str, View], scalars: Mapping[str, float]
) -> bytes:
    """The argument block, with an empty header. A tensor that is not given is absent."""
    words: list[float] = [0] * signature.header_words
    for name, rank in signature.tensors:
        view = tensors.get(name)
        words += (view.address, *view.strides_bytes) if view else [0] * (1 + rank)
    words += [scalars[name] for name, _ in signature.scalars]
    return struct.pack(signature.format, *words)


class Launch:
    """Holds addresses, but not the arrays behind them."""

    def __init__(
        self,
        executable: Executable,
        tensors: Mapping[str, View],
        scalars: Mapping[str, float],
        nanoseconds: float,
    ) -> None:
        """`nanoseconds` is a rough guess at the time on one thread."""
        self._executable = executable
        self._words = executable.signature.words
        packed = pack(executable.signature, tensors, {**scalars, "threads": 1})
        self._type = ctypes.c_int64 * (len(packed) // 8)
        self._block = self._type.from_buffer_copy(packed)
        self._block[abi.ARENA_STRIDE] = self._arena_bytes = _whole_pages(executable.arena_bytes)
        self._block[abi.RELAX] = relax_address()
        self._workspace_bytes: dict[int, int] = {}  # by thread count, since that shapes the tiles
        self._nanoseconds = nanoseconds
        self._useful_threads = int(nanoseconds // _NANOSECONDS_PER_THREAD)

    def run(self, addresses: Iterable[tuple[str, int]], keep_alive: object) -> None:
        """`addresses` move tensors to other memory of the same shape, strides and type."""
        block, words = self._type.from_buffer_copy(self._block), self._words
        for name, address in addresses:
            block[words[name]] = address
        threads = min(self._useful_threads, thread_limit()) if self._useful_threads > 1 else 1
        if threads > 1 and "threads" in words:
            block[words["threads"]] = threads
        if (workspace_bytes := self._workspace_bytes.get(threads)) is None:
            workspace_bytes = self._executable.workspace_bytes(block)
            self._workspace_bytes[threads] = workspace_bytes
        arenas_bytes = threads * self._arena_bytes
        scratch = _take(arenas_bytes + workspace_bytes)
        block[abi.ARENAS] = scratch.address
        block[abi.WORKSPACE] = scratch.address + arenas_bytes
        if threads == 1 and self._nanoseconds < LONG_NANOSECONDS:
            self._executable.entry(0, 0, block)
        else:
            run_entry(self._executable, block, threads, (keep_alive, scratch), self._nanoseconds)
        if scratch.size_bytes <= _LARGEST_KEPT_BYTES:
            _spare.append(scratch)


def _take(size_bytes: int) -> _Scratch:
    try:
        scratch = _spare.pop()
    except IndexError:
        return _Scratch(size_bytes)
    return scratch if scratch.size_bytes >= size_bytes else _Scratch(size_bytes)
