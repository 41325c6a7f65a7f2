"""Time calls against each other on a noisy machine."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

_SHORTEST_SAMPLE_SECONDS = 0.02


def alternate(
    calls: Mapping[str, Callable[[], object]], rounds: int = 9, pause_seconds: float = 0
) -> dict[str, list[float]]:
    """Seconds per call, one sample each round. Taking turns lets noise fall on all alike.

    A pause before each sample lets another library's spinning workers go to sleep.
    """
    repeats = {}
    for name, call in calls.items():
        call()
        repeats[name] = max(1, int(_SHORTEST_SAMPLE_SECONDS / _sample(call, 1)))
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(pause_seconds)
            if repeats[name] > 1:  # a short call would mostly time the waking of idle cores
                call()
            samples[name].append(_sample(call, repeats[name]))
    return samples


def _sample(call: Callable[[], object], repeats: int) -> float:
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    return max(time.perf_counter() - started, 1e-9) / repeats


def speedup(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """The median of the rounds' ratios."""
    return statistics.median(b / a for a, b in zip(ours, theirs, strict=True))
