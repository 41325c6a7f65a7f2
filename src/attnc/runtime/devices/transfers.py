"""Lay several tensors out in one piece of a GPU's memory."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from attnc.runtime.arrays.library import Library
from attnc.runtime.arrays.places import Place
from attnc.runtime.arrays.view import View, compacted
from attnc.runtime.binder import largest, step
from attnc.runtime.devices.device import Job, Tensors

_ALIGNMENT_BYTES = 256  # as the drivers give


def _room_bytes(view: View) -> int:
    """Even an empty tensor gets an address, since a zero would mean that it is absent."""
    return -(-(view.reach_bytes[1] or 1) // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


def room_for(views: Tensors) -> int:
    return sum(map(_room_bytes, views.values()))


def workspace_bytes(jobs: Sequence[Job]) -> int:
    return largest([room_for(job.workspaces) for job in jobs])


def moved(views: Tensors, address: int) -> dict[str, View]:
    """One after another, from `address`."""
    placed = {}
    for name, view in views.items():
        placed[name] = view._replace(address=address)
        address += _room_bytes(view)
    return placed


def sent(tensors: Tensors, library: Library, place: Place) -> dict[str, View]:
    """Whatever is still on the host, such as a list of lengths, goes along in one transfer."""
    on_host = {
        name: view if view.is_dense else step(compacted)(view)
        for name, view in tensors.items()
        if not view.place
    }
    if not on_host:
        return {}
    offsets = [view.address for view in moved(on_host, 0).values()]
    pieces = [(x.address, x.reach_bytes[1], x.owner) for x in on_host.values()]
    joined = _joined(room_for(on_host), offsets, pieces)
    whole = library.view("A transfer", library.adopt(joined, place))
    placed = moved(on_host, whole.address)
    return {name: view._replace(owner=whole.owner, place=place) for name, view in placed.items()}


@step
def _joined(
    size_bytes: int, offsets: Sequence[int], pieces: Sequence[tuple[int, int, object]]
) -> NDArray[np.uint8]:
    """Each piece has an address, a size and an owner."""
    whole = bytearray(size_bytes)
    start = ctypes.addressof(ctypes.c_char.from_buffer(whole))
    for offset, (address, piece_bytes, _) in zip(offsets, pieces, strict=True):
        ctypes.memmove(start + offset, address, piece_bytes)
    return np.frombuffer(whole, np.uint8)


def bytes_of(view: View) -> NDArray[np.uint8]:
    """The memory of a host array that has no negative strides."""
    size_bytes = view.reach_bytes[1]
    if not size_bytes:
        return np.empty(0, np.uint8)
    window = (ctypes.c_uint8 * size_bytes).from_address(view.address)
    return np.frombuffer(memoryview(window), np.uint8)
