"""A workgroup's 16 named barriers."""

from dataclasses import dataclass, field

import numpy as np

from support.ptx.faults import Fault, unknown
from support.ptx.warps import WARP

_REDUCTIONS = {"and": np.all, "or": np.any, "popc": lambda votes: np.uint32(sum(votes))}


@dataclass
class _Meeting:
    threads: int | None  # or all that have not left the kernel
    arrived: int = 0
    message: object = 0  # for `Ordering`
    votes: list = field(default_factory=list)
    is_over: bool = False


class Barriers:
    def __init__(self, threads):
        self._alive = threads  # in warps of which any lane is
        self._meetings = {}  # by barrier, until they are over
        self._waits = {}  # the meeting at which a warp has arrived, and that it has not yet left

    def run(self, group, step):
        result, vote, reduce = None, None, None
        match [x for x in step.suffixes if x not in ("cta", "aligned")], step.operands:
            case ["warp", "sync"], _:
                return None
            case ["sync" | "arrive"], (number, *count):
                pass
            case ["red", "and" | "or" | "popc" as how, _], (result, number, *count, vote):
                reduce = _REDUCTIONS[how]
            case _:
                raise unknown()
        stay, results = group.active.copy(), {}
        for warp in group.warps().tolist():
            lanes = group.active & (group.warp_of == warp)
            if warp not in self._waits:
                self._waits[warp] = self._arrive(group, warp, lanes, number, count, vote)
        for warp in group.warps().tolist():
            if "arrive" in step.suffixes or self._waits[warp].is_over:
                results[warp] = meeting = self._waits.pop(warp)
                stay &= group.warp_of != warp
                if "arrive" not in step.suffixes:
                    group.ordering.acquire([warp], meeting.message)
        if reduce and results:
            by_warp = {warp: reduce(meeting.votes) for warp, meeting in results.items()}
            others = next(iter(by_warp.values()))
            group.registers.set(result, np.array([by_warp.get(x, others) for x in group.warp_of]))
        return stay

    def _arrive(self, group, warp, lanes, number, count, vote):
        number = group.uniform(number, "u32", lanes)
        threads = group.uniform(count[0], "u32", lanes) if count else None
        if number > 15 or (count and (threads % WARP or not threads)):
            raise Fault("barriers are numbered 0 to 15, and count whole warps")
        meeting = self._meetings.setdefault(number, _Meeting(threads))
        if (meeting.threads or self._alive) != (threads or self._alive):
            raise Fault(f"others came to barrier {number} with another count of threads")
        meeting.arrived += WARP
        meeting.message = group.ordering.release([warp], meeting.message)
        if vote:
            meeting.votes += group.registers.get(vote, "pred")[lanes].tolist()
        self._end_meetings()
        group.signal()
        return meeting

    def leave(self, warps):
        self._alive -= WARP * warps
        self._end_meetings()

    def _end_meetings(self):
        for number, meeting in list(self._meetings.items()):
            if meeting.arrived == (meeting.threads or self._alive):
                self._meetings.pop(number).is_over = True

    def states(self):
        return [
            f"barrier {number} has {x.arrived} of {x.threads or self._alive} threads"
            for number, x in self._meetings.items()
        ]
