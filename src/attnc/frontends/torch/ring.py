"""`attnc.torch.context_parallel_attention`: ring attention.

Queries stay where they are. K and V go once round the ring, and each rank merges its results for
the slices by their lse. In the backward pass they go round again, and each slice's gradients
follow one step behind it, gathering every rank's share until they are back with their owner.
"""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from attnc.calls import gradients
from attnc.calls.autograd import once
from attnc.errors import UnsupportedError
from attnc.frontends.torch.ring_slices import Slices
from attnc.frontends.torch.ring_total import Total
from attnc.frontends.torch.ring_transport import Ring
from attnc.frontends.torch.tensors import untraced


@untraced
def context_parallel_attention(
    q: Tensor, k: Tensor, v: Tensor, group: Any = None, **options: Any
) -> Any:
    """`attnc.attention` over a sequence of which each rank of `group` holds one slice.

    The slices follow each other in the order of the ranks, and may have any lengths. Each rank
    gets the result for its own queries. The options speak of positions in the whole sequence, and
    a `mask` has a row for each of this rank's queries and a column for every key.

    Every rank must make this call, and, if it needs gradients, run its backward pass.
    """
    ring = Ring(group)
    inputs = q, k, v, options.get("mask"), options.get("sinks")
    grad = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)
    return_lse = options.pop("return_lse", False)
    out, lse = _RingAttention.apply(ring, Slices(ring, q, k, v, options, grad), *inputs)
    return (out, lse) if return_lse else out


class _RingAttention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, ring: Ring, slices: Slices, *inputs: Any) -> tuple[Tensor, Tensor]:
        q, k, v, mask, sinks = inputs
        total = Total()
        for origin, (keys, values) in ring.circulate((k, v), slices.lengths):
            total.add(q, keys, values, slices.options_for(origin))
        out, lse = total.out.to(total.dtype), total.lse
        if any(ctx.needs_input_grad):
            ctx.ring, ctx.slices, ctx.correction = ring, slices, total.correction()
            watched = [x for x in (sinks, *slices.hold()) if isinstance(x, Tensor)]
            ctx.save_for_backward(q, k, v, mask, out, lse, *watched)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        needs, (q, k, v, mask, out, lse, *_) = ctx.needs_input_grad[2:], ctx.saved_tensors
        if ctx.correction is not None:  # every gradient is linear in the weights, and in these
            d_out, d_lse = d_out * ctx.correction[..., None], d_lse * ctx.correction
        known = q, k, v, mask if needs[3] else None, out, lse, d_out, d_lse
        found = once(lambda: _gradients(ctx.ring, ctx.slices, *known), *known)
        return None, None, *(x if needed else None for x, needed in zip(found, needs, strict=True))

    @staticmethod
    def jvp(*_: Any) -> NoReturn:
        raise UnsupportedError("attnc has no forward-mode derivative; use reverse mode.")


def _gradients(
    ring: Ring,
    slices: Slices,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    *results: Tensor,
) -> gradients.Gradients:
    """From out, lse and their gradients. In the type of sums; autograd rounds them."""
    sum_type = results[1].dtype
    d_q, d_mask = (None if x is None else x.new_zeros(x.shape, dtype=sum_type) for x in (q, mask))
    d_sinks = following = None
    for origin, (keys, values) in ring.circulate((k, v), slices.lengths):
        options = slices.options_for(origin) | {"schedule": None}  # it is the forward pass's
        share = gradients.backward(
            q, keys, values, *results, of_mask=mask is not None, partial=True, **options
        )
        d_q += share.q
        if d_mask is not None:
            slices.mask_part(d_mask, origin).add_(share.mask)
        if origin == ring.rank:
            d_sinks = share.sinks
        sums = share.k, share.v
        if following is not None:
            for ours, earlier in zip(sums, following.wait(), strict=True):
                ours += earlier
        following = ring.pass_on(sums, slices.lengths[origin - 1], tag=1)
    assert following is not None
    d_k, d_v = following.wait()
    return gradients.Gradients(d_q, d_k, d_v, d_mask, d_sinks)
