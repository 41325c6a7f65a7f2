"""What every PyTorch front end does to its tensors first."""

from __future__ import annotations

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from attnc.errors import InputError, UnsupportedError

P = ParamSpec("P")
T = TypeVar("T")


def untraced(function: Callable[P, T]) -> Callable[P, T]:
    """`torch.compile` ends its graph at this function, and calls it as it is."""
    # Unlike `torch.compiler.disable`, this does not import the compiler until the first call.
    wrapped: Callable[P, T] = torch._disable_dynamo(function)
    return wrapped


def check_dense(**tensors: Tensor | None) -> None:
    """The first tensor is the query, and says where all must be. Only a mask may be None."""
    first = None
    for name, tensor in tensors.items():
        if tensor is None and name.endswith("mask"):
            continue
        if not isinstance(tensor, Tensor):
            raise InputError(f"{name} is a {tensor.__class__.__name__}; pass a torch tensor.")
        if tensor.is_nested or tensor.layout != torch.strided:
            raise UnsupportedError(
                f"{name} is a nested or sparse tensor; pad it and pass a mask, or give the packed "
                "tokens to attnc.varlen_attention."
            )
        if first is None:
            first = tensor
            if not (tensor.is_cpu or tensor.is_cuda):
                raise UnsupportedError(
                    f"{name} is on {tensor.device}; attnc takes CPU, CUDA and HIP tensors, so "
                    "move it."
                )
        elif not tensor.is_cpu if first.is_cpu else tensor.device != first.device:
            raise InputError(
                f"{name} is on {tensor.device} but the query on {first.device}; move one."
            )


def autocast(q: Tensor, *others: Tensor | None) -> tuple[Tensor, ...]:
    """Under `torch.autocast`, attention runs in the narrow type, as torch's own does."""
    device = "cpu" if q.is_cpu else "cuda"
    if not torch.is_autocast_enabled(device):
        return q, *others
    narrow = torch.get_autocast_dtype(device)
    return tuple(
        x.to(narrow) if x is not None and x.is_floating_point() and x.dtype != torch.float64 else x
        for x in (q, *others)
    )
