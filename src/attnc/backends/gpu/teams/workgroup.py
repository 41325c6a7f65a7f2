"""A whole workgroup: it opens its signals, and then each team goes through its items."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from attnc.backends.arena import pack
from attnc.backends.gpu.lower.elements import Elements
from attnc.backends.gpu.lower.layout import Grid, Layout
from attnc.backends.gpu.lower.sheets import Shelves
from attnc.backends.gpu.lower.uses import Uses
from attnc.backends.gpu.teams.briefs import Briefs, Notebook, can_be_noted, scalars_used
from attnc.backends.gpu.teams.computing import Computing
from attnc.backends.gpu.teams.fetching import Fetching
from attnc.backends.gpu.teams.supply import Supply, Teamwork
from attnc.backends.gpu.teams.turns import Turns
from attnc.backends.targets.gpu import MMA_SYNC, Gpu
from attnc.ir import gpu_ops, ops, team_ops
from attnc.ir.counts import log2
from attnc.ir.dtypes import I32, INDEX
from attnc.ir.lane_ops import quotient
from attnc.ir.nodes import Block, Kernel, Shared, Value
from attnc.ir.team_ops import SQUAD_THREADS


class Teams:
    def __init__(self, kernel: Kernel, target: Gpu, teamwork: Teamwork, shelves: Shelves) -> None:
        self._kernel, self._teamwork, self._shelves = kernel, teamwork, shelves
        self._uses = uses = Uses(kernel.body)
        self._subgroups = teamwork.computing.threads // target.lanes
        grid = Grid.of(target, (self._subgroups, 1), uses.major[0].size, MMA_SYNC)
        self._layout = Layout(replace(grid, keeps_order=True), uses.major, uses.contracted)
        self._supply = Supply(kernel.body, uses, self._layout, shelves, teamwork)
        self._turns = Turns(shelves, teamwork.squads) if teamwork.takes_turns else None
        self._briefs = Briefs(kernel.body, self._supply, shelves) if teamwork.persists else None
        self.threads = teamwork.computing.threads + teamwork.fetching.threads

    def run(self, outside: Elements, prelude: Block, item: Value) -> None:
        is_first, body, teamwork = gpu_ops.thread().eq(0), self._kernel.body, self._teamwork
        for circuit in filter(None, [*self._supply.rings.values(), self._briefs]):
            circuit.open(self._subgroups, is_first)
        if self._turns:
            self._turns.open(self._subgroups // teamwork.squads, is_first)
        notes = self._notes(outside, prelude, is_first) if teamwork.persists else None
        team_ops.publish()
        gpu_ops.barrier()

        def compute() -> Sequence[Value]:
            squad = gpu_ops.uniform(gpu_ops.thread() >> log2(SQUAD_THREADS))
            shared = body, self._uses, self._layout, self._shelves, self._supply, teamwork
            team = Computing(*shared, squad, self._turns, self._briefs)
            team.ops(here := outside.inner(self._layout), prelude.ops)
            for axis in self._uses.axes:
                here.home(axis)
            return self._items(team, here, item, notes)

        def fetch() -> Sequence[Value]:
            subgroup = gpu_ops.uniform(gpu_ops.thread() >> log2(self._layout.grid.target.lanes))
            team = Fetching(self._supply, subgroup.eq(self._subgroups), self._briefs)
            team.ops(here := outside.inner(self._layout), prelude.ops)
            return self._items(team, here, item, notes)

        team_ops.teams([(teamwork.computing, compute), (teamwork.fetching, fetch)])

    def _notes(self, outside: Elements, prelude: Block, is_first: Value) -> Notebook:
        """What all items have in common. Each reads it anew, since registers are too few."""
        used = scalars_used(self._kernel.body.walk()) | {self._kernel.items}
        common = [x for op in prelude.ops for x in op.results if x in used and can_be_noted(x)]
        notes = Notebook(self._shelves, "notes", (x for x in common if x.operands), 1)
        notes.write(outside.inner(), notes.lines, ops.const(0, I32), is_first)
        return notes

    def _items(
        self, team: Computing | Fetching, outside: Elements, own: Value, notes: Notebook | None
    ) -> Sequence[Value]:
        """Items are dealt forth and back, since the first are the longest."""
        if notes is None:
            return team.block(outside, self._kernel.body, [own])

        def informed() -> Elements:
            notes.read(here := outside.inner(), notes.lines, ops.const(0, I32))
            return here

        def item(turn: Value) -> Value:
            return turn * count + ops.where((turn & 1).eq(0), own, count - 1 - own)

        def take(turn: Value, _: Sequence[Value]) -> Sequence[Value]:
            assert team.briefing is not None
            team.briefing.begin()
            return team.block(informed(), self._kernel.body, [item(turn)])

        items, count = informed().scalar(self._kernel.items), team_ops.workgroups()
        whole = quotient(items, count)
        return team.ledger.loop(0, whole + (item(whole) < items).to(INDEX), 1, (), take)


def plan_apart(kernel: Kernel) -> Kernel:
    """Teams do not keep in step, so no buffers share memory. Panels come first, and so aligned."""
    buffers = (x for op in kernel.body.walk() for x in op.attrs.values() if isinstance(x, Shared))
    sizes = {x: x.size_bytes for x in buffers}
    return replace(kernel, offsets_bytes=pack(sizes, lambda a, b: True))
