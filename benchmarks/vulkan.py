"""Time attnc on a Vulkan adapter beside a naive shader with one invocation for each row.

python benchmarks/vulkan.py [--length 1024] [--heads 2] [--head-dim 64] [--schedule key_tile=32]

Both are checked against the reference first, and timed with their arrays already on the device.
"""

import argparse
import statistics

import numpy as np

import attnc
from attnc.runtime.devices.vulkan.adapter import bind, chosen_adapter, submit
from attnc.tools.timing import alternate, speedup

_THREADS = 64
# An online softmax over vector loads, with no tiles and no shared memory.
_NAIVE = """
@group(0) @binding(0) var<storage> q: array<array<vec4f, WIDTH>>;
@group(0) @binding(1) var<storage> k: array<array<vec4f, WIDTH>>;
@group(0) @binding(2) var<storage> v: array<array<vec4f, WIDTH>>;
@group(0) @binding(3) var<storage, read_write> out: array<array<vec4f, WIDTH>>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
  let row = id.x;
  if row >= arrayLength(&q) { return; }
  let first = row / LENGTH * LENGTH;
  var peak = -1e30;
  var total = 0.0;
  var weighted: array<vec4f, WIDTH>;
  for (var key = first; key < first + LENGTH; key++) {
    var score = 0.0;
    for (var i = 0u; i < WIDTH; i++) { score += dot(q[row][i], k[key][i]); }
    score *= SCALE;
    let decay = exp(min(peak - score, 0.0));
    peak = max(peak, score);
    let weight = exp(score - peak);
    total = total * decay + weight;
    for (var i = 0u; i < WIDTH; i++) { weighted[i] = weighted[i] * decay + weight * v[key][i]; }
  }
  for (var i = 0u; i < WIDTH; i++) { out[row][i] = weighted[i] / total; }
}
"""


def naive(adapter, q, k, v):
    """A function that runs the shader and waits, and the result."""
    heads, length, dim = q.shape
    constants = {"WIDTH": dim // 4, "LENGTH": length, "THREADS": _THREADS, "SCALE": dim**-0.5}
    code = "".join(f"const {name} = {x};\n" for name, x in constants.items()) + _NAIVE
    with adapter.device() as device:
        module = device.create_shader_module(code=code)
        pipeline = device.create_compute_pipeline(layout="auto", compute={"module": module})
        buffers = [
            device.create_buffer_with_data(data=x, usage="STORAGE|COPY_SRC") for x in (q, k, v, q)
        ]
        group = bind(device, pipeline.get_bind_group_layout(0), buffers)

    def run():
        submit(device, pipeline, group, -(-heads * length // _THREADS))
        device.queue.read_buffer(buffers[-1], 0, 4)

    run()
    return run, np.frombuffer(device.queue.read_buffer(buffers[-1]), "f4").reshape(q.shape)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--heads", type=int, default=2)
    parser.add_argument("--head-dim", type=int, default=64, choices=range(4, 513, 4), metavar="N")
    parser.add_argument("--schedule", help="such as query_tile=64,key_tile=32")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    fields = (x.split("=") for x in arguments.schedule.split(",")) if arguments.schedule else ()
    schedule = attnc.Schedule(**{name: int(value) for name, value in fields})
    shape = (arguments.heads, arguments.length, arguments.head_dim)
    q, k, v = np.random.default_rng(0).standard_normal((3, *shape), "f4")
    adapter, expected = chosen_adapter(), attnc.reference(q, k, v)
    kernel = attnc.compile(attnc.describe(q, k, v), target="vulkan", schedule=schedule)
    run_naive, result = naive(adapter, q, k, v)
    np.testing.assert_allclose(result, expected, atol=1e-4, err_msg="the naive shader is wrong")
    np.testing.assert_allclose(kernel(q, k, v), expected, atol=2e-5)
    with kernel._timed(q, k, v) as run:
        times = alternate({"naive": run_naive, "attnc": run}, arguments.rounds)
    print(f"{adapter.name}, {adapter.driver} ({adapter.kind})")
    print(f"{'x'.join(map(str, shape))}xf32, {attnc.Schedule(**kernel.report['schedule'])}\n")
    print("| Shader | Time, ms | GFLOP/s | Speed-up |\n|---|--:|--:|--:|")
    for name, samples in times.items():
        seconds, flops = statistics.median(samples), 4 * q.size * arguments.length
        ratio = speedup(samples, times["naive"])
        print(f"| {name} | {seconds * 1e3:.3g} | {flops / seconds / 1e9:.2f} | {ratio:.2f}x |")


if __name__ == "__main__":
    main()
