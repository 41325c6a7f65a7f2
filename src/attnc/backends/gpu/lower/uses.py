"""What distributing needs to know of a kernel's tile IR before it begins."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from attnc.ir.nodes import Axis, Block, Op, Value


class Uses:
    def __init__(self, body: Block) -> None:
        self._users: dict[Value, list[Op | None]] = defaultdict(list)  # None stands for a yield
        self.tied: set[Value] = set()  # tiles that exist only in the layout of their axes
        self.loaded: set[Value] = set()  # tiles that take a load to compute
        self._visit(body)
        everything = [x for op in body.walk() for x in op.results]
        self.axes = list(dict.fromkeys(axis for x in everything for axis in x.axes))
        self.contracted = {op.attrs["over"] for op in body.walk() if op.name == "contract"}
        marked = [axis for axis in self.axes if axis.across_lanes]
        self.major: list[Axis] = marked or [x.axes[0] for x in everything if len(x.axes) > 1][:1]

    def _visit(self, block: Block) -> None:
        self.tied.update(x for x in block.arguments if x.axes)
        for op in block.ops:
            for operand in op.operands:
                self._users[operand].append(op)
            for inner in op.blocks:
                self._visit(inner)
            tiles = [x for x in op.results if x.axes]
            if _is_computed_in_place(op) or not self.tied.isdisjoint(op.operands):
                self.tied.update(tiles)
            if op.name == "load" or not self.loaded.isdisjoint(op.operands):
                self.loaded.update(tiles)
        for value in block.yields:
            self._users[value].append(None)

    def count(self, value: Value) -> int:
        return len(self._users[value])

    def only_user(self, value: Value) -> Op | None:
        """The one operation that uses `value`, if it is in the same block."""
        users = self._users[value]
        user = users[0] if len(users) == 1 else None
        return user if user and [x.depth for x in user.results] == [value.depth] else None


def _is_computed_in_place(op: Op) -> bool:
    return bool(op.blocks) or op.name in ("contract", "reduce")


def captured(op: Op) -> list[Value]:
    """The tiles from outside that the blocks of `op` use."""
    inside: set[Value] = set()
    used: list[Value] = []
    for block in _blocks(op):
        inside.update(block.arguments, (x for each in block.ops for x in each.results))
        used += [*(x for each in block.ops for x in each.operands), *block.yields]
    return [x for x in dict.fromkeys(used) if x.axes and x not in inside]


def _blocks(op: Op) -> Iterator[Block]:
    for block in op.blocks:
        yield block
        for inner in block.ops:
            yield from _blocks(inner)


def is_foreseeable(tile: Value, loop: Op) -> bool:
    """Whether `tile` follows from the loop's index alone, so that any trip can compute it."""
    index = loop.blocks[0].arguments[0]
    seen, todo = {index}, [tile]
    while todo:
        value = todo.pop()
        if value in seen or value.depth < index.depth:
            continue
        seen.add(value)
        if value.op is None or _is_computed_in_place(value.op):
            return False
        todo += [*value.operands, *(axis.extent for axis in value.axes if axis.extent is not None)]
    return True
