"""FlashAttention's functions for training and prefill."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from attnc.calls.api import attention, paged_attention, varlen_attention
from attnc.calls.options import flag
from attnc.errors import InputError
from attnc.frontends.flash import probabilities
from attnc.frontends.flash.arguments import (
    LAYOUT,
    PACKED,
    PAGED,
    check_batched,
    check_indices,
    check_qkv,
    dropping,
    flash_lse,
    is_integer,
    scoring,
)
from attnc.frontends.torch.tensors import check_dense
from attnc.runtime.arrays.torch_tensors import LIBRARY


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over (batch_size, seqlen, nheads, headdim). K and V may have fewer heads.

    The last query sits on the last key, for `causal`, `window_size` and `alibi_slopes` alike.
    `return_attn_probs` gives (out, lse, probabilities); the last is empty without dropout.
    """
    check_batched(q, k, v)
    options = scoring(q, q.shape[0], softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _training(q, dropout_p, deterministic, return_attn_probs)
    if not return_attn_probs:
        return attention(q, k, v, layout=LAYOUT, **options)
    out, lse = attention(q, k, v, layout=LAYOUT, return_lse=True, **options)
    signed = probabilities.of_batch(q, k, options) if "seed" in options else q.new_empty(0)
    return out, flash_lse(lse.transpose(1, 2)), signed


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` over sequences packed end to end, (total, nheads, headdim).

    With `block_table`, K and V are (num_blocks, page_block_size, nheads, headdim), and there is no
    backward pass. The lse is (nheads, total).
    """
    check_qkv(q, PACKED, PACKED if block_table is None else PAGED, k=k, v=v)
    check_indices("cu_seqlens_q", cu_seqlens_q, q, "batch_size + 1")
    check_indices("cu_seqlens_k", cu_seqlens_k, q, cu_seqlens_q.shape[0])
    _check_longest("max_seqlen_q", max_seqlen_q)
    _check_longest("max_seqlen_k", max_seqlen_k)
    sequences = cu_seqlens_q.shape[0] - 1
    options = scoring(q, sequences, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _training(q, dropout_p, deterministic, return_attn_probs)
    given = options | {"return_lse": return_attn_probs}
    if block_table is None:
        results = varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, **given)
    else:
        check_indices("block_table", block_table, q, sequences, "max_num_blocks_per_seq")
        pages = k.transpose(1, 2), v.transpose(1, 2)
        results = paged_attention(
            q, *pages, block_table, cu_seqlens_k.diff(), cu_seqlens_q, **given
        )
    if not return_attn_probs:
        return results
    signed = q.new_empty(0)
    if "seed" in options:
        starts, longest = (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k)
        signed = probabilities.of_packed(q, k, starts, longest, block_table, options)
    return results[0], flash_lse(results[1].t()), signed


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, for `qkv` of (batch_size, seqlen, 3, nheads, headdim)."""
    q, k, v = _unstacked("qkv", qkv, "batch_size", "seqlen")
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, for `kv` of (batch_size, seqlen, 2, nheads, headdim)."""
    k, v = _unstacked("kv", kv, "batch_size", "seqlen")
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func`, for `qkv` of (total, 3, nheads, headdim)."""
    q, k, v = _unstacked("qkv", qkv, "total")
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func`, for `kv` of (total, 2, nheads, headdim)."""
    k, v = _unstacked("kv", kv, "total")
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )  # fmt: skip


def _training(q: Tensor, dropout_p: float, deterministic: bool, probs: bool) -> dict[str, Any]:
    flag("deterministic", deterministic)  # every backward pass sums in a fixed order
    options = dropping(dropout_p)
    if flag("return_attn_probs", probs) and options:
        options["seed"] = LIBRARY.drawn_seed(q)  # the probabilities need the same one
    return options


def _check_longest(name: str, value: Any) -> None:
    """The kernels take the lengths from the starts. So this is not read, and may lie on a card."""
    if isinstance(value, Tensor):
        is_count = value.numel() == 1 and not value.is_floating_point()
    else:
        is_count = is_integer(value)
    if not is_count:
        raise InputError(f"{name} is {value!r}; give the length of the longest sequence.")


def _unstacked(name: str, x: Tensor, *outer: str) -> tuple[Tensor, ...]:
    """Views, one for each letter of the name."""
    check_dense(**{name: x})
    if x.ndim != len(outer) + 3 or x.shape[-3] != len(name):
        wanted = f"({', '.join(outer)}, {len(name)}, nheads, headdim)"
        raise InputError(f"{name} has shape {tuple(x.shape)}; it needs {wanted}.")
    return tuple(x.unbind(-3))
