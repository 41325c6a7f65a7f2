"""What a back end hands to a device: the code, and all that launching it takes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from attnc.backends.abi import ENTRY, Signature
from attnc.backends.guards import exclusive
from attnc.backends.launch_plan import LaunchPlan
from attnc.backends.targets import Target
from attnc.errors import UnsupportedError
from attnc.ir.nodes import Program

if TYPE_CHECKING:
    from attnc.backends.pipeline import Lowering


@dataclass(frozen=True, eq=False)
class Artifact:
    target: Target
    code: bytes
    signature: Signature
    report: dict[str, Any]
    entry: str = ENTRY
    plan: LaunchPlan | None = None  # for a GPU
    lower: Callable[[], Lowering] | None = None  # code that was loaded has none

    @property
    @exclusive
    def lane(self) -> Program:
        """What the code was made from. It is large, so only the latest few are kept."""
        if self.lower is None:
            raise UnsupportedError(
                "A saved kernel holds only machine code, which cannot be emulated; "
                "compile its op with emulate=True."
            )
        return self.lower().lane
