"""`attnc.merge`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from attnc.calls import devices
from attnc.calls.plan import Plan
from attnc.compiler.compile import compiled_join
from attnc.errors import DeviceError, InputError
from attnc.ir.dtypes import BF16, F16, F32, F64, DType
from attnc.runtime.arrays.library import differentiating, is_array, is_resident, library_of
from attnc.runtime.arrays.places import Place, where
from attnc.runtime.arrays.tracers import ends_the_graph
from attnc.runtime.arrays.view import View, dense_strides, view_of
from attnc.runtime.binder import bound, step
from attnc.runtime.devices.device import Job


@ends_the_graph
def merge(outs: Any, lses: Any) -> tuple[Any, Any]:
    """Join results over disjoint sets of keys into the `(out, lse)` of all those keys.

    `outs` and `lses` are lists with an array for each part, or arrays whose first axis is the
    part. Each result has value_dim last.
    """
    outs, lses = _split("outs", outs), _split("lses", lses)
    if len(outs) != len(lses):
        raise InputError(
            f"There are {len(outs)} outs and {len(lses)} lses; give one of each per part."
        )
    if library := differentiating(*outs, *lses):
        parts = [
            library.tracked(name, x) for name, xs in (("outs", outs), ("lses", lses)) for x in xs
        ]
        return library.differentiate(_Merge(), *parts)
    return merge_on(None, outs, lses)


def _split(name: str, parts: Any) -> tuple[Any, ...]:
    if not isinstance(parts, list | tuple):
        whole = parts if is_array(parts) else view_of(name, parts).numpy()
        parts = [whole[part, ...] for part in range(len(whole))] if whole.ndim else []
    if not parts:
        raise InputError(f"{name} holds no parts; give at least one.")
    return tuple(parts)


@bound
def merge_on(name: object, outs: Sequence[Any], lses: Sequence[Any]) -> tuple[Any, Any]:
    """`name` is a target's, or None for the processor where the arrays lie."""
    results, sums = _views("outs", outs), _views("lses", lses)
    first = results[0]
    shape, dtype = first.shape, first.dtype
    if dtype not in (F16, BF16, F32, F64) or not sums[0].dtype.is_float:
        raise InputError(
            f"outs have type {dtype} and lses {sums[0].dtype}; give those of attention."
        )
    if not shape or sums[0].shape != shape[:-1]:
        raise InputError(
            f"outs have shape {shape} and lses {sums[0].shape}; "
            "an lse must have its result's shape without the last axis."
        )
    if strays := [x.place for x in (*results, *sums) if x.place != first.place]:
        raise DeviceError(
            f"outs[0] is {where(first.place)} but another part is {where(strays[0])}; "
            "move them together."
        )
    sum_type = F64 if dtype is F64 else F32
    parts, rows, columns = len(results), math.prod(shape[:-1]), shape[-1]
    place = first.place if all(is_resident(x.owner) for x in (*results, *sums)) else None
    compiled = compiled_join(dtype, sum_type, devices.resolve(name, first.place))
    device = devices.find(compiled.target, place, emulate=isinstance(name, devices.Emulated))
    tensors = {
        "outs": _reshaped(_stacked(results, dtype, place), (parts, rows, columns)),
        "lses": _reshaped(_stacked(sums, sum_type, place), (parts, rows)),
        "out": _reshaped(first.library.allocate(shape, dtype, place), (rows, columns)),
        "lse": _reshaped(first.library.allocate(shape[:-1], sum_type, place), (rows,)),
    }
    scalars = {"parts": parts, "rows": rows, "columns": columns}
    job = Job(compiled, scalars, parts * rows * columns / 2).sized(tensors)
    out, lse = Plan(device, [job], tensors, ("out", "lse")).run()
    return out, lse


def _reshaped(dense: Any, shape: tuple[int, ...]) -> View:
    view = view_of("A stack", dense)
    return view._replace(shape=shape, strides_bytes=dense_strides(shape, view.dtype))


@step
def _stacked(parts: list[View], dtype: DType, place: Place | None) -> Any:
    if not place:
        return np.array([part.numpy() for part in parts], dtype.numpy, order="C")
    library = parts[0].library
    return library.converted(library.stacked([part.owner for part in parts]), dtype)


def _views(name: str, parts: Sequence[Any]) -> list[View]:
    views = [view_of(f"{name}[{position}]", part) for position, part in enumerate(parts)]
    for position, view in enumerate(views):
        if (view.shape, view.dtype) != (views[0].shape, views[0].dtype):
            raise InputError(
                f"{name}[{position}] is {view.dtype}{list(view.shape)} but {name}[0] is "
                f"{views[0].dtype}{list(views[0].shape)}; all parts must be alike."
            )
    return views


class _Merge:
    """Each part is a key whose score is its lse, and whose value is its result."""

    def forward(self, *parts: Any) -> Any:
        return merge_on(None, parts[: len(parts) // 2], parts[len(parts) // 2 :])

    def backward(self, needed: Sequence[bool], *known: Any) -> Sequence[Any]:
        merged, lse, d_out, d_lse, *parts = known
        outs, lses = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        logits, wide = library_of(lse).stacked(lses).to(lse.dtype), d_out.to(lse.dtype)
        weights = (logits - logits.amax(0)).exp()
        d_outs, d_lses = [], []
        for out, logit, weight in zip(outs, logits, weights / weights.sum(0), strict=True):
            surplus = (wide * (out.to(wide.dtype) - merged)).sum(-1)
            surplus, is_empty = surplus if d_lse is None else surplus + d_lse, logit == -math.inf
            d_outs.append((wide * weight[..., None]).masked_fill(is_empty[..., None], 0))
            d_lses.append((surplus * weight).masked_fill(is_empty, 0))
        return [*d_outs, *d_lses]
