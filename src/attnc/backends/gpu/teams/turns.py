"""Squads begin their products in turn, so that one's products run beside another's other work."""

from __future__ import annotations

from attnc.backends.gpu.lower.sheets import Shelves
from attnc.backends.gpu.teams.ledger import Ledger
from attnc.backends.gpu.teams.rings import signals
from attnc.ir import ops, team_ops
from attnc.ir.dtypes import I32
from attnc.ir.nodes import Value
from attnc.ir.team_ops import SIGNAL_BYTES, Signal


class Turns:
    """Each squad has a signal, on which the one before it arrives."""

    def __init__(self, shelves: Shelves, squads: int) -> None:
        self._squads, self.signals = squads, signals(shelves, "turns", squads)

    def open(self, subgroups: int, where: Value) -> None:
        for squad in range(self._squads):
            team_ops.open_signal(self._of(ops.const(squad, I32)), subgroups, where)

    def enter(self, ledger: Ledger) -> None:
        ledger[self] = ops.const(0, I32)

    def wait(self, ledger: Ledger, squad: Value) -> None:
        """The first squad waits for the last one's turn of the round before."""
        team_ops.await_signal(self._of(squad), ledger[self] ^ squad.eq(0).to(I32))
        ledger[self] ^= 1

    def pass_on(self, squad: Value) -> None:
        team_ops.signal(self._of(ops.where(squad.eq(self._squads - 1), 0, squad + 1)))

    def _of(self, squad: Value) -> Signal:
        return Signal(self.signals, squad * SIGNAL_BYTES)
