"""The interpreter in place of a card, so that any call for an NVIDIA target runs its PTX."""

import struct

import numpy as np

from attnc.backends import abi
from attnc.runtime.arrays.view import view_of
from attnc.runtime.binder import forget_calls
from attnc.runtime.boxes import map_shape
from attnc.runtime.devices import cards
from attnc.runtime.devices.device import pack
from attnc.runtime.devices.remote import Remote
from support.ptx import Module, tensor_maps


def laid_out(entry, values):
    """The parameter space, from the bytes of each parameter."""
    space = b""
    for (offset, size), value in zip(entry.parameters.values(), values, strict=True):
        assert len(value) == size
        space = space.ljust(offset, b"\xff") + value
    return space


def _word_and_map(box, view):
    found = view and map_shape(box, view.address, view.shape, view.strides_bytes)
    if not found:
        return bytes(8), bytes(tensor_maps.SIZE_BYTES)
    rank = len(view.shape)
    encoded = tensor_maps.encode(
        tensor_maps.UINT16, rank, view.address, *found, [1] * rank, 0, 3, 2, 0
    )
    return struct.pack("q", found.rows), encoded


def _parameters(job, views):
    words = pack(job.compiled.signature, views, job.scalars)
    boxes = [_word_and_map(box, views.get(box.tensor)) for box in job.plan.boxes]
    plain = [words[at : at + 8] for at in range(0, len(words), 8)]
    return plain + [word for word, _ in boxes] + [encoded for _, encoded in boxes]


class InterpretedCard(Remote):
    name = "an interpreted card"
    units = 2  # so few that a persistent kernel loops
    producers_first = True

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
            self._launch(job, _parameters(job, views), regions)
            self.declared_bytes = max(self.declared_bytes, job.compiled.report["memory_bytes"])

    def _launch(self, job, parameters, regions):
        module = Module(job.compiled.code, self.producers_first)
        for (name, threads, shared_bytes, _), items in zip(
            job.plan.kernels, job.items, strict=True
        ):
            entry = module.entries[symbol := abi.gpu_symbol(name)]
            assert entry.threads == threads
            workgroups = min(items, self.units) if name in job.plan.persistent else items
            module.launch(symbol, laid_out(entry, parameters), workgroups, shared_bytes, regions)
        self.shared_end = max(self.shared_end, module.shared_end)

    def fetch(self):
        """The interpreter works in place."""

    def close(self):
        self._jobs = self._tensors = None
