"""Time inference of a two-layer `nn.TransformerEncoder`, with and without `attnc.torch.patch`.

The patch leaves short inputs to torch's fused layer. A strict one serves them all, and so shows at
what length attnc becomes the faster. A padded batch has lengths from a quarter to the whole.
"""

import contextlib
import itertools
import statistics
import time
import warnings

import torch

import attnc
from attnc.tools.timing import speedup
from benchmarks.harness import tables
from benchmarks.harness.flags import add_count
from benchmarks.harness.machine import add_threads, use_threads

TYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
WAYS = (contextlib.nullcontext, attnc.torch.patch, lambda: attnc.torch.patch(strict=True))
WIDTHS, LENGTHS, BATCH = (128, 512), (16, 64, 128, 256, 288, 512, 1024), 4


def measure(width, length, is_padded, dtype, rounds):
    layer = torch.nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True, dtype=dtype)
    encoder = torch.nn.TransformerEncoder(layer, 2).eval()
    x = torch.randn(BATCH, length, width, dtype=dtype)
    lengths = torch.linspace(length / 4, length, BATCH)[:, None]
    padding = torch.arange(length) >= lengths if is_padded else None
    times, results = [[] for _ in WAYS], {}
    for _ in range(1 + rounds):  # the first compiles
        for way, seconds in zip(WAYS, times, strict=True):
            with way():
                started = time.perf_counter()
                results[way] = encoder(x, src_key_padding_mask=padding)
                seconds.append(time.perf_counter() - started)
    expected, *others = results.values()
    for found in others:
        torch.testing.assert_close(found, expected, rtol=0, atol=64 * torch.finfo(dtype).eps)
    theirs, *ours = (seconds[1:] for seconds in times)
    cells = [str(width), str(length), "yes" if is_padded else "no"]
    cells.append(f"{statistics.median(theirs) * 1e3:.2f}")
    return cells + [f"{speedup(seconds, theirs):.2f}x" for seconds in ours]


def add_flags(parser):
    parser.add_argument("--type", choices=TYPES, default="f32")
    add_count(parser, "--rounds", 7)
    add_threads(parser)


@torch.inference_mode()
def run(flags):
    print(f"{use_threads(flags.threads)}, {flags.type}\n")
    warnings.filterwarnings("ignore", "The PyTorch API of nested tensors")
    cases = itertools.product(WIDTHS, LENGTHS, (False, True))
    rows = (measure(*case, TYPES[flags.type], flags.rounds) for case in cases)
    tables.show(["Width", "Length", "Padded", "torch, ms", "Speed-up", "If strict"], rows)
