"""Keep torch's tracers out of a call. A kernel works on addresses, so they cannot see what it does.

Only the operator in `attnc.torch` can be part of a graph.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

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
