"""Time quantised caches, listed blocks and `append`, each against attnc's own plain call.

Every result is first checked against the reference. Peers have no scale for each block, so they
get the nearest that they take: ONNX Runtime one scale for a tensor, and vLLM fp8.
"""

import functools
import statistics

import numpy as np
import torch

import attnc
from attnc.tools.timing import alternate, speedup
from benchmarks import peers
from benchmarks.harness import ceilings, tables
from benchmarks.harness.flags import add_count
from benchmarks.harness.machine import add_threads, use_threads
from benchmarks.peers.problem import Problem

TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_PAUSE_SECONDS = 0.05


def _inputs(heads, kv_heads, queries, keys, dim, dtype):
    shapes = (1, heads, queries, dim), (1, kv_heads, keys, dim), (1, kv_heads, keys, dim)
    return [torch.randn(shape).to(dtype) for shape in shapes]


def _checked(q, k, v, **options):
    """The call, once its first queries are right."""
    call, rows = functools.partial(attnc.attention, q, k, v, **options), slice(0, 4)
    expected = attnc.reference(q[:, :, rows], k, v, **options)
    allowed = 2 * torch.finfo(q.dtype).eps * np.abs(expected).max() + 1.6e-5
    if not (error := np.abs(call()[:, :, rows].double().numpy() - expected).max()) <= allowed:
        raise SystemExit(f"wrong result: an error of {error:.3g}, where {allowed:.3g} is allowed")
    return call


def _size_bytes(cache):
    parts = [cache] if isinstance(cache, torch.Tensor) else [cache.values, cache.scale, cache.zero]
    return sum(x.nbytes for x in parts if x is not None)


def _ms(samples):
    return f"{statistics.median(samples) * 1e3:.3g}"


def _of_peers(q, k, v, threads):
    """Those that are right, as far as their coarser scales allow."""
    problem, expected = Problem.of(q, k, v), attnc.reference(q, k, v)[-1, -1]
    for name, peer in peers.load(["ONNX Runtime", "vLLM"])[0].items():
        for label, bits, build in peer.quantised_ops(problem, threads):
            try:
                built = build()
                error = np.linalg.norm(built.last_head(built.call()) - expected)
            except Exception as failure:  # each library has error types of its own
                print(f"{name}, {label} failed: {str(failure).strip().splitlines()[0][:120]}\n")
                continue
            if error < (0.1 if bits == 8 else 0.6) * np.linalg.norm(expected):
                yield f"{name}, {label}", built.call
            else:
                print(f"{name}, {label} is wrong\n")


def decoding(flags):
    q, k, v = _inputs(32, 8, 1, 16384, 128, torch.float16)
    caches = {
        "f16": (k, v),
        "f16, keys x heads x dim": [x.transpose(1, 2).contiguous().transpose(1, 2) for x in (k, v)],
        **{f"int{bits}": [attnc.quantize(x, bits) for x in (k, v)] for bits in (8, 4)},
    }
    calls = {name: _checked(q, *cache) for name, cache in caches.items()}
    read, read_bytes = ceilings.read_rate(flags.threads)
    calls |= dict(_of_peers(q, k, v, flags.threads))
    times = alternate(calls | {"read": read}, flags.rounds, _PAUSE_SECONDS)
    rows = []
    for name in calls:
        size_bytes = sum(map(_size_bytes, caches.get(name, ())))
        share = speedup(times[name], times["read"]) * size_bytes / read_bytes
        ratio = f"{speedup(times[name], times['f16']):.2f}x"
        rows.append([name, _ms(times[name]), ratio, f"{share:.0%}" if size_bytes else ""])
    tables.show(["Decoding from", "ms", "Over f16", "Of read rate"], rows)


def prefill(flags):
    def row(name):
        q, k, v = _inputs(32, 8, 2048, 2048, 128, TYPES[name])
        caches = {bits: [attnc.quantize(x, bits) for x in (k, v)] for bits in (8, 4)}
        calls = {
            x: _checked(q, *y, causal=True, q_offset=0) for x, y in ({0: (k, v)} | caches).items()
        }
        times = alternate(calls, flags.rounds)
        return [name, _ms(times[0]), *(f"{speedup(times[x], times[0]):.2f}x" for x in caches)]

    tables.show(["Prefill", "ms", "From int8", "From int4"], map(row, ("f16", "bf16")))


def listed(flags):
    def row(name, dtype, shape, count):
        (q, k, v), (_, kv_heads, queries, keys, _) = _inputs(*shape, TYPES[dtype]), shape
        lists = torch.rand(1, kv_heads, queries, keys // 64).topk(count).indices
        calls = {"dense": _checked(q, k, v)}
        calls["listed"] = _checked(q, k, v, key_blocks=lists, block_size=(1, 64))
        times = alternate(calls, flags.rounds)
        ratio = speedup(times["listed"], times["dense"])
        return [name, dtype, _ms(times["dense"]), _ms(times["listed"]), f"{ratio:.1f}x"]

    works = [
        ("16 of 1,024, decoding", (32, 8, 1, 65536, 128), 16),
        ("4 of 64 for each query", (16, 1, 4096, 4096, 64), 4),
    ]
    rows = (row(name, dtype, *sizes) for name, *sizes in works for dtype in TYPES)
    tables.show(["Blocks of 64 keys", "Type", "Dense, ms", "ms", "Speed-up"], rows, 2)


def appending(flags):
    def row(bits):
        new, calls = torch.randn(1, 8, 1, 128).half(), {}
        for length in (16, 65536):
            caches = [torch.zeros(1, 8, length + 1, 128).half() for _ in "kv"]
            caches = [attnc.quantize(x, bits) if bits else x for x in caches]
            calls[length] = functools.partial(attnc.append, *caches, new, new, length)
        times = alternate(calls, flags.rounds).values()
        return [
            f"int{bits}" if bits else "f16",
            *(f"{statistics.median(x) * 1e6:.1f}" for x in times),
        ]

    tables.show(["One token into", "After 16 keys, us", "After 65,536"], map(row, (None, 8, 4)))


GROUPS = {"decoding": decoding, "prefill": prefill, "listed": listed, "append": appending}


def add_flags(parser):
    parser.add_argument("--only", choices=GROUPS, action="append")
    add_count(parser, "--rounds", 9)
    add_threads(parser)


def run(flags):
    print(f"{use_threads(flags.threads)}\n")
    torch.manual_seed(0)
    for name in flags.only or GROUPS:
        GROUPS[name](flags)
