"""Choose the dynamic sizes of a function's arguments, so that its op gets the described ones.

The graph between the arguments and the op gives equations among those sizes. Each that has one
unknown left, and is linear in it, settles that size.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from attnc.calls.description import Description
from attnc.calls.wrapper_graph import Node, Size, Values, in_order
from attnc.errors import InputError
from attnc.ir.dtypes import I64

_UNRELATED_SIZE = 2  # of a dimension that no equation settles
_PROBE = 720_720  # past any clamp, and a multiple of every small divisor
Place = tuple[int, int]  # an argument, and one of its dimensions


class Equation(NamedTuple):
    """Of two products."""

    left: Sequence[Size]
    right: Sequence[Size]
    is_exact: bool = True  # or else the left may be larger, as a whole number of pages is


def argument_shapes(described: Description) -> list[list[int]]:
    sizes: dict[Place, int] = {}

    def shapes(trial: dict[Place, int]) -> list[list[int]]:
        return [
            [trial.get((n, dim), _UNRELATED_SIZE) if x is None else x for dim, x in enumerate(each)]
            for n, each in enumerate(argument.shape for argument in described.arguments)
        ]

    def gap(equation: Equation, place: Place, size: int) -> int:
        values = Values([np.broadcast_to(False, x) for x in shapes(sizes | {place: size})])
        a, b = (
            math.prod(int(values[x]) if isinstance(x, Node) else x for x in side)
            for side in (equation.left, equation.right)
        )
        return a - b

    def solution(equation: Equation, place: Place) -> int | None:
        try:
            near, far = (gap(equation, place, x) for x in (_PROBE, 2 * _PROBE))
            size = _PROBE - near * _PROBE // (far - near) if far != near else -1
            left_over = gap(equation, place, size) if size >= 0 else -1
            return size if left_over == 0 or (left_over > 0 and not equation.is_exact) else None
        except (InputError, ValueError):
            return None

    pending = [(x, places) for x in _equations(described) if (places := _unknowns(x))]
    while pending := [(x, left) for x, places in pending if (left := places - sizes.keys())]:
        equation, places = next((x for x in pending if len(x[1]) == 1), (None, pending[0][1]))
        if equation is None:
            sizes[min(places)] = _UNRELATED_SIZE
        elif (size := solution(equation, min(places))) is None:
            pending = [x for x in pending if x[0] is not equation]
        else:
            sizes[min(places)] = size
    return shapes(sizes)


def _equations(described: Description) -> Iterator[Equation]:
    """What the function needs comes first, and then what was asked of the op."""
    if not (wiring := described.wiring):
        return
    for node in in_order(wiring.roots):
        if node.kind == "reshape":
            yield Equation(node.inputs[0].shape, node.shape)
        yield from (Equation([a], [b]) for a, b in _matched(node) if a is not b)
    for position, node in wiring.overwritten.items():
        for dim, size in enumerate(node.shape):
            if wiring.arguments[position].shape[dim : dim + 1] == (None,):
                yield Equation([Node("size", I64, detail=(position, dim))], [size])
    for name, node in wiring.operands.items():
        lengths = described.shape(name) if name in described.op.operands else ()
        for size, length in zip(node.shape[::-1], lengths[::-1], strict=False):
            yield Equation([size], [length], is_exact=False)


def _matched(node: Node) -> Iterator[tuple[Size, Size]]:
    """The sizes of its inputs that must be sizes of its own."""
    if node.kind == "spread":
        yield from zip(node.inputs[0].shape, (node.shape[dim] for dim in node.detail), strict=False)
    elif node.kind == "concat":
        for part in node.inputs:
            pairs = enumerate(zip(part.shape, node.shape, strict=False))
            yield from (pair for dim, pair in pairs if dim != node.detail)
    elif node.kind == "map":
        for slot in (term.detail for term in node.detail if term.name == "input"):
            yield from zip(node.inputs[slot].shape, node.shape, strict=False)


def _unknowns(equation: Equation) -> set[Place]:
    """Empty if it also depends on what a tensor holds."""
    nodes = in_order(x for x in (*equation.left, *equation.right) if isinstance(x, Node))
    if any(node.kind in ("argument", "result") for node in nodes):
        return set()
    return {node.detail for node in nodes if node.kind == "size"}
