"""How much arithmetic a call is worth, for rates in GFLOP/s."""

from __future__ import annotations

import numpy as np

from attnc.calls.call import Call
from attnc.ir.dtypes import Array


def operations(call: Call) -> float:
    """Of both products, less the keys outside a causal band or a window."""
    op = call.op
    entries, rows, keys = map(call.count, op.roles[:3])
    return 2 * entries * rows * keys * (op.head_dim + op.value_dim) * _share_in_band(call)


def band(call: Call) -> tuple[Array, Array, int]:
    """For each query, where its keys begin and end; and the number of keys."""
    names, scalars = call.op.names, call.scalars
    queries, keys = (call.sizes.get(axis or "", 1) for axis in (names.query, names.key))
    p = np.arange(queries) + (keys - queries if scalars["from_end"] else scalars["q_offset"])
    return np.clip(p - scalars["left"], 0, keys), np.clip(p + scalars["right"] + 1, 0, keys), keys


def _share_in_band(call: Call) -> float:
    if not call.op.band:
        return 1
    first, last, keys = band(call)
    return float((last - first).sum()) / max(1, len(first) * keys)
