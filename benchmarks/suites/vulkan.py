"""Time attnc on a Vulkan adapter beside a naive shader with one invocation for each row.

Both are checked against the reference first, and timed with their arrays already on the device.
"""

import statistics

import numpy as np

import attnc
from attnc.runtime.devices.vulkan.adapter import chosen_adapter
from attnc.tools.timing import alternate, speedup
from benchmarks.harness import tables
from benchmarks.harness.flags import add_count
from benchmarks.peers.naive_shader import naive


def add_flags(parser):
    add_count(parser, "--length", 1024)
    add_count(parser, "--heads", 2)
    parser.add_argument("--head-dim", type=int, default=64, choices=range(4, 513, 4), metavar="N")
    parser.add_argument("--schedule", help="such as query_tile=64,key_tile=32")
    add_count(parser, "--rounds", 5)


def run(flags):
    fields = (x.split("=") for x in flags.schedule.split(",")) if flags.schedule else ()
    schedule = attnc.Schedule(**{name: int(value) for name, value in fields})
    shape = (flags.heads, flags.length, flags.head_dim)
    q, k, v = np.random.default_rng(0).standard_normal((3, *shape), "f4")
    adapter, expected = chosen_adapter("vulkan"), attnc.reference(q, k, v)
    kernel = attnc.compile(attnc.describe(q, k, v), target="vulkan", schedule=schedule)
    run_naive, result = naive(adapter, q, k, v)
    np.testing.assert_allclose(result, expected, atol=1e-4, err_msg="the naive shader is wrong")
    np.testing.assert_allclose(kernel(q, k, v), expected, atol=2e-5)
    with kernel._timed(q, k, v) as ours:
        times = alternate({"naive": run_naive, "attnc": ours}, flags.rounds)
    print(f"{adapter.name}, {adapter.driver} ({adapter.kind})")
    print(f"{'x'.join(map(str, shape))}xf32, {attnc.Schedule(**kernel.report['schedule'])}\n")
    rows = []
    for name, samples in times.items():
        seconds, flops = statistics.median(samples), 4 * q.size * flags.length
        ratio = speedup(samples, times["naive"])
        rows.append([name, f"{seconds * 1e3:.3g}", f"{flops / seconds / 1e9:.2f}", f"{ratio:.2f}x"])
    tables.show(["Shader", "Time, ms", "GFLOP/s", "Speed-up"], rows)
