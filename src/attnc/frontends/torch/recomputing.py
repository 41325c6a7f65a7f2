"""A checkpoint must compute the second time as it did the first, in or out of `patch`.

attnc saves other tensors than torch does, and drops other weights.
"""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils import checkpoint

from attnc.frontends.torch.counting import Blocks


class _Tape:
    """What torch's state said of each call in one checkpoint: a reason to pass it on, or None.

    A mode, or a choice of back end, may be open during only one of the passes. Calls that drop
    weights are listed apart, since a reentrant checkpoint first runs without gradients, and so
    may skip others by way of a fused layer.
    """

    def __init__(self) -> None:
        self._reasons: tuple[list[str | None], list[str | None]] = [], []

    def write(self, reason: str | None, drops: bool) -> str | None:
        self._reasons[drops].append(reason)
        return reason

    def replaying(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any, **keywords: Any) -> Any:
            left = [iter(x) for x in self._reasons]
            with _using(lambda reason, drops: next(left[drops], reason)):
                return function(*arguments, **keywords)

        return run


class _Thread(threading.local):
    tapes: tuple[Callable[[str | None, bool], str | None], ...] = ()  # the outermost first


thread = _Thread()


@contextmanager
def _using(*tapes: Any) -> Iterator[None]:
    outer, thread.tapes = thread.tapes, tapes
    try:
        yield
    finally:
        thread.tapes = outer


def as_at_first(reason: str | None, drops: bool) -> str | None:
    """`reason`, or in a recomputation the one that this call had the first time."""
    if torch._guards.TracingContext.try_get() is None:  # a graph is traced in one pass only
        for tape in thread.tapes:
            reason = tape(reason, drops)
    return reason


def replacements(patched: Callable[[Any], Any]) -> Iterator[tuple[object, str, object]]:
    """With these, a checkpoint keeps its function `patched` for the backward pass."""
    forward = checkpoint.CheckpointFunction.forward

    def reentrant(ctx: Any, *arguments: Any) -> Any:
        with _using(*thread.tapes, (tape := _Tape()).write):
            results = forward(ctx, *arguments)
        ctx.run_function = patched(tape.replaying(ctx.run_function))
        return results

    yield checkpoint.CheckpointFunction, "forward", staticmethod(reentrant)
    yield checkpoint, "_checkpoint_hook", partial(_other, checkpoint._checkpoint_hook, patched)


@contextmanager
def _other(hooks: Any, patched: Callable[[Any], Any], frame: Any) -> Iterator[None]:
    """torch enters this for the first pass of a checkpoint that is not reentrant."""
    frame.recompute_fn = patched((tape := _Tape()).replaying(frame.recompute_fn))
    with hooks(frame), _using(*thread.tapes, tape.write):
        yield


def repeats_torchs_call() -> bool:
    """Whether a checkpoint that was made outside the patch is now being recomputed."""
    backward_pass = torch._C._current_graph_task_id()
    if backward_pass < 0 or backward_pass in Blocks.backward_passes:
        return False
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals is vars(checkpoint) for frame, _ in frames)
