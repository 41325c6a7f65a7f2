"""Run a checked call on compiled code, and make its results."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from attnc.backends.targets.cpu import Cpu
from attnc.backends.targets.gpu import Gpu
from attnc.calls.call import Call
from attnc.calls.headroom import check_scores_fit
from attnc.calls.options import Options, checked_schedule
from attnc.calls.prepare import by_regime
from attnc.calls.shapes import check_places
from attnc.compiler.compile import Compiled, compiled_op
from attnc.errors import DeviceError
from attnc.runtime import devices
from attnc.runtime.arrays.places import Place
from attnc.runtime.arrays.view import View, allocator, dense_strides, is_torch
from attnc.runtime.devices.host_arrays import HostLaunch
from attnc.runtime.devices.launcher import Job
from attnc.runtime.jit import loaded
from attnc.runtime.launch import Launch


class Runs(Protocol):
    def run(self, addresses: Iterable[tuple[str, int]], keep_alive: object) -> None: ...


def scalars_of(call: Call) -> dict[str, float]:
    return call.scalars | {f"size_{axis}": size for axis, size in call.sizes.items()}


def _nanoseconds(call: Call) -> float:
    """On one thread, to within a small factor: arithmetic or reading, whichever is slower."""
    op = call.op
    entries, rows, keys = map(call.count, (op.roles.batch, op.roles.query, op.roles.key))
    elements = entries * (keys + 8) * (op.head_dim + op.value_dim + 16)
    return elements * max(rows / 40, op.k.dtype.size_bytes / 20)


def check_runs(target: Cpu | Gpu, place: Place | None, *, emulate: bool) -> None:
    if not emulate:
        devices.check_runs_here(target, place)
    elif place:
        raise DeviceError(
            f"The arrays are on {place}, but emulation is on the CPU; move them there."
        )


def gpu_launch(jobs: Sequence[Job], tensors: Mapping[str, View], *, emulate: bool = False) -> Runs:
    """Results that lie on a card are not waited for."""
    if all(tensors[name].place for name in jobs[0].plan.written):
        from attnc.runtime.devices.transfers import InPlace

        return InPlace(jobs, tensors)
    return HostLaunch(jobs, tensors, emulate=emulate)


def ready_for(call: Call, options: Options) -> Ready:
    """Compiled for the target that `options` name, or else for where the arrays lie."""
    place, emulate = call.tensors["q"].place, isinstance(options.target, devices.Emulated)
    target, schedule = devices.resolve(options.target, place), checked_schedule(options.schedule)
    if call.op.backward:  # it has tensors that were added after binding
        check_places(call.tensors)
    if place or isinstance(target, Gpu):  # before a compile that may take seconds
        check_runs(target, place, emulate=emulate)
    if schedule.fused is False:
        check_scores_fit(call.op, call.sizes, schedule.query_tile, target)
    limit = target.memory_limit_bytes
    parts = [(part, compiled_op(part.op, schedule, target, limit)) for part in by_regime(call)]
    return Ready(call, parts, emulate=emulate)


class Ready:
    """A call that can be made again on other arrays of the same shapes, strides and types."""

    def __init__(
        self, call: Call, parts: Sequence[tuple[Call, Compiled]], *, emulate: bool = False
    ) -> None:
        """The `parts` between them write all of the call's results."""
        q, operands = call.tensors["q"], call.op.operands
        torch, self._reads_out = is_torch(q.owner), call.op.backward is not None
        # Lengths, starts and the like are checked copies, which nobody else keeps alive.
        self._copies = [view for name, view in call.tensors.items() if name not in operands]
        self._makers, unplaced, place = [], {}, q.place if torch else None
        for name in call.op.results:
            if name not in call.tensors:
                shape, dtype = call.shape(name), operands[name].dtype
                self._makers.append((name, allocator(shape, dtype, torch=torch, place=place)))
                strides = dense_strides(shape, dtype)
                unplaced[name] = View(0, shape, strides, dtype, None, place)
        self._launches: list[Runs] = []
        if parts and (q.place or parts[0][1].plan):
            check_runs(parts[0][1].target, q.place, emulate=emulate)
            tensors = call.tensors | unplaced
            jobs = [Job.of(code, tensors, scalars_of(part), part) for part, code in parts]
            self._launches.append(gpu_launch(jobs, tensors, emulate=emulate))
            return
        for part, code in parts:
            tensors = part.tensors | unplaced
            self._launches.append(
                Launch(loaded(code), tensors, scalars_of(part), _nanoseconds(part))
            )

    def run(self, addresses: list[tuple[str, int]], keep_alive: object, out: Any = None) -> Any:
        results = [] if out is None else [out]
        for name, make in self._makers:
            array, address = make()
            results.append(array)
            addresses.append((name, address))
        for launch in self._launches:
            launch.run(addresses, (keep_alive, results, self))
        return tuple(results) if len(results) > 1 else results[0]

    def run_once(self, tensors: Mapping[str, View]) -> Any:
        """On the very arrays that it was made from."""
        out = tensors["out"].owner if "out" in tensors else None
        if is_torch(out) and not self._reads_out:  # so that autograd notices the change
            sys.modules["torch"].autograd.graph.increment_version(out)
        return self.run([], tensors, out)

    @contextmanager
    def timed(self, tensors: Mapping[str, View]) -> Iterator[Callable[[], object]]:
        """Gives a function that runs it and waits, with no copying between host and device."""
        launch = self._launches[0] if self._launches else None
        if isinstance(launch, HostLaunch):
            results = {name: make() for name, make in self._makers}
            with launch.repeatable([(name, at) for name, (_, at) in results.items()]) as run:
                yield run
        else:
            wait = getattr(launch, "wait", lambda: None)
            yield lambda: (self.run_once(tensors), wait())
