"""Compile the kernels beside this file. It needs Triton (3.9.0 made them) and no card.

Each kernel is unscaled attention in base 2, for one head, with 64 keys to a step.
"""

import json
import lzma
import re
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma


@triton.jit
def step(q, k, v, sums, top, total, first, keys):
    scores = tl.where(first + tl.arange(0, 64) < keys, tl.dot(q, k.T), -float("inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
    sums = tl.dot(weights.to(v.dtype), v, sums * decay[:, None])
    return sums, new_top, total * decay + tl.sum(weights, 1)


@triton.jit
def pointers(q, k, v, out, keys, HEAD: tl.constexpr):
    rows = tl.arange(0, 64)[:, None]
    tile = rows * HEAD + tl.arange(0, HEAD)
    own = tl.program_id(0) * 64 * HEAD + tile
    queries, sums = tl.load(q + own), tl.zeros((64, HEAD), tl.float32)
    top, total = tl.full((64,), -float("inf"), tl.float32), tl.zeros((64,), tl.float32)
    for first in range(0, keys, 64):
        k_tile = tl.load(k + first * HEAD + tile, first + rows < keys, 0.0)
        v_tile = tl.load(v + first * HEAD + tile, first + rows < keys, 0.0)
        sums, top, total = step(queries, k_tile, v_tile, sums, top, total, first, keys)
    tl.store(out + own, (sums / total[:, None]).to(out.dtype.element_ty))


@triton.jit
def maps(q, k, v, out, keys, HEAD: tl.constexpr):
    """K and V have five axes, and the keys are those at [1, 0, 2]."""
    row = tl.program_id(0) * 64
    queries, sums = q.load([row, 0]), tl.zeros((64, HEAD), tl.float32)
    top, total = tl.full((64,), -float("inf"), tl.float32), tl.zeros((64,), tl.float32)
    for first in range(0, keys, 64):
        k_tile = k.load([1, 0, 2, first, 0]).reshape(64, HEAD)
        v_tile = v.load([1, 0, 2, first, 0]).reshape(64, HEAD)
        sums, top, total = step(queries, k_tile, v_tile, sums, top, total, first, keys)
    own = (row + tl.arange(0, 64)[:, None]) * HEAD + tl.arange(0, HEAD)
    tl.store(out + own, (sums / total[:, None]).to(out.dtype.element_ty))


@gluon.jit
def make_ring(layout: gl.constexpr, FILLERS: gl.constexpr, HEAD: gl.constexpr):
    k_tiles = gl.allocate_shared_memory(gl.float16, [2, 64, HEAD], layout)
    v_tiles = gl.allocate_shared_memory(gl.float16, [2, 64, HEAD], layout)
    full, empty = mbarrier.allocate_mbarrier(2), mbarrier.allocate_mbarrier(2)
    for stage in gl.static_range(2):
        mbarrier.init(full.index(stage), FILLERS)
        mbarrier.init(empty.index(stage), 2)
    return k_tiles, v_tiles, full, empty


@gluon.jit
def produce(k, v, ring, keys):
    k_tiles, v_tiles, full, empty = ring
    for i in range(gl.cdiv(keys, 64)):
        mbarrier.wait(empty.index(i % 2), (i // 2 + 1) & 1)
        mbarrier.expect(full.index(i % 2), 2 * k.block_type.nbytes)
        tma.async_load(k, [64 * i, 0], full.index(i % 2), k_tiles.index(i % 2))
        tma.async_load(v, [64 * i, 0], full.index(i % 2), v_tiles.index(i % 2))


@gluon.jit
def consume(q, out, ring, keys, HALF: gl.constexpr, HEAD: gl.constexpr, FENCES: gl.constexpr):
    k_tiles, v_tiles, full, empty = ring
    narrow: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    wide: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HEAD, 16])
    by_row: gl.constexpr = gl.SliceLayout(1, narrow)
    rows = gl.program_id(0) * 128 + 64 * HALF + gl.arange(0, 64, gl.SliceLayout(1, wide))
    own = rows[:, None] * HEAD + gl.arange(0, HEAD, gl.SliceLayout(0, wide))[None, :]
    queries = gl.allocate_shared_memory(gl.float16, [64, HEAD], k_tiles.layout, gl.load(q + own))
    hopper.fence_async_shared()
    sums = gl.zeros((64, HEAD), gl.float32, wide)
    top = gl.full((64,), -float("inf"), gl.float32, by_row)
    total = gl.zeros((64,), gl.float32, by_row)
    for i in range(gl.cdiv(keys, 64)):
        mbarrier.wait(full.index(i % 2), (i // 2) & 1)
        if FENCES:
            hopper.fence_async_shared()
        scores, k_tile = gl.zeros((64, 64), gl.float32, narrow), k_tiles.index(i % 2)
        scores = hopper.warpgroup_mma(queries, k_tile.permute((1, 0)), scores, use_acc=False)
        seen = 64 * i + gl.arange(0, 64, gl.SliceLayout(0, narrow)) < keys
        scores = gl.where(seen[None, :], scores, -float("inf"))
        new_top = gl.maximum(top, gl.max(scores, 1))
        weights, decay = gl.exp2(scores - new_top[:, None]), gl.exp2(top - new_top)
        top, total = new_top, total * decay + gl.sum(weights, 1)
        weights = gl.convert_layout(weights.to(gl.float16), gl.DotOperandLayout(0, wide, 2))
        sums *= gl.convert_layout(decay, gl.SliceLayout(1, wide))[:, None]
        sums = hopper.warpgroup_mma(weights, v_tiles.index(i % 2), sums)
        mbarrier.arrive(empty.index(i % 2))
    total = gl.convert_layout(total, gl.SliceLayout(1, wide))
    gl.store(out + own, (sums / total[:, None]).to(gl.float16))


@gluon.jit
def specialised(q, k, v, out, keys, HEAD: gl.constexpr):
    """One warp fills a ring of two stages for two warpgroups."""
    ring = make_ring(k.layout, 1, HEAD)
    gl.warp_specialize(
        [
            (consume, (q, out, ring, keys, gl.constexpr(0), HEAD, gl.constexpr(False))),
            (consume, (q, out, ring, keys, gl.constexpr(1), HEAD, gl.constexpr(False))),
            (produce, (k, v, ring, keys)),
        ],
        [4, 1],
        [232, 40],
    )


@gluon.jit
def copy(k, v, ring, keys, HEAD: gl.constexpr):
    k_tiles, v_tiles, full, empty = ring
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0])
    for i in range(gl.cdiv(keys, 64)):
        rows = 64 * i + gl.arange(0, 64, gl.SliceLayout(1, layout))[:, None]
        tile = rows * HEAD + gl.arange(0, HEAD, gl.SliceLayout(0, layout))[None, :]
        mbarrier.wait(empty.index(i % 2), (i // 2 + 1) & 1)
        async_copy.async_load(k_tiles.index(i % 2), k + tile, rows < keys)
        async_copy.async_load(v_tiles.index(i % 2), v + tile, rows < keys)
        async_copy.mbarrier_arrive(full.index(i % 2), increment_count=False)


@gluon.jit
def copied(q, k, v, out, keys, HEAD: gl.constexpr):
    """The same ring, filled by a warpgroup with cp.async."""
    layout: gl.constexpr = gl.NVMMASharedLayout(2 * HEAD, 16)
    ring = make_ring(layout, 128, HEAD)
    gl.warp_specialize(
        [
            (consume, (q, out, ring, keys, gl.constexpr(0), HEAD, gl.constexpr(True))),
            (consume, (q, out, ring, keys, gl.constexpr(1), HEAD, gl.constexpr(True))),
            (copy, (k, v, ring, keys, HEAD)),
        ],
        [4, 4],
        [232, 40],
    )


def save(name, function, operands, head, kind="fp16", card=90):
    types = [*operands, f"*{kind}", "i32", "constexpr"]
    aligned = {(n,): [["tt.divisibility", 16]] for n, x in enumerate(types) if x[0] == "*"}
    source = (gluon.GluonASTSource if function.is_gluon() else ASTSource)(
        function, dict(zip(function.arg_names, types, strict=True)), {"HEAD": head}, aligned
    )
    kernel = triton.compile(source, GPUTarget("cuda", card, 32), {"num_warps": 4, "num_stages": 2})
    text = re.sub(r"//.*|\.loc\s.*|\$L__(tmp|func_\w+?)\d+:", "", kernel.asm["ptx"])
    lines = text.partition("\t.file")[0].splitlines()
    text = "".join(" ".join(line.split()) + "\n" for line in lines if line.strip())
    Path(__file__).with_name(f"{name}.ptx.xz").write_bytes(lzma.compress(text.encode()))
    maps = [
        {"box": x["block_size"][::-1], "swizzle": x["swizzle"]}
        for x in kernel.metadata.tensordesc_meta or ()
    ]
    return {"head": head, "type": kind, "shared_bytes": kernel.metadata.shared, "maps": maps}


def kernels():
    for head, kind in [(16, "fp16"), (32, "bf16"), (128, "fp16")]:
        yield f"pointers_{head}", pointers, [f"*{kind}"] * 3, head, kind
        q, kv = (f"tensordesc<{kind}[{outer}64, {head}]>" for outer in ("", "1, 1, 1, "))
        yield f"maps_{head}", maps, [q, kv, kv], head, kind
    kv = f"tensordesc<fp16[64, 128],{gl.NVMMASharedLayout(128, 16)!r}>"
    yield "specialised", specialised, ["*fp16", kv, kv], 128
    yield "copied", copied, ["*fp16"] * 3, 32
    yield "ampere", pointers, ["*fp16"] * 3, 32, "fp16", 80


if __name__ == "__main__":
    lines = [f'  "{each[0]}": {json.dumps(save(*each))}' for each in kernels()]
    Path(__file__).with_name("launches.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
