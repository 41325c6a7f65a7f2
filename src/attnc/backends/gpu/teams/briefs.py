"""The scalars that open an item, such as its head, its rows and its range of keys.

Finding them is a long chain of divisions. In a workgroup that takes many items, the fetching team
is ahead and has time for that. It passes on the few that tiles need.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from attnc.backends.gpu.lower.elements import Elements
from attnc.backends.gpu.lower.sheets import Shelves
from attnc.backends.gpu.teams.ledger import Ledger
from attnc.backends.gpu.teams.rings import Circuit
from attnc.backends.gpu.teams.supply import Supply
from attnc.ir import gpu_ops, ops, team_ops
from attnc.ir.dtypes import BOOL, I32, INDEX
from attnc.ir.nodes import Block, Op, Value

_SLOTS = 2


class Notebook:
    """Pages in shared memory, each with a line for each of some integers or truth values."""

    def __init__(self, shelves: Shelves, label: str, values: Iterable[Value], pages: int) -> None:
        self.lines = {x: line for line, x in enumerate(dict.fromkeys(values))}
        shape = {"page": pages, "line": max(len(self.lines), 1)}
        self._page_bytes = shape["line"] * INDEX.size_bytes
        self._memory = shelves.buffer(label, INDEX, shape, pages * self._page_bytes)

    def write(self, here: Elements, values: Iterable[Value], page: Value, where: Value) -> None:
        for x, offset in self._offsets(values, page):
            gpu_ops.put(self._memory, offset, here.scalar(x).to(INDEX), where)

    def read(self, here: Elements, values: Iterable[Value], page: Value) -> None:
        for x, offset in self._offsets(values, page):
            found = gpu_ops.get(self._memory, offset, INDEX if x.dtype is INDEX else I32)
            here.define(x, [found.ne(0) if x.dtype is BOOL else found])

    def _offsets(self, values: Iterable[Value], page: Value) -> Iterator[tuple[Value, Value]]:
        for x in filter(self.lines.__contains__, values):
            yield x, page * self._page_bytes + self.lines[x] * INDEX.size_bytes


class Briefs(Circuit):
    def __init__(self, body: Block, supply: Supply, shelves: Shelves) -> None:
        super().__init__(shelves, "brief", _SLOTS)
        # The opening is over before the first operation that takes an operand, or with its block.
        self.ends: set[Op | Block] = set()
        opening = [op for op in self._opening(body, supply) if _is_clerical(op)]
        clerical = {each for op in opening for each in (op, *op.inside())}
        wanted = scalars_used(op for op in body.walk() if op not in clerical)
        passed = (x for op in opening for x in op.results if x in wanted)
        self.notebook = Notebook(shelves, "brief", passed, _SLOTS)

    def _opening(self, block: Block, supply: Supply) -> Iterator[Op]:
        for op in block.ops:
            if op.name == "if" and supply.is_within(op):
                yield from (each for arm in op.blocks for each in self._opening(arm, supply))
                return
            if supply.at(op) or supply.is_within(op):
                self.ends.add(op)
                return
            yield op
        self.ends.add(block)


class Briefing:
    """One team's side. The fetching team's subgroup that `leads` writes; without one, it reads."""

    def __init__(self, briefs: Briefs, ledger: Ledger, leads: Value | None = None) -> None:
        self._briefs, self._ledger, self._leads = briefs, ledger, leads
        ledger[briefs] = ops.const(0, I32)
        self._at = briefs.stop(ledger[briefs])

    def begin(self) -> None:
        cursor = self._ledger[self._briefs]
        self._ledger[self._briefs], self._at = self._briefs.after(cursor), self._briefs.stop(cursor)
        if self._leads is None:
            team_ops.await_signal(self._at.full, self._at.lap)
        else:
            team_ops.await_signal(self._at.empty, self._at.lap ^ 1, self._leads)

    def reach(self, point: Op | Block) -> None:
        if point not in self._briefs.ends:
            return
        if self._leads is None:
            team_ops.signal(self._at.empty)
        else:
            team_ops.signal(self._at.full, self._leads)

    def leave(self, here: Elements, op: Op) -> None:
        """What the reader has worked out for itself is then unused, and is dropped."""
        if self._leads is None:
            self._briefs.notebook.read(here, op.results, self._at.number)
        else:
            self._briefs.notebook.write(here, op.results, self._at.number, self._leads)


def can_be_noted(x: Value) -> bool:
    return not x.axes and x.constant is None and x.dtype in (INDEX, I32, BOOL)


def scalars_used(operations: Iterable[Op]) -> set[Value]:
    used: set[Value] = set()
    for op in operations:
        used.update(op.operands, *(block.yields for block in op.blocks))
        used.update(x for result in op.results for axis in result.axes for x in axis.scalars)
    return used


def _is_clerical(op: Op) -> bool:
    return all(x.results and all(map(can_be_noted, x.results)) for x in (op, *op.inside()))
