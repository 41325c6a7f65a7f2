"""How an array of any strides is laid out on the device."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnc.ir.dtypes import U8
from attnc.runtime.arrays.view import View, dense_strides

ALIGNMENT_BYTES = 16  # of the widest access


class Image:
    """The elements of `view`, packed in the order in which they lie on the host.

    A broadcast dimension stays one, and a dimension of adjacent elements stays so. Where elements
    overlap, as in a sliding view, the memory under them is smaller and is moved instead.
    """

    def __init__(self, view: View) -> None:
        pairs = list(zip(view.shape, view.strides_bytes, strict=True))
        shape = tuple(size if stride else min(size, 1) for size, stride in pairs)
        self._view = view._replace(shape=shape)
        self._order = sorted(range(len(shape)), key=lambda dim: -abs(view.strides_bytes[dim]))
        packed = dense_strides(tuple(shape[dim] for dim in self._order), view.dtype)
        self.start_bytes = 0  # of the first element
        self.size_bytes = math.prod(shape) * view.dtype.size_bytes
        self.strides_bytes = tuple(
            packed[self._order.index(dim)] if stride else 0 for dim, (_, stride) in enumerate(pairs)
        )
        reaches = [(size - 1) * stride for size, stride in pairs]
        span_bytes = sum(map(abs, reaches)) + view.dtype.size_bytes
        aligned = not any(stride % view.dtype.size_bytes for _, stride in pairs)
        if aligned and span_bytes < self.size_bytes:
            self.start_bytes = -sum(reach for reach in reaches if reach < 0)
            self.size_bytes, self.strides_bytes = span_bytes, view.strides_bytes
            self._view = View(view.address - self.start_bytes, (span_bytes,), (1,), U8, view.owner)
            self._order = [0]

    def bytes(self) -> NDArray[np.uint8]:
        """No copy is made of an array that is dense in some order."""
        return np.ascontiguousarray(self._elements(writable=False)).reshape(-1).view(np.uint8)

    def write_back(self, data: memoryview) -> None:
        elements = self._elements(writable=True)
        elements[...] = np.frombuffer(data, elements.dtype, elements.size).reshape(elements.shape)

    def _elements(self, *, writable: bool) -> NDArray[Any]:
        raw = self._view.raw(writable=writable).transpose(self._order)
        return raw.view(f"u{raw.itemsize}")  # NumPy copies these faster than opaque ones


def padded(size_bytes: int) -> int:
    return -(-size_bytes // ALIGNMENT_BYTES) * ALIGNMENT_BYTES
