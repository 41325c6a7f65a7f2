"""The two ways to run on a card: on torch's tensors where they lie, or on copies of host arrays."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from attnc.errors import DeviceError
from attnc.ir.dtypes import U8
from attnc.runtime.arrays.view import View, allocator, compacted
from attnc.runtime.devices.cards import Card, Queued, card_for, lay_out
from attnc.runtime.devices.launcher import Job, bytes_of


def _card(jobs: Sequence[Job], tensors: Mapping[str, View]) -> Card:
    return card_for(jobs[0].target, next((x.place for x in tensors.values() if x.place), None))


def _workspaces(jobs: Sequence[Job]) -> tuple[list[dict[str, int]], int]:
    """Jobs run one after another, so all their workspaces start at the same address."""
    offsets, sizes = zip(*(lay_out(job.workspaces) for job in jobs), strict=True)
    return list(offsets), max(sizes)


def _at(start: int, offsets: Mapping[str, int]) -> list[tuple[str, int]]:
    return [(name, start + offset) for name, offset in offsets.items()]


class InPlace:
    """Queues jobs on torch's current stream, and never waits for the card.

    Memory comes from torch, which reuses it only in the order of that stream. Whatever is still
    on the host, such as a list of lengths, goes along by way of pinned memory.
    """

    def __init__(self, jobs: Sequence[Job], tensors: Mapping[str, View]) -> None:
        self.card = _card(jobs, tensors)
        on_host = {name: compacted(view) for name, view in tensors.items() if not view.place}
        self._offsets, self._sent_bytes = lay_out(on_host)
        self._sent = np.zeros(self._sent_bytes, np.uint8)
        for name, view in on_host.items():
            self._sent[self._offsets[name] :][: view.reach_bytes[1]] = bytes_of(view)
        self._queued = [Queued(self.card, job, {**tensors, **on_host}) for job in jobs]
        self._workspaces, size_bytes = _workspaces(jobs)
        shape = (self._sent_bytes + size_bytes,)
        self._allocate = (
            allocator(shape, U8, torch=True, place=self.card.place) if any(shape) else None
        )

    def run(self, addresses: Iterable[tuple[str, int]], keep_alive: object) -> None:
        scratch, start = self._allocate() if self._allocate else (None, 0)
        if scratch is not None and self._sent_bytes:
            pinned = sys.modules["torch"].from_numpy(self._sent).pin_memory()
            scratch[: self._sent_bytes].copy_(pinned, non_blocking=True)
        addresses, stream = [*addresses, *_at(start, self._offsets)], self.card.place.stream
        with self.card.current():
            for queued, offsets in zip(self._queued, self._workspaces, strict=True):
                queued.launch(addresses + _at(start + self._sent_bytes, offsets), stream)

    def wait(self) -> None:
        with self.card.current():
            self.card.driver.call("wait", self.card.place.stream)


class Copied:
    """Host arrays, copied into memory from the driver. Any that are on the card stay there."""

    def __init__(self, jobs: Sequence[Job], tensors: Mapping[str, View]) -> None:
        self._card = card = _card(jobs, tensors)
        self._stream, self._written = card.place.stream, jobs[0].plan.written
        self._queued = [Queued(card, job, tensors) for job in jobs]
        self._on_host = {name: view for name, view in tensors.items() if not view.place}
        offsets, copied_bytes = lay_out(self._on_host)
        workspaces, size_bytes = _workspaces(jobs)
        with card.current():
            self._start = card.driver.get("allocate", max(copied_bytes + size_bytes, 1))
        self._addresses = dict(_at(self._start, offsets))
        self._workspaces = [_at(self._start + copied_bytes, each) for each in workspaces]
        try:
            self._copy("upload", self._on_host)
        except BaseException:
            self.close()
            raise

    def _copy(self, verb: str, names: Iterable[str]) -> None:
        with self._card.current():
            for name in names:
                if not (view := self._on_host[name]).empty:
                    ends = (self._addresses[name], view.address)[:: 1 if verb == "upload" else -1]
                    self._card.driver.call(verb, *ends, view.reach_bytes[1], self._stream)
            self._card.driver.call("wait", self._stream)

    def run(self) -> None:
        with self._card.current():
            for queued, workspaces in zip(self._queued, self._workspaces, strict=True):
                queued.launch([*self._addresses.items(), *workspaces], self._stream)
            self._card.driver.call("wait", self._stream)

    def fetch(self) -> None:
        self._copy("download", self._on_host.keys() & self._written)

    def close(self) -> None:
        # After a kernel has faulted every call fails, and the first failure says the most.
        ignored = [DeviceError] if sys.exception() else []
        with contextlib.suppress(*ignored), self._card.current():
            self._card.driver.call("free", self._start)
