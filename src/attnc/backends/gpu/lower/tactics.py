"""The choices that a GPU's lowering leaves to the search."""

from __future__ import annotations

from dataclasses import dataclass

from attnc.backends.targets.gpu import Mma


@dataclass(frozen=True)
class Tactics:
    """Choices that trade registers and shared memory for time."""

    matrix: Mma | None = None  # for every product; None for multiply-adds
    prefetches: bool = True
    holds: bool = True  # whether an operand that a loop reuses is kept in registers
    overlays: bool = False  # whether buffers of one loop may share memory, at the cost of barriers
    # In kernels with products, how many lie along the major axis, and along the others.
    subgroups: tuple[int, int] = (1, 1)
    registers: int | None = None  # the most that an assembler may give a thread of those kernels
