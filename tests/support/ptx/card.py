"""The interpreter in place of a card, so that any call for an NVIDIA target runs its PTX."""

import numpy as np

from attnc.backends import abi
from attnc.runtime.arrays.view import view_of
from attnc.runtime.binder import forget_calls
from attnc.runtime.devices import cards
from attnc.runtime.devices.device import pack
from attnc.runtime.devices.remote import Remote
from support.ptx import Module


class InterpretedCard(Remote):
    name = "an interpreted card"

    def __init__(self, monkeypatch):
        self.shared_end = 0  # one past the highest byte of shared memory that has been touched
        self.declared_bytes = 0  # the most that a report gave
        monkeypatch.setattr(cards, "device_for", lambda target, place: self)
        forget_calls()

    def stage(self, jobs, tensors):
        self._jobs, self._tensors = jobs, tensors
        return self

    def run(self):
        for job in self._jobs:
            views = dict(self._tensors)
            for name, view in job.workspaces.items():
                room = np.full(view.reach_bytes[1], 0xFF, np.uint8)
                views[name] = view._replace(address=view_of(name, room).address, owner=room)
            regions = [(view.address, view.reach_bytes[1]) for view in views.values()]
            self._launch(job, bytes(pack(job.compiled.signature, views, job.scalars)), regions)
            self.declared_bytes = max(self.declared_bytes, job.compiled.report["memory_bytes"])

    def _launch(self, job, parameters, regions):
        module = Module(job.compiled.code)
        for (name, threads, shared_bytes, _), items in zip(
            job.plan.kernels, job.items, strict=True
        ):
            assert module.entries[abi.gpu_symbol(name)].threads == threads
            module.launch(abi.gpu_symbol(name), parameters, items, shared_bytes, regions)
        self.shared_end = max(self.shared_end, module.shared_end)

    def fetch(self):
        """The interpreter works in place."""

    def close(self):
        self._jobs = self._tensors = None
