"""The tensor map through which boxes are copied: which tensors can have one, and its shape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from attnc.ir.nodes import Box
from attnc.ir.team_ops import PANEL_COLUMNS

ELEMENT_BYTES = 2
_UNIT_BYTES = 16  # of the address, and of every stride
_HIGHEST_RANK = 5
_LARGEST_SIZE = 2**31 - 1  # coordinates are I32
_STRIDE_LIMIT_BYTES = 2**40


class MapShape(NamedTuple):
    """In the order of `Box.order`."""

    sizes: tuple[int, ...]
    strides_bytes: tuple[int, ...]  # of all but the columns
    box: tuple[int, ...]

    @property
    def rows(self) -> int:
        return self.sizes[1]


def map_shape(
    box: Box, address: int, shape: Sequence[int], strides_bytes: Sequence[int]
) -> MapShape | None:
    """None if the tensor lies so that it can have no map."""
    if not address or address % _UNIT_BYTES or 0 in shape or len(shape) > _HIGHEST_RANK:
        return None
    columns, *others = box.order(len(shape))
    if shape[columns] > 1 and strides_bytes[columns] != ELEMENT_BYTES:
        return None
    sizes, strides = [shape[columns]], []
    for dim in others:
        size, stride = shape[dim], strides_bytes[dim]
        if size == 1 or (stride == 0 and dim != box.row_dim):
            size, stride = 1, _UNIT_BYTES
        if stride % _UNIT_BYTES or not 0 < stride < _STRIDE_LIMIT_BYTES:
            return None
        sizes.append(size)
        strides.append(stride)
    if max(sizes) > _LARGEST_SIZE:
        return None
    sides = PANEL_COLUMNS, box.rows, *[1] * (len(shape) - 2)
    return MapShape(tuple(sizes), tuple(strides), sides)
