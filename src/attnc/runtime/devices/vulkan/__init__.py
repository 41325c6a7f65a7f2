"""Run kernels on a Vulkan adapter, through wgpu."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from attnc.backends.targets.gpu import GPUS, Gpu
from attnc.errors import DeviceError
from attnc.runtime.arrays.view import View
from attnc.runtime.devices.vulkan import adapter

if TYPE_CHECKING:
    from attnc.runtime.devices.launcher import Job, Staged


def target() -> Gpu:
    """The adapter's. With none, code can still be compiled for what every adapter offers."""
    try:
        adapter.adapters()
    except DeviceError:
        return GPUS["vulkan"]
    return adapter.chosen_adapter().target


def check_runs_here(target: Gpu) -> None:
    """What a kernel needs of the adapter is read from its code, when that is first run."""
    adapter.chosen_adapter()


def device_name() -> str:
    return adapter.chosen_adapter().name


def stage(jobs: Sequence[Job], tensors: Mapping[str, View]) -> Staged:
    from attnc.calls.cutting.launch import Launch

    return Launch(adapter.chosen_adapter(), jobs, tensors)
