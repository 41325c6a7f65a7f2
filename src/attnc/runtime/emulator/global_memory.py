"""A tensor as a GPU's threads reach it."""

from __future__ import annotations

import ctypes
import math

import numpy as np

from attnc.ir.counts import round_up
from attnc.ir.dtypes import Array
from attnc.ir.gpu_ops import WIDEST_ACCESS_BYTES
from attnc.runtime.arrays.view import View, view_of
from attnc.runtime.emulator.lanes import WORDS, Access


class GlobalMemory:
    def __init__(self, name: str, view: View) -> None:
        self.view, self._name = view, name
        self._low, self._high = view.reach_bytes
        # The window starts and ends on a whole word, but only the tensor's own bytes are touched.
        self._shift = (view.address + self._low) % WIDEST_ACCESS_BYTES - self._low
        size_bytes = round_up(self._shift + self._high, WIDEST_ACCESS_BYTES)
        window = (ctypes.c_uint8 * size_bytes).from_address(view.address - self._shift)
        self._bytes = np.frombuffer(memoryview(window), np.uint8)
        self._inside = None if view.is_gapless else self._own_bytes()

    def _own_bytes(self) -> Array:
        view, marks = self.view, np.zeros(self._bytes.size, np.bool_)
        shape = [n if step else 1 for n, step in zip(view.shape, view.strides_bytes, strict=True)]
        shape.append(view.dtype.size_bytes)
        np.ndarray(shape, np.bool_, marks, self._shift, (*view.strides_bytes, 1))[...] = True
        return marks

    def _words(self, access: Access) -> Array:
        size, offsets = access.size_bytes, access.offsets
        if offsets.min() < self._low or offsets.max() > self._high - size:
            outside = (offsets < self._low) | (offsets > self._high - size)
            access.refuse(outside, f"is out of bounds of @{self._name}, which ends at {self._high}")
        places = offsets + self._shift
        access.refuse(places & (size - 1), f"is misaligned in @{self._name}")
        words: Array = places >> (size.bit_length() - 1)
        if self._inside is not None:
            inside = self._inside.reshape(-1, size).take(words, axis=0)
            access.refuse(~inside, f"is out of bounds of @{self._name}, between its elements")
        return words

    def read(self, access: Access) -> Array:
        return self._bytes.view(WORDS[access.size_bytes]).take(self._words(access))

    def write(self, access: Access, data: Array) -> None:
        self._bytes.view(data.dtype)[self._words(access)] = data

    def add(self, access: Access, terms: Array) -> None:
        np.add.at(self._bytes.view(terms.dtype), self._words(access), terms)


class Workspace(GlobalMemory):
    """It starts undefined, and what one workgroup writes reaches others with the next kernel."""

    _UNWRITTEN, _SETTLED = 0, -1  # otherwise one more than the item that wrote it
    _ADDED_TO = 2**31 - 1  # as if by an item that is none of them

    def __init__(self, name: str, shape: list[int], dtype: np.dtype[np.generic]) -> None:
        size_bytes = math.prod(shape) * dtype.itemsize
        room = np.full(size_bytes + WIDEST_ACCESS_BYTES, 0xFF, np.uint8)
        start = -room.ctypes.data % WIDEST_ACCESS_BYTES
        array = room[start : start + size_bytes].view(dtype).reshape(shape)
        super().__init__(name, view_of(name, array))
        self._writers = np.zeros(self._bytes.size, np.int32)

    def read(self, access: Access) -> Array:
        writers = self._writers.reshape(-1, access.size_bytes).take(self._words(access), axis=0)
        if (writers != self._SETTLED).any():
            access.refuse(writers == self._UNWRITTEN, f"reads unwritten workspace @{self._name}")
            others = (writers > 0) & (writers != access.items[access.groups, None] + 1)
            access.refuse(others, f"races with another workgroup's write to @{self._name}")
        return super().read(access)

    def write(self, access: Access, data: Array) -> None:
        writers = self._writers.reshape(-1, access.size_bytes)
        writers[self._words(access)] = access.items[access.groups, None] + 1
        super().write(access, data)

    def add(self, access: Access, terms: Array) -> None:
        writers, words = self._writers.reshape(-1, access.size_bytes), self._words(access)
        is_ready = np.isin(writers[words], (self._SETTLED, self._ADDED_TO))
        access.refuse(~is_ready, f"adds to what no earlier kernel wrote in @{self._name}")
        writers[words] = self._ADDED_TO
        super().add(access, terms)

    def settle(self) -> None:
        self._writers[self._writers > 0] = self._SETTLED
