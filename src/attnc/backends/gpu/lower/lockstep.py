"""A workgroup whose threads all do the same: they fetch each operand together, then multiply."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from attnc.backends.gpu.lower.elements import Elements
from attnc.backends.gpu.lower.layout import Grid, Layout
from attnc.backends.gpu.lower.products import Product
from attnc.backends.gpu.lower.relay import Relay
from attnc.backends.gpu.lower.sheets import Shelves
from attnc.backends.gpu.lower.staging import Stage
from attnc.backends.gpu.lower.tactics import Tactics
from attnc.backends.gpu.lower.uses import Uses, captured, is_foreseeable
from attnc.backends.gpu.lower.walk import Walk
from attnc.backends.targets.gpu import Gpu
from attnc.ir import ops
from attnc.ir.counts import log2
from attnc.ir.nodes import Block, Op, Value

_ELEMENTS_PER_THREAD = 16  # in a kernel without products
_FEWEST_THREADS = 64


def _grid_without_products(target: Gpu, uses: Uses) -> Grid:
    """Enough threads that each holds little, and side by side where memory is contiguous."""
    rows = max((axis.size for axis in uses.major), default=1)
    columns = max((axis.size for axis in uses.axes if axis not in uses.major), default=1)
    threads = max(rows * columns // _ELEMENTS_PER_THREAD, _FEWEST_THREADS, target.lanes)
    bits = min(log2(threads), target.most_threads.bit_length() - 1)
    minor = max(min(bits, log2(-(-columns // 4)), 5), bits - log2(rows))
    return Grid(target, tuple(range(minor, bits)), tuple(range(minor)))


class Lockstep(Walk):
    def __init__(self, body: Block, target: Gpu, tactics: Tactics, shelves: Shelves) -> None:
        uses, self._tactics = Uses(body), tactics
        grid = _grid_without_products(target, uses)
        if uses.contracted:
            grid = Grid.of(target, tactics.subgroups, uses.major[0].size, tactics.matrix)
        super().__init__(body, uses, Layout(grid, uses.major, uses.contracted), shelves)
        self.threads = grid.threads
        self._products: dict[Op, Product] = {}
        self._find_products(body, in_loop=False)
        self._staged: set[Stage] = set()  # before the loop that reads them
        self._relay: Relay | None = None  # of the innermost loop

    def _find_products(self, block: Block, in_loop: bool) -> None:
        own = [op for op in block.ops if op in self.contracts]
        is_alone = in_loop and self._tactics.prefetches and len(own) == 1
        for op in block.ops:
            for inner in op.blocks:
                self._find_products(inner, in_loop or op.name == "for")
        for op in own:
            self._products[op] = Product(
                self.contracts[op], self.layout, self.shelves, self.uses.tied, is_alone
            )

    def product(self, here: Elements, op: Op) -> None:
        product, relay = self._products[op], self._relay
        stages = [stage for stage in product.stages.values() if stage not in self._staged]
        leg = [stage for stage in stages if relay and relay.owns(stage)]
        product.share(here)
        _stage_now(here, [stage for stage in stages if stage not in leg])
        if relay and leg:
            relay.arrive(here, leg)
        here.define(op.results[0], product.multiply(here, self.first_sums(here, op)))

    def branch(self, here: Elements, op: Op) -> Sequence[Value]:
        stages = [x for product in self._products_in(op) for x in product.stages.values()]
        relay = self._relay if self._relay and any(map(self._relay.owns, stages)) else None
        before = relay.carried if relay else []

        def arm(block: Block) -> list[Value]:
            if relay:
                relay.carried = before
            return self.block(here, block, ()) + (relay.carried if relay else [])

        first, second = (functools.partial(arm, block) for block in op.blocks)
        results = ops.branch(here.scalar(op.operands[0]), first, second)
        if relay:
            relay.carried = list(results[-len(before) :])
        return results

    def loop(self, here: Elements, op: Op) -> Sequence[Value]:
        outer = captured(op)
        for product in self._products_in(op):
            for tile, stage in product.stages.items():
                if tile in outer and stage not in self._staged:
                    self._staged.add(stage)
                    _stage_now(here, [stage])
                    if self._tactics.holds:
                        product.hold(tile)
        start, stop, *initial = (x for operand in op.operands for x in here.all_of(operand))
        legs = self._legs(op, op.blocks[0]) if self._tactics.prefetches else []
        around, relay = self._relay, Relay(op, legs, here) if legs else None
        self._relay = relay

        def trip(index: Value, carried: Sequence[Value]) -> list[Value]:
            if relay:
                relay.carried = list(carried[len(initial) :])
            yields = self.block(here, op.blocks[0], [index, *carried])
            return yields + (relay.carried if relay else [])

        carried = initial + (relay.carried if relay else [])
        results = ops.loop(start, stop, op.attrs["step"], carried, trip)
        if relay:
            relay.drain()
        self._relay = around
        return results

    def _legs(self, loop: Op, block: Block) -> list[list[Stage]]:
        """The stages to prefetch: those of the first block of the loop that has any."""
        legs = [
            [
                stage
                for tile, stage in self._products[op].stages.items()
                if stage.is_wide and stage not in self._staged and is_foreseeable(tile, loop)
            ]
            for op in block.ops
            if op in self._products
        ]
        legs = [leg for leg in legs if leg]
        if len(legs) == 1 and any(stage.is_async for stage in legs[0]):
            return []  # the next trip's copies would overwrite what this one reads
        arms = (arm for op in block.ops if op.name == "if" for arm in op.blocks)
        return legs or next(filter(None, (self._legs(loop, arm) for arm in arms)), [])

    def _products_in(self, op: Op) -> Iterator[Product]:
        return (self._products[each] for each in self.products_in(op))


def _stage_now(here: Elements, stages: Sequence[Stage]) -> None:
    for stage, vectors in [(stage, stage.begin(here)) for stage in stages]:
        stage.finish(here, vectors)
