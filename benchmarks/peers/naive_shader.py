"""Attention in WGSL, with one invocation for each row."""

import numpy as np

from attnc.runtime.devices.vulkan.adapter import bind, submit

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
