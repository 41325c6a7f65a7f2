"""Calls that have almost nothing to compute, on whichever device their tensors lie."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnc
from benchmarks.harness.workloads import inputs

_HEADS, _KV_HEADS, _KEYS, _DIM = 9, 3, 8, 64
_PAGE_KEYS = 16
_SHORT = range(2, 15)  # 8 keys on average; a single key would get another kernel
_CALLS_A_ROUND = 20 * len(_SHORT)
_LONG = range(_KEYS, _KEYS + _CALLS_A_ROUND)


class Step(NamedTuple):
    """One call, with its arguments made beforehand."""

    ours: Callable
    torch: Callable
    expected: Callable


# Each of these takes Q, K, V and a target, and gives a function from a call's number to its step.


def _step(ours, q, k, v, **options):
    return Step(
        ours, lambda: sdpa(q, k, v, enable_gqa=True), lambda: attnc.reference(q, k, v, **options)
    )


def repeat(q, k, v, target):
    return lambda number: _step(lambda: attnc.attention(q, k, v, target=target), q, k, v)


def as_sdpa(q, k, v, target):
    ours = attnc.torch.scaled_dot_product_attention
    return lambda number: _step(lambda: ours(q, k, v, enable_gqa=True), q, k, v)


def growing(lengths, ahead_of_time=False):
    """Sequences that grow by a key at each call.

    Lengths near 8 must soon recur. So each sequence has a cache of another capacity, and no call
    has the shapes and strides of any earlier one.
    """

    def build(q, k, v, target):
        kernel = ahead_of_time and attnc.compile(attnc.describe(q, k, v, target=target))
        capacities = range(lengths.stop, 1 << 13)
        _, *memory = inputs(q.dtype, 1, _HEADS, _KV_HEADS, 1, capacities.stop, _DIM)
        memory = [x.to(q.device) for x in memory]

        def step(number):
            sequence, place = divmod(number, len(lengths))
            head_stride = capacities[sequence % len(capacities)] * _DIM
            strides = (_KV_HEADS * head_stride, head_stride, _DIM, 1)
            k, v = (x.as_strided((1, _KV_HEADS, lengths[place], _DIM), strides) for x in memory)
            if kernel:
                return _step(lambda: kernel(q, k, v), q, k, v)
            return _step(lambda: attnc.attention(q, k, v, target=target), q, k, v)

        return step

    return build


def _changing(number):
    """From 0.1 to 0.2, and never the same twice, even in f32."""
    return 0.1 + number * 0.0618034 % 0.1


def new_scale(q, k, v, target):
    def step(number):
        scale = _changing(number)
        return Step(
            lambda: attnc.attention(q, k, v, scale=scale, target=target),
            lambda: sdpa(q, k, v, scale=scale, enable_gqa=True),
            lambda: attnc.reference(q, k, v, scale=scale),
        )

    return step


def into_out(q, k, v, target):
    out = torch.empty_like(q)
    return lambda number: _step(lambda: attnc.attention(q, k, v, out=out, target=target), q, k, v)


def compiled(q, k, v, target):
    kernel = attnc.compile(attnc.describe(q, k, v, target=target))
    return lambda number: _step(lambda: kernel(q, k, v), q, k, v)


def paged(q, k, v, target):
    """torch reads the same keys in place, since a sequence fits in one page."""
    _, *pages = inputs(q.dtype, 4, _HEADS, _KV_HEADS, 1, _PAGE_KEYS, _DIM)
    k_pages, v_pages = pages = [x.to(q.device) for x in pages]

    def step(number):
        sequence, place = divmod(number, len(_SHORT))
        page, keys = sequence % len(k_pages), _SHORT[place]
        table, lengths = (
            torch.tensor(x, dtype=torch.int32, device=q.device) for x in ([[page]], [keys])
        )
        k, v = (x[page : page + 1, :, :keys] for x in pages)
        return _step(
            lambda: attnc.paged_attention(q, k_pages, v_pages, table, lengths, target=target),
            q,
            k,
            v,
        )

    return step


def with_a_mod(q, k, v, target):
    """torch's call has no bias."""

    def step(number):
        slope = _changing(number)

        def mod(score, b, h, p, key):
            return score + slope * (key - p)

        return _step(
            lambda: attnc.attention(q, k, v, score_mod=mod, target=target), q, k, v, score_mod=mod
        )

    return step


def both_passes(q, k, v, target):
    def passes(attention, dtype=q.dtype, **options):
        *leaves, d_out = (x.to(dtype, copy=True) for x in (q, k, v, q.flip(-1)))
        leaves = [x.requires_grad_() for x in leaves]
        return lambda: torch.autograd.grad(attention(*leaves, **options), leaves, d_out)

    exact = passes(sdpa, torch.float64, enable_gqa=True)  # `reference` has no gradients
    step = Step(passes(attnc.attention, target=target), passes(sdpa, enable_gqa=True), exact)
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


def tiny_inputs(dtype):
    return inputs(dtype, 1, _HEADS, _KV_HEADS, 1, _KEYS, _DIM)


def round_of(step, turn):
    return [step(turn * _CALLS_A_ROUND + n) for n in range(_CALLS_A_ROUND)]


def compared(found, expected):
    """Each of a step's results beside its exact value, on the host."""
    found, expected = (x if isinstance(x, tuple) else (x,) for x in (found, expected))
    return [(a.cpu(), torch.as_tensor(b).cpu()) for a, b in zip(found, expected, strict=True)]


def seconds_each(calls):
    started = time.perf_counter()
    for call in calls:
        call()
    return (time.perf_counter() - started) / len(calls)
