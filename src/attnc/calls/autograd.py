"""Attention and `merge` as nodes of torch's graph. This is imported only once one is needed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NoReturn

import numpy as np
import torch

from attnc.calls.bind import trace_mods
from attnc.calls.gradients import Dropout, Gradients, Request, run_backward, run_forward
from attnc.calls.options import Options, flag
from attnc.errors import UnsupportedError
from attnc.runtime.arrays.view import is_torch, view_of


def draw_dropout(p: float) -> Dropout | None:
    """Dropout with a seed from torch's generator, which is left alone if `p` is zero."""
    if Dropout(p, 0).p == 0:
        return None
    return Dropout(p, int(torch.empty((), dtype=torch.int64, device="cpu").random_()))


def attend(q: Any, k: Any, v: Any, options: Options, dropout: Dropout | None = None) -> Any:
    """`attention`, differentiable with respect to Q, K, V, the mask and the sinks."""
    inputs = Gradients(
        q=as_tensor("q", q),
        k=as_tensor("k", k),
        v=as_tensor("v", v),
        mask=None if options.mask is None else as_tensor("mask", options.mask),
        sinks=options.sinks if is_torch(options.sinks) else None,
    )
    _check_supported(inputs, options)
    # All else is read while grad mode is on, so any other tensor that wants a gradient is refused.
    mods, tables = None, []
    if options.score_mod is not None or options.mask_mod is not None:
        traced = trace_mods(options, view_of("q", inputs.q.detach()))
        tables = [as_tensor("a table", x.owner if is_torch(x.owner) else x) for x in traced.tables]
        mods = traced._replace(tables=())
    others = options._replace(mask=None, score_mod=None, mask_mod=None)
    others = others if inputs.sinks is None else others._replace(sinks=None)
    request = Request(Options(*map(frozen, Options._fields, others)), dropout, mods)
    out, lse = _Attention.apply(request, *inputs, *tables)
    return (out, lse) if flag("return_lse", options.return_lse) else out


def _check_supported(inputs: Gradients, options: Options) -> None:
    if options.out is not None:
        raise UnsupportedError("A result that is written into `out` has no gradient; leave it out.")
    if options.page_table is not None:
        raise UnsupportedError(
            "paged_attention has no backward pass; call it under torch.no_grad(), or gather the "
            "keys and call attention or varlen_attention."
        )
    for name, tensor in inputs._asdict().items():
        if tensor is not None and tensor.requires_grad and tensor.element_size() == 1:
            raise UnsupportedError(
                f"{name} requires a gradient, which {tensor.dtype} is too coarse to hold; "
                "detach it, or convert it to a wider type."
            )


def as_tensor(name: str, array: Any) -> Any:
    """A tensor whose changes torch would notice. Any other array is copied, but not expanded."""
    if is_torch(array) and not array.is_inference():
        return array
    view = view_of(name, array)
    distinct = (*(slice(None if step else 1) for step in view.strides_bytes), ...)
    if is_torch(array):
        return array[distinct].clone().expand(view.shape)
    bits = torch.from_numpy(view.numpy()[distinct].copy().view(f"i{view.dtype.size_bytes}"))
    values = bits.view(getattr(torch, view.dtype.long_name))
    return values.to(str(view.place or "cpu")).expand(view.shape)


def frozen(name: str, value: Any) -> Any:
    """The caller may change lengths and the like in place before the backward pass."""
    if type(value) in (tuple, list):
        return type(value)(frozen(name, part) for part in value)
    if is_torch(value):
        return view_of(name, value).owner.clone()
    return value.copy() if isinstance(value, np.ndarray) else value


def _completed(request: Request, tensors: Sequence[Any]) -> Request:
    """A request is kept without its tensors. Torch keeps those, so that its hooks see them."""
    (options, dropout, mods), inputs = request, Gradients(*tensors[:5])
    sinks = options.sinks if inputs.sinks is None else inputs.sinks
    mods = mods and mods._replace(tables=tuple(view_of("a table", x) for x in tensors[5:]))
    return Request(options._replace(mask=inputs.mask, sinks=sinks), dropout, mods)


class _Function(torch.autograd.Function):  # type: ignore[misc]
    @classmethod
    def apply(cls, *arguments: Any) -> Any:
        if torch._C._are_functorch_transforms_active():
            raise UnsupportedError(
                "This call cannot run under torch.func's transforms; use backward() or "
                "torch.autograd.grad(), or attnc.torch.scaled_dot_product_attention."
            )
        return super().apply(*arguments)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise UnsupportedError("attnc has no forward-mode derivatives; use backward() or grad().")


class _Attention(_Function):
    """Its tensors are the five that have gradients, and then the mods' tables."""

    @staticmethod
    def forward(ctx: Any, request: Request, *tensors: Any) -> Any:
        q, k, v = tensors[:3]
        out, lse = run_forward(q, k, v, _completed(request, tensors))
        # A schedule is for the forward pass alone.
        ctx.request = request._replace(options=request.options._replace(schedule=None))
        ctx.save_for_backward(out, lse, *tensors)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Any, d_lse: Any) -> Any:
        (out, lse, *tensors), needed = ctx.saved_tensors, ctx.needs_input_grad[1:]
        q, k, v = tensors[:3]

        def run() -> Sequence[Any]:
            known = {
                "out": out,
                "lse": lse,
                "d_lse": None if d_lse is None else d_lse.resolve_neg(),
            }
            known["d_out"] = torch.zeros_like(out) if d_out is None else d_out.resolve_neg()
            request, of_mask = _completed(ctx.request, tensors), Gradients(*needed[:5]).mask
            found = run_backward(q, k, v, request, known, of_mask=of_mask)
            return [x if is_needed else None for x, is_needed in zip_longest(found, needed)]

        return None, *once(run, d_out, d_lse, *tensors)


def once(run: Callable[[], Sequence[Any]], *sources: Any) -> Any:
    """The gradients that `run` finds from `sources`. Differentiating them again is an error."""
    return _Gradients.apply(run, *sources) if torch.is_grad_enabled() else run()


class _Gradients(_Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[[], Sequence[Any]], *sources: Any) -> Any:
        return tuple(run())

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise UnsupportedError(
            "attnc has no second derivatives; write this attention with torch's own operations."
        )


def merge_parts(join: Callable[[Any, Any], Any], outs: Any, lses: Any) -> tuple[Any, Any]:
    """`join(outs, lses)`, differentiable with respect to every part."""
    outs, lses = (
        [as_tensor(name, x) for x in (parts if isinstance(parts, list | tuple) else _split(parts))]
        for name, parts in (("outs", outs), ("lses", lses))
    )
    out, lse = _Merge.apply(join, len(outs), *outs, *lses)
    return out, lse


def _split(array: Any) -> Any:
    whole = as_tensor("outs or lses", array)
    return whole.unbind() if whole.ndim else ()


class _Merge(_Function):
    """Each part is a key whose score is its lse, and whose value is its result."""

    @staticmethod
    def forward(ctx: Any, join: Callable[[Any, Any], Any], count: int, *parts: Any) -> Any:
        out, lse = join(parts[:count], parts[count:])
        ctx.save_for_backward(out, *parts)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Any, d_lse: Any) -> Any:
        merged, *parts = ctx.saved_tensors
        outs, lses = parts[: len(parts) // 2], parts[len(parts) // 2 :]

        def run() -> Sequence[Any]:
            logits, wide = torch.stack(lses).to(d_lse.dtype), d_out.to(d_lse.dtype)
            weights = (logits - logits.amax(0)).exp()
            d_outs, d_lses = [], []
            for out, logit, weight in zip(outs, logits, weights / weights.sum(0), strict=True):
                surplus = (wide * (out.to(wide.dtype) - merged)).sum(-1) + d_lse
                is_empty = logit == -torch.inf
                d_outs.append(torch.where(is_empty[..., None], 0, wide * weight[..., None]))
                d_lses.append(torch.where(is_empty, 0, surplus * weight))
            return [*d_outs, *d_lses]

        return None, None, *once(run, d_out, d_lse, *parts)
