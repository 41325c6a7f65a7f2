"""Which operands go through rings, and at which points of a kernel."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from attnc.backends.gpu.lower.layout import Layout
from attnc.backends.gpu.lower.sheets import Shelves
from attnc.backends.gpu.lower.uses import Uses, captured
from attnc.backends.gpu.teams.ledger import Ledger
from attnc.backends.gpu.teams.rings import Ring, Slot, can_be_fetched, sides
from attnc.backends.targets.matrix import Matrix
from attnc.ir import ops
from attnc.ir.counts import round_up
from attnc.ir.dtypes import I32
from attnc.ir.nodes import Block, Op, Value
from attnc.ir.team_ops import SQUAD_ROWS, SQUAD_THREADS, STEP_DEPTH, Team


@dataclass(frozen=True)
class Teamwork:
    """The search's choices."""

    matrix: Matrix
    computing: Team
    fetching: Team
    slots: int = 2  # of an operand that a loop streams
    late_slots: int = 2  # of one whose product waits for another's, and so frees it a trip later
    held_slots: int = 1  # of one that it holds; a second lets the next item's come early
    overlaps: bool = True  # whether a trip's last product is put off until the next trip's first
    takes_turns: bool = False  # whether squads begin their products one after another
    persists: bool = False  # whether a workgroup takes many items

    @property
    def squads(self) -> int:
        return self.computing.threads // SQUAD_THREADS


def suits_teams(body: Block) -> bool:
    """Whether the fetching team can do its part without computing, and squads need not speak."""
    uses = Uses(body)
    operands = [x for op in body.walk() if op.name == "contract" for x in op.operands]
    across_squads = any(
        op.name == "reduce" and op.attrs["over"] in uses.major for op in body.walk()
    )
    steered = any(op.name == "reduce" and not op.results[0].axes for op in body.walk())
    fetched = [x for x in operands if x not in uses.tied]
    # A product cannot turn its left operand.
    can_come = all(can_be_fetched(x) and sides(x)[1] not in uses.major for x in fetched)
    return bool(operands) and can_come and not (across_squads or steered)


class Supply:
    def __init__(
        self, body: Block, uses: Uses, layout: Layout, shelves: Shelves, teamwork: Teamwork
    ) -> None:
        self.rings: dict[Value, Ring] = {}
        # By the `contract` that takes them, or the outermost loop that holds them for one.
        self._needs: dict[Op, list[Ring]] = {}
        loops = [op for op in body.walk() if op.name == "for"]
        for contract in (op for op in body.walk() if op.name == "contract"):
            around = [loop for loop in loops if contract in loop.inside()]
            over = contract.attrs["over"]
            for tile in (x for x in contract.operands if x not in uses.tied):
                holder = next((loop for loop in around if tile in captured(loop)), None)
                is_resident = any(axis in layout.major for axis in tile.axes)
                room = round_up(layout.spread(sides(tile)[0]).room, STEP_DEPTH)
                height = teamwork.squads * SQUAD_ROWS if is_resident else room
                is_late = not uses.tied.isdisjoint(contract.operands)
                slots = teamwork.late_slots if is_late else teamwork.slots
                slots = teamwork.held_slots if holder else slots
                self.rings[tile] = Ring(shelves, tile, over, height, slots)
                self._needs.setdefault(holder or contract, []).append(self.rings[tile])

    def at(self, op: Op) -> list[Ring]:
        return self._needs.get(op, [])

    def is_within(self, op: Op) -> bool:
        return any(each in self._needs for each in op.inside())

    def cursors(self) -> Ledger:
        return Ledger({ring: ops.const(0, I32) for ring in self.rings.values()})


def next_slots(ledger: Ledger, rings: list[Ring]) -> Iterator[tuple[Ring, Slot]]:
    for ring in rings:
        cursor, ledger[ring] = ledger[ring], ring.after(ledger[ring])
        yield ring, ring.slot(cursor)
