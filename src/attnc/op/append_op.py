"""`AppendOp`: everything that is compiled in about writing new tokens into one cache.

The cache is [batch or page, head, position or slot, column], and what is new is
[batch, head, token, column]. Packed tokens have a batch of one.
"""

from __future__ import annotations

from dataclasses import dataclass

from attnc.ir.dtypes import DType
from attnc.op.attention_op import Scaling


@dataclass(frozen=True)
class AppendOp:
    cache: DType
    new: DType
    columns: int
    adjacent: tuple[str, ...]  # which of "cache" and "new" have their columns side by side
    index_type: DType  # of lengths and starts
    scales: Scaling | None = None
    zeros: Scaling | None = None
    computed: tuple[str, ...] = ()  # the scalings whose entries each belong to one token
    are_alike: bool = False  # whether each zero covers the same elements as one scale
    page_type: DType | None = None  # of the page table
    is_packed: bool = False
