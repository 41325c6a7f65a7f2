"""The options of a call, and the reading of each kind of value."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnc.errors import InputError
from attnc.op.schedule import Schedule
from attnc.runtime.arrays.view import LISTS, from_list, is_gpu_tensor, view_of

_NO_SCHEDULE = Schedule()


class Options(NamedTuple):
    """As the caller gave them. `docs/api.md` says what each means."""

    scale: Any = None
    mask: Any = None
    causal: Any = False
    window: Any = None
    q_offset: Any = None
    kv_lengths: Any = None
    kv_scale: Any = None
    softcap: Any = None
    sinks: Any = None
    score_mod: Callable[..., Any] | None = None
    mask_mod: Callable[..., Any] | None = None
    layout: str | None = None
    return_lse: Any = False
    schedule: Any = None
    target: Any = None
    out: Any = None
    page_table: Any = None
    q_starts: Any = None
    kv_starts: Any = None

    def updated(self, changes: Mapping[str, Any]) -> Options:
        if unknown := [name for name in changes if name not in self._fields]:
            raise InputError(
                f"There is no option {unknown[0]!r}; there are {', '.join(self._fields)}."
            )
        return self._replace(**changes)

    @property
    def band(self) -> bool:
        return flag("causal", self.causal) or self.window is not None


def checked_schedule(schedule: object) -> Schedule:
    if schedule is not None and not isinstance(schedule, Schedule):
        raise InputError(f"schedule is {schedule!r}; pass an attnc.Schedule, or None.")
    return schedule or _NO_SCHEDULE


def flag(name: str, value: Any) -> bool:
    if value is not None and not (isinstance(value, int | np.bool_) and value in (0, 1)):
        raise InputError(f"{name} is {value!r}; give True or False.")
    return bool(value)


def small_array(name: str, value: Any) -> NDArray[Any]:
    """A number, a nested list or an array, as NumPy."""
    if isinstance(value, (*LISTS, numbers.Number, np.generic)):
        return from_list(name, value)
    return view_of(name, value).numpy()


def reals(name: str, value: Any) -> NDArray[np.float64]:
    array = small_array(name, value)
    if array.dtype.kind in "bcOSU":
        raise InputError(f"{name} is {value!r}; give real numbers.")
    return array.astype(np.float64)


def real(name: str, value: Any) -> float:
    if type(value) is not float:
        if is_gpu_tensor(value):
            raise InputError(
                f"{name} is on {value.device}, and reading it would wait for the GPU; "
                "give a Python number."
            )
        array = reals(name, value)
        if array.size != 1:
            raise InputError(f"{name} has shape {array.shape}; give one number.")
        value = array.item()
    if not math.isfinite(value):
        raise InputError(f"{name} is {value}; give a finite number.")
    return float(value)


def integers(name: str, value: Any) -> NDArray[np.int64]:
    """Always a copy, so what was checked is what the kernel reads."""
    array = small_array(name, value)
    if array.dtype.kind not in "iu" and array.size:
        raise InputError(f"{name} has type {array.dtype}; give integers of at most 64 bits.")
    if array.dtype == np.uint64:
        array = np.minimum(array, 2**63 - 1)
    return array.astype(np.int64, order="C")


def pair(name: str, value: Any, meaning: str) -> tuple[Any, Any]:
    is_pair = (
        len(value) == 2 if isinstance(value, tuple | list) else getattr(value, "shape", ()) == (2,)
    )
    if not is_pair:
        raise InputError(f"{name} is {value!r}; give a pair, {meaning}.")
    return value[0], value[1]


def window_side(value: Any) -> float:
    if value is None:
        return math.inf
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < 0:
        raise InputError(
            f"A side of window is {value!r}; give a count from 0, or None for no bound."
        )
    return int(value)
