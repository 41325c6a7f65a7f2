"""Place a barrier wherever one thread could otherwise disturb another in shared memory.

The pass follows the accesses made since the last barrier, and adds the next as late as it can:
before a read of memory that was written, or a write to memory that was used. Writes to one
buffer never clash with each other, since they are the parts of one tile. A copy counts as a write
twice: where it begins, and at the `wait` by which it has arrived.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Literal, TypeAlias

from attnc.backends.gpu.lower.plan import buffers_of
from attnc.ir.nodes import Block, Kernel, Op, Shared

_Accesses: TypeAlias = frozenset[tuple[Literal["read", "write"], Shared]]


def place_barriers(kernel: Kernel) -> Kernel:
    body, _ = _Placer(kernel).block(kernel.body, frozenset())
    return replace(kernel, body=body)


class _Placer:
    def __init__(self, kernel: Kernel) -> None:
        self._offsets = kernel.offsets_bytes
        self._accesses: dict[Op, _Accesses] = {}

    def block(self, block: Block, recent: _Accesses) -> tuple[Block, _Accesses]:
        placed = []
        for op in block.ops:
            if op.name == "barrier":
                recent = frozenset()
            elif accesses := self._of(op):
                is_simple = not op.blocks or self._is_one_access(op)
                # Before a loop, a barrier is passed once; inside it, on every trip.
                comes_first = op.name == "for" or (is_simple and op.name != "wait")
                if comes_first and self._clash(recent, accesses):
                    placed.append(Op("barrier", (), {}, ()))
                    recent = frozenset()
                op, recent = (op, recent | accesses) if is_simple else self._control(op, recent)
            placed.append(op)
        return replace(block, ops=tuple(placed)), recent

    def _control(self, op: Op, recent: _Accesses) -> tuple[Op, _Accesses]:
        while True:
            blocks, ends = zip(*(self.block(block, recent) for block in op.blocks), strict=True)
            after: _Accesses = frozenset().union(*ends)
            if op.name == "if" or after <= recent:
                return op.changed(blocks=blocks), after if op.name == "if" else recent
            recent |= after  # a trip begins where the one before it ended

    def _of(self, op: Op) -> _Accesses:
        if op not in self._accesses:
            kind: Literal["read", "write"] = "read" if op.results else "write"
            inner = (self._of(each) for block in op.blocks for each in block.ops)
            self._accesses[op] = frozenset((kind, x) for x in buffers_of(op)).union(*inner)
        return self._accesses[op]

    def _is_one_access(self, op: Op) -> bool:
        waits = any(each.name in ("wait", "barrier") for each in op.inside())
        return not waits and not self._clash(self._of(op), self._of(op))

    def _clash(self, earlier: _Accesses, later: _Accesses) -> bool:
        return any(
            (first != second or (first == "write" and a is not b)) and self._overlap(a, b)
            for first, a in earlier
            for second, b in later
        )

    def _overlap(self, a: Shared, b: Shared) -> bool:
        start, other = self._offsets[a], self._offsets[b]
        return start < other + b.size_bytes and other < start + a.size_bytes
