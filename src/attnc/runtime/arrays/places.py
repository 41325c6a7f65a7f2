"""The GPU whose memory an array lies in. An array in host memory has no place."""

from __future__ import annotations

import sys
from typing import Any, Literal, NamedTuple

from attnc.errors import DeviceError


class Place(NamedTuple):
    vendor: Literal["amd", "nvidia"]
    number: int

    def __str__(self) -> str:
        return f"cuda:{self.number}"  # as torch calls it, on either vendor's cards

    @property
    def stream(self) -> int:
        """Where work is queued now: torch's current stream, or else the default one."""
        torch = sys.modules.get("torch")
        if torch is None or not torch.cuda.is_initialized():
            return 0
        return int(torch.cuda.current_stream(self.number).cuda_stream)


def place_of_tensor(name: str, tensor: Any) -> Place | None:
    if tensor.is_cpu:
        return None
    if not tensor.is_cuda:
        raise DeviceError(
            f"{name} is on {tensor.device}, but attnc runs on CPUs and on AMD and NVIDIA GPUs; "
            "move it to one."
        )
    return Place("amd" if sys.modules["torch"].version.hip else "nvidia", tensor.get_device())


def where(place: Place | None) -> str:
    return f"on {place}" if place else "in host memory"
