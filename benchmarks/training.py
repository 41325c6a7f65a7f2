"""Time the forward and backward passes together beside PyTorch's, and print a table.

python benchmarks/training.py [--only plain,causal] [--types f32] [--memory]
"""

import argparse
import statistics
import tracemalloc

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from workloads import TYPES, inputs

import attnc
from attnc.backends.targets.cpu import host
from attnc.runtime import launch
from attnc.runtime.cores import usable_cores
from attnc.tools.timing import alternate, speedup

_FORWARDS = 3.5  # seven products, where the forward pass has two
_PAUSE_SECONDS = 0.02

# Batch, heads, KV heads, queries, keys and head_dim; and whether it is causal.
WORKLOADS = {
    "plain": ((1, 8, 8, 2048, 2048, 64), False),
    "causal": ((1, 8, 8, 2048, 2048, 64), True),
    "bert": ((8, 12, 12, 512, 512, 64), False),
    "grouped": ((1, 8, 2, 2048, 2048, 128), True),
    "cross": ((2, 10, 10, 1021, 77, 64), False),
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


def time_one(shape, causal, dtype, rounds):
    batch, heads, kv_heads, queries, keys, dim = shape
    arrays = inputs(dtype, *shape)
    d_out = torch.randn(arrays[0].shape, generator=torch.Generator().manual_seed(1)).to(dtype)

    def ours():
        return step(lambda *x: attnc.attention(*x, causal=causal), arrays, d_out)

    def peer():
        options = {"is_causal": causal, "enable_gqa": heads != kv_heads}
        return step(lambda *x: sdpa(*x, **options), arrays, d_out)

    check(ours(), arrays, d_out, causal)
    times = alternate({"ours": ours, "peer": peer}, rounds, _PAUSE_SECONDS)
    visible = queries * (queries + 1) // 2 if causal else queries * keys
    work = _FORWARDS * 4 * dim * visible * batch * heads
    seconds = [statistics.median(times[name]) for name in ("ours", "peer")]
    rates = [f"{work / x / 1e9:.1f}" for x in seconds]
    return [f"{seconds[0] * 1e3:.3g}", *rates, f"{speedup(times['ours'], times['peer']):.2f}x"]


def show_memory():
    """Scratch comes from NumPy, which `tracemalloc` sees. Results come from torch."""
    print("\n| Length | Q, K and V, MB | Scratch, MB |\n|--:|--:|--:|")
    for length in (2048, 4096, 8192):
        arrays = inputs(torch.float32, 1, 8, 8, length, length, 64)
        step(attnc.attention, [x[:, :, :64] for x in arrays], arrays[0][:, :, :64])
        launch._spare.clear()
        tracemalloc.start()
        step(attnc.attention, arrays, arrays[0])
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"| {length} | {3 * arrays[0].nbytes / 1e6:.1f} | {peak_bytes / 1e6:.1f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=",".join(WORKLOADS), help="with commas between")
    parser.add_argument("--types", default="f32", help=f"of {', '.join(TYPES)}")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--memory", action="store_true", help="also show scratch by length")
    arguments = parser.parse_args()
    names, kinds = arguments.only.split(","), arguments.types.split(",")
    if unknown := set(names) - set(WORKLOADS) | set(kinds) - set(TYPES):
        parser.error(f"unknown: {', '.join(unknown)}; there are {[*WORKLOADS, *TYPES]}")
    torch.set_num_threads(arguments.threads)
    attnc.set_num_threads(arguments.threads)
    print(f"{host().model}, {arguments.threads} threads, torch {torch.__version__}")
    print("\n| training | Type | Time, ms | GFLOP/s | torch, GFLOP/s | Speed-up |")
    print("|---|---|--:|--:|--:|--:|")
    for kind in kinds:
        for name in names:
            cells = time_one(*WORKLOADS[name], TYPES[kind], arguments.rounds)
            print("|", " | ".join([name, kind, *cells]), "|", flush=True)
    if arguments.memory:
        show_memory()


if __name__ == "__main__":
    main()
