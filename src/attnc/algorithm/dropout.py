"""Dropout: which weights are kept is a hash of the seed and of where each one lies.

So no mask is stored, the backward pass finds the same one, and it depends on no tile size, thread
count or target. The arithmetic has 32 bits, which every GPU has in hardware. Rows and keys are
hashed apart, and only one round of mixing is left to do for each score.
"""

from __future__ import annotations

from attnc.algorithm.addressing import Coordinates, Entry
from attnc.ir import ops
from attnc.ir.dtypes import U32
from attnc.ir.nodes import Operand, Value


def dropped(tile: Value, entry: Entry, at: Coordinates, instead: Operand = 0) -> Value:
    """`tile`, but `instead` where a weight is dropped. `v_scale` makes up for those."""
    return ops.where(_kept(entry, at), tile, instead) if entry.problem.op.dropout else tile


def _kept(entry: Entry, at: Coordinates) -> Value:
    problem, op, here = entry.problem, entry.problem.op, {**entry.at, **at}
    position = [axis for axis in op.roles.query if axis == op.names.query]
    head = [x for x in op.roles.batch + op.roles.query if x not in (*position, *op.drops_alike)]
    low, high = (half.to(U32) for half in _seed(entry))

    def word(stream: Value, index: Value) -> Value:
        return _mixed(_mixed(index.to(U32) + high) ^ stream)

    # A piece of a call is told where it begins, and so drops what the whole would.
    which = problem.flat(head, here) + problem.scalar("first_head")
    row = word(word(_mixed(low), which), problem.flat(position, here))
    key = word(word(_mixed(~low), which), problem.flat(op.roles.key, here))
    return (_mixed(row + key) >= problem.scalar("drop_below").to(U32)).named("kept")


def _seed(entry: Entry) -> tuple[Value, Value]:
    """Its lower and upper 32 bits, which are the same wherever it lies."""
    if entry.seed is None:
        return entry.problem.scalar("seed_low"), entry.problem.scalar("seed_high")
    return entry.seed, entry.seed >> 32


def _mixed(x: Value) -> Value:
    """MurmurHash3's finaliser: one-to-one, and each bit of `x` flips about half of the result's."""
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16
