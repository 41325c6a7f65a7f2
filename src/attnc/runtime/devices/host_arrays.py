"""Run GPU code for a caller who wants the results in host memory, and so waits for them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager

from attnc.runtime import devices
from attnc.runtime.arrays.view import View, compacted
from attnc.runtime.devices.launcher import Job


class HostLaunch:
    """Holds addresses, but not the arrays behind them."""

    def __init__(self, jobs: Sequence[Job], tensors: Mapping[str, View], *, emulate: bool) -> None:
        self._jobs, self._emulates = jobs, emulate
        self._tensors = {name: view._replace(owner=None) for name, view in tensors.items()}

    def run(self, addresses: Iterable[tuple[str, int]], keep_alive: object) -> None:
        with self.repeatable(addresses) as run:
            run()

    @contextmanager
    def repeatable(self, addresses: Iterable[tuple[str, int]]) -> Iterator[Callable[[], None]]:
        """Gives a function that launches and waits. Results are in place once this is left."""
        tensors = self._tensors | {x: self._tensors[x]._replace(address=at) for x, at in addresses}
        copies = {
            name: compacted(view)
            for name, view in tensors.items()
            if not (view.place or view.empty or self._is_usable(view))
        }
        stage = _Emulation if self._emulates else devices.stage
        with closing(stage(self._jobs, tensors | copies)) as staged:
            yield staged.run
            staged.fetch()
        for name in copies.keys() & self._jobs[0].plan.written:
            tensors[name].raw(writable=True)[...] = copies[name].raw()

    def _is_usable(self, view: View) -> bool:
        """A GPU needs aligned elements, and a transfer needs them in one piece."""
        if self._jobs[0].target.vendor == "vulkan" and not self._emulates:
            return True  # its launcher packs arrays as it cuts them to the adapter's limits
        if any(x % view.dtype.size_bytes for x in (view.address, *view.strides_bytes)):
            return False
        return self._emulates or (view.is_gapless and min(view.strides_bytes, default=0) >= 0)


class _Emulation:
    def __init__(self, jobs: Sequence[Job], tensors: Mapping[str, View]) -> None:
        self._jobs, self._tensors = jobs, tensors

    def run(self) -> None:
        from attnc.runtime.emulator import emulate

        for job in self._jobs:
            emulate(job.compiled.lane, job.target, self._tensors, job.scalars)

    def fetch(self) -> None:
        """The emulator works in place."""

    def close(self) -> None:
        """It holds nothing."""
