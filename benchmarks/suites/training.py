"""Time the forward and backward passes together beside PyTorch's, and print a table."""

import statistics
import tracemalloc

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnc
from attnc.runtime.devices import processor
from attnc.tools.timing import alternate, speedup
from benchmarks.harness import tables
from benchmarks.harness.flags import add_count, add_names
from benchmarks.harness.machine import add_threads, use_threads
from benchmarks.harness.workloads import TYPES, Shape, inputs

_FORWARDS = 3.5  # seven products, where the forward pass has two
_PAUSE_SECONDS = 0.02

WORKLOADS = {
    "plain": Shape(1, 8, 8, 2048, 2048, 64),
    "causal": Shape(1, 8, 8, 2048, 2048, 64, causal=True),
    "bert": Shape(8, 12, 12, 512, 512, 64),
    "grouped": Shape(1, 8, 2, 2048, 2048, 128, causal=True),
    "cross": Shape(2, 10, 10, 1021, 77, 64),
}


def step(attention, arrays, d_out):
    leaves = [x.detach().requires_grad_() for x in arrays]
    return torch.autograd.grad(attention(*leaves), leaves, d_out)


def check(gradients, arrays, d_out, causal):
    """The last KV head of the last batch entry, against the plain formula in float64."""
    group = arrays[0].shape[1] // arrays[1].shape[1]

    def last(q, k, v):
        return [q[-1, -group:].double(), k[-1, -1].double(), v[-1, -1].double()]

    def plain(q, k, v):
        scores = q @ k.mT / q.shape[-1] ** 0.5
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1) & causal
        return scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v

    exact = step(plain, last(*arrays), d_out[-1, -group:].double())
    for found, expected in zip(last(*gradients), exact, strict=True):
        error = (found - expected).abs().max() / expected.abs().max()
        if not error <= torch.finfo(d_out.dtype).eps + 4e-6:
            raise SystemExit(f"wrong gradient: an error of {error:.3g} of its largest element")


def time_one(shape, dtype, rounds):
    *sizes, causal = shape
    arrays = inputs(dtype, *sizes)
    d_out = torch.randn(arrays[0].shape, generator=torch.Generator().manual_seed(1)).to(dtype)

    def ours():
        return step(lambda *x: attnc.attention(*x, causal=causal), arrays, d_out)

    def peer():
        options = {"is_causal": causal, "enable_gqa": shape.heads != shape.kv_heads}
        return step(lambda *x: sdpa(*x, **options), arrays, d_out)

    check(ours(), arrays, d_out, causal)
    times = alternate({"ours": ours, "peer": peer}, rounds, _PAUSE_SECONDS)
    seconds = [statistics.median(times[name]) for name in ("ours", "peer")]
    rates = [f"{_FORWARDS * shape.flops / x / 1e9:.1f}" for x in seconds]
    return [f"{seconds[0] * 1e3:.3g}", *rates, f"{speedup(times['ours'], times['peer']):.2f}x"]


def scratch():
    """Scratch comes from NumPy, which `tracemalloc` sees. Results come from torch."""
    for length in (2048, 4096, 8192):
        arrays = inputs(torch.float32, 1, 8, 8, length, length, 64)
        step(attnc.attention, [x[:, :, :64] for x in arrays], arrays[0][:, :, :64])
        processor._spare.clear()
        tracemalloc.start()
        step(attnc.attention, arrays, arrays[0])
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        yield length, f"{3 * arrays[0].nbytes / 1e6:.1f}", f"{peak_bytes / 1e6:.1f}"


def add_flags(parser):
    add_names(parser, "--only", WORKLOADS)
    add_names(parser, "--types", TYPES, ["f32"])
    add_count(parser, "--rounds", 9)
    add_threads(parser)
    parser.add_argument("--memory", action="store_true", help="also show scratch by length")


def run(flags):
    print(f"{use_threads(flags.threads)}\n")
    rows = (
        [name, kind, *time_one(WORKLOADS[name], TYPES[kind], flags.rounds)]
        for kind in flags.types
        for name in flags.only
    )
    tables.show(["training", "Type", "Time, ms", "GFLOP/s", "torch, GFLOP/s", "Speed-up"], rows, 2)
    if flags.memory:
        tables.show(["Length", "Q, K and V, MB", "Scratch, MB"], scratch(), 0)
