"""Run the squads of a workgroup in turns, until all have ended or none can go on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np

from attnc.ir.team_ops import SQUAD_THREADS, Team
from attnc.runtime.emulator.frame import Run
from attnc.runtime.emulator.lanes import Violation
from attnc.runtime.emulator.teams.clocks import COPIES, PRODUCTS, SEEN, THREADS, Clocks
from attnc.runtime.emulator.teams.common import Common, Party, Wait
from attnc.runtime.emulator.teams.squad import Squad

_REGISTER_COUNTS = range(24, 257, 8)  # that a team may ask for


def run_workgroup(run: Run, item: int) -> None:
    common, last = Common(run.kernel), run.kernel.body.ops[-1]
    try:
        if last.name != "teams":
            raise Violation("`teams` is not the last operation")
        _check_teams(run, last.attrs["teams"])
        parties = [Party("the workgroup", range(run.kernel.threads), common.clocks)]
        ends = accumulate((team.threads for team in last.attrs["teams"]), initial=0)
        for number, span in enumerate(pairwise(ends)):
            parties.append(Party(f"team {number}", range(*span), common.clocks))
        starts = range(0, run.kernel.threads, SQUAD_THREADS)
        _take_turns(run, [Squad(run, common, item, start, parties) for start in starts])
        _check_all_finished(common.clocks)
    except Violation as violation:
        raise run.fault(Violation(f"in item {item}, {violation}")) from None


def _check_teams(run: Run, teams: Sequence[Team]) -> None:
    target, threads, sizes = run.target, run.kernel.threads, [team.threads for team in teams]
    if target.squad_matrix is None:
        raise Violation(f"{target.name} has no teams")
    if sum(sizes) != threads or any(size % SQUAD_THREADS for size in sizes):
        raise Violation(f"teams of {sizes} threads are not whole squads that make up {threads}")
    share, counts = target.workgroup_registers // threads // 8 * 8, [x.registers for x in teams]
    # Teams trade registers unless each thread has its fill. One that asks too many waits for ever.
    allowed = _REGISTER_COUNTS if share < target.registers else range(target.registers + 1)
    if np.dot(sizes, counts) > share * threads or any(count not in allowed for count in counts):
        raise Violation(f"teams of {sizes} threads cannot have {counts} registers each")


def _take_turns(run: Run, squads: Sequence[Squad]) -> None:
    running = [squad.kernel() for squad in squads]
    waits: dict[int, Wait] = {}
    ready = list(range(len(squads)))
    while ready:
        for number in ready:
            waits.pop(number, None)
            if wait := next(running[number], None):
                waits[number] = wait
        ready = [number for number, wait in waits.items() if wait.is_over()]
    if waits:
        raise _deadlock(run, squads, waits)


def _deadlock(run: Run, squads: Sequence[Squad], waits: Mapping[int, Wait]) -> Violation:
    each = (
        f"{squads[number].team.name} waits in squad {number} at {run.quoted(op)} for {cause}"
        for number, (op, cause, _) in sorted(waits.items())
    )
    return Violation("there is a deadlock: " + "; ".join(each))


def _check_all_finished(clocks: Clocks) -> None:
    """A copy that outlived its workgroup would land in the shared memory of the next."""
    awaited = np.maximum(clocks.known[:, SEEN], clocks.own).max(axis=0)
    for agent in np.flatnonzero(clocks.now > awaited).tolist():
        kind = clocks.kind(agent)
        assert kind != THREADS
        what = {COPIES: "a copy", PRODUCTS: "a product"}.get(kind, "a box")
        raise Violation(f"{what} is still in flight at the end")
