"""What `torch.nn.functional.scaled_dot_product_attention` is under `patch`."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import has_torch_function

from attnc.errors import DeviceError, InputError, ScheduleError, UnsupportedError
from attnc.frontends.torch.counting import Blocks, count_passed
from attnc.frontends.torch.deciding import reason_to_pass, reason_to_pass_in_checkpoint
from attnc.frontends.torch.recomputing import thread
from attnc.frontends.torch.sdpa import sdpa
from attnc.frontends.torch.tensors import never_entered
from attnc.runtime.binder import bound

TORCHS: Any = torch._C._nn.scaled_dot_product_attention
LOCK = threading.RLock()  # held while torch's attributes are changed
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_refused: set[tuple[Any, ...]] = set()  # finding out again would take longer than torch's call


def patched_sdpa(*given: Any, **named: Any) -> Any:
    """torch's `scaled_dot_product_attention`, on attnc's kernels wherever that means the same."""
    if not Blocks.is_open:  # a program kept this function beyond the block
        return TORCHS(*given, **named)
    is_compiled = _is_dynamo_compiling()
    try:
        arguments = _in_order(*given, **named)
    except TypeError:
        return TORCHS(*given, **named)
    try:
        if is_compiled:
            found = _attempt(*arguments)
        elif thread.tapes:
            found = _attempt_in_checkpoint(*arguments)
        elif _refused and _kind(arguments) in _refused:
            found = "no kernel"
        else:
            found = _bound_attempt(*arguments)
    except (InputError, UnsupportedError):
        found = "unusual arguments"
    except (DeviceError, ScheduleError):
        _refused.add(_kind(arguments))
        found = "no kernel"
    if not isinstance(found, str):
        return found
    count_passed(found)
    # The arguments go on as they came, since a mode may look for one among the keywords.
    if found == "function mode" or has_torch_function(arguments[:4]):
        return _as_if_unpatched(*given, **named)
    return TORCHS(*given, **named)


def _scriptable(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """What TorchScript compiles for a module that holds `patched_sdpa` as an attribute."""
    return TORCHS(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


patched_sdpa.__prepare_scriptable__ = lambda: _scriptable  # type: ignore[attr-defined]
# The built-in has no signature, so libraries look in its docstring for the keywords that it takes.
patched_sdpa.__doc__ = functional.scaled_dot_product_attention.__doc__


def _in_order(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    *,
    scale: Any = None,
    enable_gqa: Any = False,
) -> tuple[Any, ...]:
    return query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa


def _attempt(*arguments: Any) -> Any:
    """The result, or the reason to pass the call on."""
    return reason_to_pass(*arguments) or sdpa(*arguments)


_bound_attempt = never_entered(bound(_attempt))


@never_entered
def _attempt_in_checkpoint(*arguments: Any) -> Any:
    if reason := reason_to_pass_in_checkpoint(*arguments):
        return reason
    return "no kernel" if _refused and _kind(arguments) in _refused else sdpa(*arguments)


def _kind(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    q, _, v = arguments[:3]
    is_plain = type(q) is type(v) is Tensor and not (q.is_nested or v.is_nested)
    return (q.device, q.dtype, q.shape[-1:], v.shape[-1:]) if is_plain else (object(),)


def _as_if_unpatched(*arguments: Any, **keywords: Any) -> Any:
    """A `__torch_function__` may ask whether it was given the function in `torch.nn.functional`."""
    if _is_dynamo_compiling():  # which only pretends to make these changes
        functional.scaled_dot_product_attention = TORCHS
        out = TORCHS(*arguments, **keywords)
        functional.scaled_dot_product_attention = patched_sdpa
        return out
    with LOCK:
        if is_patched := functional.scaled_dot_product_attention is patched_sdpa:
            functional.scaled_dot_product_attention = TORCHS
    try:
        return TORCHS(*arguments, **keywords)
    finally:
        with LOCK:
            if is_patched and Blocks.calls:
                functional.scaled_dot_product_attention = patched_sdpa
