"""The emulator runs small hand-built lane programs rightly, and names each planted fault."""

import zlib
from dataclasses import replace

import numpy as np
import pytest

from attnc.backends.targets.gpu import GPUS
from attnc.ir import gpu_ops as gpu
from attnc.ir import ops
from attnc.ir.builder import building
from attnc.ir.dtypes import F16, F32, I32, INDEX
from attnc.ir.nodes import Shared, Tensor
from attnc.ir.verify import verify
from attnc.runtime.emulator import Banks, EmulationFault, emulate
from attnc.runtime.emulator.matrices import INSTRUCTIONS

X, Y = Tensor("x", F32, 1), Tensor("y", F32, 1, written=True)
A, B = (Shared(name, F32, {}, 8192) for name in "ab")
THREADS = 64


def program_of(*bodies, items=1, overlaid=False, tensors=(X, Y)):
    with building(hoists=False) as builder:
        for tensor in tensors:
            builder.declare(tensor() if callable(tensor) else tensor)
        for number, body in enumerate(bodies):
            builder.kernel(f"k{number}", items, lambda i, f=body: f(i, gpu.thread()), THREADS)
        program = verify(builder.finish("gpu lane"))
    offsets = {A: 0, B: 0 if overlaid else A.size_bytes}
    return replace(program, kernels=[replace(x, offsets_bytes=offsets) for x in program.kernels])


def run(*bodies, target="sm_80", x=None, banks=None, **options):
    count = THREADS * options.get("items", 1)
    x, y = np.arange(count, dtype="f4") if x is None else x, np.zeros(count, "f4")
    emulate(program_of(*bodies, **options), GPUS[target], {"x": x, "y": y}, {}, banks)
    return y


def at(t):
    return t.to(INDEX) * 4


def steps(*names):
    """A kernel that does these things in order; each thread's neighbour is `t ^ 1`."""

    def body(item, t):
        for name in names:
            {
                "put": lambda: gpu.put(A, t * 4, gpu.get(X, at(t), F32)),
                "put b": lambda: gpu.put(B, t * 4, t.to(F32)),
                "put beside": lambda: gpu.put(A, (t ^ 1) * 4, t.to(F32)),
                "put the same": lambda: gpu.put(A, (t ^ 1) * 4, (t ^ 1).to(F32)),
                "put in pairs": lambda: gpu.put(A, (t >> 1) * 4, t.to(F32)),
                "copy": lambda: gpu.copy(A, t * 4, X, at(t), 4, t < 60),
                "get": lambda: gpu.put(Y, at(t), gpu.get(A, t * 4, F32)),
                "get beside": lambda: gpu.put(Y, at(t), gpu.get(A, (t ^ 1) * 4, F32)),
                "barrier": gpu.barrier,
                "wait": gpu.wait,
            }[name]()

    return body


def test_threads_see_each_other_after_a_barrier():
    beside = np.arange(THREADS) ^ 1
    assert (run(steps("put", "get", "put", "barrier", "get beside")) == beside).all()
    assert (run(steps("put", "put the same", "barrier", "get beside")) == beside).all()
    copied = run(steps("copy", "barrier", "wait", "get", "barrier", "get beside"))
    assert (copied == np.where(beside < 60, beside, 0)).all()


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["put", "get beside"], r"`.* get .*thread 0 of item 0.* thread 1 wrote to \$a.*race"),
        (["put", "barrier", "get beside", "put"], r"over what thread 1 read.*race"),
        (["put", "barrier", "get beside", "get", "put"], r"over what other threads read"),
        (["put", "barrier", "get beside", "put b"], r"writes to \$b over what thread 1 read"),
        (["put", "barrier", "get beside", "copy"], r"over what thread 1 read"),
        (["put", "put beside"], r"other bits that thread 1 wrote"),
        (["put in pairs"], r"other bits than thread 1 writes"),
        (["get"], r"reads \$a where it is unwritten"),
        (["put", "barrier", "put b", "barrier", "get"], r"since \$b took its place"),
        (["copy", "barrier", "get"], r"in flight, with no wait"),
        (["copy", "barrier", "put"], r"during a copy"),
        (["copy", "barrier", "wait", "get beside"], r"thread 1 wrote.*race"),
    ],
)
def test_faults_in_shared_memory(names, message):
    with pytest.raises(EmulationFault, match=message):
        run(steps(*names), overlaid=True)


def show(t, value):
    gpu.put(Y, at(t), value)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda i, t: show(t, gpu.get(X, at(t + 1), F32)), "thread 63 .* out of bounds of @x"),
        (lambda i, t: show(t - 1, t.to(F32)), "thread 0 .* out of bounds of @y"),
        (lambda i, t: gpu.put(A, t * 256, t), r"thread 32 .* out of bounds of \$a"),
        (lambda i, t: gpu.put(A, t * 12, gpu.pack([t, t])), r"thread 1 .* misaligned in \$a"),
        (lambda i, t: gpu.put(Y, at(t) + 2, t, t < 5), "misaligned in @y"),
        (lambda i, t: ops.when(t < 32, gpu.barrier), "not uniform: threads 0 and 32"),
        (lambda i, t: ops.repeat(0, at(t), 1, lambda _: gpu.barrier()), "not uniform"),
        (lambda i, t: show(t, gpu.uniform(t >> 4).to(F32)), "not uniform: threads 0 and 16"),
    ],
)
def test_other_faults(body, message):
    with pytest.raises(EmulationFault, match=message):
        run(body)


def test_strided_tensors_have_no_bytes_between_their_elements():
    def body(i, t):
        show(t, gpu.get(X, t.to(INDEX) * ops.stride(X, 0), F32))

    x = np.arange(2 * THREADS, dtype="f4")
    assert (run(body, x=x[::-2]) == x[::-2]).all()
    with pytest.raises(EmulationFault, match="between its elements"):
        run(lambda i, t: show(t, gpu.get(X, at(t), F32)), x=x[::2])


def test_workgroups_part_ways_and_meet_again():
    def body(item, t):
        def trip(index, carried):
            gpu.put(A, t * 4, carried[0] + index.to(F32))
            gpu.barrier()
            beside = gpu.get(A, (t ^ 1) * 4, F32)
            gpu.barrier()
            return ops.branch((item & 1).eq(0), lambda: [beside], lambda: [beside * 2])

        (total,) = ops.loop(item & 3, item & 7, 2, [t.to(F32)], trip)
        gpu.put(Y, item * 4 * THREADS + at(t), total)

    for item, row in enumerate(run(body, items=70).reshape(-1, THREADS)):
        expected = np.arange(THREADS)
        for index in range(item & 3, item & 7, 2):
            expected = (expected + index)[np.arange(THREADS) ^ 1] * (1 + item % 2)
        assert (row == expected).all()


@pytest.mark.parametrize("names", [("put", "get beside"), ("get beside", "put")])
def test_a_barrier_serves_only_the_workgroups_that_reach_it(names):
    def body(item, t):
        steps("put", "barrier", names[0])(item, t)
        ops.when(item.ne(2), gpu.barrier)
        steps(names[1])(item, t)

    with pytest.raises(EmulationFault, match=r"of item 2, .*race"):
        run(body, items=4)


def test_workspaces_start_unwritten_and_carry_results_to_the_next_kernel():
    made = []

    def workspace():
        made.append(Tensor("w", F32, 1, 0, True, (ops.const(THREADS),)))
        return made[-1]

    def write(i, t):
        gpu.put(made[-1], at(t), t.to(F32), t < 40)

    def read(count):
        return lambda i, t: show(t, gpu.get(made[-1], at(t), F32, where=t < count))

    assert run(write, read(40), tensors=(X, Y, workspace)).sum() == sum(range(40))
    with pytest.raises(EmulationFault, match=r"thread 40 .* unwritten workspace @w"):
        run(write, read(41), tensors=(X, Y, workspace))


@pytest.mark.parametrize(
    ("compute", "message"),
    [(lambda x: 1 / x, "produces inf"), (lambda x: gpu.fmax(x, ops.const(-np.inf, F32)), "-inf")],
)
def test_infinity_is_a_fault_only_where_the_target_leaves_it_undefined(compute, message):
    def body(i, t):
        show(t, compute(t.to(F32)))

    assert run(body)[1] == 1
    with pytest.raises(EmulationFault, match=message):
        run(body, target="vulkan")


def table(fragment):
    def sums(steps):
        bits = np.arange(2 ** len(steps))[:, None] >> np.arange(len(steps)) & 1
        return bits @ np.array(steps)

    return sums(fragment.lanes)[:, None] + sums(fragment.elements)


@pytest.mark.parametrize(
    ("target", "matrix", "dtype"),
    [(x, matrix, dtype) for x in GPUS.values() for matrix in x.matrices for dtype in matrix.types],
    ids=lambda x: x.name,
)
def test_the_targets_tables_agree_with_the_vendors_formulas(target, matrix, dtype):
    rng, subgroups = np.random.default_rng(0), THREADS // target.lanes
    lanes, *formulas = INSTRUCTIONS[matrix.name]
    tables = [table(x) for x in (matrix.a, matrix.b, matrix.c)]
    assert [x.places(lanes).tolist() for x in formulas] == [x.tolist() for x in tables]

    shapes = [(matrix.m, matrix.k), (matrix.k, matrix.n), (matrix.m, matrix.n)]
    a, b, c = (rng.integers(-4, 5, (subgroups, *shape)).astype("f4") for shape in shapes)
    held = [x[:, t[..., 0], t[..., 1]].copy() for x, t in zip((a, b, c), tables, strict=True)]
    tensors = [Tensor(name, F32, 3, written=True) for name in "abc"]

    def body(i, t):
        def fragment(tensor, count):
            return gpu.pack([gpu.get(tensor, at(t * count + n), F32) for n in range(count)])

        x, y, z = (fragment(x, y.shape[2]) for x, y in zip(tensors, held, strict=True))
        result = gpu.mma(matrix.name, x.to(dtype), y.to(dtype), z)
        for n in range(z.lanes):
            gpu.put(tensors[2], at(t * z.lanes + n), gpu.element(result, n))

    emulate(program_of(body, tensors=tensors), target, dict(zip("abc", held, strict=True)), {})
    assert (held[2] == (a @ b + c)[:, tables[2][..., 0], tables[2][..., 1]]).all()


@pytest.mark.parametrize(
    ("name", "checksum"),
    [
        ("wmma_16x16x16_gfx11", 0x50691DE4),
        ("wmma_16x16x16_gfx12", 0xC6DB5656),
        ("mfma_16x16x16", 0x36899789),
        ("mfma_32x32x8", 0x9314ACFB),
    ],
)
def test_the_formulas_agree_with_amds_matrix_instruction_calculator(name, checksum):
    """The sums are of release 1.3.2's tables for A, B and C, laid out as `places` are."""
    lanes, *formulas = INSTRUCTIONS[name]
    tables = b"".join(x.places(lanes).astype("u1").tobytes() for x in formulas)
    assert zlib.crc32(tables) == checksum


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_get_matrices(count, turned):
    def body(i, t):
        gpu.put(A, t * 16, gpu.pack([(t * 8 + n).to(F32) for n in range(8)]).to(F16))
        gpu.barrier()
        elements = gpu.get_matrices(A, t * 16, F16, count, turned).to(F32)
        show(t, gpu.exchange(gpu.element(elements, 2 * count - 1), 3))

    t = np.arange(THREADS) ^ 3
    row, column = t % 32 // 4, t % 4 * 2 + 1
    row, column = (column, row) if turned else (row, column)
    assert (run(body) == (t // 32 * 32 + 8 * (count - 1) + row) * 8 + column).all()


@pytest.mark.parametrize(
    ("lanes", "stride", "cycles"),
    [(1, 4, 1), (1, 0, 1), (1, 8, 2), (1, 128, 32), (2, 8, 1), (4, 128, 8), (4, 48, 1)],
)
def test_bank_conflicts(lanes, stride, cycles):
    banks = Banks()
    run(lambda i, t: gpu.put(A, t * stride, gpu.pack([ops.const(1, I32)] * lanes)), banks=banks)
    assert banks.phases == {("a", "write"): 2 * lanes}
    assert banks.conflicts["a", "write"] == 2 * lanes * (cycles - 1)


@pytest.mark.parametrize(
    ("target", "lanes", "together", "banks_bytes"),
    [
        ("gfx942", 4, [*range(4), *range(20, 24)], 128),
        ("gfx942", 2, range(16), 128),
        ("gfx950", 4, [*range(4), *range(12, 16), *range(20, 28)], 256),
        ("gfx950", 2, range(32), 256),
    ],
)
def test_which_lanes_of_cdna_read_together(target, lanes, together, banks_bytes):
    """Two lanes conflict if they share a phase. gfx950's phases are IREE's `getPhaseGroups`."""

    def conflicts(lane, apart_bytes):
        def body(i, t):
            for quarter in range(4):
                gpu.put(A, t * 16 + quarter * 4, t.to(F32))
            gpu.barrier()
            others = ops.where((t ^ lane) < 1, ops.const(apart_bytes, I32), 16)
            read = gpu.get(A, ops.where(t < 1, 0, others), F32, lanes)
            gpu.put(Y, at(t), gpu.element(read, 0))

        run(body, target=target, banks=(banks := Banks()))
        return banks.conflicts["a", "read"]

    assert [x for x in range(1, THREADS) if conflicts(x, banks_bytes)] == list(together)[1:]
    assert not conflicts(1, banks_bytes // 2)
