"""Bisection, for one scalar."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from attnc.ir import ops
from attnc.ir.dtypes import F32, I32, INDEX
from attnc.ir.nodes import Value


def first_not(holds: Callable[[Value], Value], start: Value, stop: Value) -> Value:
    """The first index from `start` up to `stop` of which `holds` is false, or else `stop`.

    Whatever `holds` answers, it is asked only about indices in that range.
    """
    exponent = (stop - start).to(F32).bits_as(I32) >> 23
    steps = (exponent - 126).to(INDEX)  # the length has no more bits than this

    def halve(_: Value, ends: Sequence[Value]) -> Sequence[Value]:
        low, high = ends
        middle = low + high >> 1

        def look() -> Sequence[Value]:
            is_before = holds(middle)
            return ops.where(is_before, middle + 1, low), ops.where(is_before, high, middle)

        return ops.branch(low < high, look, lambda: ends)

    return ops.loop(0, steps, 1, [start, stop], halve)[0]
