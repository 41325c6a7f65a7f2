"""AMD and NVIDIA cards: which one runs a target, and queueing a program's kernels on it."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from functools import cache
from typing import NamedTuple

from attnc.backends import abi
from attnc.backends.targets.gpu import GPUS, Gpu
from attnc.errors import DeviceError
from attnc.runtime.arrays.places import Place
from attnc.runtime.arrays.view import View
from attnc.runtime.devices.cuda import Cuda
from attnc.runtime.devices.driver import Driver
from attnc.runtime.devices.hip import Hip
from attnc.runtime.devices.launcher import Job
from attnc.runtime.launch import pack

DRIVERS: dict[str, type[Driver]] = {"amd": Hip, "nvidia": Cuda}
_ALIGNMENT_BYTES = 256  # as the drivers give


class _Function(NamedTuple):
    handle: int
    threads: int
    dynamic_shared_bytes: int
    most_workgroups: int


class Card:
    def __init__(self, driver: Driver, place: Place) -> None:
        self.driver, self.place = driver, place
        self.chip = driver.chip(place.number)
        self.name = self.chip.name
        # Code stays loaded, since queued work and captured graphs may still refer to it.
        self._loaded: dict[bytes, list[_Function]] = {}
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

    def current(self) -> AbstractContextManager[None]:
        return self.driver.using(self.place.number)

    def free_bytes(self) -> int:
        with self.current():
            return self.driver.get("memory", ctypes.byref(ctypes.c_size_t()), kind=ctypes.c_size_t)

    def functions(self, job: Job) -> list[_Function]:
        with self._loading:
            if job.compiled.code not in self._loaded:
                self._loaded[job.compiled.code] = self._load(job)
            return self._loaded[job.compiled.code]

    def _load(self, job: Job) -> list[_Function]:
        driver, limit = self.driver, self.target.memory_limit_bytes
        if (needed := max(kernel.shared_bytes for kernel in job.plan.kernels)) > limit:
            raise DeviceError(
                f"The kernel needs {needed:,} bytes of shared memory, and {self} has {limit:,}; "
                f'compile for target "{self.target.name}" with memory_limit={limit}.'
            )
        functions = []
        with self.current():
            module = driver.get("load", job.compiled.code)  # bytes end in the NUL that PTX needs
            for name, threads, shared_bytes, _ in job.plan.kernels:
                handle = driver.get("function", module, abi.gpu_symbol(name).encode())
                dynamic_bytes = driver.reserve(handle, shared_bytes)
                most = driver.most_workgroups(threads)
                functions.append(_Function(handle, threads, dynamic_bytes, most))
        return functions


@cache
def cards(vendor: str) -> list[Card]:
    """There is at least one, or else a DeviceError that says what is missing."""
    driver = DRIVERS[vendor]()
    return [Card(driver, Place(vendor, number)) for number in range(driver.count)]  # type: ignore[arg-type]


def card_at(place: Place) -> Card:
    found = cards(place.vendor)
    if not 0 <= place.number < len(found):
        raise DeviceError(
            f"An array is on {place}, but the driver finds {len(found)} devices; move it to one."
        )
    return found[place.number]


def card_for(target: Gpu, place: Place | None = None) -> Card:
    """The card at `place`, or the first that can run `target`."""
    choices = [card_at(place)] if place else cards(target.vendor)
    able = [card for card in choices if card.driver.runs(card.chip, target)]
    if not able:
        raise DeviceError(
            f"Code for {target.name} does not run on {', '.join(map(str, choices))}; "
            f'compile for target "{choices[0].target.name}", or with emulate=True.'
        )
    return next((card for card in able if card.target.name == target.name), able[0])


def lay_out(views: Mapping[str, View]) -> tuple[dict[str, int], int]:
    """An offset for each view in one allocation, and the size of that."""
    offsets, size_bytes = {}, 0
    for name, view in views.items():
        offsets[name] = size_bytes
        # Even an empty tensor gets an address, since a zero would mean that it is absent.
        size_bytes += -(-max(view.reach_bytes[1], 1) // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
    return offsets, size_bytes


class Queued:
    """A job with its arguments packed, to be put on a stream as often as wanted."""

    def __init__(self, card: Card, job: Job, tensors: Mapping[str, View]) -> None:
        self._driver, self._words = card.driver, job.compiled.signature.words
        self._packed = pack(job.compiled.signature, {**tensors, **job.workspaces}, job.scalars)
        self._count = len(self._packed) // 8
        self._kernels = list(zip(card.functions(job), job.items, strict=True))

    def launch(self, addresses: Iterable[tuple[str, int]], stream: int) -> None:
        """The card must be current. `addresses` move tensors, and must place the workspaces."""
        block, words = (ctypes.c_int64 * self._count).from_buffer_copy(self._packed), self._words
        for name, address in addresses:
            if name in words:
                block[words[name]] = address
        start = ctypes.addressof(block)
        parameters = (ctypes.c_void_p * self._count)(*range(start, start + 8 * self._count, 8))
        for (handle, threads, shared_bytes, most), items in self._kernels:
            for first in range(0, items, most):
                block[words[abi.FIRST_ITEM]] = first  # the driver copies these as it launches
                shape = min(items - first, most), 1, 1, threads, 1, 1
                self._driver.call("launch", handle, *shape, shared_bytes, stream, parameters, None)
