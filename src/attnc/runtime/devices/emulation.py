"""The emulator as a device. It works in place, so it has nothing to fetch or to free."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from attnc.backends.targets.gpu import Gpu
from attnc.errors import DeviceError
from attnc.runtime.arrays.places import Place
from attnc.runtime.arrays.view import View
from attnc.runtime.devices.device import Job, Tensors
from attnc.runtime.devices.remote import Remote, Staged
from attnc.runtime.emulator import emulate


class Emulator(Remote):
    def __init__(self, target: Gpu, place: Place | None) -> None:
        if place:
            raise DeviceError(
                f"The arrays are on {place}, but emulation is on the CPU; move them there."
            )
        self.name, self._target = f"an emulated {target.name}", target

    def can_take(self, view: View) -> bool:
        return view.is_aligned

    def stage(self, jobs: Sequence[Job], tensors: Tensors) -> Staged:
        return _Emulation(self._target, jobs, tensors)


@dataclass
class _Emulation(Staged):
    target: Gpu
    jobs: Sequence[Job]
    tensors: Tensors

    def run(self) -> None:
        for job in self.jobs:
            emulate(job.compiled.lane, self.target, self.tensors, job.scalars)


device_for = Emulator
