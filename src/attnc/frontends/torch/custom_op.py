"""Attention as the torch operators `attnc::attention` and `attnc::attention_backward`.

As operators they are seen by autograd, `torch.compile`, `torch.export` and dispatch modes. A trip
through the dispatcher costs more than a decoding step's attention, so `attend` leaves it out when
none of those is watching.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnc.calls import gradients
from attnc.calls.api import attention
from attnc.calls.options import real
from attnc.errors import InputError, UnsupportedError
from attnc.runtime.arrays.tracers import ends_the_graph

_PLAIN = (Tensor, torch.nn.Parameter, type(None))
_real = ends_the_graph(real)  # which refuses a tensor that requires a gradient
_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sinks, Tensor? seed, float dropout, "
    "float? scale, SymInt? left, SymInt? right, SymInt q_offset, float? softcap, str? order"
)


@lru_cache(maxsize=256)
def _options(
    scale: float | None,
    left: int | None,
    right: int | None,
    q_offset: int,
    softcap: float | None,
    order: str | None,
) -> Mapping[str, Any]:
    """The operators' settings, as `attnc.attention` takes them."""
    options: dict[str, Any] = {"scale": scale, "softcap": softcap}
    if order is not None:
        options["layout"] = f"bhqd,bhkd,bhkv->{order}v"
    if left is None and right == 0:
        options |= {"causal": True, "q_offset": q_offset}
    elif left is not None or right is not None:
        options |= {"window": (left, right), "q_offset": q_offset}
    return options


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
    *,
    scale: float | None = None,
    left: int | None = None,
    right: int | None = None,
    q_offset: int = 0,
    softcap: float | None = None,
    dropout: float = 0.0,
    order: str | None = None,
    needs_lse: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The result, and the lse if it is needed. `left` and `right` are the sides of the window.

    `order`, such as "bqh", says how the result's batch, heads and queries lie in memory. It asks
    for four dimensions, and no broadcasting of Q, K or V.
    """
    if dropout is None or isinstance(dropout, str) or not 0 <= dropout <= 1:
        raise InputError(f"The probability of dropout is {dropout!r}; give one from 0 to 1.")
    if scale is not None and type(scale) is not float:
        is_symbol = torch.compiler.is_compiling() and not isinstance(scale, Tensor)
        scale = float(scale) if is_symbol else _real("scale", scale)
    settings = scale, left, right, q_offset, softcap, order
    tensors = q, k, v, mask, sinks
    if not (dropout or needs_lse or _watched(tensors)):
        out, lse = attention(q, k, v, mask=mask, sinks=sinks, **_options(*settings)), None
    else:
        # Drawn out here, so that the operator itself is a pure function.
        seed = torch.randint(2**63 - 1, (), device="cpu") if dropout else None
        call = _Attention.apply if _transformed() else _forward
        out, lse = call(*tensors, seed, float(dropout), *settings)
    if order is None:
        return out, lse
    axes = order.index("b"), order.index("h"), order.index("q")
    return out.permute(*axes, 3), None if lse is None else lse.permute(axes)


def _watched(tensors: tuple[Tensor | None, ...]) -> bool:
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return True
    recording = torch.is_grad_enabled()
    for x in tensors:
        if type(x) not in _PLAIN or (recording and x is not None and x.requires_grad):
            return True
    return _transformed() or torch._C._is_tracing()


def _transformed() -> bool:
    """By `torch.func`, or by forward-mode differentiation."""
    return bool(torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0)


def _run_forward(*arguments: Any) -> Any:
    q, k, v, mask, sinks, seed, p, *settings = arguments
    options = {"mask": mask, "sinks": sinks, **_options(*settings)}
    with torch.no_grad():
        if seed is None:  # this way in remembers a call's checks
            return attention(q, k, v, return_lse=True, **options)
        return gradients.forward(q, k, v, dropout=gradients.Dropout(p, int(seed)), **options)


def _run_backward(*arguments: Any) -> tuple[Tensor, ...]:
    """A gradient that was not asked for is empty, since an operator cannot return None."""
    out, lse, d_out, d_lse, of_mask, q, k, v, mask, sinks, seed, p, *settings = arguments
    options = {"mask": mask, "sinks": sinks, **_options(*settings)}
    dropout = None if seed is None else gradients.Dropout(p, int(seed))
    with torch.no_grad():
        found = gradients.backward(
            q, k, v, out, lse, d_out, d_lse, dropout=dropout, of_mask=of_mask, **options
        )
    return tuple(q.new_empty(0) if x is None else x for x in found)


_forward = torch.library.custom_op(
    "attnc::attention",
    _run_forward,
    mutates_args=(),
    schema=f"({_INPUTS}) -> (Tensor, Tensor)",
)
_backward = torch.library.custom_op(
    "attnc::attention_backward",
    _run_backward,
    mutates_args=(),
    schema=f"(Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, bool of_mask, {_INPUTS}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)


def _forward_shapes(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    order = others[-1]
    if order is not None:
        rows = [q.shape["bhq".index(letter)] for letter in order]
    else:
        heads = [x.shape[-3] for x in (q, k, v) if x.ndim > 2]
        heads = [count for count in heads if count != 1][:1] or heads[:1]
        rows = [*torch.broadcast_shapes(*(x.shape[:-3] for x in (q, k, v))), *heads, q.shape[-2]]
    sum_type = torch.promote_types(q.dtype, torch.float32)
    return q.new_empty(*rows, v.shape[-1]), q.new_empty(rows, dtype=sum_type)


def _backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    of_mask, q, k, v, mask, sinks = arguments[4:10]
    inputs = q, k, v, mask if of_mask else None, sinks
    return tuple(q.new_empty(0) if x is None else x.new_empty(x.shape) for x in inputs)


class _Attention(torch.autograd.Function):  # type: ignore[misc]
    """The operator's derivative. `torch.func` cannot use a registered one, and calls this."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return _forward(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*inputs[:6], *output)
        ctx.settings = inputs[6:]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        *inputs, out, lse = ctx.saved_tensors
        d_out = torch.zeros_like(out) if d_out is None else d_out
        needs = ctx.needs_input_grad[:5]
        found = _Gradients.apply(out, lse, d_out, d_lse, needs[3], *inputs, *ctx.settings)
        wanted = [x if needed else None for x, needed in zip(found, needs, strict=True)]
        return *wanted, *[None] * (1 + len(ctx.settings))

    @staticmethod
    def jvp(*_: Any) -> NoReturn:
        raise UnsupportedError("attnc has no forward-mode derivative; use reverse mode.")


class _Gradients(torch.autograd.Function):  # type: ignore[misc]
    """Lets `create_graph=True` pass, and fails only if a second derivative is then taken."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return _backward(*arguments)

    @staticmethod
    def setup_context(*_: Any) -> None:
        pass

    @staticmethod
    def backward(*_: Any) -> NoReturn:
        raise UnsupportedError(
            "attnc has no second derivative of attention; use torch's math back end for this call."
        )

    jvp = backward


_forward.register_fake(_forward_shapes)
_backward.register_fake(_backward_shapes)
_forward.register_autograd(_Attention.backward, setup_context=_Attention.setup_context)
