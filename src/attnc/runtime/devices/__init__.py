"""Where compiled code runs: which target a call means, and the launchers of GPUs.

A launcher is imported only when it is needed, and so is its driver.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from attnc.backends.targets import find_target
from attnc.backends.targets.cpu import Cpu, host
from attnc.backends.targets.gpu import Gpu
from attnc.errors import DeviceError
from attnc.runtime import jit
from attnc.runtime.arrays.places import Place
from attnc.runtime.arrays.view import View

if TYPE_CHECKING:
    from attnc.runtime.devices.launcher import Job, Staged


class Emulated(NamedTuple):
    """In place of a target's name, it has any call run in the emulator."""

    target: Gpu


def resolve(name: object, place: Place | None = None) -> Cpu | Gpu:
    """The target that `name` means here. None stands for the processor that `place` belongs to."""
    if isinstance(name, Cpu | Gpu | Emulated):
        return name.target if isinstance(name, Emulated) else name
    if name is None and place:
        from attnc.runtime.devices.cards import card_at

        return card_at(place).target
    target = host() if name is None else find_target(name)
    if isinstance(target, Gpu) and target.vendor == "vulkan":
        from attnc.runtime.devices import vulkan

        return vulkan.target()
    return target


def check_runs_here(target: Cpu | Gpu, place: Place | None = None) -> None:
    """With a `place`, it must run on arrays that lie there."""
    if place and not (isinstance(target, Gpu) and target.vendor == place.vendor):
        raise DeviceError(
            f"The arrays are on {place}, which code for {target.name} cannot reach; move them to "
            f'the host, or use target "{resolve(None, place).name}".'
        )
    if isinstance(target, Cpu):
        jit.check_runs_here(target)
    elif target.vendor == "vulkan":
        from attnc.runtime.devices import vulkan

        vulkan.check_runs_here(target)
    else:
        from attnc.runtime.devices.cards import card_for

        card_for(target, place)


def device_name(target: Cpu | Gpu) -> str:
    if isinstance(target, Cpu):
        return target.model
    if target.vendor == "vulkan":
        from attnc.runtime.devices import vulkan

        return vulkan.device_name()
    from attnc.runtime.devices.cards import card_for

    return card_for(target).name


def free_bytes(target: Cpu | Gpu) -> int | None:
    """Of a card's memory. Other processors do not tell."""
    if isinstance(target, Cpu) or target.vendor == "vulkan":
        return None
    from attnc.runtime.devices.cards import card_for

    return card_for(target).free_bytes()


def stage(jobs: Sequence[Job], tensors: Mapping[str, View]) -> Staged:
    """Make the jobs ready to run on the GPU that they were compiled for."""
    if jobs[0].target.vendor == "vulkan":
        from attnc.runtime.devices import vulkan

        return vulkan.stage(jobs, tensors)
    from attnc.runtime.devices.transfers import Copied

    return Copied(jobs, tensors)
