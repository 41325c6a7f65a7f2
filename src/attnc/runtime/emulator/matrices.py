"""The matrix instructions, from the formulas in AMD's ISA guides and NVIDIA's PTX ISA.

Nothing here reads the tables in `targets.gpu`. If the lowering and the emulator shared one wrong
table, they would agree with each other.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np

from attnc.ir.dtypes import F16, Array, DType
from attnc.runtime.emulator.arithmetic import widened
from attnc.runtime.emulator.lanes import Violation

Formula: TypeAlias = Callable[[Array, Array], tuple[Array, Array]]
_CHIPS_THAT_FLUSH = ("gfx90a",)  # they take a denormal factor for zero


class Operand(NamedTuple):
    elements: int  # in each lane
    place: Formula  # from a lane and one of its elements to a row and a column

    def places(self, lanes: int) -> Array:
        """[lane, element, (row, column)]"""
        return np.stack(self.place(*np.indices((lanes, self.elements))), axis=-1)


class Instruction(NamedTuple):
    lanes: int
    a: Operand
    b: Operand
    c: Operand


def _amd(
    lanes: int, elements: int, k: Callable[[Array, Array], Array], c: Operand, m: int = 16
) -> Instruction:
    """A lane holds part of row `lane % m` of A, and the same part of that column of B."""
    a = Operand(elements, lambda lane, i: (lane % m, k(lane, i)))
    b = Operand(elements, lambda lane, i: (k(lane, i), lane % m))
    return Instruction(lanes, a, b, c)


_MFMA_C = Operand(4, lambda lane, i: (4 * (lane // 16) + i, lane % 16))
_MFMA_32_C = Operand(16, lambda lane, i: (8 * (i // 4) + 4 * (lane // 32) + i % 4, lane % 32))
INSTRUCTIONS = {
    "mfma_16x16x16": _amd(64, 4, lambda lane, i: 4 * (lane // 16) + i, _MFMA_C),
    "mfma_16x16x32": _amd(64, 8, lambda lane, i: 8 * (lane // 16) + i, _MFMA_C),
    "mfma_32x32x8": _amd(64, 4, lambda lane, i: 4 * (lane // 32) + i, _MFMA_32_C, 32),
    "mfma_32x32x16": _amd(64, 8, lambda lane, i: 8 * (lane // 32) + i, _MFMA_32_C, 32),
    "wmma_16x16x16_gfx11": _amd(
        32, 16, lambda lane, i: i, Operand(8, lambda lane, i: (2 * i + lane // 16, lane % 16))
    ),
    "wmma_16x16x16_gfx12": _amd(
        32,
        8,
        lambda lane, i: 8 * (i // 4) + 4 * (lane // 16) + i % 4,
        Operand(8, lambda lane, i: (8 * (lane // 16) + i, lane % 16)),
    ),
    "mma_m16n8k8": Instruction(
        32,
        Operand(4, lambda lane, i: (lane // 4 + 8 * (i // 2), lane % 4 * 2 + i % 2)),
        Operand(2, lambda lane, i: (lane % 4 * 2 + i, lane // 4)),
        Operand(4, lambda lane, i: (lane // 4 + 8 * (i // 2), lane % 4 * 2 + i % 2)),
    ),
    "mma_m16n8k16": Instruction(
        32,
        Operand(
            8, lambda lane, i: (lane // 4 + 8 * (i // 2 % 2), lane % 4 * 2 + i % 2 + 8 * (i // 4))
        ),
        Operand(4, lambda lane, i: (lane % 4 * 2 + i % 2 + 8 * (i // 2), lane // 4)),
        Operand(4, lambda lane, i: (lane // 4 + 8 * (i // 2), lane % 4 * 2 + i % 2)),
    ),
}


class _Layout:
    """Between a subgroup's registers, laid end to end, and a matrix."""

    def __init__(self, operand: Operand, lanes: int) -> None:
        self.elements = operand.elements
        rows, columns = operand.places(lanes).reshape(-1, 2).T
        self.cell_of = rows * (columns.max() + 1) + columns
        self._holder_of = np.empty((rows.max() + 1, columns.max() + 1), np.intp)
        self._holder_of[rows, columns] = np.arange(rows.size)

    def matrices(self, fragments: Array) -> Array:
        registers = fragments.reshape(-1, self.cell_of.size)
        matrices = registers.take(self._holder_of, axis=1)
        if self._holder_of.size < self.cell_of.size:
            copies = matrices.reshape(len(matrices), -1).take(self.cell_of, axis=1)
            if (copies != registers).any():
                raise Violation("lanes that must hold copies of an operand hold different bits")
        return matrices


@cache
def _layouts(name: str) -> list[_Layout]:
    lanes, *operands = INSTRUCTIONS[name]
    return [_Layout(operand, lanes) for operand in operands]


def mma(name: str, chip: str, dtype: DType, a: Array, b: Array, c: Array) -> Array:
    layouts = of_a, of_b, of_c = _layouts(name)
    given, wanted = [x.shape[2] for x in (a, b, c)], [layout.elements for layout in layouts]
    if given != wanted:
        raise Violation(f"{name} takes {wanted} elements from each lane, and was given {given}")
    factors = [widened(of_a.matrices(a), dtype), widened(of_b.matrices(b), dtype)]
    if chip in _CHIPS_THAT_FLUSH and dtype is F16:
        factors = [np.where(abs(x) < np.finfo(np.float16).smallest_normal, 0, x) for x in factors]
    product = factors[0] @ factors[1]
    return np.asarray(c + product.reshape(len(product), -1).take(of_c.cell_of, 1).reshape(c.shape))


def distribute(rows: Array, turned: bool) -> Array:
    """`ldmatrix`: from [subgroup, matrix, row, column] to [subgroup, lane, element].

    Four lanes in a row share each row of a matrix, and take two adjacent elements each.
    """
    subgroups, count = rows.shape[:2]
    pairs = (rows.swapaxes(2, 3) if turned else rows).reshape(subgroups, count, 32, 2)
    return pairs.swapaxes(1, 2).reshape(subgroups, 32, 2 * count)
