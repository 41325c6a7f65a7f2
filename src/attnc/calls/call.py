"""An op together with the arrays and numbers of one call, all checked."""

from __future__ import annotations

import math
from typing import NamedTuple

from attnc.op.attention_op import AttentionOp
from attnc.runtime.arrays.view import View


class Call(NamedTuple):
    """`tensors` and `scalars` go by the names of the program's parameters.

    Tensors: q, k, v, mask; sinks (per head); q_offsets and kv_lengths (per batch entry, flat);
    q_starts, kv_starts, page_table; table0, table1, ...
    Scalars: scale, v_scale, left, right, q_offset, from_end, fewest_queries; the op's switches; the
    numbers that mods captured, and the sizes of their tables.
    With dropout: drop_below, first_head, and seed_low and seed_high or else the tensor seed.
    Backward: the op's further operands and all_keys.
    """

    op: AttentionOp
    sizes: dict[str, int]  # of every axis; in a packed call, of the longest sequence
    tensors: dict[str, View]
    scalars: dict[str, float]

    def count(self, axes: tuple[str, ...]) -> int:
        return math.prod([self.sizes[axis] for axis in axes])

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple([self.count(dim) for dim in self.op.operands[name].dims])
