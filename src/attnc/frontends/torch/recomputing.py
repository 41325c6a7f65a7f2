"""A checkpoint must compute the second time as it did the first, in or out of `patch`.

attnc saves other tensors than torch does, and drops other weights.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import checkpoint

from attnc.frontends.torch.counting import Blocks


def replacements(patched: Callable[[Any], Any]) -> Iterator[tuple[object, str, object]]:
    """With these, a checkpoint keeps its function `patched` for the backward pass."""
    forward, begin = checkpoint.CheckpointFunction.forward, checkpoint._CheckpointFrame.__init__

    def reentrant(ctx: Any, *arguments: Any) -> Any:
        results = forward(ctx, *arguments)
        ctx.run_function = patched(ctx.run_function)
        return results

    def other(frame: Any, *arguments: Any, **keywords: Any) -> None:
        begin(frame, *arguments, **keywords)
        frame.recompute_fn = patched(frame.recompute_fn)

    yield checkpoint.CheckpointFunction, "forward", staticmethod(reentrant)
    yield checkpoint._CheckpointFrame, "__init__", other


def repeats_torchs_call() -> bool:
    """Whether a checkpoint that was made outside the patch is now being recomputed."""
    backward_pass = torch._C._current_graph_task_id()
    if backward_pass < 0 or backward_pass in Blocks.backward_passes:
        return False
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals is vars(checkpoint) for frame, _ in frames)
