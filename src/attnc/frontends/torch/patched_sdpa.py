"""What `torch.nn.functional.scaled_dot_product_attention` is under `patch`."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from attnc.errors import DeviceError, InputError, ScheduleError, UnsupportedError
from attnc.frontends.torch.counting import Blocks, count_passed
from attnc.frontends.torch.deciding import reason_to_pass
from attnc.frontends.torch.sdpa import sdpa
from attnc.runtime.binder import bound

TORCHS: Any = torch._C._nn.scaled_dot_product_attention
LOCK = threading.RLock()  # held while torch's attributes are changed
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_refused: set[tuple[Any, ...]] = set()  # finding out again would take longer than torch's call


def patched_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch's `scaled_dot_product_attention`, on attnc's kernels wherever that means the same."""
    arguments = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    is_compiled = _is_dynamo_compiling()
    try:
        if is_compiled:
            found = _attempt(*arguments)
        elif _refused and _kind(query, value) in _refused:
            found = "no kernel"
        else:
            found = _bound_attempt(*arguments)
    except (InputError, UnsupportedError):
        found = "unusual arguments"
    except (DeviceError, ScheduleError):
        _refused.add(_kind(query, value))
        found = "no kernel"
    if not isinstance(found, str):
        return found
    count_passed(found)
    is_overridden = found in ("function mode", "tensor subclass") and not is_compiled
    theirs = _as_if_unpatched if is_overridden else TORCHS
    return theirs(*arguments[:6], scale=scale, enable_gqa=enable_gqa)


def _attempt(*arguments: Any) -> Any:
    """The result, or the reason to pass the call on."""
    return reason_to_pass(*arguments) or sdpa(*arguments)


_bound_attempt = bound(_attempt)


def _kind(q: Any, v: Any) -> tuple[Any, ...]:
    is_plain = type(q) is type(v) is Tensor and not (q.is_nested or v.is_nested)
    return (q.device, q.dtype, q.shape[-1:], v.shape[-1:]) if is_plain else (object(),)


def _as_if_unpatched(*arguments: Any, **keywords: Any) -> Any:
    """A `__torch_function__` may ask whether it was given the function in `torch.nn.functional`."""
    with LOCK:
        if is_patched := functional.scaled_dot_product_attention is patched_sdpa:
            functional.scaled_dot_product_attention = TORCHS
    try:
        return TORCHS(*arguments, **keywords)
    finally:
        with LOCK:
            if is_patched and Blocks.calls:
                functional.scaled_dot_product_attention = patched_sdpa  # type: ignore[assignment]
