"""The operator in torch's own operations, for where no kernel can serve. It makes every score."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from attnc.frontends.torch.counting import count_passed
from attnc.frontends.torch.custom_op import Settings


def formula(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    settings: Settings,
    kept: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The result and the lse, as from `attend`. `kept` says which weights dropout spares."""
    dtype, wide = q.dtype, torch.promote_types(q.dtype, torch.float32)
    q, k, v = (_with_heads_of(q, x).to(wide) for x in (q, k, v))
    scale = q.shape[-1] ** -0.5 if settings.scale is None else settings.scale
    scores = q @ k.transpose(-1, -2) * scale
    if settings.softcap is not None:
        scores = torch.tanh(scores / settings.softcap) * settings.softcap
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    queries, keys = (torch.arange(x.shape[-2], device=q.device) for x in (q, k))
    ahead = keys - queries[:, None] - settings.q_offset
    if settings.left is not None:
        scores = scores.masked_fill(ahead < -settings.left, -math.inf)
    if settings.right is not None:
        scores = scores.masked_fill(ahead > settings.right, -math.inf)
    # One more logit, which also keeps a row that sees no key from dividing by zero.
    scores = scores.to(wide)  # autocast may have narrowed them
    last = scores.new_full((*scores.shape[:-1], 1), torch.finfo(wide).min)
    if sinks is None:
        last = last.masked_fill((scores != -math.inf).any(-1, keepdim=True), -math.inf)
    else:
        last = torch.maximum(last, sinks[:, None, None].to(wide))
    logits = torch.cat([scores, last], -1)
    weights = logits.softmax(-1)[..., :-1]
    if kept is not None:
        weights = weights * kept * (1 / (1 - settings.dropout) if settings.dropout < 1 else 0)
    elif settings.dropout:
        weights = torch.nn.functional.dropout(weights, settings.dropout)
    out = (weights @ v).to(dtype)
    return out, logits.logsumexp(-1).expand(out.shape[:-1])


def _with_heads_of(q: Tensor, x: Tensor) -> Tensor:
    if q.ndim < 3 or x.ndim < 3 or not 1 < x.shape[-3] < q.shape[-3]:
        return x
    return x.repeat_interleave(int(q.shape[-3] // x.shape[-3]), -3)


def second_derivatives(
    given: Sequence[Any], known: Sequence[Any], outer: Sequence[Any] | None = None
) -> Any:
    """Of a backward pass that read `known`, and whose results have the gradients `outer`.

    Nothing tells the forward pass that these will be asked for, so it cannot leave them to torch.
    Without `outer` it gives that pass's own results, in operations that carry tangents.
    """
    count_passed("second derivative")
    settings = Settings(*given)
    _, lse, d_out, d_lse, q, k, v, mask, sinks, seed = known
    kept = None if seed is None else _kept(q, k, v, seed, settings.dropout)
    tensors = dict(enumerate((q, k, v, mask, sinks)))
    inputs = {at: x for at, x in tensors.items() if x is not None and x.is_floating_point()}

    def forward(inputs: dict[int, Tensor]) -> tuple[Tensor, Tensor]:
        q, k, v, mask, sinks = (tensors | inputs).values()
        out, lse = formula(q, k, v, mask, sinks, settings, kept)
        axes = ["bhq".index(letter) for letter in settings.order or ()]
        return (out.permute(*axes, 3), lse.permute(axes)) if axes else (out, lse)

    def backward(of_results: tuple[Tensor, Tensor], inputs: dict[int, Tensor]) -> Any:
        return torch.func.vjp(forward, inputs)[1](of_results)[0]

    def or_zeros(d: Tensor | None, x: Tensor) -> Tensor:
        """A gradient that was not asked for is missing, or empty."""
        return torch.zeros_like(x) if d is None or d.shape != x.shape else d

    of_results = d_out, or_zeros(d_lse, lse)
    with _without_hooks(), torch.autocast(q.device.type, enabled=False):
        if outer is None:
            return tuple(map(backward(of_results, inputs).get, tensors))
        _, pull_back = torch.func.vjp(backward, of_results, inputs)
        (of_out, of_lse), found = pull_back({n: or_zeros(outer[n], x) for n, x in inputs.items()})
    return None, None, of_out, None if d_lse is None else of_lse, *map(found.get, tensors), None


@contextmanager
def _without_hooks() -> Iterator[None]:
    """torch.func refuses to run under hooks for saved tensors."""
    native, stack = torch._C._autograd, []
    while hooks := native._top_saved_tensors_default_hooks(True):
        stack.append(hooks)
        native._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(stack):
            native._push_saved_tensors_default_hooks(*hooks)


def _kept(q: Tensor, k: Tensor, v: Tensor, seed: Tensor, dropout: float) -> Tensor:
    """With equal scores, and a V that picks out some keys, the result shows which were dropped."""
    q, k = (torch.zeros(x.shape, dtype=torch.float32, device=x.device) for x in (q, k))
    keys, width = v.shape[-2:]
    picks = torch.eye(keys, (keys // width + 1) * width, dtype=torch.float32, device=v.device)
    others = None, None, seed, *Settings(dropout)
    parts = [
        torch.ops.attnc.attention(q, k, x.expand(v.shape), *others)[0]
        for x in picks.split(width, 1)
    ]
    return torch.cat(parts, -1)[..., :keys] != 0
