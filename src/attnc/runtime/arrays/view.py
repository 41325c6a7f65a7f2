"""One view of every kind of array: an address, a shape, strides and a type. Nothing is copied."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnc.errors import InputError, UnsupportedError
from attnc.ir.dtypes import BY_LONG_NAME, DType
from attnc.runtime.arrays.dlpack import unpack_dlpack
from attnc.runtime.arrays.places import Place, place_of_tensor
from attnc.runtime.arrays.tracers import refuse_recording

LISTS = (list, tuple, range)
_known_types: dict[Any, DType] = {}


class View(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides_bytes: tuple[int, ...]
    dtype: DType
    owner: Any  # keeps the memory alive
    place: Place | None = None

    def raw(self, *, writable: bool = False) -> NDArray[Any]:
        """The same memory as a NumPy array of opaque elements. On a GPU, they must not be read."""
        if 0 in self.shape:
            return np.empty(self.shape, f"V{self.dtype.size_bytes}")
        interface = {
            "version": 3,
            "data": (self.address, not writable),
            "shape": self.shape,
            "strides": self.strides_bytes,
            "typestr": f"|V{self.dtype.size_bytes}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner))

    def numpy(self) -> NDArray[Any]:
        """From a GPU it is a copy, which waits for the work that is queued there."""
        if self.place is None:
            return self.raw().view(self.dtype.numpy)
        if is_torch(self.owner):
            copy = view_of("A copy", self.owner.detach().cpu())
        else:
            copy = View(*unpack_dlpack("An array on a GPU", self.owner.array, to_host=True))
        return copy.numpy().reshape(self.shape)

    @property
    def empty(self) -> bool:
        return 0 in self.shape

    @property
    def reach_bytes(self) -> tuple[int, int]:
        """Where its memory starts and stops, from its address."""
        if self.empty:
            return 0, 0
        ends = [
            (size - 1) * step for size, step in zip(self.shape, self.strides_bytes, strict=True)
        ]
        return sum(min(x, 0) for x in ends), sum(max(x, 0) for x in ends) + self.dtype.size_bytes

    @property
    def is_gapless(self) -> bool:
        """Whether every byte within its reach belongs to an element."""
        covered = self.dtype.size_bytes
        for step, size in sorted(zip(map(abs, self.strides_bytes), self.shape, strict=True)):
            if size > 1 and step > covered:
                return self.empty
            covered += (size - 1) * step
        return True


def is_torch(array: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def wants_gradient(*arrays: object) -> bool:
    """Whether torch would record an operation on these."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.is_grad_enabled():
        return False
    return any(isinstance(array, torch.Tensor) and array.requires_grad for array in arrays)


def element_type(name: str, dtype: Any) -> DType:
    """Our type for one of NumPy's or torch's."""
    if dtype not in _known_types:
        if not getattr(dtype, "isnative", True):
            raise InputError(f"{name} has the wrong byte order; convert it with astype.")
        if (spelled := str(dtype).removeprefix("torch.")) not in BY_LONG_NAME:
            raise InputError(f"{name} has type {spelled}, which attnc cannot read; convert it.")
        _known_types[dtype] = BY_LONG_NAME[spelled]
    return _known_types[dtype]


def view_of(name: str, array: Any) -> View:
    if isinstance(array, np.ndarray):
        return View(
            _address(array), array.shape, array.strides, element_type(name, array.dtype), array
        )
    if is_torch(array):
        return _torch_view(name, array)
    if isinstance(array, View):
        return array
    if hasattr(array, "__dlpack__"):
        return View(*unpack_dlpack(name, array))
    raise InputError(
        f"{name} is a {type(array).__name__}; pass a NumPy array, a torch tensor, "
        "or anything with DLPack."
    )


def from_list(name: str, value: Any) -> NDArray[Any]:
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} is not a regular array of numbers: {error}") from error


def _torch_view(name: str, tensor: Any) -> View:
    refuse_recording(name)
    place = place_of_tensor(name, tensor)
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise UnsupportedError(
            f"{name} requires a gradient, but attention and varlen_attention give one only to "
            "tensors passed as q, k, v, mask or sinks; use torch.no_grad(), or detach it."
        )
    duals = sys.modules["torch"].autograd.forward_ad
    if duals._current_level >= 0 and duals.unpack_dual(tensor).tangent is not None:
        raise UnsupportedError(
            f"{name} has a tangent, but attnc has no forward-mode derivatives; use backward()."
        )
    dtype = element_type(name, tensor.dtype)
    if tensor.is_neg():
        raise InputError(f"{name} is a lazily negated view; call resolve_neg() on it.")
    try:
        if tensor.is_nested:
            raise TypeError("its sizes are not numbers")
        address, shape, strides = tensor.data_ptr(), tuple(tensor.shape), tensor.stride()
        room = tensor.untyped_storage().nbytes() // dtype.size_bytes - tensor.storage_offset()
    except (RuntimeError, TypeError) as error:
        raise UnsupportedError(
            f"{name} is not a plain strided tensor (it may be nested, sparse or traced); "
            "pass a dense one."
        ) from error
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if 0 not in shape and (last >= room or not address):
        raise InputError(f"{name} has no memory behind it; its storage was freed or is fake.")
    strides_bytes = tuple([x * dtype.size_bytes for x in strides])
    return View(address, shape, strides_bytes, dtype, tensor, place)


def _address(array: NDArray[Any]) -> int:
    """NumPy's C ABI puts it right after the object's header. `array.ctypes` is much slower."""
    if sys.implementation.name != "cpython":
        return array.ctypes.data
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def fingerprints(*arrays: Any) -> tuple[tuple[Any, ...], list[int]] | None:
    """Quickly: all that `view_of` looks at but the addresses, and those. None if unsure."""
    facts: tuple[Any, ...] = ()
    addresses, tensor, torch = [], None, sys.modules.get("torch")
    # Otherwise a tensor may have a tangent, or be traced.
    if torch and torch.autograd.forward_ad._current_level < 0:
        tensor = None if torch._C._len_torch_dispatch_stack() else torch.Tensor
    try:
        for array in arrays:
            if type(array) is tensor and (address := array.data_ptr()):
                facts += (
                    array.shape,
                    array.stride(),
                    array.dtype,
                    array.untyped_storage().nbytes(),
                    array.storage_offset(),
                    array.is_cpu or array.device,
                    array.requires_grad and sys.modules["torch"].is_grad_enabled(),
                    array.is_neg(),
                )
            elif type(array) is np.ndarray:
                address = _address(array)
                facts += ((array.shape, array.strides, array.dtype),)
            else:
                return None
            addresses.append(address)
    except (RuntimeError, TypeError):
        return None
    return facts, addresses


def fingerprint(array: Any) -> tuple[tuple[Any, ...], int] | None:
    found = fingerprints(array)
    return found and (found[0], found[1][0])


def allocator(
    shape: tuple[int, ...], dtype: DType, *, torch: bool, place: Place | None = None
) -> Callable[[], tuple[Any, int]]:
    """A function that makes a new dense array, and gives it with its address.

    Only torch's can lie at a `place`.
    """
    if not torch:
        element = dtype.numpy
        return lambda: (array := np.empty(shape, element), _address(array))
    module = sys.modules["torch"]
    # `new_empty` has the fewest arguments to parse, and that is most of the cost.
    device = str(place or "cpu")
    new_empty = module.empty(0, dtype=getattr(module, dtype.long_name), device=device).new_empty
    sizes = shape or ((),)
    return lambda: (tensor := new_empty(*sizes), tensor.data_ptr())


def compacted(view: View) -> View:
    """A copy of a host array with no gaps. What was broadcast stays so, as does a unit stride."""
    steps, size = view.strides_bytes, view.dtype.size_bytes
    source = view.raw()[(*(slice(None if step else 1) for step in steps), ...)]
    order = sorted(range(len(steps)), key=lambda dim: (steps[dim] == size, -abs(steps[dim])))
    copy = source.view(f"u{size}").transpose(order).copy().transpose(np.argsort(order).tolist())
    strides = tuple(new if old else 0 for old, new in zip(steps, copy.strides, strict=True))
    return View(copy.ctypes.data, view.shape, strides, view.dtype, copy)


def is_gpu_tensor(array: object) -> bool:
    return is_torch(array) and array.is_cuda  # type: ignore[attr-defined]


def dense_strides(shape: tuple[int, ...], dtype: DType) -> tuple[int, ...]:
    strides, stride = [], dtype.size_bytes
    for size in reversed(shape):
        strides.append(stride)
        stride *= size
    return tuple(reversed(strides))
