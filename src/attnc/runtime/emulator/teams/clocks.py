"""What each subgroup knows to have happened: vector clocks.

An *agent* does things in order, and its time counts them from 1. Each subgroup is three agents:
its threads, its copies and its products. Each signal is one, whose time counts the ended phases.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from attnc.ir.dtypes import Array

LANES = 32
THREADS, COPIES, PRODUCTS, _SIGNALS = range(4)
SEEN, PUBLISHED = range(2)  # the rows of a message


class Stamp(NamedTuple):
    agent: Array | int
    time: Array | int


class Clocks:
    def __init__(self, subgroups: int, signals: int) -> None:
        self.subgroups, agents = subgroups, _SIGNALS * subgroups + signals
        self.now = np.zeros(agents, np.int32)
        # What all lanes of a subgroup know, and what each knows only of its own doings.
        self.known = np.zeros((subgroups, 2, agents), np.int32)
        self.own = np.zeros((subgroups, agents), np.int32)

    def agent(self, kind: int, subgroups: Array | int) -> Array:
        return np.asarray(kind * self.subgroups + subgroups)

    def signal(self, number: int) -> int:
        return _SIGNALS * self.subgroups + number

    def kind(self, agent: int) -> int:
        return min(agent // self.subgroups, _SIGNALS)

    def begin(self, kind: int, subgroups: Array | int) -> Stamp:
        """The subgroups, which may be named more than once, do one more thing of this kind."""
        agents = self.agent(kind, subgroups)
        self.now[agents] += 1
        if kind == THREADS:
            self.finish(kind, subgroups)
        return Stamp(agents, self.now[agents])

    def finish(self, kind: int, subgroups: Array | int, leaving: int = 0) -> None:
        agents = self.agent(kind, subgroups)
        self.own[subgroups, agents] = np.maximum(
            self.own[subgroups, agents], self.now[agents] - leaving
        )

    def gather_lanes(self, subgroups: Array | int) -> None:
        seen = self.known[:, SEEN]
        seen[subgroups] = np.maximum(seen[subgroups], self.own[subgroups])

    def publish(self, subgroups: Array) -> None:
        seen = np.maximum(self.known[subgroups, SEEN], self.own[subgroups])
        self.known[subgroups, PUBLISHED] = seen

    def nothing(self) -> Array:
        return np.zeros(self.known.shape[1:], np.int32)

    def tell(self, subgroup: int) -> Array:
        """A message with all that the subgroup knows."""
        self.gather_lanes(subgroup)
        return np.array(self.known[subgroup])

    def hear(self, subgroup: int, message: Array) -> None:
        np.maximum(self.known[subgroup], message, out=self.known[subgroup])

    def meet(self, subgroups: Array) -> None:
        self.gather_lanes(subgroups)
        self.known[subgroups] = self.known[subgroups].max(axis=0)
