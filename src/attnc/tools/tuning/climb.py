"""The search: start from the compiler's choice, and move to any neighbour that measures faster.

A machine's speed drifts, so no time is compared with an earlier one: a rival takes turns with the
best so far. The luckiest of many looks better than it is, so at the end the winner meets the
compiler's choice again, and only that meeting counts.
"""

from __future__ import annotations

import logging
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from attnc.calls.kernel import Kernel
from attnc.compiler.search import search
from attnc.errors import DeviceError, Error, ScheduleError
from attnc.op.schedule import Schedule
from attnc.tools.timing import speedup
from attnc.tools.tuning.bench import SHORTEST_SAMPLE_SECONDS, Bench
from attnc.tools.tuning.neighbours import Neighbours

_LEAST_GAIN = 1.02
# After each round a rival must be at least this fast, against the best, to get another.
_HURDLES = (0.7, 0.85, 0.93, 0.96, 0.98, 0.99, 1.0, 1.0, *[1.01] * 6, _LEAST_GAIN)
_FINAL_ROUNDS = 31
_FEWEST_FINAL_ROUNDS = 3
_LEAST_FINAL_SECONDS = 0.5
_LEAST_SHARE_WON = 2 / 3  # of 31 rounds; an equal would manage that once in 28 times
_FINAL_SHARE = 0.3  # the most of the budget that is kept back for the final

_log = logging.getLogger("attnc")


class Mismatch(Error):
    """A kernel's result is not the reference's."""


class Trial(NamedTuple):
    schedule: Schedule
    speedup: float | None  # over the best before it; None if its result was wrong
    leads: bool


class Outcome(NamedTuple):
    schedule: Schedule
    default: Schedule
    seconds: float
    speedup: float  # over the default, measured afresh
    trials: list[Trial]
    settled: bool  # whether no neighbour of the best was left untried


def schedule_of(kernel: Kernel) -> Schedule:
    return Schedule(**kernel.report["schedule"])


class Climb:
    def __init__(self, like: Kernel, watch: Callable[[Trial], object] = lambda _: None) -> None:
        """`like` gives the op, the target, the memory limit and the fields that are fixed."""
        assert like._request is not None
        self._described, self._watch = like._description, watch
        self._op = like._description.op
        self._fixed, self._target, self._limit_bytes, _ = like._request
        self._bench = Bench(self._described)
        self._trials: list[Trial] = []
        self._best = self._default = like._untuned(self._fixed)
        self._seen = {schedule_of(self._default)}

    def run(self, budget_seconds: float, hint: Schedule | None = None) -> Outcome:
        """However small the budget, one rival is measured: `hint`, if there is one."""
        deadline = time.perf_counter() + budget_seconds
        passed, text = self._bench.check(self._default)
        if not passed:
            raise Mismatch(
                f"On random inputs the untuned kernel does not match the reference: {text}. "
                "If the scale is large, tune with a smaller one; it is not compiled in."
            )
        round_seconds = 2 * max(self._bench.seconds(self._default), SHORTEST_SAMPLE_SECONDS)
        kept_back = min(_FINAL_ROUNDS * round_seconds, _FINAL_SHARE * budget_seconds)
        settled = True
        for schedule in self._rivals(hint):
            if self._trials and time.perf_counter() + 2 * round_seconds > deadline - kept_back:
                settled = False
                break
            self._try(schedule, deadline - kept_back)
        return self._final(deadline, settled)

    def _rivals(self, hint: Schedule | None) -> Iterator[Schedule]:
        """Complete schedules that fit, each once. The order follows the best as it changes."""
        neighbours = Neighbours(self._described, self._fixed, self._target)
        asked: set[Schedule] = set()
        while True:
            near = [*([hint] if hint else []), *neighbours.of(schedule_of(self._best))]
            if (wanted := next((x for x in near if x not in asked), None)) is None:
                return
            asked.add(wanted)
            try:
                schedule = search(self._op, wanted, self._target, self._limit_bytes).tiling.schedule
            except ScheduleError:
                continue
            if schedule not in self._seen:
                self._seen.add(schedule)
                yield schedule

    def _try(self, schedule: Schedule, deadline: float) -> None:
        rival = self._default._untuned(schedule)
        try:
            passed, text = self._bench.check(rival)
        except (ScheduleError, DeviceError):  # it passes a limit that only the launch knows
            return
        gain = self._duel(rival, deadline) if passed else None
        if gain is None:
            _log.warning("%s gave a wrong result, and was dropped: %s", schedule, text)
        elif gain >= _LEAST_GAIN:
            self._best = rival
        self._trials.append(Trial(schedule, gain, self._best is rival))
        self._watch(self._trials[-1])

    def _duel(self, rival: Kernel, deadline: float) -> float:
        for hurdle, samples in zip(_HURDLES, self._rounds(rival, self._best), strict=False):
            if speedup(*samples) < hurdle or time.perf_counter() > deadline:
                break
        return speedup(*samples)

    def _rounds(self, ours: Kernel, theirs: Kernel) -> Iterator[tuple[list[float], list[float]]]:
        """After each round, the times of both so far. They take turns to go first."""
        samples: dict[Kernel, list[float]] = {ours: [], theirs: []}
        while True:
            for kernel in [ours, theirs][:: -1 if len(samples[ours]) % 2 else 1]:
                samples[kernel].append(self._bench.seconds(kernel))
            yield samples[ours], samples[theirs]

    def _final(self, deadline: float, settled: bool) -> Outcome:
        default = schedule_of(self._default)
        if self._best is self._default:
            seconds = self._bench.seconds(self._default)
            return Outcome(default, default, seconds, 1, self._trials, settled)
        deadline = max(deadline, time.perf_counter() + _LEAST_FINAL_SECONDS)
        for ours, theirs in self._rounds(self._best, self._default):  # noqa: B007
            is_late = len(ours) >= _FEWEST_FINAL_ROUNDS and time.perf_counter() > deadline
            if is_late or len(ours) == _FINAL_ROUNDS:
                break
        gain, seconds = speedup(ours, theirs), statistics.median(theirs)
        share_won = statistics.fmean(a < b for a, b in zip(ours, theirs, strict=True))
        if gain < _LEAST_GAIN or share_won < _LEAST_SHARE_WON:
            return Outcome(default, default, seconds, 1, self._trials, settled)
        winner = schedule_of(self._best)
        return Outcome(winner, default, seconds / gain, gain, self._trials, settled)
