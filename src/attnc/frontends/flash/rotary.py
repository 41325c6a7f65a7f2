"""The rotary embedding that `flash_attn_with_kvcache` gives its queries and new keys."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from attnc.errors import InputError
from attnc.frontends.torch.tensors import check_dense, is_example


def check_tables(cos: Tensor, sin: Tensor, q: Tensor, room: int) -> None:
    check_dense(q=q, rotary_cos=cos, rotary_sin=sin)
    if not (cos.is_floating_point() and sin.is_floating_point()):
        raise InputError(
            f"rotary_cos and rotary_sin have types {cos.dtype} and {sin.dtype}; give floats."
        )
    is_table = cos.ndim == 2 and cos.shape == sin.shape
    if not is_table or cos.shape[0] < room or 2 * cos.shape[1] > q.shape[3]:
        raise InputError(
            f"rotary_cos and rotary_sin have shapes {tuple(cos.shape)} and {tuple(sin.shape)}; "
            f"both need a row for each of the cache's {room} positions, and at most "
            f"{q.shape[3] // 2} columns."
        )


def rotated(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, first: Tensor, interleaved: bool, moves: bool
) -> tuple[Tensor, Tensor]:
    """Tokens count from their sequence's entry of `first`. Unless `moves`, queries stay at it."""
    queries, keys, rows = q.shape[1] if moves else 1, k.shape[1], cos.shape[0]
    positions = first[:, None] + torch.arange(torch.sym_max(queries, keys), device=q.device)
    wide = torch.promote_types(q.dtype, torch.float32)
    # Keys outside the table are outside the cache too, and `append` refuses them.
    cos, sin = (x[positions.clamp(0, rows - 1)].to(wide)[:, :, None] for x in (cos, sin))
    q = _turned(q, cos[:, :queries], sin[:, :queries], interleaved)
    if queries > keys:
        is_outside = positions >= rows
        if q.is_cpu and not is_example() and is_outside.any():
            raise InputError(
                f"A query is at position {int(positions.max())}, but rotary_cos has {rows} rows; "
                "give longer tables."
            )
        q = q.masked_fill(is_outside[:, :, None, None], math.nan)
    return q, _turned(k, cos[:, :keys], sin[:, :keys], interleaved)


def _turned(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    half = cos.shape[-1]
    if interleaved:
        real, imaginary = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    else:
        real, imaginary = slice(0, half), slice(half, 2 * half)
    a, b, turned = x[..., real], x[..., imaginary], x.clone(memory_format=torch.contiguous_format)
    turned[..., real] = a * cos - b * sin
    turned[..., imaginary] = a * sin + b * cos
    return turned
