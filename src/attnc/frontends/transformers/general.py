"""A layer's attention where torch's operator cannot serve: a quantised cache, or its weights."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from attnc.calls import api
from attnc.calls.quantized import Quantized
from attnc.frontends.torch.custom_op import Settings
from attnc.frontends.torch.formula import formula
from attnc.frontends.torch.tensors import autocast, is_for_onnx
from attnc.frontends.transformers.held import Held, Rounded
from attnc.runtime.arrays.torch_tensors import LIBRARY


def collects_weights() -> bool:
    """Some models, such as GPT-2, keep `output_attentions` to themselves, and collect by hooks."""
    capturing = sys.modules.get("transformers.utils.output_capturing")
    collector = getattr(capturing, "_active_collector", None)
    if collector is None:
        return False
    if torch.compiler.is_dynamo_compiling() and not getattr(collector, "compiling", False):
        return False
    return any(name.endswith("attentions") for name in collector.get() or ())


def attend_in_general(
    tensors: tuple[Tensor, Tensor, Tensor],
    mask: Tensor | None,
    s_aux: Tensor | None,
    sinks: Tensor | None,
    settings: Settings,
    with_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    """As `attention_forward` gives them. `s_aux` and `sinks` have its meaning."""
    q, k, v = operands(*tensors)
    dim, value_dim = tensors[1].shape[-1], tensors[2].shape[-1]
    if held := [x for x in tensors if isinstance(x, Held) and x.requires_grad]:
        q = q + Rounded.apply(lambda: q.new_zeros(()), *held)
    if k.shape[-1] > dim:  # an odd head in 4 bits has one more column
        q = torch.nn.functional.pad(q, (0, 1))
        settings = settings._replace(scale=dim**-0.5 if settings.scale is None else settings.scale)
    s_aux, weights = None if s_aux is None else s_aux.reshape(-1), None
    if q.is_meta or is_for_onnx():
        out, lse = formula(q, k, v, mask, s_aux, settings)
        picks = torch.eye(k.shape[2], dtype=q.dtype, device=q.device)
        weights = formula(q, k, picks, mask, s_aux, settings)[0]
    else:
        options = {"mask": mask, "sinks": s_aux, **options_of(settings, q)}
        found = api.attention(q, k, v, return_lse=sinks is not None, **options)
        out, lse = (found, None) if sinks is None else found
        if with_weights:
            weights = api.weights(q, k, **options)
    if sinks is not None:  # the keys' share of the weight
        share = torch.sigmoid(lse[..., None] - (sinks[:, None, None] if sinks.ndim == 1 else sinks))
        out = (out * share).to(out.dtype)
        weights = None if weights is None else (weights * share).to(out.dtype)
    return out[..., :value_dim].transpose(1, 2).contiguous(), weights


def operands(*tensors: Tensor) -> tuple[Tensor, Any, Any]:
    """Q, K and V as a kernel takes them: Q is no narrower than a plain K or V."""
    q, k, v = (_operand(x) for x in tensors)
    for x in (k, v):
        if isinstance(x, Tensor) and x.dtype != q.dtype:
            q = q.to(torch.promote_types(q.dtype, x.dtype))
    return q, k, v


def _operand(x: Tensor) -> Any:
    if isinstance(x, Held):
        if isinstance(x.form, Quantized):
            return x.form
        x = x.elements()
    return autocast(x)[0]


def options_of(settings: Settings, q: Tensor) -> dict[str, Any]:
    options: dict[str, Any] = {"scale": settings.scale, "softcap": settings.softcap}
    if settings.left is None and settings.right == 0:
        options |= {"causal": True, "q_offset": settings.q_offset}
    elif settings.left is not None or settings.right is not None:
        options |= {"window": (settings.left, settings.right), "q_offset": settings.q_offset}
    if settings.dropout:  # with one seed, the weights are those that made the result
        options |= {"dropout": settings.dropout, "seed": LIBRARY.drawn_seed(q)}
    return options
