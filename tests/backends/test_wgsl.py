"""Small lane programs, printed as WGSL and run on the adapter, against the emulator."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from support.vulkan import adapter

from attnc.backends.abi import gpu_signature
from attnc.backends.gpu.wgsl.module import wgsl
from attnc.ir import gpu_ops as gpu
from attnc.ir import ops
from attnc.ir.builder import building, current
from attnc.ir.dtypes import BOOL, BY_LONG_NAME, F16, F32, I8, I16, I32, I64, U8, U16, U32, U64
from attnc.ir.nodes import Shared, Tensor
from attnc.ir.verify import verify
from attnc.runtime.arrays.view import view_of
from attnc.runtime.devices.vulkan.shader import Dispatch, LoopsCutShort, Resident, Shader
from attnc.runtime.emulator import emulate

THREADS = 32
INTEGERS = (I8, I16, I32, I64, U8, U16, U32, U64)


def run(shader, ranges, views, scalars):
    with closing(Resident(shader, views, scalars)) as resident:
        resident.run([Dispatch("k", items) for items in ranges if items])
        resident.fetch()


def launch(body, inputs, outputs, *, items=1, shared=(), scalars=None, **limits):
    """`body(index, *tensors)` is one thread. The adapter must write what the emulator does."""
    device, arrays = adapter(**limits), {f"t{n}": x for n, x in enumerate([*inputs, *outputs])}
    with building(hoists=False) as builder:
        tensors = [
            builder.declare(
                Tensor(name, BY_LONG_NAME[x.dtype.name], x.ndim, None, n >= len(inputs))
            )
            for n, (name, x) in enumerate(arrays.items())
        ]
        builder.kernel(
            "k", items, lambda i: body(i * THREADS + gpu.thread().to(I64), *tensors), THREADS
        )
        program = verify(builder.finish("gpu lane"))
    offsets = {buffer: 4096 * n for n, buffer in enumerate(shared)}
    program = replace(program, kernels=(replace(program.kernels[0], offsets_bytes=offsets),))
    copies = {name: x.copy() for name, x in list(arrays.items())[len(inputs) :]}
    emulate(program, device.target("vulkan"), arrays | copies, scalars or {})
    shader = Shader(device, wgsl(program, device.target("vulkan")), gpu_signature(program))
    views = {name: view_of(name, x) for name, x in arrays.items()}
    halves = [range(items // 2), range(items // 2, items)]
    run(shader, halves, views, scalars or {})
    for got, expected in zip(outputs, copies.values(), strict=True):
        np.testing.assert_array_equal(got, expected)


def mapped(function, *inputs, **options):
    """`function` of the inputs' elements gives several values; each is compared in its own type."""
    with building():
        types = [x.dtype for x in function(*(ops.const(1, _type(x)) for x in inputs))]
    count = len(inputs[0])
    outputs = [np.zeros((types.count(x), count), x.numpy) for x in dict.fromkeys(types)]

    def body(index, *tensors):
        given = [gpu.get(x, index * x.dtype.size_bytes, x.dtype) for x in tensors[: len(inputs)]]
        results = function(*given)
        for out in tensors[len(inputs) :]:
            for row, value in enumerate(x for x in results if x.dtype is out.dtype):
                gpu.put(out, ops.stride(out, 0) * row + index * out.dtype.size_bytes, value)

    launch(body, inputs, outputs, items=count // THREADS, **options)


def _type(array):
    return BY_LONG_NAME[array.dtype.name]


def integers(rng, dtype, count=1024):
    """Of every length in bits, and the ends of each type."""
    values = rng.integers(0, 2**64, count, np.uint64).view("i8") >> rng.integers(0, 64, count)
    ends = [
        x + step for bits in (0, 7, 15, 31, 32) for x in (2**bits, -(2**bits)) for step in (-1, 0)
    ]
    values[: count // 2] = rng.choice([*ends, 2**63 - 1, -(2**63)], count // 2)
    return values.astype(dtype.numpy)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_arithmetic(rng, dtype):
    def function(a, b):
        count, apply = b & 8 * dtype.size_bytes - 1, current().apply
        divisor = ops.where(b.eq(0) | (~b).eq(0), 3, b)
        results = [a + b, a - b, a * b, -a, ~a, a & b, a | b, a ^ b, a << count, a >> count]
        results += [ops.minimum(a, b), ops.maximum(a, b), apply("quotient", a, divisor)]
        results += [abs(a)] if dtype.kind == "int" else []
        results += [x.to(U8) for x in (a < b, a <= b, a.eq(b), a.ne(b))]
        return [*results, a.to(F32), *(a.to(other) for other in INTEGERS)]

    mapped(function, integers(rng, dtype), integers(rng, dtype))


def test_long_integers_are_right_where_one_word_holds_them(rng):
    def function(a, b):
        a, b = a.to(I64), b.to(I64)
        count, product = b & 63, a * b
        results = [a << count, a >> count, product >> 20, ops.clamp(product, -9, 9), abs(a), -a]
        results += [current().apply("quotient", product, 1000), (a + b) >> 1, product & 0xFFFF]
        lowest = [x.to(I32) for x in (*results, product + a, ~product)]
        return [*lowest, (product < a).to(U8), (a - b > 0).to(U8), (a.to(U64) > 5).to(U8)]

    mapped(function, integers(rng, I32), integers(rng, I32))


def test_floats_saturate_when_they_become_integers(rng):
    x = np.ldexp(rng.uniform(-1, 1, 1024), rng.integers(-3, 70, 1024)).astype("f4")
    x[:12] = [sign * 2.0**bits for sign in (1, -1) for bits in (0, 7, 31, 32, 63, 64)]
    mapped(lambda x: [x.to(dtype) for dtype in INTEGERS], x)


def test_f16_is_widened_exactly_and_rounded_to_nearest_even(rng):
    halves = np.concatenate([np.arange(0, 0x7BC0, dtype="u2")] * 2)
    halves[len(halves) // 2 :] |= 0x8000
    mapped(lambda x: [x.bits_as(F16).to(F32)], halves)
    between = (halves.view("f2").astype("f4") + (halves + 1).view("f2").astype("f4")) / 2
    for x in (between, between * rng.uniform(0.9, 1, len(between)).astype("f4")):
        mapped(lambda x: [x.to(F16).bits_as(U16)], x)


def test_booleans_and_constants(rng):
    def function(a, b):
        a, b = a < 0, b < 0
        flags = [a & b, a | b, a ^ b, ~a, a.eq(b), a < b, a <= b, ops.where(a, b, ~b)]
        numbers = [ops.where(a, ops.const(x, F32), -0.0) for x in (-3.4028234e38, 1e-7, 0.1)]
        wide = ops.where(b, ops.const(-(2**63)), 2**40)
        return [*(x.to(U8) for x in flags), *numbers, a.to(F32), wide, -ops.const(-(2**31), I32)]

    mapped(function, integers(rng, I32), integers(rng, I32))


@pytest.mark.parametrize("dtype", [U8, I16, F16, F32, I64], ids=str)
def test_accesses_of_every_width(rng, dtype):
    """Threads write every other piece, so each must leave the rest of a word alone."""
    widths = [n for n in (1, 2, 4, 8, 16) if n * dtype.size_bytes <= 16]
    x = rng.integers(1, 100, 64 * widths[-1]).astype(dtype.numpy)

    def body(index, x, mixed, *outputs):
        for row, (lanes, out) in enumerate(zip(widths, outputs, strict=True)):
            size = lanes * dtype.size_bytes
            value = gpu.get(x, (63 - index) * size, dtype, lanes, (index & 7).ne(3))
            gpu.put(out, index * size, value, (index & 5).ne(1))
            gpu.put(mixed, ops.stride(mixed, 0) * row + index * size, value, (index & 1).eq(0))

    mixed = np.full((len(widths), len(x)), 7, dtype.numpy)
    launch(body, [x], [mixed, *(np.full_like(x, 5) for _ in widths)], items=2)


@pytest.mark.parametrize("dtype", [F32, I32, F16], ids=str)
@pytest.mark.parametrize(("put", "get"), [(1, 4), (4, 1), (4, 2), (2, 4), (4, 4)])
def test_shared_buffers(rng, dtype, put, get):
    buffer, size = Shared("staged k", dtype, {}, 512), dtype.size_bytes

    def body(index, x, out):
        thread = gpu.thread()
        for step in range(0, 4, put):
            at = (thread * 4 + step) * size
            gpu.put(buffer, at, gpu.get(x, at.to(I64), dtype, put))
        gpu.barrier()
        at = (THREADS - 1 - thread) * 4 * size
        parts = [gpu.get(buffer, at + step * size, dtype, get) for step in range(0, 4, get)]
        gpu.put(out, index * 16, gpu.pack(parts).to(F32))

    x = (rng.normal(size=4 * THREADS) * 100).astype(dtype.numpy)
    launch(body, [x], [np.zeros(len(x), "f4")], shared=[buffer])


def test_exchanges(rng):
    masks = [mask for mask in (1, 2, 4, 16) if mask < adapter().target("vulkan").lanes]
    assert masks
    function = lambda x, n: [gpu.exchange(y, mask) for y in (x, n) for mask in masks]  # noqa: E731
    mapped(function, rng.normal(size=64).astype("f4"), integers(rng, I32, 64))


def test_loops_branches_and_parameters():
    def body(index, out, floats):
        start, flag = current().scalar("start"), current().scalar("flag", BOOL)

        def turn(i, carried):
            a, b = carried
            return b, ops.branch(flag & (i & 1).eq(0), lambda: [a * i + 1], lambda: [a - i])[0]

        a, b = ops.loop(start, start + 20, 3, [index, ops.const(1)], turn)
        gpu.put(out, index * 16, gpu.pack([a, b]))
        gpu.put(floats, index * 4, current().scalar("factor", F32), ops.present(out))

    scalars = {"start": 2**32 - 9, "flag": True, "factor": 0.1}
    launch(body, [], [np.zeros(2 * THREADS, "i8"), np.zeros(THREADS, "f4")], scalars=scalars)


def test_tensors_share_bindings_when_there_are_few(rng):
    inputs = [integers(rng, dtype, 64) for dtype in INTEGERS]
    mapped(lambda *given: [x + 1 for x in given], *inputs, most_bindings=4)


def test_a_driver_that_cuts_loops_short_is_found_out():
    """llvmpipe does. Any other must give the right sum."""
    with building(hoists=False) as builder:
        out = builder.declare(Tensor("out", I32, 1, 0, True))

        def body(item):
            step = lambda i, total: [total[0] ^ (i * i).to(I32)]  # noqa: E731
            gpu.put(out, item, ops.loop(0, builder.scalar("n"), 1, [ops.const(0, I32)], step)[0])

        builder.kernel("k", 1, body)
        program = builder.finish("gpu lane")
    shader = Shader(adapter(), wgsl(program, adapter().target("vulkan")), gpu_signature(program))
    for turns in (65_000, 65_535, 70_000):
        result = np.zeros(1, "i4")
        try:
            run(shader, [range(1)], {"out": view_of("out", result)}, {"n": turns})
        except LoopsCutShort:
            assert turns > 65_000
        else:
            assert result == np.bitwise_xor.reduce((np.arange(turns) ** 2).astype("i4"))
