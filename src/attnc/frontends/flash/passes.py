"""FlashAttention's two passes outside autograd, with its private signatures.

diffusers turns its FlashAttention back end off unless it can import them. Its ring attention gives
the backward pass some of the keys at a time, with the result and the lse of all of them.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from attnc.calls import gradients
from attnc.calls.api import attention
from attnc.calls.dropout import Dropout
from attnc.errors import InputError
from attnc.frontends.flash import probabilities
from attnc.frontends.flash.arguments import LAYOUT, check_batched, dropping, flash_lse, scoring
from attnc.frontends.torch.tensors import untraced
from attnc.runtime.arrays.torch_tensors import LIBRARY


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The result, the lse, the probabilities, and the `rng_state` for `backward`."""
    check_batched(q, k, v)
    window = window_size_left, window_size_right
    options = scoring(q, q.shape[0], softmax_scale, causal, window, softcap, alibi_slopes)
    rng_state = q.new_zeros(2, dtype=torch.int64)
    if dropout := dropping(dropout_p):
        rng_state[0] = seed = LIBRARY.drawn_seed(q)
        options |= dropout | {"seed": seed}
    with torch.no_grad():
        out, lse = attention(q, k, v, layout=LAYOUT, return_lse=True, **options)
    signed = probabilities.of_batch(q, k, options) if return_softmax else q.new_empty(0)
    return out, flash_lse(lse.transpose(1, 2)), signed, rng_state


@untraced
def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Fills `dq`, `dk` and `dv`, and gives each row's sum of `dout * out`."""
    check_batched(q, k, v)
    window = window_size_left, window_size_right
    options = scoring(q, q.shape[0], softmax_scale, causal, window, softcap, alibi_slopes)
    dropout = None
    if dropping(dropout_p):
        if rng_state is None:
            raise InputError("With dropout, give the rng_state of the forward pass.")
        dropout = Dropout(dropout_p, rng_state[0])
    with torch.no_grad():
        lse = softmax_lse.masked_fill(softmax_lse == math.inf, -math.inf).transpose(1, 2)
        found = gradients.backward(
            q, k, v, out, lse, dout, dropout=dropout, partial=True, layout=LAYOUT, **options
        )
        for place, gradient in ((dq, found.q), (dk, found.k), (dv, found.v)):
            if place is not None:
                place.copy_(gradient)
        return (dout.to(lse.dtype) * out).sum(3).transpose(1, 2).contiguous()
