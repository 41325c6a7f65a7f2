"""Time calls that have almost nothing to compute, in turns with torch's SDPA on one thread.

Each has 9 heads, 3 KV heads, one query, 8 keys and a head_dim of 64, in f32 tensors. Only attnc's
public names are used, so PYTHONPATH may point at any release.
"""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnc
from benchmarks.harness import tables
from benchmarks.harness.flags import add_count, add_names, add_publish
from benchmarks.harness.workloads import inputs

_HEADS, _KV_HEADS, _KEYS, _DIM = 9, 3, 8, 64
_PAGE_KEYS = 16
_SHORT = range(2, 15)  # 8 keys on average; a single key would get another kernel
_CALLS_A_ROUND = 20 * len(_SHORT)
_LONG = range(_KEYS, _KEYS + _CALLS_A_ROUND)
_TOLERANCE = 1e-5


class Step(NamedTuple):
    """One call, with its arguments made beforehand."""

    ours: Callable
    torch: Callable
    expected: Callable


# Each of these takes Q, K and V, and gives a function from a call's number to its step.


def _step(ours, q, k, v, **options):
    return Step(
        ours, lambda: sdpa(q, k, v, enable_gqa=True), lambda: attnc.reference(q, k, v, **options)
    )


def repeat(q, k, v):
    return lambda number: _step(lambda: attnc.attention(q, k, v), q, k, v)


def as_sdpa(q, k, v):
    ours = attnc.torch.scaled_dot_product_attention
    return lambda number: _step(lambda: ours(q, k, v, enable_gqa=True), q, k, v)


def growing(lengths, ahead_of_time=False):
    """Sequences that grow by a key at each call.

    Lengths near 8 must soon recur. So each sequence has a cache of another capacity, and no call
    has the shapes and strides of any earlier one.
    """

    def build(q, k, v):
        ours = attnc.compile(attnc.describe(q, k, v)) if ahead_of_time else attnc.attention
        capacities = range(lengths.stop, 1 << 13)
        _, *memory = inputs(q.dtype, 1, _HEADS, _KV_HEADS, 1, capacities.stop, _DIM)

        def step(number):
            sequence, place = divmod(number, len(lengths))
            head_stride = capacities[sequence % len(capacities)] * _DIM
            strides = (_KV_HEADS * head_stride, head_stride, _DIM, 1)
            k, v = (x.as_strided((1, _KV_HEADS, lengths[place], _DIM), strides) for x in memory)
            return _step(lambda: ours(q, k, v), q, k, v)

        return step

    return build


def _changing(number):
    """From 0.1 to 0.2, and never the same twice, even in f32."""
    return 0.1 + number * 0.0618034 % 0.1


def new_scale(q, k, v):
    def step(number):
        scale = _changing(number)
        return Step(
            lambda: attnc.attention(q, k, v, scale=scale),
            lambda: sdpa(q, k, v, scale=scale, enable_gqa=True),
            lambda: attnc.reference(q, k, v, scale=scale),
        )

    return step


def into_out(q, k, v):
    out = torch.empty_like(q)
    return lambda number: _step(lambda: attnc.attention(q, k, v, out=out), q, k, v)


def compiled(q, k, v):
    kernel = attnc.compile(attnc.describe(q, k, v))
    return lambda number: _step(lambda: kernel(q, k, v), q, k, v)


def paged(q, k, v):
    """torch reads the same keys in place, since a sequence fits in one page."""
    _, *pages = inputs(q.dtype, 4, _HEADS, _KV_HEADS, 1, _PAGE_KEYS, _DIM)
    k_pages, v_pages = pages

    def step(number):
        sequence, place = divmod(number, len(_SHORT))
        page, keys = sequence % len(k_pages), _SHORT[place]
        table, lengths = (torch.tensor(x, dtype=torch.int32) for x in ([[page]], [keys]))
        k, v = (x[page : page + 1, :, :keys] for x in pages)
        return _step(lambda: attnc.paged_attention(q, k_pages, v_pages, table, lengths), q, k, v)

    return step


def with_a_mod(q, k, v):
    """torch's call has no bias."""

    def step(number):
        slope = _changing(number)

        def mod(score, b, h, p, key):
            return score + slope * (key - p)

        return _step(lambda: attnc.attention(q, k, v, score_mod=mod), q, k, v, score_mod=mod)

    return step


def both_passes(q, k, v):
    def passes(attention, dtype=q.dtype, **options):
        *leaves, d_out = (x.to(dtype, copy=True) for x in (q, k, v, q.flip(-1)))
        leaves = [x.requires_grad_() for x in leaves]
        return lambda: torch.autograd.grad(attention(*leaves, **options), leaves, d_out)

    exact = passes(sdpa, torch.float64, enable_gqa=True)  # `reference` has no gradients
    step = Step(passes(attnc.attention), passes(sdpa, enable_gqa=True), exact)
    return lambda number: step


CALLS = {
    "repeat": ("An exact repeat", repeat),
    "sdpa": ("`attnc.torch.scaled_dot_product_attention`", as_sdpa),
    "key": (f"One more key, from {_SHORT[0]} to {_SHORT[-1]}", growing(_SHORT)),
    "long": (f"One more key, from {_LONG[0]} to {_LONG[-1]}", growing(_LONG)),
    "scale": ("A new `scale`", new_scale),
    "out": ("`out=`", into_out),
    "kernel": ("A compiled kernel", compiled),
    "kernel-key": ("A compiled kernel, with one more key", growing(_SHORT, ahead_of_time=True)),
    "paged": ("A paged step", paged),
    "mod": ("With a mod", with_a_mod),
    "backward": ("Forward and backward", both_passes),
}


def _check(label, step):
    found, expected = (x if isinstance(x, tuple) else (x,) for x in (step.ours(), step.expected()))
    for ours, exact in zip(found, expected, strict=True):
        if not (error := (ours - torch.as_tensor(exact)).abs().max()) <= _TOLERANCE:
            raise SystemExit(f"wrong result for {label}: an error of {error:.3g}")


def _seconds_each(calls):
    started = time.perf_counter()
    for call in calls:
        call()
    return (time.perf_counter() - started) / len(calls)


def measure(label, build, rounds):
    step = build(*inputs(torch.float32, 1, _HEADS, _KV_HEADS, 1, _KEYS, _DIM))
    # The first round compiles and checks. A later call may go another way than the first.
    for number in range(_CALLS_A_ROUND):
        _check(label, step(number))
    samples = []
    for turn in range(1, 1 + rounds):
        steps = [step(turn * _CALLS_A_ROUND + n) for n in range(_CALLS_A_ROUND)]
        ours, theirs, _ = map(list, zip(*steps, strict=True))
        samples.append((_seconds_each(ours), _seconds_each(theirs)))
    seconds = map(statistics.median, zip(*samples, strict=True))
    ratio = statistics.median(ours / theirs for ours, theirs in samples)
    return [label, *(f"{x * 1e6:.1f}" for x in seconds), f"{ratio:.2f}"]


def add_flags(parser):
    add_names(parser, "--only", CALLS)
    add_count(parser, "--rounds", 21)
    add_publish(parser)


def run(flags):
    if flags.publish and flags.only != list(CALLS):
        flags.error("--publish needs a whole run")
    torch.set_num_threads(1)
    attnc.set_num_threads(1)
    rows = (measure(*CALLS[name], flags.rounds) for name in flags.only)
    text = tables.show(["Call", "attnc, us", "torch, us", "Time over torch's"], rows)
    if flags.publish:
        tables.publish({"calls": text})
