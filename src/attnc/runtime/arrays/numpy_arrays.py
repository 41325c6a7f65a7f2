"""NumPy as an array library."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from attnc.ir.dtypes import Array, DType
from attnc.runtime.arrays.library import Library
from attnc.runtime.arrays.places import Place
from attnc.runtime.arrays.view import View, dense_strides, element_type, settled
from attnc.runtime.binder import live


class NumPy(Library):
    def view(self, name: str, array: Any) -> View:
        dtype = element_type(name, array.dtype)
        return View(_address(array), settled(array.shape), array.strides, dtype, array)

    def allocate(self, shape: tuple[int, ...], dtype: DType, place: Place | None) -> View:
        array = live(np.empty)(shape, dtype.numpy)
        return View(_address(array), shape, dense_strides(shape, dtype), dtype, array)

    def adopt(self, array: Array, place: Place | None = None) -> Any:
        return array

    def element(self, dtype: DType) -> Any:
        return dtype.numpy

    def is_writable(self, array: Any) -> bool:
        return bool(array.flags.writeable)

    def converted(self, array: Any, dtype: DType) -> Any:
        return live(np.asarray)(array, dtype.numpy, order="C")

    def broadcast(self, array: Any, shape: tuple[int, ...]) -> Any:
        return np.broadcast_to(array, shape)

    def summed(self, array: Any, over: tuple[int, ...]) -> Any:
        return array.sum(over, np.float64, keepdims=True)

    def stacked(self, arrays: Sequence[Any]) -> Any:
        return np.stack(arrays)

    def sorted(self, array: Any) -> Any:
        return np.sort(np.ascontiguousarray(array))

    def order(self, array: Any) -> Any:
        return np.argsort(array, kind="stable")

    def snapshot(self, name: str, array: Any) -> Any:
        return array.copy()


def from_values(values: list[Any], shape: tuple[int, ...], dtype: DType) -> View:
    """Its array is flat."""
    array = live(np.array)(values, dtype.numpy)
    return View(_address(array), shape, dense_strides(shape, dtype), dtype, array)


def _address(array: Array) -> int:
    """NumPy's C ABI puts it right after the object's header. `array.ctypes` is much slower."""
    if sys.implementation.name != "cpython":
        return array.ctypes.data
    return live(ctypes.c_size_t.from_address)(live(id)(array) + object.__basicsize__).value


LIBRARY = NumPy()
