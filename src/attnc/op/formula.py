"""A traced mod: a small expression graph that can be hashed, compiled and evaluated.

Every number and array that the mod captured is a run-time parameter, so the graph holds only
the mod's structure.
"""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

Kind = Literal["bool", "int", "float"]

# Positions, and any captured integer that is not marked wide, are smaller than this in size.
# Three of them add up in 32 bits, and that doubles the lanes of most masks.
SMALL = 2**29


class Term(NamedTuple):
    """One node. `inputs` are the positions of earlier terms, all of one kind except a condition.

    Leaves:
        score
        coordinate      `detail` is "b", "h", "p" or "key"
        axis            the position along the op's axis `detail`
        const           the number `detail`
        number, wide    the run-time parameter `detail`
    Others:
        lookup          table `detail` at `inputs`; negative indices wrap, then all are clamped
        cast            to `kind`; from float to int it truncates
        narrow          through the type named `detail`, and back
        steer           its first input, but with the derivative of its second
        select, and the elementwise operations of the IR, where `min` and `max` keep a NaN

    Integers have 64 bits, and floats at least the op's type of sums.
    """

    name: str
    kind: Kind
    inputs: tuple[int, ...] = ()
    detail: str | float | None = None


Formula: TypeAlias = tuple[Term, ...]  # the last term is the result
