"""Read the size of every axis from the arrays, and check that they agree."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from attnc.calls.layouts import Dims
from attnc.errors import DeviceError, InputError
from attnc.ir.dtypes import U4X2
from attnc.op.attention_op import GROUP, KV_TOKEN, PAGE, SCALINGS, SLOT, TOKEN
from attnc.runtime.arrays.places import where
from attnc.runtime.arrays.view import View
from attnc.runtime.binder import step

_WORDS = {"q": "queries", "k": "keys", "h": "heads", "d": "head_dim", "v": "value_dim"}
_WORDS |= {PAGE: "pages", SLOT: "page size", TOKEN: "tokens", KV_TOKEN: "tokens"}
_OPERANDS = ("k", "v", "mask", "out", *SCALINGS)
_MOST_WORK = 10**5  # for NumPy's exact test of overlap


def padded(view: View, rank: int) -> View:
    """With leading dimensions of size 1, and a stride of 0 for every dimension of size 1."""
    missing = rank - len(view.shape)
    if missing <= 0 and 1 not in view.shape:
        return view
    steps = [0 if size == 1 else x for size, x in zip(view.shape, view.strides_bytes, strict=True)]
    shape, strides = (1,) * missing + view.shape, (0,) * missing + tuple(steps)
    return View(view.address, shape, strides, view.dtype, view.owner, view.place)


def unpacked(view: View) -> View:
    """With the shape of what it stands for. That is for checks alone, since nothing else fits."""
    if view.dtype is not U4X2:
        return view
    return view._replace(shape=(*view.shape[:-1], 2 * view.shape[-1]))


def read_sizes(
    dims: Mapping[str, Dims], views: Mapping[str, View], group: int, flexible: tuple[str, ...]
) -> dict[str, int]:
    """From Q, K and V. An operand may have size 1 along a `flexible` axis."""
    sizes, source = {GROUP: group}, dict[str, str]()
    for name in [x for x in "qkv" if x in views]:
        for dim, size in zip(dims[name], unpacked(views[name]).shape, strict=True):
            if not dim or (GROUP in dim and group == 0):
                continue
            if GROUP in dim and size % group:
                raise InputError(
                    f"{name} has {size} heads, but the kernel was compiled for groups of {group}; "
                    "describe and compile the op for these arrays."
                )
            axis, length = dim[0], size // group if GROUP in dim else size
            if axis not in sizes or (axis in flexible and sizes[axis] == 1):
                sizes[axis], source[axis] = length, name
            elif length != sizes[axis] and not (axis in flexible and length == 1):
                other = source[axis]
                raise InputError(
                    f"{other} and {name} differ in {_WORDS.get(axis, f'axis {axis!r}')}: "
                    f"{sizes[axis]} against {length} (shapes {unpacked(views[other]).shape} and "
                    f"{unpacked(views[name]).shape}); they must be equal."
                )
    return sizes


def check_shape(
    name: str, view: View, dims: Dims, sizes: Mapping[str, int], may_be_one: bool
) -> None:
    wanted = tuple([math.prod([sizes[axis] for axis in dim]) for dim in dims])
    if (view := unpacked(view)).shape == wanted:
        return
    pairs = zip(view.shape, wanted, strict=False)
    if not may_be_one or len(view.shape) != len(dims) or any(a not in (1, b) for a, b in pairs):
        verb = "broadcast to" if may_be_one else "have shape"
        raise InputError(f"{name} has shape {view.shape}, but it must {verb} {wanted}.")


def check_places(views: Mapping[str, View]) -> None:
    """Operands lie together. Smaller arrays may stay on the host, and are sent along."""
    home = views["q"].place
    for name, view in views.items():
        if view.place != home and (view.place or name in _OPERANDS):
            raise DeviceError(
                f"{name} is {where(view.place)} but q is {where(home)}; move one of them."
            )
        if view.place and not view.is_aligned:
            raise InputError(f"{name} is not aligned to its elements, as a GPU needs; copy it.")


def check_writable(out: View, inputs: Mapping[str, View], called: str = "out") -> None:
    if not out.library.is_writable(out.owner):
        raise InputError(f"{called} is read-only; pass a writable array.")
    if out.empty:
        return
    reach = out.dtype.size_bytes
    steps = [
        (abs(x), size) for x, size in zip(out.strides_bytes, out.shape, strict=True) if size > 1
    ]
    for stride, size in sorted(steps):
        if stride < reach:
            raise InputError(
                f"Elements of {called} may share memory with each other; pass a dense array."
            )
        reach += stride * (size - 1)
    start, stop = (out.address + x for x in out.reach_bytes)
    for name, view in inputs.items():
        first, last = (view.address + x for x in view.reach_bytes)
        # One test for both ends, so that a binder serves arrays in any order in memory.
        is_near = view.place == out.place and (start - last) * (first - stop) > 0
        if is_near and _share_memory(out, view):
            raise InputError(
                f"{called} overlaps {name}, which is still read as {called} is written; "
                "pass another."
            )


@step
def _share_memory(a: View, b: View) -> bool:
    try:
        return bool(np.shares_memory(a.raw(), b.raw(), max_work=_MOST_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
