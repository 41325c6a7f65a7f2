"""The tests' PTX interpreter, on kernels that attnc did not write.

Most are Triton's, from `data/triton/make.py`, so a misreading of the ISA that attnc's generator
shared with the interpreter would fail here. The others try what Triton does not emit.
"""

import json
import lzma
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.ptx import Fault, Module, tensor_maps

TRITON = Path(__file__).parents[1] / "data" / "triton"
LAUNCHES = json.loads((TRITON / "launches.json").read_text())
QUERIES, KEYS = 128, 300  # five steps, so that a ring of two stages changes phase twice
either_order = pytest.mark.parametrize("producers_first", [True, False])


def launch(text, arguments, arrays, workgroups=1, shared_bytes=16_384, producers_first=True):
    module, packed = Module(text, producers_first), b""
    ((symbol, entry),) = module.entries.items()
    for (offset, size), argument in zip(entry.parameters.values(), arguments, strict=True):
        value = argument.ctypes.data if isinstance(argument, np.ndarray) else argument
        value = value if isinstance(value, bytes) else value.to_bytes(size, "little")
        packed = packed.ljust(offset, b"\0") + value
    regions = [(x.ctypes.data, x.nbytes) for x in arrays]
    module.launch(symbol, packed, workgroups, shared_bytes, regions)


def map_of(array, box, swizzle):
    """Only the size of the type matters to a load."""
    layout = array.ndim, array.ctypes.data, array.shape[::-1], array.strides[-2::-1]
    return tensor_maps.encode(tensor_maps.UINT16, *layout, box, [1] * array.ndim, 0, swizzle, 0, 0)


def text_of(name):
    """Triton asks for 16 bytes' alignment, and counts on the 1024 that a card gives it."""
    text = lzma.decompress((TRITON / f"{name}.ptx.xz").read_bytes()).decode()
    return text.replace(".shared .align 16", ".shared .align 1024")


def check_attention(name, text, producers_first=True):
    head, kind, shared_bytes, maps = LAUNCHES[name].values()
    dtype, rng = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16}[kind], np.random.default_rng(0)
    outer, chosen = ((2, 2, 3), (1, 0, 2)) if name.startswith("maps") else ((), ())
    q = (rng.normal(size=(QUERIES, head)) * 2 / head**0.5).astype(dtype)
    k, v = rng.normal(size=(2, *outer, KEYS, head)).astype(dtype)
    out, arguments = np.zeros_like(q), []
    for array, form in zip((q, k, v), [None] * (3 - len(maps)) + maps, strict=True):
        strides = (x // array.itemsize for x in array.strides)
        arguments += [map_of(array, **form), *array.shape, *strides] if form else [array]
    workgroups = 1 if "setmaxnreg" in text else QUERIES // 64
    arguments += [out, KEYS, 0, 0]  # Triton adds two scratch buffers
    launch(text, arguments, (q, k, v, out), workgroups, shared_bytes, producers_first)
    q, k, v, out = (x.astype(float) for x in (q, k[chosen], v[chosen], out))
    weights = np.exp2(q @ k.T)
    wanted = weights @ v / weights.sum(1, keepdims=True)
    np.testing.assert_allclose(out, wanted, atol=2 * float(ml_dtypes.finfo(dtype).eps))


def changed(text, pattern, replacement):
    text, count = re.subn(pattern, replacement, text)
    assert count
    return text


@pytest.mark.parametrize("name", LAUNCHES)
def test_tritons_kernels_match_numpy(name):
    check_attention(name, text_of(name))


@pytest.mark.parametrize("name", ["specialised", "copied"])
def test_they_match_with_the_producer_behind(name):
    check_attention(name, text_of(name), producers_first=False)


def test_two_products_of_depth_8_make_one_of_16():
    """Triton no longer uses sm_75's mma. The ISA's fragments for it are halves of sm_80's."""
    whole = (
        r"mma.sync.aligned.m16n8k16(\S+) (\{.*?\}), \{(.*?,.*?),(.*?)\}, \{(.*?),(.*?)\}, (.*?);"
    )
    half = r"mma.sync.aligned.m16n8k8\1 \2, "
    halves = half + r"{\3}, {\5}, \7;" + half + r"{\4}, {\6}, \2;"
    check_attention("ampere", changed(text_of("ampere"), whole, halves))


WGMMA_FENCE, PROXY_FENCE = r"wgmma\.fence.*;", r"fence\.proxy\.async.*;"
WGMMA_WAIT, TRY = r"wgmma\.wait_group.*;", r"mbarrier\.try_wait\S+ complete, (\S+), (\S+);"
RELEASE, NO_TRY = r"@%p\d+ mbarrier\.arrive\.shared.*;", "mov.pred complete, 1;"
PRODUCERS = r"(?=(?:\n(?!wgmma|mbarrier).*)*\nbar\.warp)"  # tells its try from the consumers'
MISTAKES = {
    "no wgmma.fence": ("maps_32", WGMMA_FENCE, "", "no wgmma.fence"),
    "no second wgmma.fence": (
        "maps_32",
        WGMMA_FENCE + r"(?=(\n(?!wgmma).*)*\nwgmma\S+n32k)",
        "",
        "no wgmma.fence came after the write",
    ),
    "no wgmma wait": ("maps_32", WGMMA_WAIT, "", "not been waited for"),
    "a short wgmma wait": ("maps_32", r"(wait_group\S+) 0", r"\1 1", "not been waited for"),
    "no wgmma commit": ("maps_32", r"wgmma\.commit.*;", "", "not been waited for"),
    "A changed in flight": (
        "maps_32",
        r"wgmma\S+n32k.*\}, \{(%r\d+).*;",
        r"\g<0> mov.b32 \1, 0;",
        "in use by a wgmma",
    ),
    "no proxy fence": ("pointers_32", PROXY_FENCE, "", "no fence.proxy.async"),
    "a proxy fence before the copies land": (
        "pointers_32",
        rf"(cp\.async\.wait_group 0;[\s\S]*?)({PROXY_FENCE})",
        r"\2 \1",
        "no fence.proxy.async",
    ),
    "no proxy fence after stmatrix": ("specialised", PROXY_FENCE, "", "no fence.proxy.async"),
    "no proxy fence in the reader": (
        "copied",
        rf"(\}}\n(?:(?!wgmma).*\n){{0,9}}?){PROXY_FENCE}",
        r"\1",
        "no fence.proxy.async",
    ),
    "no barrier": ("pointers_32", r"bar\.sync 0;", "", "no barrier"),
    "a short cp.async wait": ("pointers_32", r"(async\.wait_group) 0", r"\1 1", "destination of"),
    "no wait for TMA": ("maps_32", TRY, NO_TRY, "nobody waited"),
    "no wait for cp.async's mbarrier": ("copied", TRY, NO_TRY, "wgmma|nobody has waited"),
    "a phase that never changes": (
        "specialised",
        TRY + PRODUCERS,
        r"mbarrier.try_wait.parity.shared.b64 complete, \1, 0;",
        "deadlock",
    ),
    "no wait for an empty stage": ("specialised", TRY + PRODUCERS, NO_TRY, "expected arrivals"),
    "no release": ("specialised", RELEASE, "", "deadlock"),
    "an early release": (
        "specialised",
        rf"({WGMMA_WAIT})((?:\n(?!wgmma).*)*\n{RELEASE})",
        r"\2 \1",
        "still reads this shared memory",
    ),
    "too many bytes": ("specialised", r"(expect_tx.*) 32768", r"\1 32784", "deadlock"),
    "too few bytes": ("specialised", r"(expect_tx.*) 32768", r"\1 16384", "destination of a copy"),
    "too many arrivals": ("specialised", r"(mbarrier\.init.*) 2;", r"\1 3;", "deadlock"),
    "an arrival that adds itself": ("copied", r"\.noinc", "", "deadlock"),
    "a barrier for too many": ("specialised", "bar.sync 2, 128", "bar.sync 2, 256", "deadlock"),
    "too many registers": ("specialised", r"(dec\S+) 40;", r"\1 48;", "deadlock"),
    "no cvta": ("maps_32", r"cvta\.param", "mov", "out of bounds"),
    "too little alignment": ("maps_32", "align 1024", "align 16", "not aligned"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_in_tritons_text_is_a_fault(mistake):
    name, pattern, replacement, message = MISTAKES[mistake]
    with pytest.raises(Fault, match=message):
        check_attention(name, changed(text_of(name), pattern, replacement))


@either_order
def test_a_consumer_with_the_wrong_phase_fails(producers_first):
    stuck = r"mbarrier.try_wait.parity.shared.b64 complete, \1, 0;"
    text = changed(text_of("specialised"), rf"{TRY}(?!{PRODUCERS})", stuck)
    with pytest.raises((Fault, AssertionError)):
        check_attention("specialised", text, producers_first)


def test_a_writer_may_fence_before_the_barrier():
    text = changed(text_of("pointers_32"), PROXY_FENCE, "")
    text = changed(text, r"cp\.async\.wait_group 0;", r"\g<0> fence.proxy.async;")
    check_attention("pointers_32", text)


def run(body, data, threads=128, tensor_map=bytes(128), also=(), producers_first=True):
    """`body` finds its thread in %r0, `data` at %rd0, its own word of it at %rd1, a map at %rd2."""
    text = f"""
        .extern .shared .align 1024 .b8 tiles[];
        .entry kernel(.param .u64 data, .param .align 64 .b8 map[128]) .reqntid {threads} {{
        .reg .pred %p<4>; .reg .b32 %r<8>, %f<128>; .reg .b64 %rd<8>;
        mov.u32 %r0, %tid.x; ld.param.u64 %rd0, [data]; mad.wide.u32 %rd1, %r0, 4, %rd0;
        mov.b64 %rd2, map; cvta.param.u64 %rd2, %rd2;
        {body}
        ret; }}"""
    launch(text, [data, tensor_map], [data, *also], producers_first=producers_first)
    return data


@pytest.mark.parametrize("n", [8, 24, 176, 256])
@pytest.mark.parametrize("mn_major", [0, 1])
def test_unswizzled_products_of_any_width(rng, n, mn_major):
    """Triton will not compile these. Each operand is blocks of 8 x 8, a row of blocks at a time."""
    a, b = (rng.integers(-4, 5, (rows, 16)).astype(np.float16) for rows in (64, n))
    blocks = np.concatenate([a, b]).reshape(-1, 8, 2, 8).swapaxes(1, 2)
    tiles = np.ascontiguousarray(blocks.swapaxes(2, 3) if mn_major else blocks).reshape(-1, 64)
    offsets = 128 // 16 << 16 | 256 // 16 << 32
    sums = ", ".join(f"%f{i}" for i in range(n // 2))
    stores = "".join(f"st.global.f32 [%rd1+{512 * i}], %f{i};" for i in range(n // 2))
    body = f"""
        setp.eq.u32 %p0, %r0, 0;
        @%p0 prefetch.tensormap [%rd2];
        @%p0 mbarrier.init.shared.b64 [tiles+16376], 1;
        fence.mbarrier_init.release.cluster;
        bar.sync 0;
        @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [tiles+16376], {tiles.nbytes};
        @%p0 cp.async.bulk.tensor.2d.shared::cluster.global.tile.mbarrier::complete_tx::bytes
            [tiles], [%rd2, {{0, 0}}], [tiles+16376];
        again: mbarrier.try_wait.parity.shared::cta.b64 %p1, [tiles+16376], 0;
        @!%p1 bra again;
        mov.u64 %rd3, tiles; shr.u64 %rd3, %rd3, 4;
        or.b64 %rd3, %rd3, {offsets}; add.u64 %rd4, %rd3, {a.nbytes // 16};
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n{n}k16.f32.f16.f16
            {{{sums}}}, %rd3, %rd4, 0, -1, 1, {mn_major}, {mn_major};
        wgmma.commit_group.sync.aligned;
        wgmma.wait_group.sync.aligned 0;
        {stores}"""
    tensor_map = map_of(tiles, tiles.shape[::-1], 0)
    held = run(body, np.zeros((n // 2, 128), np.float32), tensor_map=tensor_map, also=[tiles])
    i, t = np.ogrid[: n // 2, :128]
    rows = 16 * (t // 32) + t % 32 // 4 + 8 * (i // 2 % 2)
    np.testing.assert_array_equal(held, -(a @ b.T)[rows, 2 * (t % 4) + i % 2 + 8 * (i // 4)])


OVERLAP = """
    mov.u32 %r1, tiles; mad.lo.u32 %r2, %r0, 4, %r1; mov.b32 %r3, 0x3C003C00;
    st.shared.b32 [%r2], %r3;
    fence.proxy.async; bar.sync 0;
    shr.u32 %r1, %r1, 4; cvt.u64.u32 %rd3, %r1; setp.eq.u32 %p0, %r0, 0;
    wgmma.fence.sync.aligned;
    PRODUCT {%f0, %f1, %f2, %f3}, {%r3, %r3, %r3, %r3}, %rd3, 0, 1, 1, 0;
    wgmma.commit_group.sync.aligned;
    PRODUCT {%f4, %f5, %f6, %f7}, {%r3, %r3, %r3, %r3}, %rd3, 0, 1, 1, 0;
    @%p0 bra aside;
    back: mov.b32 %f8, %f4;
    PRODUCT {%f8, %f5, %f6, %f7}, {%r3, %r3, %r3, %r3}, %rd3, 1, 1, 1, 0;
    wgmma.commit_group.sync.aligned;
    wgmma.wait_group.sync.aligned 1;
    add.f32 %f9, %f0, %f1;
    wgmma.wait_group.sync.aligned 0;
    fma.rn.f32 %f9, %f9, %f8, %f0; st.global.f32 [%rd1], %f9;
    ret;
    aside: bra back;
""".replace("PRODUCT", "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16")


def test_older_sums_are_read_while_newer_ones_are_in_flight_and_change_their_name():
    assert (run(OVERLAP, np.zeros(128, np.float32)) == 32 * 32 + 16).all()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("%f9, %f0, %f1", "%f9, %f0, %f8", "not been waited for"),
        ("%f9, %f0, %f1", "%f5, %f0, %f1", "in use by a wgmma"),
        ("{%f8, %f5, %f6, %f7}", "{%f8, %f5, %f2, %f3}", "in use by another wgmma"),
        ("add.f32 %f9, %f0, %f1", "st.shared.b32 [%r2], 0", "still reads"),
    ],
)
def test_what_is_in_flight_may_not_be_touched(old, new, message):
    with pytest.raises(Fault, match=message):
        run(changed(OVERLAP, re.escape(old), new), np.zeros(128, np.float32))


BOX = """
    setp.eq.u32 %p0, %r0, 0;
    @%p0 mbarrier.init.shared.b64 [tiles+1024], 1;
    bar.sync 0;
    @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [tiles+1024], 512;
    @%p0 cp.async.bulk.tensor.3d.shared::cta.global.mbarrier::complete_tx::bytes
        [tiles], [%rd2, {8, -1, 1}], [tiles+1024];
    mov.u32 %r1, tiles; mad.lo.u32 %r1, %r0, 4, %r1;
    ld.shared.b32 %r2, [%r1]; st.global.b32 [%rd1], %r2;
"""


def test_a_box_is_rubbish_until_its_wait_and_zero_outside_the_tensor():
    tensor = np.arange(1, 145, dtype=np.uint16).reshape(2, 3, 24)
    given = {"tensor_map": map_of(tensor[..., :21], [16, 8, 2], 0), "also": [tensor]}
    wait = """mbarrier.try_wait.parity.shared.b64 %p1, [tiles+1024], 0;
        ld.shared.b32 %r2, [%r1]; st.global.b32 [%rd1+512], %r2;"""
    before, after = run(BOX + wait, np.zeros((2, 2, 8, 16), np.uint16), **given)
    wanted = np.zeros_like(after)
    wanted[0, 1:4, :13] = tensor[1, :, 8:21]
    assert (before == 0xFFFF).all()
    np.testing.assert_array_equal(after, wanted)
    with pytest.raises(Fault, match="nobody waited"):
        run(BOX, before, **given)


@pytest.mark.parametrize(
    "change",
    [
        *({"type": 13}, {"rank": 6}, {"address": 4104}, {"dims": [0, 9]}, {"dims": [2**32 + 1, 9]}),
        *({"strides": [136]}, {"strides": [2**40]}, {"strides": [-128]}, {"strides": [2, 128]}),
        *({"box": [64, 257]}, {"box": [4, 8]}, {"box": [128, 8]}, {"element_strides": [1, 9]}),
        *({"interleave": 1}, {"swizzle": 2}, {"swizzle": 4}, {"l2_promotion": 4}, {"fill": 1}),
    ],
    ids=str,
)
def test_the_drivers_limits_on_a_tensor_map(change):
    good = {"type": tensor_maps.UINT16, "rank": 2, "address": 4096, "dims": [64, 9]}
    good |= {"strides": [128], "box": [64, 256], "element_strides": [1, 1], "interleave": 0}
    good |= {"swizzle": 3, "l2_promotion": 2, "fill": 0}
    assert len(tensor_maps.encode(**good)) == 128
    with pytest.raises(ValueError, match="tensor map"):
        tensor_maps.encode(**good | change)


@either_order
def test_named_barriers_make_warpgroups_take_turns(producers_first):
    body = """
        shr.u32 %r1, %r0, 7; xor.b32 %r2, %r1, 1; setp.eq.u32 %p0, %r1, 1; mov.u32 %r3, 0;
        @%p0 bar.arrive %r1, 256;
        turn: barrier.sync.aligned %r1, 256;
        atom.global.add.u32 %r4, [%rd0+1024], 1; shr.u32 %r4, %r4, 7;
        st.global.u32 [%rd1], %r4;
        barrier.cta.arrive.aligned %r2, 256;
        add.u32 %r3, %r3, 1; setp.lt.u32 %p1, %r3, 3; @%p1 bra turn;"""
    turns = run(body, np.zeros(257, np.uint32), 256, producers_first=producers_first)
    assert turns.tolist() == [5] * 128 + [4] * 128 + [768]


@either_order
def test_the_order_of_warpgroups_can_be_reversed(producers_first):
    body = "shr.u32 %r1, %r0, 7; st.global.u32 [%rd0], %r1;"
    last = run(body, np.zeros(1, np.uint32), 512, producers_first=producers_first)
    assert last == (3 if producers_first else 0)


def test_a_spin_on_memory_ends_as_a_deadlock(monkeypatch):
    monkeypatch.setattr("support.ptx.machine._MOST_TURNS", 100)
    body = "spin: ld.volatile.global.u32 %r1, [%rd0]; setp.eq.u32 %p0, %r1, 0; @%p0 bra spin;"
    with pytest.raises(Fault, match="deadlock"):
        run(body, np.zeros(1, np.uint32))


def test_threads_add_vectors_to_one_place():
    body = """
        cvt.rn.f32.u32 %f0, %r0; mov.f32 %f1, 0f3F800000;
        red.global.add.v4.f32 [%rd0], {%f0, %f1, %f1, %f0};
        atom.global.add.v2.f32 {%f2, %f3}, [%rd0+16], {%f1, %f0};
        red.relaxed.gpu.global.add.f32 [%rd0+24], %f2;"""
    assert run(body, np.zeros(7, np.float32)).tolist() == [8128, 128, 128, 8128, 128, 8128, 8128]


THREAD = np.arange(128)
VOTE = "setp.lt.u32 %p0, %r0, 40; vote.sync.{}.pred %p1, %p0, -1; selp.b32 %r1, 1, 0, %p1;"


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        (VOTE.format("any"), THREAD < 64),
        (VOTE.format("all"), THREAD < 32),
        ("shfl.sync.idx.b32 %r1, %r0, 5, 31, -1;", THREAD // 32 * 32 + 5),
        ("shfl.sync.idx.b32 %r1, %r0, 1, 0x1c1f, -1;", THREAD // 4 * 4 + 1),
        ("elect.sync _|%p0, -1; selp.b32 %r1, 1, 0, %p0;", THREAD % 32 == 0),
        ("setp.lt.u32 %p0, %r0, 40; bar.red.popc.u32 %r1, 0, %p0;", 40),
    ],
)
def test_what_lanes_tell_each_other(body, wanted):
    result = run(body + "st.global.u32 [%rd1], %r1;", np.zeros(128, np.uint32))
    np.testing.assert_array_equal(result, wanted)


@pytest.mark.parametrize(
    ("instruction", "function"),
    [
        ("rcp.approx.ftz.f32 %f0, %f0;", np.reciprocal),
        ("lg2.approx.f32 %f0, %f0;", np.log2),
        ("tanh.approx.f32 %f0, %f0;", np.tanh),
        ("div.approx.ftz.f32 %f0, %f0, 0f40400000;", lambda x: x / 3),
        ("div.approx.f32 %f0, %f0, 0f7F000000;", np.zeros_like),  # as the ISA says, above 2^126
    ],
)
def test_approximate_functions(instruction, function):
    x = np.linspace(0.1, 9, 128, dtype=np.float32)
    body = f"ld.global.f32 %f0, [%rd1]; {instruction} st.global.f32 [%rd1], %f0;"
    np.testing.assert_allclose(run(body, x.copy()), function(x), rtol=1e-6)
