"""Drive a tile program through the stages that a back end lists.

CPU: tile -> placed      -> plan -> lane -> llvm -> assembly
GPU: tile -> distributed -> pipelined -> plan -> lane -> llvm -> assembly, or lane -> wgsl
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from attnc.backends.abi import ENTRY, Signature
from attnc.backends.arena import Placed
from attnc.backends.guards import exclusive
from attnc.backends.launch_plan import LaunchPlan
from attnc.ir.nodes import Program
from attnc.ir.printer import print_program
from attnc.ir.verify import verify
from attnc.lazy import lazy_property


class Stage(NamedTuple):
    make: Callable[[Lowering], Any]  # from earlier stages
    show: Callable[[Lowering], str] | None = None  # a program or a text shows as itself


class Usage(NamedTuple):
    """What one kernel takes, as its assembler reports it. None stands for what that leaves out."""

    registers: int | None  # of 4 bytes, for one thread
    spills: int | None  # registers that one thread keeps in memory
    scalar_spills: int = 0  # AMD's scalar registers that are kept in lanes of a vector register
    is_serialised: bool = False  # whether it waits for each product that was to run on its own


class Backend(Protocol):
    stages: dict[str, Stage]  # in order, after "tile"; "plan" and "lane" are among them

    def buffers(self, lowering: Lowering) -> Iterable[Placed]:
        """From the plan alone, so that a search can drop a schedule before any code is made."""

    def code(self, lowering: Lowering, entry: str) -> bytes:
        """What a device loads. Code that a linker may meet exports `entry`."""

    def interface(self, lowering: Lowering) -> tuple[Signature, LaunchPlan | None]:
        """How the code is called."""

    def usage(self, lowering: Lowering) -> Sequence[Usage]:
        return ()


@dataclass(frozen=True, eq=False)
class Lowering:
    """The stages of one tile program. Each is worked out when it is first asked for."""

    backend: Backend
    tile: Program
    target: Any  # of the kind that the back end takes
    tactics: Any = None  # the back end's own choices
    _made: dict[str, Any] = field(init=False, default_factory=dict)

    @property
    def stages(self) -> tuple[str, ...]:
        return ("tile", *self.backend.stages)

    @exclusive
    def __getitem__(self, stage: str) -> Any:
        if stage not in self._made:
            self._made[stage] = (
                verify(self.tile) if stage == "tile" else self.backend.stages[stage].make(self)
            )
        return self._made[stage]

    def text(self, stage: str) -> str:
        if stage != "tile" and (show := self.backend.stages[stage].show):
            return show(self)
        made = self[stage]
        return made if isinstance(made, str) else print_program(made)

    @lazy_property
    def lane(self) -> Program:
        return verify(self["lane"])

    @lazy_property
    def buffers(self) -> list[Placed]:
        return list(self.backend.buffers(self))

    @property
    def arena_bytes(self) -> int:
        """Kernels run one after another, so they share the arena."""
        return max((x.offset_bytes + x.size_bytes for x in self.buffers), default=0)

    @lazy_property
    def code(self) -> bytes:
        return self.backend.code(self, ENTRY)

    @lazy_property
    def usage(self) -> Sequence[Usage]:
        return self.backend.usage(self)

    @property
    def registers(self) -> int | None:
        return max((x.registers for x in self.usage if x.registers is not None), default=None)

    @property
    def spills(self) -> int | None:
        return max((x.spills for x in self.usage if x.spills is not None), default=None)


def show_buffers(lowering: Lowering) -> str:
    return "".join(f"{buffer}\n" for buffer in lowering.buffers)
