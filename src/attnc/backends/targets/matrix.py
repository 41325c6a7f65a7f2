"""Matrix instructions, as every kind of target lists them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from attnc.ir.dtypes import DType


@dataclass(frozen=True)
class Matrix:
    """C[m, n] += A[m, k] @ B[k, n], with A and B in one of `types`, and C in f32."""

    name: str
    m: int
    n: int
    k: int
    types: tuple[DType, ...]

    def takes(self, dtype: DType) -> bool:
        return dtype in self.types


_Listed = TypeVar("_Listed", bound=Matrix)


def choose(
    matrices: Iterable[_Listed],
    dtype: DType | None,
    suits: Callable[[_Listed, DType], bool] = Matrix.takes,
) -> _Listed | None:
    """The instruction for factors of this type, if any `suits` them. A list has its best first."""
    return next((matrix for matrix in matrices if dtype and suits(matrix, dtype)), None)


def common_type(types: Iterable[DType], for_fp8: DType) -> DType | None:
    """The type in which operands of these types meet, if they need no wider one.

    A float of one byte is exact in any of two, so if all are such, they meet in `for_fp8`.
    """
    first, *others = {dtype for dtype in types if dtype.size_bytes > 1} or {for_fp8}
    return None if others else first
