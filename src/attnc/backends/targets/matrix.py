"""Matrix instructions, as every kind of target lists them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from attnc.ir.dtypes import BF16, DType


@dataclass(frozen=True)
class Matrix:
    """C[m, n] += A[m, k] @ B[k, n], with A and B in one of `types`, and C in f32."""

    name: str
    m: int
    n: int
    k: int
    types: tuple[DType, ...]


def common_type(types: Iterable[DType]) -> DType | None:
    """The type in which operands of these types meet, if they need no wider one.

    A float of one byte is exact in any of two.
    """
    first, *others = {dtype for dtype in types if dtype.size_bytes > 1} or {BF16}
    return None if others else first
