"""transformers' continuous batching, on the paged kernel.

It has no registry: it admits back ends by name, and for all but FlashAttention on a card it copies
each sequence's keys out of their pages at every step. So two of its methods are wrapped. Both act
as before for any other back end. The scheduler, the pages and the writes to them stay its own.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from attnc.calls import api
from attnc.errors import UnsupportedError
from attnc.frontends.torch.custom_op import Settings
from attnc.frontends.torch.tensors import untraced
from attnc.frontends.transformers.general import operands, options_of
from attnc.frontends.transformers.held import Held, form_of

KEYWORD = "attnc_batch"
_OLDEST = (5, 27)


class Batch(NamedTuple):
    """What a layer's attention is told, under `KEYWORD`. Its sequences are packed into one row."""

    q_starts: Tensor
    kv_starts: Tensor
    window: int | None
    page_table: Tensor | None = None  # if K and V are `Held`, with their pages as the form


@functools.cache
def admit() -> None:
    """Where these methods are not as we know them, transformers goes on refusing our name."""
    if tuple(int(x) for x in transformers.__version__.split(".")[:2]) < _OLDEST:
        return
    from transformers.generation import continuous_batching as theirs

    manager, cache = theirs.ContinuousBatchingManager, theirs.PagedAttentionCache
    if not hasattr(manager, "switch_to_cb_friendly_attn"):
        return
    switch, update = manager.switch_to_cb_friendly_attn, cache.update

    @functools.wraps(switch)
    def switch_unless_ours(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != "attnc":
            switch(self, model, *args, **kwargs)

    @functools.wraps(update, updated=())
    def update_in_place(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.config._attn_implementation != "attnc":
            return update(self, *args, **kwargs)
        return _update(update, self, *args, **kwargs)

    manager.switch_to_cb_friendly_attn, cache.update = switch_unless_ours, update_in_place


@untraced
def _update(
    update: Any,
    cache: Any,
    key_states: Tensor,
    value_states: Tensor,
    layer_idx: int,
    kwargs: dict[str, Any],
) -> Any:
    """No index is read by the host, so a CUDA graph can hold this."""
    from transformers.generation.continuous_batching import cache_allocators as kinds

    allocator, reads = cache.layer_to_allocator[layer_idx], kwargs["read_index"]
    slots, window = reads[allocator.index], getattr(allocator, "sliding_window", None)
    is_full = type(allocator) is kinds.FullAttentionCacheAllocator
    # A window's keys lie in a ring. One new token replaces only a key that it does not see, but of
    # several, the last replaces keys that the first needs. Those are copied out beforehand.
    is_ring = type(allocator) is kinds.SlidingAttentionCacheAllocator
    is_paged = len(slots) and (is_full or (is_ring and kwargs["max_length_q"] == 1))
    if is_paged:
        kwargs["read_index"] = [x[:0] for x in reads]  # so it writes, and copies nothing
    states = update(cache, key_states, value_states, layer_idx, kwargs)
    kwargs["read_index"] = reads
    batch = kwargs[KEYWORD] = Batch(kwargs["cu_seq_lens_q"], kwargs["cu_seq_lens_k"], window)
    if not is_paged:
        return states
    pages = kinds.FullAttentionCacheAllocator.get_cache_for_block_table(allocator, layer_idx)
    if is_ring:  # it starts anywhere in a page, so each slot is made a page
        written = kwargs["write_index"][allocator.index]
        slots = slots.masked_scatter(slots == allocator.sentinel_index, written)
        pages = [x.flatten(0, 1)[:, None] for x in pages]
    size = pages[0].shape[1]
    firsts = torch.arange(0, kwargs["max_length_k"], size, device=slots.device)
    table = slots[(batch.kv_starts[:-1, None] + firsts).clamp_(max=len(slots) - 1)] // size
    kwargs[KEYWORD] = batch._replace(page_table=table)
    return _held(pages[0], slots), _held(pages[1], slots)


def _held(pages: Tensor, slots: Tensor) -> Held:
    """`pages` are [pages, page_size, heads, dim]."""

    def elements() -> Tensor:
        return pages.flatten(0, 1)[slots].transpose(0, 1)[None].contiguous()

    shape = 1, pages.shape[2], len(slots), pages.shape[3]
    return Held(shape, pages.dtype, pages.device, pages.transpose(1, 2), elements)


@untraced
def attend_batch(
    batch: Batch,
    tensors: tuple[Tensor, Tensor, Tensor],
    s_aux: Tensor | None,
    settings: Settings,
    **unserved: Any,
) -> Tensor:
    if names := [name for name, x in unserved.items() if x is not None]:
        raise UnsupportedError(
            f"This model passes `{names[0]}` to attention, which attnc does not take in "
            "continuous batching; use generate()."
        )
    left = None if batch.window is None else batch.window - 1
    options = options_of(settings._replace(left=left, right=0), tensors[0])
    options |= {"q_offset": "end", "sinks": None if s_aux is None else s_aux.reshape(-1)}
    q, k, v = tensors[0], form_of(tensors[1]), form_of(tensors[2])
    if k is not None and v is not None:
        index = batch.page_table, batch.kv_starts.diff(), batch.q_starts
        return api.paged_attention(q[0].transpose(0, 1), k, v, *index, **options)[None]
    q, k, v = (x[0].transpose(0, 1) for x in operands(*tensors))
    return api.varlen_attention(q, k, v, batch.q_starts, batch.kv_starts, **options)[None]
