"""What attnc needs of a device, and the work that it hands to one."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, TypeAlias

from attnc.backends import abi
from attnc.backends.artifact import Artifact
from attnc.backends.launch_plan import LaunchPlan, evaluate
from attnc.errors import UnsupportedError
from attnc.runtime import free_memory
from attnc.runtime.arrays.view import View, dense_strides
from attnc.runtime.binder import live

Tensors: TypeAlias = Mapping[str, View]
Run: TypeAlias = Callable[[], object]
_MOST_COUNTED = 2**31 - 1  # GPU code divides indices in 32 bits


class Job(NamedTuple):
    """One run of a program."""

    compiled: Artifact
    scalars: Mapping[str, float]
    nanoseconds: float = 0  # a rough guess at the time on one thread of a CPU
    call: Any = None  # for a device that may have to cut the work into pieces
    tensors: Tensors = MappingProxyType({})  # that it alone has; only a CPU's jobs have any
    items: Sequence[int] = ()  # of each GPU kernel
    workspaces: Tensors = MappingProxyType({})  # with no memory behind them yet

    @property
    def plan(self) -> LaunchPlan:
        assert self.compiled.plan is not None
        return self.compiled.plan

    def sized(self, tensors: Tensors) -> Job:
        """With the items and workspaces that a GPU needs for these tensors."""
        if not self.compiled.plan:
            return self
        scalars = {**self.scalars, "threads": 1, abi.FIRST_ITEM: 0}
        strides = {name: view.strides_bytes for name, view in tensors.items()}
        items = [evaluate(kernel.items, scalars, strides) for kernel in self.plan.kernels]
        for count in items:
            check_count("workgroups", count)
        workspaces = {}
        for name, dtype, sizes in self.plan.workspaces:
            shape = tuple([evaluate(size, scalars, strides) for size in sizes])
            workspaces[name] = View(0, shape, dense_strides(shape, dtype), dtype, None)
        return self._replace(scalars=scalars, items=items, workspaces=workspaces)


class Device(Protocol):
    name: str

    def launch(self, jobs: Sequence[Job], tensors: Tensors) -> None:
        """Run the jobs in order. Binders record this. Results on a card are not waited for."""

    def repeatable(
        self, jobs: Sequence[Job], tensors: Tensors, call: Run
    ) -> AbstractContextManager[Run]:
        """For timing: gives a function that does what `call` does and waits, but copies nothing."""
        return nullcontext(call)

    def free_bytes(self) -> float:
        return free_memory.free_bytes()


def check_count(what: str, count: int) -> None:
    if count > _MOST_COUNTED:
        raise UnsupportedError(
            f"The call has {count:,} {what}, and a GPU kernel takes at most {_MOST_COUNTED:,}; "
            "split it into smaller calls."
        )


def words_of(
    signature: abi.Signature, tensors: Tensors, scalars: Mapping[str, float]
) -> tuple[float, ...]:
    """Those after the header. A tensor that is not given is absent."""
    words: list[float] = []
    for name, rank in signature.tensors:
        view = tensors.get(name)
        words += (view.address, *view.strides_bytes) if view else [0] * (1 + rank)
    return (*words, *[scalars[name] for name, _ in signature.scalars])


def pack(signature: abi.Signature, tensors: Tensors, scalars: Mapping[str, float]) -> bytes:
    """The argument block, with an empty header."""
    return live(struct.Struct(signature.format).pack)(*words_of(signature, tensors, scalars))


def owners(tensors: Tensors) -> tuple[Any, ...]:
    return tuple([view.owner for view in tensors.values()])
