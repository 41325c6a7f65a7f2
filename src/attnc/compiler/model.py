"""What the search asks of a kind of target. `cpu_model` and `gpu_model` are the two answers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import astuple
from typing import Any, NamedTuple, Protocol

from attnc.backends.pipeline import Backend, Lowering
from attnc.op.attention_op import AttentionOp
from attnc.op.schedule import Schedule, Tiling


class Candidate(NamedTuple):
    """Its figures are estimates, which only order the search and spare it hopeless work."""

    tiling: Tiling
    cost: float  # of a score, in the model's own unit of time
    memory_bytes: int
    registers: int = 0  # where no assembler reports them, they never run out
    most_registers: int = 0
    tactics: Any = None  # for the back end
    fallback: Any = None  # tactics as good as those, to be tried if those spill a little


class Attempt(NamedTuple):
    candidate: Candidate
    lowering: Lowering


class Model(Protocol):
    MEMORY: str  # as an error names it

    def backend(self, target: Any) -> Backend: ...

    def capacity_bytes(self, target: Any) -> float:
        """The fast memory that the hardware has, whatever limit is set."""

    def suited(self, op: AttentionOp, target: Any) -> Any:
        """The target, with whatever of its own choices depend on the op."""

    def ranked(self, op: AttentionOp, schedule: Schedule, target: Any) -> Sequence[Candidate]:
        """Those that follow `schedule`, in the order in which to try them."""

    def is_too_large(self, candidate: Candidate, miss: Attempt, limit_bytes: int) -> bool:
        """Whether it will pass the limit, given that `miss` did."""

    def obstacle(self, candidate: Candidate, limit_bytes: int) -> str:
        """What ruled it out, to begin a sentence."""

    def instruction(self, lowering: Lowering) -> str | None:
        """The name of the matrix instruction that its products use."""

    def notes(self, op: AttentionOp, schedule: Schedule, chosen: Attempt) -> Iterator[str]: ...

    def more_sizes(
        self, op: AttentionOp, target: Any, largest: dict[str, int]
    ) -> dict[str, set[int]]:
        """By field, what tuning may try besides the candidates' tiles, which reach `largest`."""


def is_complete(schedule: Schedule) -> bool:
    """Such a schedule, as reports and tuning give, stands for the kernel that it came from.

    That matters because the compiler's own tiles of rows and parts of keys adapt to the lengths.
    """
    return None not in (*astuple(schedule)[:5], schedule.fused)


def notes_on_sizes(op: AttentionOp, schedule: Schedule, tiling: Tiling) -> Iterator[str]:
    if tiling.shortest_split > 1 and tiling.key_splits > 1:
        when = ", if rows are too few to fill the card" if tiling.fills_card else ""
        yield f"Keys are split into parts of at least {tiling.shortest_split:,}{when}."
    for name, size in (("head_tile", op.head_dim), ("value_tile", op.value_dim)):
        if (getattr(schedule, name) or 0) > max(size, 1):
            yield f"{name}={getattr(schedule, name)} is more than the whole axis, which has {size}."
