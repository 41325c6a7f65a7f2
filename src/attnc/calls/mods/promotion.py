"""Which type torch or NumPy gives a result, and which of the two a mod was written for."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from attnc.ir.dtypes import BOOL, BY_LONG_NAME, F16, F32, F64, I8, I16, I32, I64, U64, DType

Name = Literal["torch", "numpy"]
NUMBER, SCALAR, GRID = range(3)  # a Python number, an array of no dimensions, any other array
_CATEGORIES = {"bool": 0, "int": 1, "uint": 1, "float": 2}


class Type(NamedTuple):
    dtype: DType
    standing: int = GRID


class Dialect:
    """The library whose rules apply. It is that of the call's arrays, unless the mod shows another.

    Functions, methods and tensors show it. A NumPy table is only a hint, since torch can use one.
    """

    __slots__ = ("_default", "_hinted", "has_mattered", "name", "shown")

    def __init__(self, name: Name, *, is_final: bool = False) -> None:
        self.name = self._default = name
        self.shown: tuple[Name, ...] = ("torch", "numpy") if is_final else ()
        self._hinted = self.has_mattered = False

    def show(self, name: Name, *, hint: bool = False) -> None:
        if hint:
            self._hinted = True
        elif name in self.shown:
            return
        else:
            self.shown += (name,)
        self.name = self.name if self.has_mattered else self.meant

    @property
    def meant(self) -> Name:
        if len(self.shown) == 1:
            return self.shown[0]
        return "numpy" if self._hinted and not self.shown else self._default

    @property
    def is_torch(self) -> bool:
        self.has_mattered = True
        return self.name == "torch"

    def common(self, *types: Type) -> Type:
        in_torch, in_numpy = _common(types)
        if in_torch is in_numpy:
            assert in_torch is not None
            return in_torch
        if not self.is_torch:
            return in_numpy
        return in_torch or Type(_default_float(), max(x.standing for x in types))

    def floating(self, dtype: DType, *, divides: bool = False) -> DType:
        """What a function of real numbers makes of this type."""
        if dtype.is_float:
            return dtype
        if self.is_torch:
            return _default_float()
        return F64 if divides else {1: F16, 2: F32}.get(dtype.size_bytes, F64)

    def counting(self, dtype: DType) -> DType:
        """What arithmetic that has no meaning for booleans makes of this type."""
        return dtype if dtype is not BOOL else I64 if self.is_torch else I8

    def summing(self, dtype: DType) -> DType:
        if dtype.is_float:
            return dtype
        return U64 if dtype.kind == "uint" and not self.is_torch else I64


def _default_float() -> DType:
    torch = sys.modules.get("torch")
    return BY_LONG_NAME[str(torch.get_default_dtype()).removeprefix("torch.")] if torch else F32


@functools.cache
def _common(types: tuple[Type, ...]) -> tuple[Type | None, Type]:
    """In torch, where None stands for its default float, and in NumPy."""
    standing = max(x.standing for x in types)
    dtype, in_numpy = _in_torch(types), Type(_in_numpy(types), standing)
    if dtype is in_numpy.dtype:
        return in_numpy, in_numpy
    return Type(dtype, standing) if dtype else None, in_numpy


def _in_torch(types: Sequence[Type]) -> DType | None:
    """Of the highest category, only the operands with the highest standing count."""
    top = max((_CATEGORIES[x.dtype.kind], x.standing) for x in types)
    if top == (_CATEGORIES["float"], NUMBER):
        return None
    leading = (x.dtype for x in types if (_CATEGORIES[x.dtype.kind], x.standing) == top)
    return functools.reduce(_promoted, leading)


def _promoted(a: DType, b: DType) -> DType:
    if a is b:
        return a
    if a.kind == b.kind:
        return F32 if a.size_bytes == b.size_bytes else max(a, b, key=lambda x: x.size_bytes)
    signed, unsigned = (a, b) if a.kind == "int" else (b, a)
    return {2: I16, 4: I32}.get(max(signed.size_bytes, 2 * unsigned.size_bytes), I64)


def _in_numpy(types: Sequence[Type]) -> DType:
    """A Python number counts only if it is of a higher category than every array."""
    arrays = [x.dtype for x in types if x.standing != NUMBER]
    top = max((_CATEGORIES[x.kind] for x in arrays), default=-1)
    numbers = [x.dtype for x in types if _CATEGORIES[x.dtype.kind] > top]
    return functools.reduce(_added, sorted(arrays + numbers, key=lambda x: not x.is_float))


def _added(a: DType, b: DType) -> DType:
    """`result_type` knows nothing of bf16."""
    return BY_LONG_NAME[np.add.resolve_dtypes((a.numpy, b.numpy, None))[-1].name]
