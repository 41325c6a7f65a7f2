"""Find the product of a loop that can be put off until the next trip.

Products run while the threads go on. Of a trip's two, the second waits for the work between them,
and that for the first, so in their own order nothing overlaps:

    first 0, work 0, second 0, first 1, work 1, second 1, ...

But if only the next trip's second needs its sums, it can run beside that trip's work:

    first 0, work 0, first 1, (second 0 | work 1), first 2, (second 1 | work 2), ..., second n
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from attnc.ir.nodes import Op, Value


class Overlap(NamedTuple):
    first: Op
    second: Op
    sums: Value  # as the loop's body takes them
    result: Value  # as the loop gives them


def find_overlap(loop: Op, contracts: Mapping[Op, Op], tied: Collection[Value]) -> Overlap | None:
    (body,), inside = loop.blocks, list(loop.inside())
    products = [op for op in inside if op in contracts]
    if len(products) != 2 or any(op.name == "for" for op in inside):
        return None
    first, second = products
    blocks = [body, *(block for op in inside for block in op.blocks)]
    are_together = any(first in block.ops and second in block.ops for block in blocks)
    if not are_together or not any(x in tied for x in contracts[second].operands):
        return None
    for sums, given, result in zip(body.arguments[1:], body.yields, loop.results, strict=True):
        if sums not in second.operands or sums.axes != second.results[0].axes:
            continue
        same = {sums, *second.results}
        for op in reversed(inside):  # a branch that skips the products passes the sums on
            arms = zip(op.results, *(block.yields for block in op.blocks), strict=True)
            same.update(x for x, *each in arms if each and same.issuperset(each))
        is_read = any(op is not second and not same.isdisjoint(op.operands) for op in inside)
        if given in same and not is_read:
            return Overlap(first, second, sums, result)
    return None
