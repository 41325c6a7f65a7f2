"""What a search hands back, whatever the target."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from attnc.backends.cpu.pipeline import Lowering
from attnc.op.schedule import Tiling

if TYPE_CHECKING:
    from attnc.backends.gpu.pipeline import GpuLowering


class Choice(NamedTuple):
    tiling: Tiling
    lowering: Lowering | GpuLowering
    notes: list[str]
