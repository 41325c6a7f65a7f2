"""What a search hands back, whatever the target."""

from __future__ import annotations

from typing import NamedTuple

from attnc.op.schedule import Tiling
from attnc.pipeline import Lowering


class Choice(NamedTuple):
    tiling: Tiling
    lowering: Lowering
    notes: list[str]
