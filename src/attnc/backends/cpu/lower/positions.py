"""Walk along an axis in steps, minding its edge."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from attnc.ir import ops
from attnc.ir.lane_ops import quotient
from attnc.ir.nodes import Axis, Value


@dataclass(frozen=True, slots=True)
class At:
    """`width` neighbouring positions of one axis."""

    index: Value
    width: int = 1
    count: Value | None = None  # how many of them exist, if perhaps not all
    safe: Value | None = None  # for a row that may not exist: one that does, to address tensors by
    unrolled: int | None = None  # in an unrolled loop: how far `index` is past its counter
    anchor: Value | None = None  # an index in the same panel, which an inner loop leaves fixed

    def rows(self) -> list[At]:
        """The same positions, one by one."""
        if self.count is None or self.count.constant is not None:
            count = self.width if self.count is None else self.count.constant
            return [At(self.index + row) for row in range(count)]
        last = self.index + (self.count - 1)
        indices = [self.index + row for row in range(1, self.width)]
        return [At(self.index), *(At(index, safe=ops.minimum(index, last)) for index in indices)]


Place: TypeAlias = Mapping[Axis, At]
Body: TypeAlias = Callable[[At, Sequence[Value]], Sequence[Value]]


def walk(
    start: Value,
    stop: Value,
    width: int,
    carried: Sequence[Value],
    body: Body,
    *,
    unroll: int = 1,
    peel: bool = False,
) -> Sequence[Value]:
    """Cover start..stop, `width` positions at a time.

    A last, partial step has its own copy of the body if its length is known, or if `peel` or
    `unroll` asks for whole steps that test nothing.
    """

    def partial(index: Value, values: Sequence[Value]) -> Sequence[Value]:
        count = ops.minimum(stop - index, width) if width > 1 else None
        return body(At(index, width, count), values)

    def whole(times: int) -> Callable[[Value, Sequence[Value]], Sequence[Value]]:
        def run(index: Value, values: Sequence[Value]) -> Sequence[Value]:
            for distance in range(0, times * width, width):
                values = body(
                    At(index + distance, width, unrolled=distance if times > 1 else None), values
                )
            return values

        return run

    repeats = [unroll] if unroll > 1 else []
    if width > 1 and (peel or (stop - start).constant is not None):
        repeats.append(1)
    for times in repeats:
        step, length = times * width, ops.maximum(stop - start, 0)
        is_cheap = step.bit_count() == 1 or length.constant is not None
        end = stop - (length % step if is_cheap else length - quotient(length, step) * step)
        carried = ops.loop(start, end, step, carried, whole(times))
        start = end
    return ops.loop(start, stop, width, carried, partial)


def visit(
    steps: Sequence[tuple[Axis, Value, int, bool]], place: Place, body: Callable[[Place], object]
) -> None:
    """Nested loops, outermost first. Each step is (axis, extent, width, peel)."""
    if not steps:
        body(place)
        return
    (axis, extent, width, peel), *inner = steps

    def run(at: At, nothing: Sequence[Value]) -> Sequence[Value]:
        visit(inner, {**place, axis: at}, body)
        return nothing

    walk(ops.const(0), extent, width, (), run, peel=peel)
