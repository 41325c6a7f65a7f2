"""Other processors' object code, run in emulators on the memory of ordinary calls.

One thread runs. So this shows neither speed, nor races, nor that Linux grants AMX.
"""

import tempfile
from pathlib import Path

from attnc.backends.targets import find_target
from attnc.runtime.binder import effect, forget_calls
from attnc.runtime.devices import processor
from attnc.runtime.devices.device import Device
from support.processors import bochs, qemu
from support.processors.image import Image

_EMULATORS = {"x86_64": bochs, "aarch64": qemu}


class EmulatedProcessor(Device):
    """It stands in for the CPU's device until the test ends. `ran` lists what it has run."""

    def __init__(self, monkeypatch, target):
        self.name, self.ran = target, []
        self._emulator = _EMULATORS[find_target(target).architecture]
        self._model = self._emulator.WITH_UNITS
        monkeypatch.setattr(processor, "device_for", lambda target, place: self)
        forget_calls()

    def remove_units(self):
        """From now on, an instruction of a matrix unit is a `Fault`."""
        self._model = self._emulator.WITHOUT_UNITS

    def launch(self, jobs, tensors):
        for job in jobs:
            views = {**tensors, **job.tensors}
            _run(self, job.compiled, views, {**job.scalars, "threads": 1})

    def run(self, artifact, views, scalars):
        image = Image(artifact, views, scalars)
        with tempfile.TemporaryDirectory() as folder:
            image.write_back(self._emulator.run(artifact, image, self._model, Path(folder)))
        self.ran.append(artifact)


_run = effect(EmulatedProcessor.run)
