"""Check and time one row of a card's table. This runs in a worker, and gives plain data."""

import functools
import statistics
import time
import warnings
from typing import NamedTuple

import torch

from benchmarks.harness import call_workloads, card_workloads
from benchmarks.harness.card_workloads import DEVICE, normal
from benchmarks.harness.workers import Failure
from benchmarks.harness.workloads import TYPES

_MATMUL_SIZE = 8192
_READ_BYTES = 1 << 30
_SAMPLE_SECONDS, _MOST_REPEATS = 0.01, 32
_CYCLES_A_SECOND = 3e9  # more than any card's
_HUNG_SECONDS = 20
# In epsilons of the type. A peer may round its scores too.
_ALLOWED, _ALLOWED_IN_GRADIENTS, _ALLOWED_OF_PEER = 2, 3, 16
_CHECKED_STEPS = 15


class Row(NamedTuple):
    set: str
    workload: str
    type: str


@functools.lru_cache(maxsize=1)
def _case(row):
    return card_workloads.SETS[row.set][row.workload](TYPES[row.type])


def release():
    """Other workers share the card's memory."""
    _case.cache_clear()
    torch.cuda.empty_cache()


def _finished(result):
    """A wait in the driver would never return from a kernel that hangs."""
    (done := torch.cuda.Event()).record()
    deadline = time.monotonic() + _HUNG_SECONDS
    while not done.query():
        if time.monotonic() > deadline:
            raise Failure(f"the card has not finished after {_HUNG_SECONDS} s")
        time.sleep(0.001)
    return result


def _check(error, epsilons, row):
    if not error <= (allowed := epsilons * torch.finfo(TYPES[row.type]).eps):
        raise Failure(f"wrong by {error:.3g} of the largest value, where {allowed:.3g} is allowed")


def try_ours(row, target):
    """Compile it, run it twice and check it. A second call goes another way than the first."""
    epsilons = _ALLOWED_IN_GRADIENTS if row.set in ("training", "calls") else _ALLOWED
    if row.set != "calls":
        call = _case(row).ours(target)
        for _ in range(2):
            _check(_case(row).error(_finished(call())), epsilons, row)
        return
    for step in map(_steps(row, target), range(_CHECKED_STEPS)):
        for found, exact in call_workloads.compared(_finished(step.ours()), step.expected()):
            _check(((found - exact).abs().max() / exact.abs().max()).item(), epsilons, row)


def try_peer(row, name):
    """None, or a word for why it takes no part. The flash back end stops at head_dim 256."""
    if row.set == "calls":
        return None
    with warnings.catch_warnings(action="ignore"):
        if not (call := _case(row).peer(name)):
            return ""
        try:
            result = call()
        except RuntimeError as error:
            if "No available kernel" in str(error) or "No viable backend" in str(error):
                return "refused"
            raise
    return _check(_case(row).error(result), _ALLOWED_OF_PEER, row)


def _ceiling(row):
    """A call, and the bytes that it reads or the operations that it does."""
    if row.set == "decode":
        (data,) = normal(torch.float32, (_READ_BYTES // 4,))
        return data.sum, data.nbytes
    a, b = normal(TYPES[row.type], *[(_MATMUL_SIZE, _MATMUL_SIZE)] * 2)
    return lambda: a @ b, 2 * _MATMUL_SIZE**3


def _sample(call, repeats, head_start_seconds):
    """Seconds for each call on the card, and on the host. The card lets the host get ahead."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(int(head_start_seconds * _CYCLES_A_SECOND))
    start.record()
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    host_seconds = time.perf_counter() - started
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats, host_seconds / repeats


def _in_turns(calls, rounds):
    plans = {}
    for name, call in calls.items():
        _sample(call, 1, 0)
        seconds, host_seconds = _sample(call, 1, 0)
        repeats = min(max(int(_SAMPLE_SECONDS / seconds), 1), _MOST_REPEATS)
        plans[name] = call, repeats, repeats * host_seconds
    samples = [[_sample(*plan)[0] for plan in plans.values()] for _ in range(rounds)]
    return dict(zip(calls, zip(*samples, strict=True), strict=True))


def _steps(row, target):
    inputs = call_workloads.tiny_inputs(TYPES[row.type])
    return call_workloads.CALLS[row.workload][1](*[x.to(DEVICE) for x in inputs], target)


def _host_times(row, targets, peers, rounds):
    """The card is waited for between samples, and not within one."""
    builds = {name: _steps(row, name) for name in targets}
    times = {name: [] for name in (*targets, *peers)}
    for turn in range(1 + rounds):
        calls = {}
        for name, build in builds.items():
            steps = call_workloads.round_of(build, turn)
            calls |= {name: [x.ours for x in steps], "torch": [x.torch for x in steps]}
        for name, samples in times.items():
            torch.cuda.synchronize()
            samples.append(call_workloads.seconds_each(calls[name]))
    return {name: samples[1:] for name, samples in times.items()}


def timed(row, targets, peers, rounds):
    """Each contender's seconds in each round; the work of a call; and the ceiling's rate."""
    if row.set == "calls":
        return _host_times(row, targets, peers, rounds), None, None
    case, (ceiling, amount) = _case(row), _ceiling(row)
    calls = {x: case.ours(x) for x in targets} | {x: case.peer(x) for x in peers}
    with warnings.catch_warnings(action="ignore"):
        times = _in_turns(calls | {"ceiling": ceiling}, rounds)
    work = case.kv_bytes if row.set == "decode" else case.flops
    return times, work, amount / statistics.median(times.pop("ceiling"))
