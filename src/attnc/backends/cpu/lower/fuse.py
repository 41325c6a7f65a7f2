"""Decide which tiles are stored. All others are computed inside the loops that use them.

A tile is stored if it feeds a contraction, is carried round a loop or out of a branch, or would
otherwise be computed more than once: by two consumers, in a deeper loop, or again for each
position of an axis that it lacks. What feeds a matrix unit is packed instead, where it is defined.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from attnc.backends.access import is_free, source_load
from attnc.backends.cpu.lower.products import Product, choose_product, on_unit
from attnc.backends.targets.cpu import Cpu
from attnc.backends.targets.cpu_units import Unit
from attnc.ir.nodes import Axis, Block, Op, Value
from attnc.ir.verify import COMPOSITE, ELEMENTWISE

# An epilogue is unrolled over a whole register block, so a long one would spill the block.
_LONGEST_EPILOGUE = 3


@dataclass
class Fusion:
    stored: set[Value] = field(default_factory=set)
    products: dict[Value, Product] = field(default_factory=dict)  # by the value that each ends in
    wanted_lane: dict[Value, Axis] = field(default_factory=dict)
    packed_for: dict[Value, list[Product]] = field(default_factory=dict)

    def parts(self, root: Value) -> Iterator[Value]:
        """The tiles that go into computing `root`, down to stored ones and contractions."""
        seen, pending = {root}, [root]
        while pending:
            value = pending.pop()
            yield value
            if value.kind != "contract" and (value is root or value not in self.stored):
                fresh = [x for x in dict.fromkeys(value.operands) if x.axes and x not in seen]
                seen.update(fresh)
                pending += fresh

    def reads(self, value: Value) -> Iterator[Value]:
        """The tiles that go into using `value`, which is itself read back if it is stored."""
        return iter([value]) if value in self.stored else self.parts(value)


def fuse(body: Block, target: Cpu, unit: Unit | None) -> Fusion:
    fuser = _Fuser(target, unit)
    fuser.count_loops(body, 0)
    for op in reversed(list(body.walk())):
        fuser.visit(op)
    return fuser.fusion


class _Fuser:
    """Visits consumers before producers, so each value's uses are known when it is decided."""

    def __init__(self, target: Cpu, unit: Unit | None) -> None:
        self.fusion = Fusion()
        self._target, self._unit = target, unit
        self._loops: dict[Op | None, int] = {}
        self._consumers: dict[Value, set[Hashable]] = defaultdict(set)
        self._needed: set[Value] = set()

    def count_loops(self, block: Block, loops: int) -> None:
        self.fusion.stored.update(value for value in block.arguments if value.axes)
        for value in block.yields:
            self._needed.add(value)
            self._consumers[value].add(block)
        for op in block.ops:
            self._loops[op] = loops
            for inner in op.blocks:
                self.count_loops(inner, loops + (op.name == "for"))

    def visit(self, op: Op) -> None:
        consumers: set[Hashable] = {op}
        if op.name == "contract":
            if self._unit and (product := on_unit(op, self._target, self._unit)):
                self._pack(product)
                return
            self._contract(op)
        elif op.name == "reduce":
            consumers = {(op.attrs["over"], op.results[0].depth)}  # these share one loop nest
            self._store(op.results[0])
        elif op.blocks:
            self._needed.update(op.operands)
            for result in op.results:
                self._store(result)
        elif op.results:
            (result,) = op.results
            self._needed.update(x for x in op.operands if x.axes != result.axes)
            if self._must_store(result):
                self._store(result)
            elif result not in self.fusion.packed_for:
                consumers = self._consumers[result]
        else:
            self._needed.update(x for x in op.operands if x.axes != op.operands[0].axes)
        for operand in op.operands:
            self._consumers[operand] |= consumers
            if self._loops.get(operand.op, 0) < self._loops[op]:
                self._needed.add(operand)

    def _store(self, value: Value) -> None:
        if value.axes:
            self.fusion.stored.add(value)

    def _must_store(self, value: Value) -> bool:
        assert value.op is not None
        if value.kind == "keep" or (value.kind == "load" and value.op.attrs["tensor"].written):
            return True
        if is_free(value):
            return False
        shared = len(self._consumers[value]) > 1 and source_load(value) is None
        return shared or value in self._needed

    def _contract(self, op: Op) -> None:
        def is_streamed(value: Value) -> bool:
            load = source_load(value)
            assert load is not None
            return self._loops[load] == self._loops[op] and not load.attrs["tensor"].written

        product = choose_product(op, self._target, is_streamed)
        for operand in op.operands[:2]:
            if operand not in product.direct:
                self._needed.add(operand)
                if (lane := product.wanted_lane(operand)) is not None:
                    self.fusion.wanted_lane[operand] = lane
        self._end(product)

    def _pack(self, product: Product) -> None:
        for operand in product.op.operands:
            self.fusion.packed_for.setdefault(operand, []).append(product)
            self._consumers[operand].add((product.over, operand.depth))  # as a reduction's nest
        self._end(product)

    def _end(self, product: Product) -> None:
        end = self._epilogue(product.op.results[0], product)
        end = product.op.results[0] if end is None else end
        self.fusion.products[end] = product
        self._store(end)

    def _epilogue(self, result: Value, product: Product) -> Value | None:
        """The stored tile that can be computed from `result` while that is still in registers."""
        consumers = self._consumers[result]
        consumer = next(iter(consumers)) if len(consumers) == 1 else None
        if result in self._needed or not isinstance(consumer, Op) or not result.axes:
            return None
        end = consumer.results[0] if consumer.name in ELEMENTWISE else None
        if end is None or end in self.fusion.products or end.depth != result.depth:
            return None
        if self.fusion.wanted_lane.get(end, product.lane) is not product.lane:
            return None
        parts = [x for x in self.fusion.parts(end) if x.axes == end.axes]
        work = [x.kind for x in parts if x is end or x not in self.fusion.stored]
        slow = any(kind in COMPOSITE or kind == "load" for kind in work)
        return None if slow or len(work) > _LONGEST_EPILOGUE + 1 else end
