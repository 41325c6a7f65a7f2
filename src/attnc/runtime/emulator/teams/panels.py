"""Where the elements of `wgmma`'s operands and of TMA's boxes lie, from NVIDIA's PTX ISA.

Nothing here uses the lowering's formulas. If both shared a wrong one, they would agree.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from attnc.ir.dtypes import Array
from attnc.ir.nodes import Box
from attnc.runtime.arrays.view import View
from attnc.runtime.emulator.lanes import Violation

PIECE_BYTES, _PIECE_ELEMENTS = 16, 8
_SWIZZLE_BYTES, _SWIZZLE_ELEMENTS = 128, 64


@cache
def pieces(rows: int, columns: int, strip_rows: int) -> Array:
    """The offsets of a matrix's pieces, row by row. Bits 7 to 9 of an address flip bits 4 to 6."""
    row, column = np.ogrid[:rows, :columns:_PIECE_ELEMENTS]
    strip, within = np.divmod(column, _SWIZZLE_ELEMENTS)
    plain = (strip * strip_rows + row) * _SWIZZLE_BYTES + 2 * within
    return np.asarray(plain ^ (plain >> 7 & 7) << 4).ravel()


def as_matrix(registers: Array) -> Array:
    """From [thread, element] to [64, N].

    A warp has 16 rows. Four lanes share rows r and r + 8, and each takes two of every 8 columns.
    """
    split = registers.reshape(4, 8, 4, -1, 2, 2)  # warp, r, lane; eight columns, r or r + 8, pair
    return split.transpose(0, 4, 1, 3, 2, 5).reshape(64, -1)


def as_registers(matrix: Array) -> Array:
    return matrix.reshape(4, 2, 8, -1, 4, 2).transpose(0, 2, 4, 3, 1, 5).reshape(128, -1)


def cut_box(view: View, box: Box, corner: Sequence[int]) -> Array:
    """[row, column], with zeros for what lies outside the tensor."""
    if len(corner) != len(view.shape):
        raise Violation(f"its corner {corner} has not the rank of @{box.tensor}")
    if corner[box.column_dim] % _PIECE_ELEMENTS:
        raise Violation(f"its corner's column, {corner[box.column_dim]}, is not a multiple of 8")
    if any(index and not step for index, step in zip(corner, view.strides_bytes, strict=True)):
        raise Violation(f"its corner {corner} is not 0 where @{box.tensor} has a stride of 0")
    sides = [1] * len(corner)
    sides[box.row_dim], sides[box.column_dim] = box.rows, _SWIZZLE_ELEMENTS
    source = [slice(max(at, 0), max(at + side, 0)) for at, side in zip(corner, sides, strict=True)]
    inside, whole = view.raw().view(np.uint16)[tuple(source)], np.zeros(sides, np.uint16)
    starts = (max(-at, 0) for at in corner)
    whole[tuple(slice(at, at + n) for at, n in zip(starts, inside.shape, strict=True))] = inside
    return np.moveaxis(whole, (box.row_dim, box.column_dim), (-2, -1)).reshape(box.rows, -1)
