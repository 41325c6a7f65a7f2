"""Refuse decomposed attention whose scores would not fit, before any memory is asked for."""

from __future__ import annotations

import math
from collections.abc import Mapping

from attnc.backends.targets import Target
from attnc.calls import devices
from attnc.errors import DeviceError, ScheduleError
from attnc.op.attention_op import AttentionOp

_SURE_TO_FIT_BYTES = 16 << 20  # for less, asking the system would cost more than it tells
_USABLE = 0.9  # the result, and the rest of the program, need room too


def check_scores_fit(
    op: AttentionOp, sizes: Mapping[str, int], query_tile: int | None, target: Target
) -> None:
    """`query_tile` is given if the last tile of rows takes as much room as the others."""
    entries, rows, keys = (math.prod(sizes[axis] for axis in role) for role in op.roles[:3])
    room = -(-rows // query_tile) * min(query_tile, rows) if query_tile else rows
    size_bytes = entries * room * keys * op.sum_type.size_bytes
    if size_bytes > _SURE_TO_FIT_BYTES and size_bytes > _USABLE * (free := free_bytes(target)):
        raise ScheduleError(
            f"fused=False needs {size_bytes:,} bytes for its {entries:,} x {rows:,} x {keys:,} "
            f"scores in {op.sum_type}. {free:,} bytes are free, and it may take {_USABLE:.0%}. "
            "Leave `fused` as None, which never stores the scores, or use smaller sizes."
        )


def free_bytes(target: Target) -> float:
    """Infinite for a target that is only compiled for."""
    try:
        return devices.find(target).free_bytes()
    except DeviceError:
        return math.inf
