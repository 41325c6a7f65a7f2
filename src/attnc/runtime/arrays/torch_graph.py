"""The one node of torch's graph. Attention, its operator, `merge` and the ring give it passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, NoReturn

import torch
from torch import Tensor

from attnc.errors import UnsupportedError
from attnc.runtime.arrays.library import Passes

_is_transformed = torch._C._are_functorch_transforms_active


def keep(ctx: Any, passes: Passes, inputs: Sequence[Any], results: Sequence[Tensor]) -> None:
    """Torch holds all tensors, so that its hooks see them and it notices a change in place."""
    ctx.passes = passes
    ctx.save_for_backward(*results, *inputs)
    ctx.set_materialize_grads(False)


def gradients(ctx: Any, needs: Sequence[bool], first: Any, second: Any) -> list[Tensor | None]:
    """One for each of `needs`, from those of the two results."""
    out, lse, *inputs = ctx.saved_tensors
    first = torch.zeros_like(out) if first is None else first.resolve_neg()
    known = out, lse, first, None if second is None else second.resolve_neg(), *inputs
    if torch.is_grad_enabled() or _is_transformed():
        found = _Gradients.apply(partial(ctx.passes.backward, needs), *known)
    else:
        found = ctx.passes.backward(needs, *known)
    return [x if is_needed else None for x, is_needed in zip_longest(found, needs)]


class Node(torch.autograd.Function):  # type: ignore[misc]
    generate_vmap_rule = True

    @staticmethod
    def forward(passes: Passes, *inputs: Any) -> Any:
        return passes.forward(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        keep(ctx, inputs[0], inputs[1:], output)

    @staticmethod
    def backward(ctx: Any, first: Any, second: Any) -> tuple[Tensor | None, ...]:
        return None, *gradients(ctx, ctx.needs_input_grad[1:], first, second)

    @staticmethod
    def jvp(*_: Any) -> NoReturn:
        raise UnsupportedError("attnc has no forward-mode derivatives; use backward() or grad().")


# `Node.apply` serves torch.func too, and inspects the signature at each call. This does neither.
differentiate = super(torch.autograd.Function, Node).apply


class _Gradients(torch.autograd.Function):  # type: ignore[misc]
    """Lets `create_graph=True` pass, and fails only if a second derivative is then taken."""

    generate_vmap_rule = True

    @staticmethod
    def forward(backward: Callable[..., Sequence[Any]], *known: Any) -> Any:
        return tuple(backward(*known))

    @staticmethod
    def setup_context(*_: Any) -> None:
        pass

    @staticmethod
    def backward(*_: Any) -> NoReturn:
        raise UnsupportedError(
            "attnc has no second derivatives; use torch's math back end for this call, or write "
            "this attention with torch's own operations."
        )

    jvp = backward
