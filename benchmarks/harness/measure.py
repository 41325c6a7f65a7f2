"""Time one workload: attnc, its peers and a ceiling, in turns. Results are plain data."""

import functools
import statistics
import time

import numpy as np
import torch

import attnc
from attnc.tools.timing import alternate, speedup
from benchmarks.peers.problem import Built

_PAUSE_SECONDS = 0.05  # each library has threads of its own, which spin for a while after a call
_CONTENDER = 1.6  # a peer whose trial is within this factor of the fastest is timed in full
_LONG_TRIAL_SECONDS = 0.15


def _error(result, expected):
    return np.abs(np.asarray(result, np.float64) - expected).max()


def _last_head(tensor):
    return tensor[-1, -1].double().numpy()


def _check_ours(result, expected):
    """One rounding of the result, plus an allowance for sums in f32."""
    error = _error(_last_head(result), expected)
    allowed = torch.finfo(result.dtype).eps / 2 * np.abs(expected).max() + 1.6e-5
    if not error <= allowed:
        raise SystemExit(f"wrong result: an error of {error:.3g}, where {allowed:.3g} is allowed")


def _seconds(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def _trial(call):
    """Seconds per call, from a few calls."""
    samples = [_seconds(call)]
    while sum(samples) < _LONG_TRIAL_SECONDS / 3 or len(samples) < 2:
        if samples[0] > _LONG_TRIAL_SECONDS:
            break
        samples.append(_seconds(call))
    return statistics.median_low(samples)


def _fastest_op(ops, expected, allowed, problems):
    """Of one library's ops, the quickest that is right: its seconds, name and call."""
    working = []
    for name, build in ops:
        try:
            built = build()
            error = _error(built.last_head(built.call()), expected)
        except Exception as failure:  # each library has error types of its own
            problems.append(f"{name} failed: {str(failure).strip().splitlines()[0][:120]}")
            continue
        if error <= allowed:
            working.append((_trial(built.call), name, built.call))
        else:
            problems.append(f"{name} is wrong by {error:.2g}, where {allowed:.2g} is allowed")
        time.sleep(_PAUSE_SECONDS)
    return min(working, key=lambda op: op[0], default=None)


def compare(case, peers, ceiling, threads, rounds):
    """`peers` maps names to modules of `peers/`, or is None to time attnc alone."""
    result, expected = case.ours(), case.expected()
    _check_ours(result, expected)
    # A peer may round its scores and weights to the input type.
    allowed = 16 * torch.finfo(result.dtype).eps * np.abs(expected).max() + 1e-4
    offers = {}
    if peers is not None and case.torch:
        offers["torch"] = [("torch", functools.partial(Built, case.torch, _last_head))]
    if peers is not None and case.problem:
        for name, peer in peers.items():
            if not case.problem.page_keys or getattr(peer, "READS_PAGES", False):
                offers[name] = peer.ops(case.problem, threads)
    problems = {name: [] for name in offers}
    tried = {name: _fastest_op(x, expected, allowed, problems[name]) for name, x in offers.items()}
    tried = {name: op for name, op in tried.items() if op}
    fastest = min((seconds for seconds, _, _ in tried.values()), default=0)
    calls = {"ceiling": ceiling, "attnc": case.ours}
    for name, (seconds, _, call) in tried.items():
        if name == "torch" or seconds <= _CONTENDER * fastest:
            calls[name] = call
    times = alternate(calls, rounds, _PAUSE_SECONDS)
    record = {"seconds": statistics.median(times["attnc"]), "peers": {}}
    for name, (seconds, op, _) in tried.items():
        samples = times.get(name, [seconds] * rounds)
        record["peers"][name] = {
            "op": op,
            "seconds": statistics.median(samples),
            "ratio": speedup(times["attnc"], samples),
            "in_turns": name in times,
        }
    return record | {
        "ceiling_seconds": statistics.median(times["ceiling"]),
        "ceiling_ratio": speedup(times["attnc"], times["ceiling"]),
        "problems": {name: texts for name, texts in problems.items() if texts},
    }


def scaling(case, threads, rounds):
    """How many times quicker `threads` are than one."""

    def on(count):
        attnc.set_num_threads(count)
        case.ours()

    calls = {"one": lambda: on(1), "all": lambda: on(threads)}
    times = alternate(calls, rounds)
    return speedup(times["all"], times["one"])
