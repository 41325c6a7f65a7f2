"""`merge`, as the operator `attnc::merge`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnc.calls.graphs.operators import define, node
from attnc.calls.graphs.stored import as_tensor
from attnc.calls.merging import merge_on, part_gradients
from attnc.errors import InputError


def merge(outs: Any, lses: Any) -> tuple[Tensor, Tensor]:
    out, lse = _merge(_stacked("outs", outs), _stacked("lses", lses))
    return out, lse.clone()  # the graph holds the other, and the caller may change this one


def _stacked(name: str, parts: Any) -> Tensor:
    if not isinstance(parts, list | tuple):
        return as_tensor(name, parts)
    if not (tensors := [as_tensor(name, x) for x in parts]):
        raise InputError(f"{name} holds no parts; give at least one.")
    first = tensors[0]
    for position, x in enumerate(tensors):
        if (x.dtype, x.device, x.ndim) != (first.dtype, first.device, first.ndim):
            raise InputError(f"{name}[{position}] differs from {name}[0]; all parts must be alike.")
    return torch.stack(tensors)


class _Passes(NamedTuple):
    below: Any

    def forward(self, *inputs: Any) -> Any:
        return self.below(*inputs)

    def backward(self, needed: Sequence[bool], *known: Any) -> Any:
        merged, lse, d_out, d_lse, outs, lses = known
        logits = lses.to(lse.dtype)
        weights = logits.softmax(0)
        return part_gradients(outs, logits, weights, merged, d_out.to(lse.dtype), d_lse)


def _shapes(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    sum_type = torch.promote_types(outs.dtype, torch.float32)
    return outs.new_empty(outs.shape[1:]), outs.new_empty(outs.shape[1:-1], dtype=sum_type)


def _mapped(info: Any, dims: Any, *inputs: Tensor) -> Any:
    spread = [
        x[:, None].expand(-1, info.batch_size, *x.shape[1:]) if dim is None else x.movedim(dim, 1)
        for x, dim in zip(inputs, dims, strict=True)
    ]
    return _merge(*spread), 0


_merge = define(
    "merge(Tensor outs, Tensor lses) -> (Tensor, Tensor)",
    lambda outs, lses: merge_on(None, outs, lses),
    _shapes,
    batched=_mapped,
    differentiated=lambda below, *inputs: node(_Passes(below), *inputs),
)
