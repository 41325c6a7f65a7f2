"""What all launchers of GPU code have in common."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from attnc.backends.abi import FIRST_ITEM
from attnc.backends.launch_plan import LaunchPlan, evaluate
from attnc.backends.targets.gpu import Gpu
from attnc.calls.call import Call
from attnc.compiler.compile import Compiled
from attnc.errors import UnsupportedError
from attnc.runtime.arrays.view import View, dense_strides

_MOST_COUNTED = 2**31 - 1  # GPU code divides indices in 32 bits


class Job(NamedTuple):
    """One run of a program."""

    compiled: Compiled
    scalars: Mapping[str, float]
    items: list[int]  # of each kernel
    workspaces: dict[str, View]  # with no memory behind them yet
    call: Call | None = None  # less its tensors; a merge has none

    @classmethod
    def of(
        cls,
        compiled: Compiled,
        tensors: Mapping[str, View],
        scalars: Mapping[str, float],
        call: Call | None = None,
    ) -> Job:
        assert compiled.plan is not None
        scalars = {**scalars, "threads": 1, FIRST_ITEM: 0}
        strides = {name: view.strides_bytes for name, view in tensors.items()}
        items = [evaluate(kernel.items, scalars, strides) for kernel in compiled.plan.kernels]
        if call:
            _check_count("rows", call.count(call.op.roles.query))
            _check_count("keys", call.count(call.op.roles.key))
        _check_count("workgroups", max(items))
        workspaces = {}
        for name, dtype, sizes in compiled.plan.workspaces:
            shape = tuple([evaluate(size, scalars, strides) for size in sizes])
            workspaces[name] = View(0, shape, dense_strides(shape, dtype), dtype, None)
        return cls(compiled, scalars, items, workspaces, call and replace(call, tensors={}))

    @property
    def target(self) -> Gpu:
        assert isinstance(self.compiled.target, Gpu)
        return self.compiled.target

    @property
    def plan(self) -> LaunchPlan:
        assert self.compiled.plan is not None
        return self.compiled.plan


class Staged(Protocol):
    """Jobs whose tensors have been copied to where they will run."""

    def run(self) -> None:
        """Launch the jobs in order, and wait for them. This may be done again and again."""

    def fetch(self) -> None:
        """Copy the results back into the views that were given."""

    def close(self) -> None:
        """Free the copies."""


def _check_count(what: str, count: int) -> None:
    if count > _MOST_COUNTED:
        raise UnsupportedError(
            f"The call has {count:,} {what}, and a GPU kernel takes at most {_MOST_COUNTED:,}; "
            "split it into smaller calls."
        )


def bytes_of(view: View) -> NDArray[np.uint8]:
    """The memory of a host array that has no negative strides."""
    size_bytes = view.reach_bytes[1]
    if not size_bytes:
        return np.empty(0, np.uint8)
    window = (ctypes.c_uint8 * size_bytes).from_address(view.address)
    return np.frombuffer(memoryview(window), np.uint8)
