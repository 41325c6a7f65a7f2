"""Calling attention."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from attnc.calls.bind import on_host, views_of
from attnc.calls.gradients import forget_passes
from attnc.calls.growth import prepare_step
from attnc.calls.identity import can_repeat, identify
from attnc.calls.options import Options
from attnc.calls.plan import Ready, ready_for
from attnc.calls.prepare import prepare
from attnc.calls.reference import reference_results
from attnc.errors import InputError
from attnc.op.schedule import Schedule
from attnc.runtime.arrays.tracers import ends_the_graph
from attnc.runtime.arrays.view import wants_gradient

_MOST_REMEMBERED = 128
_recent: dict[Hashable, Ready] = {}


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: float | None = None,
    mask: Any = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    q_offset: Any = None,
    kv_lengths: Any = None,
    kv_scale: tuple[float, float] | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    layout: str | None = None,
    return_lse: bool = False,
    schedule: Schedule | None = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """softmax(scale * q k^T) v, for arrays shaped [..., heads, length, dim].

    scale: by default 1 / sqrt(head_dim)
    mask: bool (True keeps a key) or float (added); broadcasts to [..., heads, queries, keys]
    causal: a query at position p sees the keys up to p
    window: (left, right) keeps p - left <= key <= p + right; None leaves a side open
    q_offset: query i sits at p = i + q_offset; an int, one per batch entry, or "end"
    kv_lengths: the valid keys of each batch entry
    kv_scale: (k, v), the factors that restore a quantised cache
    softcap: scores become softcap * tanh(score / softcap)
    sinks: one logit per query head, which joins the softmax and carries no value
    score_mod: (score, b, h, p, key) -> score
    mask_mod: (b, h, p, key) -> bool
    layout: letters for the axes of Q, K, V, an optional mask and the result
    return_lse: also return each row's natural-log sum of exponentials
    target: by default, the processor in whose memory the arrays lie
    out: an array to write the result into

    Torch tensors in give a torch tensor out; anything else gives NumPy.
    """
    given = (
        scale, mask, causal, window, q_offset, kv_lengths, kv_scale, softcap, sinks,
        score_mod, mask_mod, layout, return_lse, schedule, target, out, None, None, None,
    )  # fmt: skip
    return _attend(q, k, v, tuple.__new__(Options, given))


def paged_attention(
    q: Any,
    k_pages: Any,
    v_pages: Any,
    page_table: Any,
    kv_lengths: Any,
    q_starts: Any = None,
    **options: Any,
) -> Any:
    """Attention over a cache in pages, [pages, kv_heads, page_size, dim].

    `page_table` is [batch, max_pages]. `q` is [batch, heads, queries, dim], or with `q_starts`
    [tokens, heads, dim]. The options are those of `attention`; `q_offset` defaults to "end".
    """
    _require(page_table=page_table)
    given = Options(page_table=page_table, kv_lengths=kv_lengths, q_starts=q_starts)
    return _attend(q, k_pages, v_pages, given.updated(options))


def varlen_attention(q: Any, k: Any, v: Any, q_starts: Any, kv_starts: Any, **options: Any) -> Any:
    """Attention over sequences packed end to end, [tokens, heads, dim].

    The starts are cumulative, with one more entry than there are sequences. The options are
    those of `attention`; `q_offset` defaults to "end".
    """
    _require(q_starts=q_starts, kv_starts=kv_starts)
    return _attend(q, k, v, Options(q_starts=q_starts, kv_starts=kv_starts).updated(options))


def reference(q: Any, k: Any, v: Any, **options: Any) -> Any:
    """The plain formula in float64 NumPy. It takes the options of `describe`, and ignores `out`."""
    given = on_host(Options().updated(options)._replace(out=None))
    call = prepare(views_of(q, k, v, given), given)
    out, lse = reference_results(call)
    return (out, lse) if call.op.lse else out


def forget_calls() -> None:
    """So that the next of each looks for its kernel again."""
    _recent.clear()
    forget_passes()


def _require(**arrays: Any) -> None:
    for name, array in arrays.items():
        if array is None:
            raise InputError(f"{name} is None; pass an array of integers.")


@ends_the_graph
def _attend(q: Any, k: Any, v: Any, options: Options) -> Any:
    key, addresses = identify(q, k, v, options)
    if ready := _recent.get(key):
        return ready.run(addresses, (q, k, v, options))
    if wants_gradient(q, k, v, options.mask, options.sinks):
        from attnc.calls.autograd import attend

        return attend(q, k, v, options)
    call = prepare_step(views_of(q, k, v, options), options)
    ready = ready_for(call, options)
    if key is not None and can_repeat(call, addresses):
        if len(_recent) >= _MOST_REMEMBERED:
            _recent.clear()
        _recent[key] = ready
    return ready.run_once(call.tensors)
