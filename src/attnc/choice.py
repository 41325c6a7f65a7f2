"""What a search hands back, whatever the target."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from attnc.op.schedule import Tiling
from attnc.pipeline import Lowering

if TYPE_CHECKING:
    from attnc.gpu_pipeline import GpuLowering


class Choice(NamedTuple):
    tiling: Tiling
    lowering: Lowering | GpuLowering
    notes: list[str]
