"""Copy operations of lane IR into the active builder, with other values in place of some."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from attnc.ir.builder import current
from attnc.ir.nodes import Block, Op, Value


class Copier:
    def __init__(self, copies: Mapping[Value, Value]) -> None:
        self.copies = dict(copies)

    def of(self, values: Iterable[Value]) -> list[Value]:
        return [self.copies[x] for x in values]

    def define(self, values: Iterable[Value], copies: Iterable[Value]) -> None:
        """Copies that are left over are ignored."""
        for value, copy in zip(values, copies, strict=False):
            self.copies[value] = copy.named(value.label) if value.label else copy

    def inline(self, block: Block, *arguments: Value) -> list[Value]:
        self.define(block.arguments, arguments)
        self.ops(block.ops)
        return self.of(block.yields)

    def ops(self, operations: Sequence[Op]) -> None:
        for op in operations:
            self.op(op)

    def op(self, op: Op) -> None:
        builder = current()
        blocks = [
            builder.block([(x.dtype, x.axes) for x in block.arguments], partial(self.inline, block))
            for block in op.blocks
        ]
        types = [(x.dtype, x.axes) for x in op.results]
        copies = builder.add(op.name, self.of(op.operands), types, dict(op.attrs), blocks)
        self.define(op.results, copies)

    def need(self, values: Iterable[Value]) -> None:
        """Copy now whatever these are computed from, if it has no copy yet."""
        for value in values:
            if value not in self.copies:
                assert value.op is not None, "a block's argument cannot be known beforehand"
                self.need([*value.operands, *(x for each in value.op.blocks for x in free(each))])
                self.op(value.op)


def free(block: Block) -> list[Value]:
    """What it uses from outside."""
    own = {*block.arguments, *(x for op in block.ops for x in op.results)}
    used = [x for op in block.ops for x in op.operands]
    used += [x for op in block.ops for inner in op.blocks for x in free(inner)]
    return [x for x in (*used, *block.yields) if x not in own]
