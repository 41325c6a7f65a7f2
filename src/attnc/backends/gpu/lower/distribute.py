"""Turn tile IR into the program of one thread of a GPU's workgroup.

Afterwards every shared buffer exists, but has no place yet, and there are no barriers.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from attnc.backends.gpu.lower import numbers
from attnc.backends.gpu.lower.elements import Elements
from attnc.backends.gpu.lower.layout import Grid, Layout
from attnc.backends.gpu.lower.products import Product
from attnc.backends.gpu.lower.reductions import reduce
from attnc.backends.gpu.lower.relay import Relay
from attnc.backends.gpu.lower.sheets import Shelves
from attnc.backends.gpu.lower.staging import Stage
from attnc.backends.gpu.lower.tensors import load_element, store_tile
from attnc.backends.gpu.lower.uses import Uses, captured, is_foreseeable
from attnc.backends.targets.gpu import Gpu, Mma
from attnc.ir import ops
from attnc.ir.builder import building
from attnc.ir.counts import log2
from attnc.ir.nodes import Block, Kernel, Op, Program, Value

_ELEMENTS_PER_THREAD = 16  # in a kernel without products
_FEWEST_THREADS = 64


@dataclass(frozen=True)
class Tactics:
    """Choices that trade registers and shared memory for time."""

    matrix: Mma | None = None  # for every product; None for multiply-adds
    prefetches: bool = True
    holds: bool = True  # whether an operand that a loop reuses is kept in registers
    overlays: bool = False  # whether buffers of one loop may share memory, at the cost of barriers
    # In kernels with products, how many lie along the major axis, and along the others.
    subgroups: tuple[int, int] = (1, 1)


def distribute(program: Program, target: Gpu, tactics: Tactics) -> Program:
    with building(hoists=False) as builder:
        tensors = {tensor.name: builder.declare(tensor) for tensor in program.tensors}
        for name, dtype in program.scalars.items():
            numbers.parameter(name, dtype, target)
        prelude = Elements(Layout(Grid(target, (), ()), (), ()), tensors, load_element)
        for tensor in program.workspaces:
            shape = tuple(map(prelude.scalar, tensor.shape or ()))
            tensors[tensor.name] = builder.declare(replace(tensor, shape=shape))
        shelves = Shelves(target)
        for kernel in program.kernels:
            work = _Kernel(kernel, target, tactics, shelves)
            body = functools.partial(work.run, prelude, program.prelude)
            builder.kernel(
                kernel.name, prelude.scalar(kernel.items), body, work.layout.grid.threads
            )
        lane = builder.finish("gpu lane")
    return (
        lane if target.is_ieee else replace(lane, prelude=numbers.without_infinities(lane.prelude))
    )


def _grid_without_products(target: Gpu, uses: Uses) -> Grid:
    """Enough threads that each holds little, and side by side where memory is contiguous."""
    rows = max((axis.size for axis in uses.major), default=1)
    columns = max((axis.size for axis in uses.axes if axis not in uses.major), default=1)
    threads = max(rows * columns // _ELEMENTS_PER_THREAD, _FEWEST_THREADS, target.lanes)
    bits = min(log2(threads), target.most_threads.bit_length() - 1)
    minor = max(min(bits, log2(-(-columns // 4)), 5), bits - log2(rows))
    return Grid(target, tuple(range(minor, bits)), tuple(range(minor)))


class _Kernel:
    def __init__(self, kernel: Kernel, target: Gpu, tactics: Tactics, shelves: Shelves) -> None:
        self._body, self._tactics, self._shelves = kernel.body, tactics, shelves
        self._uses = uses = Uses(kernel.body)
        grid = _grid_without_products(target, uses)
        if uses.contracted:
            grid = Grid.of(target, tactics.subgroups, uses.major[0].size, tactics.matrix)
        self.layout = Layout(grid, uses.major, uses.contracted)
        self._products: dict[Op, Product] = {}  # by the operation at which each is computed
        self._find_products(kernel.body, in_loop=False)
        self._staged: set[Stage] = set()  # before the loop that reads them
        self._relay: Relay | None = None  # of the innermost loop

    def _find_products(self, block: Block, in_loop: bool) -> None:
        contracts = [op for op in block.ops if op.name == "contract"]
        is_alone = in_loop and self._tactics.prefetches and len(contracts) == 1
        for op in block.ops:
            for inner in op.blocks:
                self._find_products(inner, in_loop or op.name == "for")
        for op in contracts:
            self._products[self._sum_into(op) or op] = Product(
                op, self.layout, self._shelves, self._uses.tied, is_alone
            )

    def _sum_into(self, contract: Op) -> Op | None:
        """The addition that the matrix instructions can do on the way, which saves a whole tile."""
        (result,) = contract.results
        user = self._uses.only_user(result)
        if user is None or user in self._products or self.layout.grid.instruction is None:
            return None
        return (
            user
            if user.name == "add" or (user.name, user.operands[-1]) == ("fma", result)
            else None
        )

    def run(self, outside: Elements, prelude: Block, item: Value) -> None:
        here = outside.inner(self.layout)
        self._ops(here, prelude)
        for axis in self._uses.axes:
            here.home(axis)
        self._block(here, self._body, [item])

    def _block(self, outside: Elements, block: Block, arguments: Sequence[Value]) -> list[Value]:
        here, values = outside.inner(), iter(arguments)
        for argument in block.arguments:
            here.define(argument, values)
        self._ops(here, block)
        return [x for tile in block.yields for x in here.all_of(tile)]

    def _ops(self, here: Elements, block: Block) -> None:
        """Elementwise operations on tiles are left until something needs their elements."""
        for op in block.ops:
            if op in self._products:
                self._product(here, op)
            elif op.blocks:
                self._control(here, op)
            elif op.name == "reduce":
                self._reduce(here, op)
            elif op.name == "store":
                store_tile(here, op)
            elif not op.results[0].axes:
                value = here.scalar(op.results[0])
                if op.results[0].label and value.constant is None:
                    value.named(op.results[0].label)

    def _reduce(self, here: Elements, op: Op) -> None:
        """Reductions along both axes are done as one."""
        if self._continues(op):
            return
        (tile,) = op.operands
        if tile.op and tile.kind == "reduce" and self._continues(tile.op):
            (tile,) = tile.operands
        reduce(here, self._shelves, op.attrs["how"], tile, op.results[0])

    def _continues(self, reduction: Op) -> bool:
        user = self._uses.only_user(reduction.results[0])
        return bool(user and user.name == "reduce" and user.attrs["how"] == reduction.attrs["how"])

    def _product(self, here: Elements, op: Op) -> None:
        product, relay = self._products[op], self._relay
        stages = [stage for stage in product.stages.values() if stage not in self._staged]
        leg = [stage for stage in stages if relay and relay.owns(stage)]
        product.share(here)
        _stage_now(here, [stage for stage in stages if stage not in leg])
        if relay and leg:
            relay.arrive(here, leg)
        sums = None
        if op.name != "contract":
            others = [x for x in op.operands if x is not product.result]
            sums = [
                functools.reduce(operator.mul, [here.at(x, place) for x in others])
                for place in here.places(product.result.axes)
            ]
        here.define(op.results[0], product.multiply(here, sums))

    def _control(self, here: Elements, op: Op) -> None:
        outer = captured(op)
        for tile in outer:
            is_reused = op.name == "for" and len(tile.axes) == 1 and tile in self._uses.loaded
            if is_reused or tile in self._uses.tied:
                here.all_of(tile)
        values = iter(self._loop(here, op, outer) if op.name == "for" else self._branch(here, op))
        for result in op.results:
            here.define(result, values)

    def _branch(self, here: Elements, op: Op) -> Sequence[Value]:
        stages = [x for product in self._products_in(op) for x in product.stages.values()]
        relay = self._relay if self._relay and any(map(self._relay.owns, stages)) else None
        before = relay.carried if relay else []

        def arm(block: Block) -> list[Value]:
            if relay:
                relay.carried = before
            return self._block(here, block, ()) + (relay.carried if relay else [])

        first, second = (functools.partial(arm, block) for block in op.blocks)
        results = ops.branch(here.scalar(op.operands[0]), first, second)
        if relay:
            relay.carried = list(results[-len(before) :])
        return results

    def _loop(self, here: Elements, op: Op, outer: Sequence[Value]) -> Sequence[Value]:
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
            yields = self._block(here, op.blocks[0], [index, *carried])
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
        return (self._products[each] for each in op.inside() if each in self._products)


def _stage_now(here: Elements, stages: Sequence[Stage]) -> None:
    for stage, vectors in [(stage, stage.begin(here)) for stage in stages]:
        stage.finish(here, vectors)
