"""Have NVIDIA's driver encode tensor maps, and keep the latest."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_uint, c_void_p
from functools import lru_cache
from typing import TypeAlias

from attnc.backends.abi import MAP_ALIGNMENT_BYTES, MAP_BYTES
from attnc.ir.nodes import Box
from attnc.runtime.boxes import map_shape
from attnc.runtime.devices.driver import Driver

# From a tensor's address, shape and strides: the box's word, and then its map.
Encoder: TypeAlias = Callable[[int, tuple[int, ...], tuple[int, ...]], bytes]
ENCODED_BYTES = 8 + MAP_BYTES

_NAME = "cuTensorMapEncodeTiled"
_TYPES = c_void_p, c_int, c_uint, c_void_p, *[c_char_p] * 4, *[c_int] * 4
_UINT16 = 1
_MODES = 0, 3, 2, 0  # not interleaved; a swizzle and an L2 promotion of 128 bytes; zeros outside
_MOST_KEPT = 1024  # every layer of a deep model, several times over
_Room = ctypes.c_char * (MAP_BYTES + MAP_ALIGNMENT_BYTES)


def encoder(driver: Driver, number: int, box: Box) -> Encoder:
    """A map follows from its arguments, so it never goes stale."""
    encode = driver.bind(_NAME, *_TYPES)

    @lru_cache(_MOST_KEPT)
    def encoded(address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> bytes:
        if not (found := map_shape(box, address, shape, strides)):
            return bytes(ENCODED_BYTES)
        rank, room = len(shape), _Room()
        skipped = -ctypes.addressof(room) % MAP_ALIGNMENT_BYTES
        lists = (
            struct.pack(f"{rank}Q", *found.sizes),
            struct.pack(f"{rank - 1}Q", *found.strides_bytes),
            struct.pack(f"{rank}I", *found.box),
            struct.pack(f"{rank}I", *[1] * rank),
        )
        start = ctypes.addressof(room) + skipped
        with driver.using(number):
            status = encode(start, _UINT16, rank, address, *lists, *_MODES)
        if status:
            raise driver.failure(_NAME, status)
        return struct.pack("q", found.rows) + room.raw[skipped : skipped + MAP_BYTES]

    return encoded
