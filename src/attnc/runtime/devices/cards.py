"""AMD and NVIDIA cards: which one runs a target, and queueing a program's kernels on it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache

from attnc.backends.targets.gpu import GPUS, Gpu
from attnc.errors import DeviceError, InputError
from attnc.ir.dtypes import U8
from attnc.runtime.arrays.library import stream_at
from attnc.runtime.arrays.places import Place
from attnc.runtime.devices.capture import beside_any_graph, refuse_capture
from attnc.runtime.devices.cuda import Cuda
from attnc.runtime.devices.device import Job, Run, Tensors, owners
from attnc.runtime.devices.driver import Driver
from attnc.runtime.devices.hip import Hip
from attnc.runtime.devices.loaded import Arguments, Loaded
from attnc.runtime.devices.remote import Remote, Staged
from attnc.runtime.devices.transfers import moved, room_for, sent, workspace_bytes

DRIVERS: dict[str, type[Driver]] = {"amd": Hip, "nvidia": Cuda}
CHOICE = "ATTNC_GPU_TARGET"


class Card(Remote):
    def __init__(self, driver: Driver, place: Place) -> None:
        self.driver, self.place = driver, place
        self.chip = driver.chip(place.number)
        self.name = self.chip.name
        # Code stays loaded, since queued work and captured graphs may still refer to it.
        self._loaded: dict[bytes, Loaded] = {}
        self._loading = threading.Lock()

    def __str__(self) -> str:
        return f"{self.name} ({self.chip.architecture})"

    @property
    def target(self) -> Gpu:
        if self.chip.target is None:
            known = ", ".join(name for name, x in GPUS.items() if x.vendor == self.place.vendor)
            raise DeviceError(
                f"attnc has no code for {self}, only for {known}; "
                'pass host arrays, with target "vulkan" or "host".'
            )
        return self.chip.target

    def default_target(self) -> Gpu:
        """For a call that names none. torch's own signatures have no place for one."""
        own = self.target
        if not (name := os.environ.get(CHOICE, "").strip()):
            return own
        if not (chosen := GPUS.get(name)) or chosen.vendor not in DRIVERS:
            known = ", ".join(name for name, x in GPUS.items() if x.vendor in DRIVERS)
            raise InputError(f"{CHOICE} is {name!r:.40}; choose one of {known}, or unset it.")
        if chosen.vendor != own.vendor or not self.driver.runs(self.chip, chosen):
            raise DeviceError(
                f"{CHOICE} is {name}, whose code does not run on {self}; "
                f"set it to {own.name}, or unset it."
            )
        return self.fitted(chosen)

    def fitted(self, target: Gpu) -> Gpu:
        """A card may run another chip's code and have less shared memory."""
        limit = min(target.memory_limit_bytes, self.chip.shared_bytes)
        return replace(target, memory_limit_bytes=limit)

    def current(self) -> AbstractContextManager[None]:
        return self.driver.using(self.place.number)

    def free_bytes(self) -> int:
        with self.current(), beside_any_graph(self.driver):
            return self.driver.get("memory", ctypes.byref(ctypes.c_size_t()), kind=ctypes.c_size_t)

    def launch(self, jobs: Sequence[Job], tensors: Tensors) -> None:
        """Memory comes from the results' library, which reuses it in the order of its stream."""
        result = tensors[jobs[0].plan.written[0]]
        if not _stay_on_card(jobs, tensors):
            super().launch(jobs, tensors)
            return
        tensors = {**tensors, **sent(tensors, result.library, self.place)}
        start = 0
        if size_bytes := workspace_bytes(jobs):
            tensors["scratch"] = result.library.allocate((size_bytes,), U8, self.place)
            start = tensors["scratch"].address
        queued, stream = self.packed(jobs, tensors, start), result.library.stream(self.place)
        for program, arguments in queued:
            program.launch(*arguments, stream, *owners(tensors))

    def repeatable(
        self, jobs: Sequence[Job], tensors: Tensors, call: Run
    ) -> AbstractContextManager[Run]:
        def run() -> None:
            call()
            self.wait()

        if _stay_on_card(jobs, tensors):
            return nullcontext(run)
        return super().repeatable(jobs, tensors, call)

    def stage(self, jobs: Sequence[Job], tensors: Tensors) -> Staged:
        refuse_capture()
        return _Copied(self, jobs, tensors)

    def packed(
        self, jobs: Sequence[Job], tensors: Tensors, start: int
    ) -> list[tuple[Loaded, Arguments]]:
        """Jobs run one after another, so all their workspaces lie at `start`."""
        queued = []
        for job in jobs:
            program, views = self._program(job), {**tensors, **moved(job.workspaces, start)}
            queued.append((program, program.arguments(job, views)))
        return queued

    def wait(self) -> None:
        with self.current():
            self.driver.call("wait", stream_at(self.place))

    def _program(self, job: Job) -> Loaded:
        with self._loading:
            if job.compiled.code not in self._loaded:
                self._loaded[job.compiled.code] = self._load(job)
            return self._loaded[job.compiled.code]

    def _load(self, job: Job) -> Loaded:
        driver, limit = self.driver, self.chip.shared_bytes
        if (needed := max(kernel.shared_bytes for kernel in job.plan.kernels)) > limit:
            raise DeviceError(
                f"The kernel needs {needed:,} bytes of shared memory, and {self} has {limit:,}; "
                f'compile for target "{self.target.name}" with memory_limit={limit}.'
            )
        with self.current(), beside_any_graph(driver):
            return Loaded(driver, self.place.number, job.compiled, self.chip.units)


def _stay_on_card(jobs: Sequence[Job], tensors: Tensors) -> bool:
    return all(tensors[name].place for name in jobs[0].plan.written)


class _Copied:
    """Host arrays, copied into memory from the driver. Any that are on the card stay there."""

    def __init__(self, card: Card, jobs: Sequence[Job], tensors: Tensors) -> None:
        self._card, self._written = card, jobs[0].plan.written
        self._on_host = {name: view for name, view in tensors.items() if not view.place}
        copied_bytes = room_for(self._on_host)
        with card.current():
            self._start = card.driver.get("allocate", max(copied_bytes + workspace_bytes(jobs), 1))
        self._copies = moved(self._on_host, self._start)
        try:
            self._jobs = card.packed(jobs, {**tensors, **self._copies}, self._start + copied_bytes)
            self._copy("upload", self._on_host, self._copies, self._on_host)
        except BaseException:
            self.close()
            raise

    def _copy(self, verb: str, names: Iterable[str], to: Tensors, source: Tensors) -> None:
        with self._card.current():
            for name in names:
                if size_bytes := source[name].reach_bytes[1]:
                    ends = to[name].address, source[name].address
                    self._card.driver.call(verb, *ends, size_bytes, stream_at(self._card.place))
        self._card.wait()

    def run(self) -> None:
        for program, arguments in self._jobs:
            program.launch(*arguments, stream_at(self._card.place))
        self._card.wait()

    def fetch(self) -> None:
        self._copy("download", self._on_host.keys() & self._written, self._on_host, self._copies)

    def close(self) -> None:
        # After a kernel has faulted every call fails, and the first failure says the most.
        ignored = [DeviceError] if sys.exception() else []
        with contextlib.suppress(*ignored), self._card.current():
            self._card.driver.call("free", self._start)


@cache
def cards(vendor: str) -> list[Card]:
    """There is at least one, or else a DeviceError that says what is missing."""
    driver = DRIVERS[vendor]()
    return [Card(driver, Place(vendor, number)) for number in range(driver.count)]


def card_at(place: Place) -> Card:
    found = cards(place.vendor)
    if not 0 <= place.number < len(found):
        raise DeviceError(
            f"An array is on {place}, but the driver finds {len(found)} devices; move it to one."
        )
    return found[place.number]


def device_for(target: Gpu, place: Place | None = None) -> Card:
    """The card at `place`, or the first that can run `target`."""
    choices = [card_at(place)] if place else cards(target.vendor)
    able = [card for card in choices if card.driver.runs(card.chip, target)]
    if not able:
        is_exact = target.vendor == "amd" or target.name.endswith("a")
        needs = "that very chip" if is_exact else "that chip or a later one"
        raise DeviceError(
            f"Code for {target.name} does not run on {', '.join(map(str, choices))}, "
            f"since it needs {needs}; "
            f'compile for target "{choices[0].target.name}", or with emulate=True.'
        )
    return next((card for card in able if card.target.name == target.name), able[0])
