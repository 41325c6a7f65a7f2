"""The mask function: transformers calls it once per forward pass and kind of layer.

Models slice, join and add to what it returns, and expect eager attention's additive mask from a
back end that they do not know. A `LazyMask` is that mask, but keeps causality, a sliding window
and padding as rules, so nothing of size queries times keys is made for them.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils as rules

from attnc.frontends.torch.tensors import is_example, is_for_onnx, is_pre_dispatch, surely
from attnc.frontends.transformers.lazy_mask import Band, ExportedMask, LazyMask
from attnc.runtime.arrays.torch_tensors import LIBRARY


def make_mask(
    batch_size: int,
    q_length: int = 0,
    kv_length: int = 0,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = rules.causal_mask_function,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    use_vmap: bool = False,
    config: object = None,
    cache_position: Tensor | None = None,
    **_hints: Any,
) -> Tensor:
    """While a graph is recorded, no short cut may hang on the example's values or lengths."""
    queries: dict[str, Any] = {"q_length": q_length, "q_offset": q_offset, "device": device}
    if cache_position is not None:  # what transformers gave in their place before 5.4
        queries = {"cache_position": cache_position}
        q_length, q_offset = cache_position.shape[0], cache_position[0]
        device = cache_position.device

    def visible() -> Tensor:
        return rules.sdpa_mask(
            batch_size=batch_size,
            **queries,
            kv_length=kv_length,
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=attention_mask,
            allow_is_causal_skip=False,
            use_vmap=use_vmap,
        )

    if not torch.compiler.is_compiling():
        _warn_if_bypassed(type(config).__module__)
    if _needs_elements():
        return torch.where(
            visible(), torch.zeros((), dtype=dtype, device=device), torch.finfo(dtype).min
        )
    shape = batch_size, 1, q_length, kv_length
    is_unread = is_example() or torch.device(device).type == "meta"
    is_exported = not torch.compiler.is_dynamo_compiling() and is_pre_dispatch()
    lazy = ExportedMask if is_exported else LazyMask
    sides = _sides_of(mask_function, local_size)
    offset = q_offset - kv_offset
    # A static cache counts in a tensor, so that every decoding step can run one compiled graph.
    if isinstance(offset, Tensor) and not (is_unread or q_length == 1 or LIBRARY.is_capturing()):
        offset = int(offset)
    if sides is None or isinstance(offset, Tensor):
        keep = visible()
        return lazy((batch_size, *keep.shape[1:]), dtype, keep, Band(), True)
    band = _needed(Band(*sides, offset), q_length, kv_length)
    if attention_mask is not None:
        keep = rules.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        keep = keep[:, None, None, kv_offset : kv_offset + kv_length].bool()
        if is_unread or not keep.is_cpu or not keep.all():  # looking would wait for a GPU
            return lazy(shape, dtype, keep, band, True)
    return lazy(shape, dtype, torch.ones((), dtype=torch.bool, device=device), band, False)


def _needs_elements() -> bool:
    """These cannot see into a `LazyMask`, and would take it for a constant."""
    if torch.compiler.is_dynamo_compiling():
        return is_for_onnx()
    return bool(
        torch._C._is_tracing() or torch._C._are_functorch_transforms_active() or is_for_onnx()
    )


def _warn_if_bypassed(config_module: str) -> None:
    """transformers accepts our name even for a model that cannot change its attention."""
    name = config_module.replace(".configuration_", ".modeling_")
    code = sys.modules.get(name) if name != config_module else None
    if code is not None and "ALL_ATTENTION_FUNCTIONS" not in vars(code):
        warnings.warn(
            f'{name} has attention code of its own, so attn_implementation="attnc" has no '
            "effect. If that code calls scaled_dot_product_attention, use attnc.torch.patch().",
            stacklevel=2,
        )


def _needed(band: Band, queries: int, keys: int) -> Band:
    """Without the sides that hide nothing, as in a decoding step."""
    left, right, offset = band
    if left is not None and surely(offset + queries - 1 - left <= 0):
        left = None
    if right is not None and surely(offset + right >= keys - 1):
        right = None
    return Band() if left is None and right is None else Band(left, right, offset)


def _sides_of(rule: Callable[..., Any], size: int | None) -> tuple[int | None, int | None] | None:
    """The window that `rule` stands for, or None if it is anything else."""
    if rule is rules.causal_mask_function:
        return None, 0
    if rule is rules.bidirectional_mask_function:
        return None, None
    if size and not torch.compiler.is_dynamo_compiling():  # which cannot look into a closure
        if _same(rule, rules.sliding_window_causal_mask_function(size)):
            return size - 1, 0
        both_ways = getattr(rules, "sliding_window_bidirectional_mask_function", None)  # not in 5.0
        if both_ways and _same(rule, both_ways(size)):
            return size, size
    return None


def _same(given: Any, known: Any) -> bool:
    """Whether two closures have the same code and the same contents."""
    if isinstance(known, tuple):
        alike = isinstance(given, tuple) and len(given) == len(known)
        return alike and all(_same(a, b) for a, b in zip(given, known, strict=True))
    if not callable(known):
        return isinstance(given, int) and bool(given == known)
    if getattr(given, "__code__", None) is not known.__code__:
        return False
    return _same(
        *(tuple(cell.cell_contents for cell in f.__closure__ or ()) for f in (given, known))
    )
