"""Keep torch's tracers out of a call. A kernel works on addresses, so they cannot see what it does.

Only the operator in `attnc.torch` can be part of a graph.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from attnc.errors import UnsupportedError

P = ParamSpec("P")
T = TypeVar("T")


def ends_the_graph(function: Callable[P, T]) -> Callable[P, T]:
    """`torch.compile` calls this function as it is, and does not trace the compiler behind it."""

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        torch, chosen = sys.modules.get("torch"), function
        if torch is not None and torch.compiler.is_dynamo_compiling():
            chosen = torch._disable_dynamo(function)
        return chosen(*arguments, **keywords)

    return call


def refuse_recording(name: str) -> None:
    """These tracers would record the allocation of the result, and nothing that fills it."""
    native = sys.modules["torch"]._C
    modes = native._TorchDispatchModeKey
    if native._is_tracing() or (
        native._len_torch_dispatch_stack()
        and any(native._get_dispatch_mode(x) is not None for x in (modes.PROXY, modes.FAKE))
    ):
        raise UnsupportedError(
            f"{name} is being traced or exported, and this call cannot be part of a graph; "
            "use attnc.torch.scaled_dot_product_attention."
        )
