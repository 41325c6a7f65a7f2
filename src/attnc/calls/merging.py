"""`attnc.merge`."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

from attnc.calls.plan import gpu_launch
from attnc.compiler.compile import compiled_join
from attnc.errors import DeviceError, InputError
from attnc.ir.dtypes import BF16, F16, F32, F64, DType
from attnc.runtime import devices
from attnc.runtime.arrays.places import Place, where
from attnc.runtime.arrays.tracers import ends_the_graph
from attnc.runtime.arrays.view import (
    View,
    allocator,
    dense_strides,
    is_gpu_tensor,
    is_torch,
    view_of,
    wants_gradient,
)
from attnc.runtime.devices.launcher import Job
from attnc.runtime.jit import loaded
from attnc.runtime.launch import Launch


@ends_the_graph
def merge(outs: Any, lses: Any) -> tuple[Any, Any]:
    """Join results over disjoint sets of keys into the `(out, lse)` of all those keys.

    `outs` and `lses` are lists with an array for each part, or arrays whose first axis is the
    part. Each result has value_dim last.
    """
    given = [each if isinstance(each, list | tuple) else [each] for each in (outs, lses)]
    if wants_gradient(*given[0], *given[1]):
        from attnc.calls.autograd import merge_parts

        return merge_parts(merge, outs, lses)
    return merge_on(None, outs, lses)


def merge_on(name: object, outs: Any, lses: Any) -> tuple[Any, Any]:
    """`name` is a target's, or None for the processor where the arrays lie."""
    results, sums = _parts("outs", outs), _parts("lses", lses)
    if len(results) != len(sums):
        raise InputError(
            f"There are {len(results)} outs and {len(sums)} lses; give one of each per part."
        )
    shape, dtype = results[0].shape, results[0].dtype
    if dtype not in (F16, BF16, F32, F64) or not sums[0].dtype.is_float:
        raise InputError(
            f"outs have type {dtype} and lses {sums[0].dtype}; give those of attention."
        )
    if not shape or sums[0].shape != shape[:-1]:
        raise InputError(
            f"outs have shape {shape} and lses {sums[0].shape}; "
            "an lse must have its result's shape without the last axis."
        )
    if strays := [x.place for x in (*results, *sums) if x.place != results[0].place]:
        raise DeviceError(
            f"outs[0] is {where(results[0].place)} but another part is {where(strays[0])}; "
            "move them together."
        )
    sum_type, torch = F64 if dtype is F64 else F32, is_torch(outs) or is_torch(results[0].owner)
    parts, rows, columns = len(results), math.prod(shape[:-1]), shape[-1]
    place = results[0].place if all(is_torch(x.owner) for x in (*results, *sums)) else None
    compiled = compiled_join(dtype, sum_type, devices.resolve(name, results[0].place))
    out, out_address = allocator(shape, dtype, torch=torch, place=place)()
    lse, lse_address = allocator(shape[:-1], sum_type, torch=torch, place=place)()
    out_strides = dense_strides((rows, columns), dtype)
    tensors = {
        "outs": _stacked(results, (parts, rows, columns), dtype, place),
        "lses": _stacked(sums, (parts, rows), sum_type, place),
        "out": View(out_address, (rows, columns), out_strides, dtype, out, place),
        "lse": View(lse_address, (rows,), (sum_type.size_bytes,), sum_type, lse, place),
    }
    scalars = {"parts": parts, "rows": rows, "columns": columns}
    if compiled.plan:
        jobs = [Job.of(compiled, tensors, scalars)]
        gpu_launch(jobs, tensors, emulate=isinstance(name, devices.Emulated)).run([], tensors)
    else:
        Launch(loaded(compiled), tensors, scalars, parts * rows * columns / 2).run([], tensors)
    return out, lse


def _stacked(parts: list[View], shape: tuple[int, ...], dtype: DType, place: Place | None) -> View:
    if place:
        torch = sys.modules["torch"]
        whole = torch.stack([part.owner for part in parts]).to(getattr(torch, dtype.long_name))
        return view_of("A stack", whole.reshape(shape).contiguous())
    array = np.array([part.numpy() for part in parts], dtype.numpy)
    return view_of("A stack", np.ascontiguousarray(array.reshape(shape)))


def _parts(name: str, parts: Any) -> list[View]:
    if not isinstance(parts, list | tuple):
        view = view_of(name, parts)
        whole = parts if is_gpu_tensor(parts) else view.numpy()
        parts = [whole[part, ...] for part in range(len(whole))] if whole.ndim else []
    views = [view_of(f"{name}[{position}]", part) for position, part in enumerate(parts)]
    if not views:
        raise InputError(f"{name} holds no parts; give at least one.")
    for position, view in enumerate(views):
        if (view.shape, view.dtype) != (views[0].shape, views[0].dtype):
            raise InputError(
                f"{name}[{position}] is {view.dtype}{list(view.shape)} but {name}[0] is "
                f"{views[0].dtype}{list(views[0].shape)}; all parts must be alike."
            )
    return views
