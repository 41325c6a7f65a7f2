"""Time attnc on an NVIDIA card, beside PyTorch's back ends and the card's ceilings.

python benchmarks/nvidia.py [dense decode] [--only unet,vae] [--types f16] [--peers flash,cudnn]
"""

import argparse
import functools
import statistics
import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnc
from attnc.tools.timing import alternate, speedup

TYPES = {"f16": torch.float16, "bf16": torch.bfloat16}
DEVICE = "cuda"
_CHECKED_ROWS = 32
_MATMUL_SIZE = 8192
_READ_BYTES = 1 << 30
_QUEUED_CALLS = 8  # so that waiting for the card is a small part of a sample


class Shape(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    dim: int
    causal: bool = False

    @property
    def flops(self):
        visible = (
            self.queries * (self.queries + 1) // 2 if self.causal else self.queries * self.keys
        )
        return 4 * self.dim * visible * self.batch * self.heads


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


def _sdpa_by(back_end, q, k, v, causal):
    def call():
        with sdpa_kernel(back_end):
            return sdpa(q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])

    return call


def _flex(q, k, v, causal):
    """The block mask is made once, outside the timed call."""
    torch.compiler.reset()
    blocks, lengths = None, (q.shape[2], k.shape[2])
    if causal:
        blocks = create_block_mask(lambda b, h, p, key: p >= key, None, None, *lengths, DEVICE)
    compiled = torch.compile(flex_attention, dynamic=False)
    return lambda: compiled(q, k, v, block_mask=blocks, enable_gqa=q.shape[1] != k.shape[1])


PEERS = {
    "flash": functools.partial(_sdpa_by, SDPBackend.FLASH_ATTENTION),
    "cudnn": functools.partial(_sdpa_by, SDPBackend.CUDNN_ATTENTION),
    "flex": _flex,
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


def peers_for(names, *arguments):
    """Those that take these operands. The flash back end, for one, stops at head_dim 256."""
    for name in names:
        with warnings.catch_warnings(action="ignore"):
            try:
                (call := PEERS[name](*arguments))()
            except RuntimeError:
                continue
        yield name, call


def measure(shape, dtype, ceiling, arguments):
    """Seconds per call in each round, by who was called; and the bytes of K and V."""
    batch, heads, kv_heads, queries, keys, dim, causal = shape
    q, k, v = normal(dtype, (batch, heads, queries, dim), *[(batch, kv_heads, keys, dim)] * 2)
    ours = functools.partial(attnc.attention, q, k, v, causal=causal)
    if not (error := relative_error(ours(), q, k, v, causal)) <= 2 * torch.finfo(dtype).eps:
        raise SystemExit(f"wrong result for {shape} in {dtype}: a relative error of {error:.3g}")
    calls = {"ceiling": ceiling, "ours": ours, **dict(peers_for(arguments.peers, q, k, v, causal))}
    times = alternate({name: finished(call) for name, call in calls.items()}, arguments.rounds)
    return {name: [x / _QUEUED_CALLS for x in each] for name, each in times.items()}, 2 * k.nbytes


def run_set(name, arguments):
    by_bytes, peers = name == "decode", arguments.peers
    unit, per_unit = ("GB/s", 1e9) if by_bytes else ("TFLOP/s", 1e12)
    headings = [name, "Type", "Time, ms", unit, "Of ceiling", *(f"Against {x}" for x in peers)]
    print(f"\n| {' | '.join(headings)} |\n|---|---|{'--:|' * (len(headings) - 2)}")
    rates, ratios = [], {peer: [] for peer in peers}
    for kind in arguments.types:
        ceiling, amount = (read_ceiling if by_bytes else matmul_ceiling)(TYPES[kind])
        for workload, shape in SETS[name].items():
            if arguments.only and workload not in arguments.only:
                continue
            times, kv_bytes = measure(shape, TYPES[kind], ceiling, arguments)
            work, seconds = kv_bytes if by_bytes else shape.flops, statistics.median(times["ours"])
            rates.append(amount / statistics.median(times["ceiling"]) / per_unit)
            share = speedup(times["ours"], times["ceiling"]) * work / amount
            cells = [f"{seconds * 1e3:.3g}", f"{work / seconds / per_unit:.1f}", f"{share:.0%}"]
            for peer in peers:
                if peer in times:
                    ratios[peer].append(speedup(times["ours"], times[peer]))
                cells.append(f"{ratios[peer][-1]:.2f}x" if peer in times else "refused")
            print("|", " | ".join([workload, kind, *cells]), "|", flush=True)
    if rates:
        print(f"\nCeiling: {statistics.median(rates):.1f} {unit}.")
    for peer, found in ratios.items():
        if found:
            mean = statistics.geometric_mean(found)
            print(f"Against {peer}: geometric mean {mean:.2f}x, least {min(found):.2f}x.")


def main():
    listed = functools.partial(str.split, sep=",")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(SETS), metavar="SET")
    parser.add_argument("--only", type=listed, default=[], help="workloads, with commas between")
    parser.add_argument("--types", type=listed, default=list(TYPES))
    parser.add_argument("--peers", type=listed, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--find-card", action="store_true", help="only name the card")
    arguments = parser.parse_args()
    workloads = [name for each in SETS.values() for name in each]
    for option, known in {"sets": SETS, "only": workloads, "types": TYPES, "peers": PEERS}.items():
        if unknown := set(getattr(arguments, option)) - set(known):
            parser.error(f"unknown: {', '.join(unknown)}; choose from {', '.join(known)}")
    if not (torch.version.cuda and torch.cuda.is_available()):
        lack = "finds no NVIDIA card or driver" if torch.version.cuda else "was built without CUDA"
        parser.exit(2, f"Nothing can be run on a GPU here: torch {torch.__version__} {lack}.\n")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name in [] if arguments.find_card else arguments.sets:
        run_set(name, arguments)


if __name__ == "__main__":
    main()
