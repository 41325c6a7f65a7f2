"""Signals, and the rule that each use of one falls in the same phase however threads are timed."""

from __future__ import annotations

import numpy as np

from attnc.runtime.emulator.lanes import Violation
from attnc.runtime.emulator.teams.clocks import COPIES, PUBLISHED, SEEN, THREADS, Clocks, Stamp

_MOST_COUNTED = 2**20 - 1  # arrivals or bytes


class Signal:
    def __init__(self, name: str, clocks: Clocks, agent: int, arrivals: int, opener: int) -> None:
        if not 0 < arrivals <= _MOST_COUNTED:
            raise Violation(f"{name} cannot count {arrivals} arrivals")
        self.name, self._clocks, self._agent = name, clocks, agent
        self._opened = clocks.begin(THREADS, opener)
        self._arrivals = self._lacks_arrivals = arrivals
        self._lacks_bytes = self.phase = 0
        self._gathered = self._ended = clocks.nothing()  # messages, so far and at the last end
        # When each subgroup last awaited it, and last added its copies.
        self._passed, self._added = np.zeros((2, clocks.subgroups), np.int32)

    def __str__(self) -> str:
        return (
            f"{self.name}, whose phase {self.phase} lacks {self._lacks_arrivals} arrivals "
            f"and {self._lacks_bytes} bytes"
        )

    def check_open(self, subgroup: int) -> None:
        agent, time = self._opened
        for row, step in ((SEEN, "barrier"), (PUBLISHED, "publish")):
            if self._clocks.known[subgroup, row, agent] < time:
                raise Violation(
                    f"subgroup {subgroup} uses {self.name} with no {step} since it was opened"
                )

    def _phase_known_to(self, subgroup: int) -> int:
        return int(self._clocks.known[subgroup, SEEN, self._agent])

    def _join_phase(self, subgroup: int, verb: str) -> None:
        if self._phase_known_to(subgroup) < self.phase:
            raise Violation(
                f"subgroup {subgroup} {verb} phase {self.phase} of {self.name} without knowing "
                "that the last has ended: there are too many arrivals, or an await is missing"
            )

    def arrive(self, subgroup: int, expected_bytes: int) -> None:
        self._join_phase(subgroup, "arrives in")
        if not self._lacks_arrivals:
            raise Violation(f"subgroup {subgroup} makes too many arrivals at {self}")
        self._gathered = np.maximum(self._gathered, self._clocks.tell(subgroup))
        self._lacks_arrivals -= 1
        self._count(expected_bytes)

    def hold_for_copies(self, subgroup: int) -> None:
        self._join_phase(subgroup, "adds its copies to")
        message, copies = self._clocks.nothing(), self._clocks.agent(COPIES, subgroup)
        message[SEEN, copies] = self._clocks.now[copies]
        self._gathered = np.maximum(self._gathered, message)
        self._added[subgroup] = self._clocks.begin(THREADS, subgroup).time

    def bring(self, subgroup: int, size_bytes: int) -> Stamp:
        """Count the bytes of a box. They have come for whoever sees this phase end."""
        self._join_phase(subgroup, "copies a box in")
        self._clocks.now[self._agent] = time = self.phase + 1
        self._count(-size_bytes)
        return Stamp(self._agent, time)

    def _count(self, size_bytes: int) -> None:
        self._lacks_bytes += size_bytes
        if abs(self._lacks_bytes) > _MOST_COUNTED:
            raise Violation(f"{self.name} cannot count so many bytes")
        if not self._lacks_arrivals and self._lacks_bytes < 0:
            raise Violation(f"boxes bring {self.name} {-self._lacks_bytes} bytes too many")
        if not (self._lacks_arrivals or self._lacks_bytes):
            self._end_phase()

    def _end_phase(self) -> None:
        for times, deed in (
            (self._passed, "passed its last await, which would then wait for the wrong phase"),
            (self._added, "added its copies"),
        ):
            if (late := np.flatnonzero(times > self._gathered[SEEN, : times.size])).size:
                raise Violation(
                    f"phase {self.phase} of {self.name} may end before subgroup {late[0]} "
                    f"has {deed}"
                )
        self.phase, self._lacks_arrivals = self.phase + 1, self._arrivals
        self._ended = self._gathered.copy()
        self._ended[SEEN, self._agent] = self.phase

    def has_left(self, parity: int) -> bool:
        return self.phase % 2 != parity

    def let_pass(self, subgroup: int) -> None:
        if self._phase_known_to(subgroup) < self.phase - 1:
            raise Violation(
                f"subgroup {subgroup} awaits phase {self.phase - 1} of {self.name} without knowing "
                "that it has begun, so the parity may let it pass two phases early"
            )
        self._clocks.hear(subgroup, self._ended)
        self._passed[subgroup] = self._clocks.begin(THREADS, subgroup).time
