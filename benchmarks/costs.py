"""Everything but steady speed: first calls, memory, scaling, and inputs that slow other kernels.

python benchmarks/costs.py [start flex steps layouts memory scaling hazards] [--publish]

--publish also updates docs/performance.md. The memory figures need Linux.
"""

import compileall
import contextlib
import functools
import io
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import tables
import torch
from workloads import MODS, inputs, softcap

import attnc
from attnc.tools.timing import alternate, speedup

_START = """
import time
started = time.perf_counter()
import attnc, numpy
q = numpy.ones((1, 4, {queries}, 64), "float16")
k = numpy.ones((1, 4, 256, 64), "float16")
attnc.attention(q, k, k, causal={causal}, q_offset=0)
print(time.perf_counter() - started)
"""

_NEW_MOD = """
import time, torch, attnc, workloads
q, k, v = workloads.inputs(torch.float32, 1, 8, 8, 4096, 4096, 64)
mask_mod, score_mod = workloads.MODS[{name!r}]
started = time.perf_counter()
if {ours}:
    attnc.attention(q, k, v, mask_mod=mask_mod, score_mod=score_mod)
else:
    workloads.flex_call(q, k, v, mask_mod, score_mod)()
print(time.perf_counter() - started)
"""

_MEMORY = """
import re, pathlib, numpy, attnc
def status(name):
    text = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(name + r":\\s*(\\d+)", text)[1]) << 10
heads, queries, keys, dim = {shape}
random = numpy.random.default_rng(0)
shapes = [(heads, length, dim) for length in (queries, keys, keys)]
q, k, v = (random.standard_normal(shape, "f4").astype("f2") for shape in shapes)
pathlib.Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
before = status("VmRSS")
result = attnc.attention(q, k, v)
print(status("VmHWM") - before - result.nbytes)
"""


def _in_new_process(code, cache):
    caches = {"ATTNC_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache}
    output = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | caches, cwd=Path(__file__).parent
    )
    return float(output)


def _cold_then_warm(code, runs=2):
    # pip does this for a wheel. An editable install may have no bytecode.
    compileall.compile_dir(Path(attnc.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as cache:
        return [_in_new_process(code, cache) for _ in range(runs)]


def start():
    print("| First call, imports included | Compiling, s | From the disk cache, s |\n|---|--:|--:|")
    for name, queries, causal in (
        ("plain", 256, False),
        ("causal", 256, True),
        ("decode", 1, False),
    ):
        runs = [_cold_then_warm(_START.format(queries=queries, causal=causal)) for _ in range(5)]
        cold, warm = map(statistics.median, zip(*runs, strict=True))
        print(f"| {name} | {cold:.2f} | {warm:.2f} |")


def flex():
    print("| First call of a new mod | attnc, s | FlexAttention, s | Ratio |\n|---|--:|--:|--:|")
    for name in MODS:
        (ours,), (theirs,) = (
            _cold_then_warm(_NEW_MOD.format(name=name, ours=side), 1) for side in (True, False)
        )
        print(f"| {name} | {ours:.2f} | {theirs:.1f} | {theirs / ours:.0f}x |")


def steps():
    q, k, v = inputs(torch.float32, 1, 2, 2, 1, 300, 64)
    caches = [(k[:, :, :keys], v[:, :, :keys]) for keys in range(2, 300)]
    calls = {
        "Like an earlier one": lambda: [attnc.attention(q, *caches[150]) for _ in caches],
        "With one more key": lambda: [attnc.attention(q, *cache) for cache in caches],
        "With a mod": lambda: [attnc.attention(q, *x, score_mod=softcap) for x in caches],
    }
    print("| Call | Time, us |\n|---|--:|")
    for name, times in alternate(calls).items():
        print(f"| {name} | {statistics.median(times) / len(caches) * 1e6:.0f} |")


def layouts():
    print("| Cache as [keys, heads, dim] | Time against [heads, keys, dim] |\n|---|--:|")
    for name, dtype, shape in (
        ("decode in f32", torch.float32, (4, 32, 32, 1, 4096, 128)),
        ("decode-grouped in f16", torch.float16, (1, 32, 8, 1, 16384, 128)),
        ("prefill in f32, not causal", torch.float32, (1, 8, 2, 2048, 2048, 128)),
    ):
        q, *usual = inputs(dtype, *shape)
        by_key = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in usual]
        _ratio(name, *(functools.partial(attnc.attention, q, *x) for x in (usual, by_key)))


def memory():
    print("| Heads, queries, keys, head_dim | Compiling, MB | From the disk cache, MB |")
    print("|---|--:|--:|")
    sdxl = [(20, 4096, 4096, 64), (1, 16384, 16384, 512)]
    for shape in [*sdxl, (4, 1024, 10_000, 64), (4, 1024, 100_000, 64)]:
        cold, warm = _cold_then_warm(_MEMORY.format(shape=shape))
        print(f"| {', '.join(map(str, shape))} | {cold / 1e6:.1f} | {warm / 1e6:.1f} |")


def _ratio(label, base, other):
    times = alternate({"base": base, "other": other})
    print(f"| {label} | {speedup(times['base'], times['other']):.2f}x |")


def scaling():
    print("| Change | Time |\n|---|--:|")
    short, long = (inputs(torch.float32, 1, 4, 4, 1024, keys, 64) for keys in (10_000, 100_000))
    _ratio("Ten times the keys", lambda: attnc.attention(*short), lambda: attnc.attention(*long))


def hazards():
    print("| Input | Time against normal |\n|---|--:|")
    q, k, v = inputs(torch.float32, 1, 4, 4, 2048, 2048, 64)
    later = torch.arange(2048) >= 16

    def biased(bias):
        return lambda: attnc.attention(q, k, v, mask=bias)

    normal = biased(torch.randn(2048))
    _ratio("Most keys biased by -1e30", normal, biased(later * -1e30))
    _ratio("Most scores 88 to 103 below the peak", normal, biased(later * -95.0))
    matrix = torch.randn(1024, 1024)
    calls = {"attention": lambda: attnc.attention(q, k, v), "matmul": lambda: matrix @ matrix}
    times = alternate(calls | {"both": lambda: [call() for call in calls.values()]})
    apart = [a + b for a, b in zip(times["attention"], times["matmul"], strict=True)]
    print(
        f"| In turns with a torch matmul, over their sum | {speedup(apart, times['both']):.2f}x |"
    )


def main():
    parts = {x.__name__: x for x in (start, flex, steps, layouts, memory, scaling, hazards)}
    names = [name for name in sys.argv[1:] if name != "--publish"]
    if not set(names) <= set(parts):
        sys.exit(__doc__)
    for name in names or parts:
        with contextlib.redirect_stdout(io.StringIO()) as table:
            parts[name]()
        print(table.getvalue(), flush=True)
        if "--publish" in sys.argv:
            tables.publish({name: table.getvalue().strip()})


if __name__ == "__main__":
    main()
