"""Time attnc on an NVIDIA card, beside PyTorch's back ends and the card's ceilings.

python -m benchmarks nvidia dense --only unet,vae --types f16 --peers flash,cudnn
"""

import functools
import statistics
import sys
import warnings

import numpy as np
import torch
from torch.nn.attention import SDPBackend

import attnc
from attnc.tools.timing import alternate, speedup
from benchmarks.harness import tables, workloads
from benchmarks.harness.flags import add_count, add_names
from benchmarks.harness.workloads import Shape
from benchmarks.peers.pytorch import flex_call, sdpa_by

TYPES = {"f16": torch.float16, "bf16": torch.bfloat16}
DEVICE = "cuda"
_CHECKED_ROWS = 32
_MATMUL_SIZE = 8192
_READ_BYTES = 1 << 30
_QUEUED_CALLS = 8  # so that waiting for the card is a small part of a sample


SETS = {
    "dense": {
        "unet": Shape(1, 20, 20, 4096, 4096, 64),
        "vae": Shape(1, 1, 1, 16384, 16384, 512),
        **{
            f"{length}x{dim}{'-causal' * causal}": Shape(4, 16, 16, length, length, dim, causal)
            for dim in (64, 128)
            for causal in (False, True)
            for length in (1024, 4096, 16384)
        },
    },
    "decode": {
        "decode": Shape(16, 32, 32, 1, 4096, 128),
        "decode-grouped": Shape(16, 32, 8, 1, 16384, 128),
    },
}


PEERS = {
    "flash": functools.partial(sdpa_by, SDPBackend.FLASH_ATTENTION),
    "cudnn": functools.partial(sdpa_by, SDPBackend.CUDNN_ATTENTION),
    "flex": lambda q, k, v, causal: flex_call(q, k, v, workloads.causal if causal else None),
}


def normal(dtype, *shapes):
    generator = torch.Generator(DEVICE).manual_seed(0)
    return [torch.randn(x, generator=generator, device=DEVICE, dtype=dtype) for x in shapes]


def matmul_ceiling(dtype):
    """A call, and the floating-point operations that it does."""
    a, b = normal(dtype, *[(_MATMUL_SIZE, _MATMUL_SIZE)] * 2)
    return lambda: a @ b, 2 * _MATMUL_SIZE**3


def read_ceiling(dtype):
    """A call, and the bytes that it reads."""
    (data,) = normal(torch.float32, (_READ_BYTES // 4,))
    return data.sum, data.nbytes


def relative_error(result, q, k, v, causal):
    """Of evenly spread rows of the last head, each against its own largest value."""
    rows = np.unique(np.linspace(0, q.shape[2] - 1, _CHECKED_ROWS).astype(int))
    q, k, v, result = (x[-1, -1].double().cpu().numpy() for x in (q, k, v, result))
    mask = np.arange(len(k)) <= rows[:, None] if causal else None
    expected = attnc.reference(q[rows], k, v, mask=mask)
    return (np.abs(result[rows] - expected).max(-1) / np.abs(expected).max(-1)).max()


def finished(call):
    def run():
        for _ in range(_QUEUED_CALLS):
            call()
        torch.cuda.synchronize()

    return run


def peers_for(names, *operands):
    """Those that take these operands. The flash back end, for one, stops at head_dim 256."""
    for name in names:
        with warnings.catch_warnings(action="ignore"):
            try:
                (call := PEERS[name](*operands))()
            except RuntimeError:
                continue
        yield name, call


def measure(shape, dtype, ceiling, flags):
    """Seconds per call in each round, by who was called; and the bytes of K and V."""
    batch, heads, kv_heads, queries, keys, dim, causal = shape
    q, k, v = normal(dtype, (batch, heads, queries, dim), *[(batch, kv_heads, keys, dim)] * 2)
    ours = functools.partial(attnc.attention, q, k, v, causal=causal)
    if not (error := relative_error(ours(), q, k, v, causal)) <= 2 * torch.finfo(dtype).eps:
        raise SystemExit(f"wrong result for {shape} in {dtype}: a relative error of {error:.3g}")
    calls = {"ceiling": ceiling, "ours": ours, **dict(peers_for(flags.peers, q, k, v, causal))}
    times = alternate({name: finished(call) for name, call in calls.items()}, flags.rounds)
    return {name: [x / _QUEUED_CALLS for x in each] for name, each in times.items()}, 2 * k.nbytes


def run_set(name, flags):
    by_bytes, peers = name == "decode", flags.peers
    unit, per_unit = ("GB/s", 1e9) if by_bytes else ("TFLOP/s", 1e12)
    headings = [name, "Type", "Time, ms", unit, "Of ceiling", *(f"Against {x}" for x in peers)]
    rates, ratios = [], {peer: [] for peer in peers}

    def rows(kind):
        ceiling, amount = (read_ceiling if by_bytes else matmul_ceiling)(TYPES[kind])
        for workload, shape in SETS[name].items():
            if workload not in flags.only:
                continue
            times, kv_bytes = measure(shape, TYPES[kind], ceiling, flags)
            work, seconds = kv_bytes if by_bytes else shape.flops, statistics.median(times["ours"])
            rates.append(amount / statistics.median(times["ceiling"]) / per_unit)
            share = speedup(times["ours"], times["ceiling"]) * work / amount
            cells = [f"{seconds * 1e3:.3g}", f"{work / seconds / per_unit:.1f}", f"{share:.0%}"]
            for peer in peers:
                if peer in times:
                    ratios[peer].append(speedup(times["ours"], times[peer]))
                cells.append(f"{ratios[peer][-1]:.2f}x" if peer in times else "refused")
            yield [workload, kind, *cells]

    print()
    tables.show(headings, (row for kind in flags.types for row in rows(kind)), 2)
    if rates:
        print(f"Ceiling: {statistics.median(rates):.1f} {unit}.")
    for peer, found in ratios.items():
        if found:
            mean = statistics.geometric_mean(found)
            print(f"Against {peer}: geometric mean {mean:.2f}x, least {min(found):.2f}x.")


def add_flags(parser):
    add_names(parser, "sets", SETS)
    add_names(parser, "--only", [name for each in SETS.values() for name in each])
    add_names(parser, "--types", TYPES)
    add_names(parser, "--peers", PEERS)
    add_count(parser, "--rounds", 7)
    parser.add_argument("--find-card", action="store_true", help="only name the card")


def run(flags):
    if not (torch.version.cuda and torch.cuda.is_available()):
        lack = "finds no NVIDIA card or driver" if torch.version.cuda else "was built without CUDA"
        sys.exit(f"Nothing can be run on a GPU here: torch {torch.__version__} {lack}.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name in [] if flags.find_card else flags.sets:
        run_set(name, flags)
