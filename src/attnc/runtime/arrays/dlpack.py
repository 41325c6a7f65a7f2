"""Any other array, through its DLPack capsule. NumPy's own reader refuses bf16 and fp8."""

from __future__ import annotations

import ctypes
import math
from typing import Any, NamedTuple

from attnc.errors import DeviceError, InputError
from attnc.ir.dtypes import BY_NAME
from attnc.runtime.arrays.library import stream_at
from attnc.runtime.arrays.numpy_arrays import NumPy
from attnc.runtime.arrays.places import Place
from attnc.runtime.arrays.view import View, settled
from attnc.runtime.binder import step

_HOST_DEVICES = (1, 3, 11)  # plain memory, and memory pinned for CUDA or ROCm
_VENDORS = {2: "nvidia", 10: "amd", 13: "nvidia"}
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


class Export(NamedTuple):
    capsule: Any  # frees the memory when it goes
    array: Any


def _place(device_type: int, number: int) -> Place | None:
    return Place(_VENDORS[device_type], number) if device_type in _VENDORS else None


def _export(array: Any, to_host: bool) -> Any:
    if to_host:
        return array.__dlpack__(max_version=(1, 0), dl_device=(_HOST_DEVICES[0], 0), copy=True)
    order = {}
    if hasattr(array, "__dlpack_device__") and (place := _place(*array.__dlpack_device__())):
        # The array's library makes our stream wait for its own. CUDA's default one is called 1.
        order["stream"] = stream_at(place) or int(place.vendor == "nvidia")
    try:
        return array.__dlpack__(max_version=(1, 0), **order)  # only this form may be read-only
    except TypeError:
        return array.__dlpack__(**order)


@step
def _unpacked(name: str, array: Any, *, to_host: bool = False) -> View:
    """Of the array itself, or of a copy in host memory."""
    if not hasattr(array, "__dlpack__"):
        raise InputError(
            f"{name} is a {type(array).__name__}; pass a NumPy array, a torch tensor, "
            "or anything with DLPack."
        )
    try:
        label = _capsule_name(capsule := _export(array, to_host))
        tensor = _Tensor.from_address(_capsule_pointer(capsule, label) + _TENSOR_OFFSET[label])
    except Exception as error:
        whither = " to the host" * to_host
        raise InputError(
            f"{name} could not be exported{whither} through DLPack: {error}"
        ) from error
    place = None if to_host else _place(tensor.device_type, tensor.device_id)
    if tensor.device_type not in _HOST_DEVICES and not place:
        raise DeviceError(
            f"{name} is on DLPack device type {tensor.device_type}, but attnc runs on CPUs and on "
            "AMD and NVIDIA GPUs; move it to one."
        )
    spelled = _NAMED_CODES.get(tensor.code, f"{_SIZED_CODES.get(tensor.code)}{tensor.bits}")
    if spelled not in BY_NAME or tensor.lanes != 1:
        raise InputError(f"{name} has DLPack type {tensor.code}, which attnc cannot read.")
    dtype, shape = BY_NAME[spelled], tuple(tensor.shape[: tensor.rank])
    dense = [math.prod(shape[dim + 1 :]) for dim in range(tensor.rank)]
    steps = tensor.strides[: tensor.rank] if tensor.strides else dense
    strides = tuple(x * dtype.size_bytes for x in steps)
    address = (tensor.data or 0) + tensor.byte_offset
    return View(address, shape, strides, dtype, Export(capsule, array), place)


class DLPack(NumPy):
    """Its results are NumPy's."""

    def view(self, name: str, array: Any) -> View:
        view = _unpacked(name, array)
        return view._replace(shape=settled(view.shape))

    def snapshot(self, name: str, array: Any) -> Any:
        return self.view(name, array).numpy().copy()

    def to_host(self, array: Any) -> Any:
        return _unpacked("An array on a GPU", array.array, to_host=True)


LIBRARY = DLPack()
