"""A mask that a model can treat as a dense array, and that attention reads as a rule."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_WITHOUT_ELEMENTS = {"shape", "size", "ndim", "dim", "dtype", "device", "requires_grad"}


class Band(NamedTuple):
    """Query i sees the keys from i + q_offset - left to i + q_offset + right. None is no bound."""

    left: int | None = None
    right: int | None = None
    q_offset: int = 0


class LazyMask(Tensor):  # type: ignore[misc]
    """An additive mask, [batch, 1, queries, keys]: zero where a key is visible, else very negative.

    A key is visible if it lies in `band` and `keep`, which broadcasts, is true. The elements are
    made only if some torch operation asks for them. From then on `dense` is the mask, since the
    operation may have changed it.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(
        cls, shape: Sequence[int], dtype: torch.dtype, keep: Tensor, band: Band, padded: bool
    ) -> LazyMask:
        made: LazyMask = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=keep.device)
        return made

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, keep: Tensor, band: Band, padded: bool
    ) -> None:
        """`padded` is False if `keep` is known to be true everywhere."""
        self.keep, self.padded = keep, padded
        self.left, self.right, self.q_offset = band
        self.dense: Tensor | None = None

    @property
    def band(self) -> Band:
        return Band(self.left, self.right, self.q_offset)

    def elements(self) -> Tensor:
        if self.dense is None:
            self.dense = additive(self.shape, self.dtype, self.keep, self.band)
        return self.dense

    def __repr__(self) -> str:
        return f"LazyMask({tuple(self.shape)}, {self.band}, padded={self.padded})"

    @classmethod
    def __torch_dispatch__(
        cls,
        function: Callable[..., Any],
        _types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls.elements, (args, kwargs))
        return function(*args, **kwargs or {})

    # With these two, the mask can be an argument of a compiled model.

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["keep"] + ["dense"] * (self.dense is not None), (self.dtype, self.band, self.padded)

    @staticmethod
    def __tensor_unflatten__(
        tensors: Mapping[str, Tensor], rest: Any, shape: Sequence[int], _strides: object
    ) -> LazyMask:
        dtype, band, padded = rest
        mask = LazyMask(shape, dtype, tensors["keep"], band, padded)
        mask.dense = tensors.get("dense")
        return mask


class ExportedMask(LazyMask):
    """A tracer above autograd fails at a subclass that it does not know, so it never meets this."""

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        named = function.__self__ if function.__name__ == "__get__" else function  # type: ignore[attr-defined]
        if getattr(named, "__name__", None) not in _WITHOUT_ELEMENTS:
            return cls.__torch_dispatch__(function, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})


def additive(shape: Sequence[int], dtype: torch.dtype, keep: Tensor, band: Band) -> Tensor:
    queries, keys = (torch.arange(size, device=keep.device) for size in shape[2:])
    zeros = torch.zeros(shape, dtype=dtype, device=keep.device)
    return zeros.masked_fill(~(keep & inside(band, queries, keys)), torch.finfo(dtype).min)


def inside(band: Band, queries: Tensor, keys: Tensor) -> Tensor:
    """For these indices, whether each pair lies in the band."""
    position, found = queries[:, None] + band.q_offset, keys >= 0
    if band.left is not None:
        found = found & (position - band.left <= keys)
    if band.right is not None:
        found = found & (keys <= position + band.right)
    return found
