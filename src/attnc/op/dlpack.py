"""Read a DLPack capsule. NumPy's own reader refuses bf16 and fp8."""

from __future__ import annotations

import ctypes
import math
from typing import Any

from attnc.errors import DeviceError, InputError
from attnc.ir.dtypes import BY_NAME, DType

_HOST_DEVICES = (1, 3, 11)  # plain memory, and memory pinned for CUDA or ROCm
_SIZED_CODES = {0: "i", 1: "u", 2: "f", 4: "bf"}
_NAMED_CODES = {6: "bool", 10: "e4m3fn", 11: "e4m3fnuz", 12: "e5m2"}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_TENSOR_OFFSET = {b"dltensor": 0, b"dltensor_versioned": 32}


def unpack_dlpack(
    name: str, array: Any
) -> tuple[int, tuple[int, ...], tuple[int, ...], DType, Any]:
    """The fields of a `View`. Its owner is the capsule, which frees the memory when it goes."""
    try:
        try:
            capsule = array.__dlpack__(max_version=(1, 0))  # only this form may be read-only
        except TypeError:
            capsule = array.__dlpack__()
        label = _capsule_name(capsule)
        tensor = _Tensor.from_address(_capsule_pointer(capsule, label) + _TENSOR_OFFSET[label])
    except Exception as error:
        raise InputError(f"{name} could not be exported through DLPack: {error}") from error
    if tensor.device_type not in _HOST_DEVICES:
        raise DeviceError(f"{name} is not in host memory, but attnc runs on CPUs; move it there.")
    spelled = _NAMED_CODES.get(tensor.code, f"{_SIZED_CODES.get(tensor.code)}{tensor.bits}")
    if spelled not in BY_NAME or tensor.lanes != 1:
        raise InputError(f"{name} has DLPack type {tensor.code}, which attnc cannot read.")
    dtype, shape = BY_NAME[spelled], tuple(tensor.shape[: tensor.rank])
    dense = [math.prod(shape[dim + 1 :]) for dim in range(tensor.rank)]
    steps = tensor.strides[: tensor.rank] if tensor.strides else dense
    strides = tuple(step * dtype.size_bytes for step in steps)
    return (tensor.data or 0) + tensor.byte_offset, shape, strides, dtype, capsule
