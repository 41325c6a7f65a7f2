"""The shapes of a call's results, from sizes that may be symbols.

A comparison of symbols would tie a graph to its example, so sizes are checked when the graph runs.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from attnc.calls.graphs.stored import Stored
from attnc.calls.layouts import axes_for, shape_of_values, weight_axes
from attnc.errors import InputError
from attnc.op.attention_op import Names, infer_roles
from attnc.op.parameters import Options


class Results(NamedTuple):
    axes: dict[str, list[str]]  # of q, k, v, mask, out and lse
    names: Names
    sizes: dict[str, Any]  # of the result's axes

    def shape(self, name: str) -> list[Any]:
        return [self.sizes[axis] for axis in self.axes[name]]


def results_of(q: Any, k: Any, v: Any, options: Options) -> Results:
    """It reads only the `shape` of each."""
    operands = {"q": q, "k": k, "v": v}
    masks = {} if options.mask is None else {"mask": options.mask}
    axes, names, broadcasts = axes_for(operands | masks, options)
    held = [
        dict(zip(axes[name][::-1], x.shape[::-1], strict=False)) for name, x in operands.items()
    ]
    sizes = {}
    for axis in axes["out"]:
        if not (given := [each[axis] for each in held if axis in each]):
            raise InputError(f"Axis {axis!r} is in no input; correct the layout.")
        sizes[axis] = _broadcast(given) if broadcasts else given[0]
    of_q, of_k, of_v, of_out = (tuple(axes[name]) for name in ("q", "k", "v", "out"))
    roles = infer_roles(of_q, of_k, of_v, of_out, names)
    lse = [axis for axis in axes["out"] if axis not in roles.value_dim]
    keys = {axis: held[1][axis] for axis in roles.key if axis in held[1]}
    more = {"lse": lse, "weights": weight_axes(roles, axes["out"])}
    return Results(axes | more, names, sizes | keys)


def empty_results(q: Any, k: Any, v: Any, call: Stored) -> tuple[Any, Any]:
    k, v = call.operands(k, v)
    if call.weighs:
        v = SimpleNamespace(shape=shape_of_values(q.shape, k.shape, call.options))
    results = results_of(q, k, v, call.options)
    dtype = torch.float32 if q.dtype.itemsize == 1 else q.dtype
    sum_type = torch.promote_types(dtype, torch.float32)
    out = q.new_empty(results.shape("weights" if call.weighs else "out"), dtype=dtype)
    return out, q.new_empty(results.shape("lse"), dtype=sum_type)


def empty_gradients(q: Any, *others: Any) -> tuple[Any, ...]:
    """An operator cannot return None."""
    return tuple(q.new_empty(0) if x is None else x.new_empty(x.shape) for x in (q, *others))


def _broadcast(sizes: list[Any]) -> Any:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return next((size for size in sizes if not statically_known_true(size == 1)), 1)
