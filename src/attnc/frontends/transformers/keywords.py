"""Decide whether a keyword that the back end does not read can be ignored.

Models hand attention every keyword of their own `forward`, so most mean nothing here. One is
ignored only if it is known to, or if the model's eager attention ignores it too.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from typing import Any

from attnc.errors import UnsupportedError

_INERT = frozenset(
    {"use_cache", "cache_position", "position_ids", "position_embeddings", "seq_idx"}
    | {"output_hidden_states", "output_router_logits", "return_dict", "logits_to_keep"}
    | {"labels", "shift_labels", "num_items_in_batch"}
    | {"max_length_q", "max_length_k", "deterministic", "kernel_options"}  # hints for a kernel
    | {"read_index", "write_index", "logits_indices", "logits_processor_args"}  # of generate_batch
)
# Eager attention gets these as part of its mask, or other back ends act on them.
_NEVER_INERT = frozenset({"block_indices", "cache", "block_table", "head_mask", "layer_head_mask"})


def refuse_unread(module: object, keywords: Mapping[str, Any], *, masked: bool) -> None:
    for name, value in keywords.items():
        if value is None or name in _INERT:
            continue
        # Sparse models give `indices` to flash attention, and to others a mask made from them.
        if name in _NEVER_INERT or (name == "indices" and not masked) or _may_read(module, name):
            raise UnsupportedError(
                f"{type(module).__name__} passes `{name}` to attention, and attnc does not know "
                'what it does to the result; use attn_implementation="eager" for this model.'
            )


def _may_read(module: object, name: str) -> bool:
    """Whether the eager attention beside the module's class names this keyword, or is missing."""
    for kind in type(module).__mro__:
        if eager := getattr(sys.modules[kind.__module__], "eager_attention_forward", None):
            code = inspect.unwrap(eager).__code__
            parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            return name in parameters or name in code.co_consts
    return True
