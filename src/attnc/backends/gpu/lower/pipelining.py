"""Software pipelining: while one product of a loop runs, the operands of the next are on their way.

Each `fetch` begins where the one before it has finished, and the first where the last has in the
trip before. So each operand needs only one sheet.

                                            begin K(0)
    for i:  fetch K(i)   product            for i:  finish K(i)   begin V(i)       product
            fetch V(i)   product     ->             finish V(i)   begin K(i + 1)   product

If a trip may skip its products, what is on its way is tagged with the index that it was fetched
for, and is fetched again if that is wrong.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from attnc.backends.gpu.lower.plan import buffers_of
from attnc.ir import gpu_ops, ops
from attnc.ir.builder import building
from attnc.ir.copier import Copier, free
from attnc.ir.nodes import Block, Op, Program, Value


def pipeline(program: Program) -> Program:
    """Afterwards no `fetch` is left."""
    chosen = [x for x in program.kernels if any(op.name == "fetch" for op in x.body.walk())]
    with building(hoists=False) as builder:
        for kernel in chosen:
            copier = _Pipeliner({x: x for op in program.prelude.ops for x in op.results})
            builder.kernel(kernel.name, kernel.items, partial(copier.inline, kernel.body))
        made = builder.finish(program.level)
    bodies = {old: new.body for old, new in zip(chosen, made.kernels, strict=True)}
    kernels = tuple(replace(x, body=bodies.get(x, x.body)) for x in program.kernels)
    prelude = replace(program.prelude, ops=program.prelude.ops + made.prelude.ops)
    return replace(program, prelude=prelude, kernels=kernels)


class _Pipeliner(Copier):
    def ops(self, operations: Sequence[Op]) -> None:
        loops = {op: _Loop(self, op, way) for op in operations if (way := _way_to_fetches(op))}
        starts = {_earliest_start(operations, op): loop for op, loop in loops.items()}
        for op in operations:
            if op in starts:
                starts[op].start()
            if op in loops:
                loops[op].run()
            elif op.name == "fetch":
                begin, finish = op.blocks
                self.inline(finish, *self.inline(begin))
            else:
                self.op(op)


class _Loop:
    def __init__(self, copier: _Pipeliner, loop: Op, way: Sequence[Block]) -> None:
        self._copier, self._loop, self._way = copier, loop, way
        self._fetches = _fetches(way[-1])
        self._index, self._may_skip = loop.blocks[0].arguments[0], len(way) > 1
        self._sheets = self._fetches[0].attrs["buffers"]

    def start(self) -> None:
        """Begin the first trip's first fetch, if that trip is sure to want it."""
        bounds, nothing = self._loop.operands[:2], self._fetches[0].operands
        early = Copier(self._copier.copies)
        early.need([*bounds, *nothing])
        start, stop = early.of(bounds)
        self._nothing = early.of(nothing)
        if self._may_skip:
            self._initial = [start - 1, *self._nothing]
        else:
            self._initial = self._begin_first(early, start, start < stop)

    def run(self) -> None:
        copier, loop = self._copier, self._loop
        start, self._stop, *initial = copier.of(loop.operands)
        self._outside, count = Copier(copier.copies), len(initial)

        def trip(index: Value, carried: Sequence[Value]) -> Sequence[Value]:
            copier.define(self._way[0].arguments, [index, *carried])
            return self._block(self._way[0], carried[count:])

        results = ops.loop(start, self._stop, loop.attrs["step"], initial + self._initial, trip)
        copier.define(loop.results, results)
        if self._may_skip and self._sheets:  # for a trip that then had no use for them
            gpu_ops.wait(*self._sheets)

    def _block(self, block: Block, underway: Sequence[Value]) -> list[Value]:
        """Gives what it yields, and then what is on its way: any tag, and the registers."""
        copier = self._copier
        if block is self._way[-1]:
            underway = self._relay(block.ops, underway)
        elif block in self._way:
            inner = self._way[self._way.index(block) + 1]
            at, op = next((at, op) for at, op in enumerate(block.ops) if inner in op.blocks)
            copier.ops(block.ops[:at])
            arms = (partial(self._block, arm, underway) for arm in op.blocks)
            results = ops.branch(copier.copies[op.operands[0]], *arms)
            copier.define(op.results, results)
            underway = results[len(op.results) :]
            copier.ops(block.ops[at + 1 :])
        else:
            copier.ops(block.ops)
        return [*copier.of(block.yields), *underway]

    def _relay(self, operations: Sequence[Op], underway: Sequence[Value]) -> Sequence[Value]:
        copier, index = self._copier, self._copier.copies[self._index]
        stretches = _between_fetches(operations)
        for fetch, following in zip(self._fetches, [*self._fetches[1:], None], strict=True):
            copier.ops(next(stretches))
            if self._may_skip and fetch is self._fetches[0]:
                underway = self._checked(index, *underway)
            _inline_ahead(copier, fetch.blocks[1], *underway)
            if following:
                underway = _inline_ahead(copier, following.blocks[0])
            else:
                later = index + self._loop.attrs["step"]
                begun = self._begin_first(self._outside, later, later < self._stop)
                underway = [later, *begun] if self._may_skip else begun
        copier.ops(next(stretches))
        return underway

    def _begin_first(self, outside: Copier, index: Value, wanted: Value) -> list[Value]:
        def begin() -> list[Value]:
            ahead = Copier(outside.copies | {self._index: index})
            return _inline_ahead(ahead, self._fetches[0].blocks[0])

        return list(ops.branch(wanted, begin, lambda: self._nothing))

    def _checked(self, index: Value, tag: Value, *registers: Value) -> Sequence[Value]:
        def again() -> list[Value]:
            if self._sheets:
                gpu_ops.wait(*self._sheets)
                gpu_ops.barrier()
            return _inline_ahead(self._copier, self._fetches[0].blocks[0])

        return ops.branch(tag.eq(index), lambda: registers, again)


def _inline_ahead(copier: Copier, block: Block, *arguments: Value) -> list[Value]:
    """Perhaps before some of what it uses has been computed."""
    ahead = Copier(copier.copies)
    ahead.need(free(block))
    return ahead.inline(block, *arguments)


def _fetches(block: Block) -> list[Op]:
    return [op for op in block.ops if op.name == "fetch"]


def _way_to_fetches(op: Op) -> list[Block]:
    """A loop's body, and the arms that lead from there to the first block with any to pipeline."""

    def way_from(block: Block) -> list[Block]:
        if fetches := _fetches(block):
            # Alone, the next trip's copies would overwrite what this one reads.
            return [block] if len(fetches) > 1 or not fetches[0].attrs["buffers"] else []
        arms = (arm for each in block.ops if each.name == "if" for arm in each.blocks)
        return next(([block, *way] for way in map(way_from, arms) if way), [])

    return way_from(op.blocks[0]) if op.name == "for" else []


def _between_fetches(operations: Sequence[Op]) -> Iterator[list[Op]]:
    """What comes before each fetch, and after the last.

    One that only waits moves up to the product before it. The arithmetic that it passes then lies
    in one run with its own product, where an assembler can interleave the two.
    """
    stretch: list[Op] = []
    for op in operations:
        if op.name != "fetch":
            stretch.append(op)
            continue
        busy = [at + 1 for at, x in enumerate(stretch) if x.name == "mma" or _shares(x)]
        cut = busy[-1] if busy and not op.operands else len(stretch)
        yield stretch[:cut]
        stretch = stretch[cut:]
    yield stretch


def _earliest_start(operations: Sequence[Op], loop: Op) -> Op:
    """If other copies are awaited just before the loop, its first ones travel with those."""
    for op in reversed(operations[: operations.index(loop)]):
        if op.name == "wait":
            return op
        if op.blocks or op.name in ("put", "get", "mma"):
            break
    return loop


def _shares(op: Op) -> bool:
    return any(map(buffers_of, (op, *op.inside())))
