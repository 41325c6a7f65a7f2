"""Recognise a call that differs from an earlier one only in where its arrays lie.

Checking a call costs more than a small attention does, and far more once the attention before it
has emptied the caches. A model makes the same call in every layer, so it is checked once.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Hashable
from typing import Any

import numpy as np

from attnc.calls.call import Call
from attnc.calls.options import Options
from attnc.op.schedule import Schedule
from attnc.runtime.arrays.view import fingerprints, is_gpu_tensor, is_torch, view_of, wants_gradient

_PLAIN = frozenset({type(None), bool, int, float, str, Schedule})
_MOST_ELEMENTS = 1 << 14  # a larger page table means so much work that checking it hardly counts
_UNKNOWN = object()
_DEFAULTS = Options()
_STEPPING = ("mask", "q_offset", "kv_lengths", "page_table")
_STEADY = tuple(name for name in Options._fields if name not in _STEPPING)
_steady = operator.attrgetter(*_STEADY)
# Options that may stay on a GPU, with the name and the type under which a kernel reads each.
_RESIDENT = {
    name: (name, "int64") for name in ("kv_lengths", "page_table", "q_starts", "kv_starts")
}
_RESIDENT |= {"q_offset": ("q_offsets", "int64"), "sinks": ("sinks", "float32")}


class _Converted(int):
    """The address of a tensor that was made for one call, and lives as long as this does."""

    tensor: Any


def identify(q: Any, k: Any, v: Any, options: Options) -> tuple[Hashable, list[tuple[str, int]]]:
    """All that the checks depend on, and the addresses. The key is None if that cannot be said."""
    mask = options.mask
    found = fingerprints(q, k, v) if mask is None else fingerprints(q, k, v, mask)
    if found is None:
        return None, []
    facts, at = found
    addresses = [("q", at[0]), ("k", at[1]), ("v", at[2])]
    if all(map(operator.is_, options, _DEFAULTS)):
        return facts, addresses
    settings: tuple[Hashable, ...] = options
    types = tuple(map(type, options))  # since 1, 1.0 and True are equal
    if not _PLAIN.issuperset(types):
        settings = tuple(map(_contents, Options._fields, options))
        if _UNKNOWN in settings:
            return None, []
        addresses += _resident(options)
    if mask is not None:
        addresses.append(("mask", at[3]))
    return (facts, settings, types), addresses


def steady_settings(options: Options) -> Hashable:
    """The options, less the values of those that change at each step of decoding. Or None."""
    settings = _steady(options)
    if not _PLAIN.issuperset(map(type, settings)):
        settings = tuple(map(_contents, _STEADY, settings))
        # Of sinks on a GPU only the shape is known, and a call on the host copies their values.
        if _UNKNOWN in settings or is_gpu_tensor(options.sinks):
            return None
    return settings, tuple(map(type, options))


def _resident(options: Options) -> list[tuple[str, int]]:
    addresses: list[tuple[str, int]] = []
    for option, (name, dtype) in _RESIDENT.items():
        if is_gpu_tensor(value := getattr(options, option)):
            tensor = value.to(getattr(sys.modules["torch"], dtype)).contiguous()
            address = _Converted(tensor.data_ptr())
            address.tensor = tensor
            addresses.append((name, address))
    return addresses


def can_repeat(call: Call, addresses: list[tuple[str, int]]) -> bool:
    """Not if the call made more of an option on a GPU than a dense copy there."""
    return all(
        (view := call.tensors[name]).place and math.prod(view.shape) == address.tensor.numel()
        for name, address in addresses
        if isinstance(address, _Converted)
    )


def _contents(name: str, value: Any) -> Hashable:
    """An option as it is now, whatever happens to it later."""
    if name == "mask":  # it has a fingerprint instead
        return None
    if type(value) in _PLAIN:
        return value  # type: ignore[no-any-return]
    if type(value) in (tuple, list) and _PLAIN.issuperset(types := tuple(map(type, value))):
        return tuple(value), types
    if name == "out" or not (type(value) is np.ndarray or is_torch(value)):
        return _UNKNOWN
    if wants_gradient(value):
        return _UNKNOWN
    view = view_of(name, value)
    if view.place:  # what it holds is never looked at
        return (view.dtype, view.shape, view.place) if name in _RESIDENT else _UNKNOWN
    raw = view.raw()
    return (view.dtype, view.shape, raw.tobytes()) if raw.size <= _MOST_ELEMENTS else _UNKNOWN
