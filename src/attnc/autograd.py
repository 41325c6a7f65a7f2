"""Attention and `merge` as nodes of torch's graph. This is imported only once one is needed."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from attnc.calls.bind import Mods, trace_mods, views_of
from attnc.calls.options import Options, flag
from attnc.calls.prepare import prepare
from attnc.errors import UnsupportedError
from attnc.gradients import Dropout, Gradients, run_backward, run_forward
from attnc.op.arrays import is_torch, view_of
from attnc.op.call import Call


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
    # All else is read while grad mode is on, so a captured tensor that wants a gradient is refused.
    plain = Gradients(*(None if x is None else x.detach() for x in inputs))
    mods = trace_mods(options, view_of("q", plain.q))
    call = _prepared(plain, options, mods)
    # The caller may change lengths and the like in place before the backward pass. A schedule is
    # for the forward pass alone.
    unkept = dict.fromkeys(["mask", "score_mod", "mask_mod", "schedule", "target"])
    unkept |= {} if inputs.sinks is None else {"sinks": None}
    settings = Options(*map(_frozen, options._replace(**unkept)))._replace(target=options.target)
    tables = [as_tensor("a table", x.owner if is_torch(x.owner) else x) for x in mods.tables]
    record = _Record(settings, mods._replace(tables=()), dropout)
    out, lse = _Attention.apply(
        lambda: run_forward(call, options, dropout), record, *inputs, *tables
    )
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


def _frozen(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_frozen, value))
    return value.detach().clone() if is_torch(value) else copy.copy(value)


def _prepared(inputs: Gradients, options: Options, mods: Mods) -> Call:
    sinks = options.sinks if inputs.sinks is None else inputs.sinks
    options = options._replace(mask=inputs.mask, sinks=sinks, return_lse=True)
    return prepare(views_of(inputs.q, inputs.k, inputs.v, options), options, mods)


class _Record(NamedTuple):
    """A forward call without its tensors, which torch keeps so that its hooks can see them."""

    options: Options
    mods: Mods
    dropout: Dropout | None


class _Function(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise UnsupportedError("attnc has no forward-mode derivatives; use backward() or grad().")


class _Attention(_Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[[], Any], record: _Record, *tensors: Any) -> Any:
        out, lse = run()
        ctx.record = record
        ctx.save_for_backward(out, lse, *tensors)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Any, d_lse: Any) -> Any:
        (out, lse, *tensors), (options, mods, dropout) = ctx.saved_tensors, ctx.record
        inputs, tables = Gradients(*tensors[:5]), tensors[5:]

        def run() -> Gradients:
            views = tuple(view_of("a table", table) for table in tables)
            call = _prepared(inputs, options, mods._replace(tables=views))
            wanted = inputs._replace(
                mask=inputs.mask if Gradients(*ctx.needs_input_grad[2:7]).mask else None,
                sinks=options.sinks if inputs.sinks is None else inputs.sinks,
            )
            known = {"out": out, "lse": lse, "d_out": _dense(d_out, out), "d_lse": d_lse}
            found = run_backward(call, options, dropout, wanted, known)
            return found._replace(sinks=None) if inputs.sinks is None else found

        return None, None, *once(run, d_out, d_lse, *inputs), *[None] * len(tables)


def _dense(gradient: Any, result: Any) -> Any:
    return torch.zeros_like(result) if gradient is None else gradient.resolve_neg()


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
