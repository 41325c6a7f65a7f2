"""`attnc.merge`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from attnc.compiled import compiled_join
from attnc.errors import InputError
from attnc.ir.dtypes import BF16, F16, F32, F64
from attnc.op.arrays import View, allocator, dense_strides, is_torch, view_of
from attnc.runtime.launch import Launch
from attnc.targets.cpu import host


def merge(outs: Any, lses: Any) -> tuple[Any, Any]:
    """Join results over disjoint sets of keys into the `(out, lse)` of all those keys.

    `outs` and `lses` are lists with an array for each part, or arrays whose first axis is the
    part. Each result has value_dim last.
    """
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
    sum_type, torch = F64 if dtype is F64 else F32, is_torch(outs) or is_torch(results[0].owner)
    parts, rows, columns = len(results), math.prod(shape[:-1]), shape[-1]
    stacked = np.array([part.numpy() for part in results]).reshape(parts, rows, columns)
    logits = np.array([part.numpy() for part in sums], sum_type.numpy).reshape(parts, rows)
    out, out_address = allocator(shape, dtype, torch=torch)()
    lse, lse_address = allocator(shape[:-1], sum_type, torch=torch)()
    tensors = {
        "outs": view_of("outs", np.ascontiguousarray(stacked)),
        "lses": view_of("lses", np.ascontiguousarray(logits)),
        "out": View(
            out_address, (rows, columns), dense_strides((rows, columns), dtype), dtype, out
        ),
        "lse": View(lse_address, (rows,), (sum_type.size_bytes,), sum_type, lse),
    }
    executable = compiled_join(dtype, sum_type, host()).executable
    scalars = {"parts": parts, "rows": rows, "columns": columns}
    Launch(executable, tensors, scalars, stacked.size / 2).run([], tensors)
    return out, lse


def _parts(name: str, parts: Any) -> list[View]:
    if not isinstance(parts, list | tuple):
        whole = view_of(name, parts).numpy()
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
