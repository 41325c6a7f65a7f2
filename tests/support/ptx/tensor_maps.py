"""Tensor maps: the driver's limits on them, and the box that one describes.

A real map is opaque, so the 128 bytes here have a format of their own. Types and modes are
numbered as in `cuda.h`.
"""

import struct
from typing import NamedTuple

import numpy as np

from support.ptx.faults import Fault, unknown
from support.ptx.memory import CHUNK_BYTES

SIZE_BYTES, ALIGNMENT_BYTES = 128, 64
UINT8, UINT16, UINT32, INT32, UINT64, INT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16 = range(10)

_ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4)
_SWIZZLE_BYTES = (16, 32, 64, 128)
_MARK = b"tile"
_FORMAT = struct.Struct("<4s5BQ5Q4Q5H5B24x")


def encode(
    type,
    rank,
    address,
    dims,
    strides,
    box,
    element_strides,
    interleave,
    swizzle,
    l2_promotion,
    fill,
):
    """As `cuTensorMapEncodeTiled` on sm_90, with a ValueError where that refuses.

    Lists go from the innermost axis outwards. `strides` are in bytes, and leave that axis out.
    """

    def require(condition, rule):
        if not condition:
            raise ValueError(f"in a tensor map, {rule}")

    require(type in range(len(_ELEMENT_BYTES)), f"there is no type {type}")
    require(interleave in range(3), f"there is no interleaving {interleave}")
    require(swizzle in range(4), f"there is no swizzle {swizzle}")
    require(l2_promotion in range(4), f"there is no L2 promotion {l2_promotion}")
    require(fill == 0 or (fill == 1 and type >= FLOAT16), "the fill is 0, or 1 (NaN) for floats")
    require((3 if interleave else 1) <= rank <= 5, "the rank is 1 to 5, or 3 to 5 if interleaved")
    lengths = {len(dims), len(strides) + 1, len(box), len(element_strides)}
    require(lengths == {rank}, "each list has an item for each axis, but for the first stride")
    unit = 32 if interleave == 2 else 16
    require(0 < address < 2**64 and address % unit == 0, f"the address is a multiple of {unit}")
    require(all(1 <= x <= 2**32 for x in dims), "dimensions are 1 to 2^32")
    require(all(0 <= x < 2**40 for x in strides), "strides are from 0 and below 2^40")
    require(all(x % unit == 0 for x in strides), f"strides are multiples of {unit}")
    require(all(1 <= x <= 256 for x in box), "a box's sides are 1 to 256")
    require(all(1 <= x <= 8 for x in element_strides), "element strides are 1 to 8")
    require(interleave != 2 or swizzle == 1, "interleaving by 32 bytes needs that swizzle")
    if not interleave:
        row_bytes = box[0] * _ELEMENT_BYTES[type]
        require(row_bytes % 16 == 0, "a box's rows are a multiple of 16 bytes")
        fits = not swizzle or row_bytes <= _SWIZZLE_BYTES[swizzle]
        require(fits, "a box's rows are no wider than the swizzle")
    padded = [
        x for each in (dims, strides, box, element_strides) for x in (*each, *[0] * (5 - rank))
    ]
    return _FORMAT.pack(_MARK, type, rank, interleave, swizzle, fill, address, *padded)


class Box(NamedTuple):
    chunks: np.ndarray  # dense, with the innermost axis fastest
    swizzle_bytes: int


def read_box(encoded, corner, memory):
    mark, type, rank, interleave, swizzle, fill, address, *lists = _FORMAT.unpack(encoded)
    if mark != _MARK:
        raise Fault("there is no tensor map at that address")
    if rank != len(corner):
        raise Fault(f"the tensor map has {rank} axes")
    dims, strides, box, steps = lists[:5], lists[5:9], lists[9:14], lists[14:]
    size = _ELEMENT_BYTES[type]
    if interleave or type > BFLOAT16:
        raise unknown("tensor maps that interleave or round")
    if swizzle and box[0] * size != _SWIZZLE_BYTES[swizzle]:
        raise unknown("where rows land that are narrower than their swizzle")
    if corner[0] * size % 16:
        raise Fault("the box's rows do not start at a multiple of 16 bytes")

    starts, inside = np.array([address]), np.array([True])
    for axis in range(1, rank):
        indices = corner[axis] + np.arange(0, box[axis], steps[axis])[:, None]
        starts = (indices * strides[axis - 1] + starts).ravel()
        inside = ((indices >= 0) & (indices < dims[axis]) & inside).ravel()
    rows = np.full((len(starts), box[0] * size), 0xFF if fill else 0, np.uint8)
    first, end = max(corner[0], 0) * size, min(corner[0] + box[0], dims[0]) * size
    if first < end:
        columns = slice(first - corner[0] * size, end - corner[0] * size)
        rows[inside, columns] = memory.read(starts[inside] + first, end - first, alignment=size)
    return Box(rows.reshape(-1, CHUNK_BYTES), _SWIZZLE_BYTES[swizzle])
