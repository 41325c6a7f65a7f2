"""Simplify integer and boolean operations as they are built.

Floats are left alone: `x * 0` and `x + 0` are not identities for them.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from attnc.ir.nodes import Operand, Value

_EXACT: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    "and": operator.and_,
    "or": operator.or_,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
}


def fold(name: str, operands: tuple[Value, ...]) -> Operand | None:
    """A simpler equivalent of the operation, or None. It may have fewer axes."""
    first = operands[0]
    if name == "select" and first.constant is not None:
        return operands[1] if first.constant else operands[2]
    if name == "not" and first.dtype.kind == "bool" and first.constant is not None:
        return not first.constant
    if first.dtype.is_float or len(operands) != 2:
        return None
    second = operands[1]
    left, right = first.constant, second.constant
    if left is not None and right is not None and name in _EXACT:
        exact: float = _EXACT[name](left, right)
        low, high = first.dtype.limits
        return exact if low <= exact <= high else None
    if left is not None and name in ("add", "mul", "and", "or"):
        first, right = second, left
    return None if right is None else _with_constant(name, first, right)


def _with_constant(name: str, value: Value, constant: int) -> Operand | None:
    if constant == 0 and name in ("add", "sub", "or", "shl", "shr"):
        return value
    if constant == 0 and name in ("mul", "and"):
        return constant
    if constant == 1 and name == "mul":
        return value
    if constant is True and name in ("and", "or"):
        return value if name == "and" else True
    if constant > 0 and constant.bit_count() == 1 and name in ("floordiv", "mod"):
        return value >> (constant.bit_length() - 1) if name == "floordiv" else value & constant - 1
    return None
