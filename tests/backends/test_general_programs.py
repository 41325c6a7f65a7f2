"""The lowering knows nothing of attention: other programs compile and run too."""

import numpy as np
import pytest
from support.arrays import guarded, normal
from support.running import LEVELS, runner

import attnc
from attnc.ir import ops
from attnc.ir.builder import building
from attnc.ir.dtypes import F16, F32, I32, INDEX
from attnc.ir.nodes import Tensor

WAYS = [("native", x) for x in ("host", "scalar", "64-byte")] + [(x, "host") for x in LEVELS]
pytestmark = pytest.mark.parametrize("way", WAYS, ids="-".join)


def tile(name, size, start, length, **hints):
    axis = ops.span(name, size, ops.minimum(length - start, size), **hints)
    return axis, start + ops.iota(axis)


def blank(*shape, dtype=np.float32):
    return guarded(np.full(shape, -7, dtype), "end")


@pytest.mark.thorough
@pytest.mark.parametrize("lanes", ["m", "n", "k", None])
@pytest.mark.parametrize("b_unit", [0, 1], ids=["b by columns", "b by rows"])
def test_a_matmul_along_any_lane_axis(rng, way, lanes, b_unit):
    with building() as builder:
        a, b = builder.declare(Tensor("a", F32, 2, 1)), builder.declare(Tensor("b", F16, 2, b_unit))
        c = builder.declare(Tensor("c", F32, 2, 1, written=True))
        sizes = {name: builder.scalar(name) for name in "mnk"}

        def run(item):
            def piece(name, size, start):
                return tile(name, size, start, sizes[name], across_lanes=name == lanes)

            m, i = piece("m", 10, item // across * 10)
            n, j = piece("n", 24, item % across * 24)

            def add(start, sums):
                k, inner = piece("k", 20, start)
                product = ops.contract(ops.load(a, [i, inner]), ops.load(b, [inner, j]).to(F32), k)
                return [sums[0] + product]

            (total,) = ops.loop(0, sizes["k"], 20, [ops.full((m, n), 0, F32)], add)
            ops.store(c, [i, j], total)

        across = ops.ceil_div(sizes["n"], 24)
        builder.kernel("matmul", ops.ceil_div(sizes["m"], 10) * across, run)
        matmul = runner(builder.finish("tile"), *way)
    for m, n, k in [(1, 1, 1), (11, 27, 23), (3, 2, 0)] + [(70, 97, 83)] * (way[0] != "lane"):
        a = guarded(rng.integers(-9, 9, (m, k)).astype(np.float32), "end")
        b = guarded(rng.integers(-9, 9, (k, n)).astype(np.float16, order="FC"[b_unit]), "end")
        matmul(a=a, b=b, c=(c := blank(m, n)), m=m, n=n, k=k)
        np.testing.assert_array_equal(c, a @ b.astype(np.float32))


def test_a_contraction_and_reductions_along_the_lane_axis(rng, way):
    with building() as builder:
        a, x = builder.declare(Tensor("a", F32, 2, 1)), builder.declare(Tensor("x", F32, 1, 0))
        out = builder.declare(Tensor("out", F32, 2, 1, written=True))
        rows, columns = builder.scalar("rows"), builder.scalar("columns")

        def run(item):
            _, i = tile("row", 5, item * 5, rows)
            column, j = tile("column", 40, 0, columns, across_lanes=True)
            values = ops.load(a, [i, j])
            results = [
                ops.contract(values, ops.load(x, [j]), column),
                *(ops.reduce(how, values, column) for how in ("add", "max", "min")),
                *(ops.reduce(how, values > -8, column) for how in ("and", "or")),
            ]
            for index, result in enumerate(results):
                ops.store(out, [index, i], result)

        builder.kernel("rows", ops.ceil_div(rows, 5), run)
        reduce_rows = runner(builder.finish("tile"), *way)
    for columns in (1, 7, 8, 17, 40):
        a, x = (
            guarded(rng.integers(-9, 0, s).astype("f4"), "end") for s in ((7, columns), columns)
        )
        reduce_rows(a=a, x=x, out=(out := blank(6, 7)), rows=7, columns=columns)
        expected = [a @ x, a.sum(1), a.max(1), a.min(1), (a > -8).all(1), (a > -8).any(1)]
        np.testing.assert_array_equal(out, expected)


def test_a_gather_and_a_scatter(rng, way):
    with building() as builder:
        table = builder.declare(Tensor("table", F32, 2, 1))
        picks = builder.declare(Tensor("picks", I32, 1, 0))
        rows, columns = (builder.declare(Tensor(x, F32, 2, 1, True)) for x in ("rows", "columns"))
        places = builder.declare(Tensor("places", I32, 1, 0, written=True))
        count = builder.scalar("count")

        def run(item):
            _, i = tile("pick", 12, item * 12, count)
            j, chosen = ops.iota(ops.span("other", 19, 19)), ops.load(picks, [i]).to(INDEX)
            ops.store(rows, [i, j], ops.load(table, [chosen, j]))
            ops.store(columns, [j, i], ops.load(table, [j, chosen]))
            ops.store(places, [chosen], i)

        builder.kernel("gather", ops.ceil_div(count, 12), run)
        gather = runner(builder.finish("tile"), *way)
    table, picks = (
        guarded(x, "end") for x in (normal(rng, (19, 19)), rng.permutation(19).astype("i4"))
    )
    results = {"rows": blank(19, 19), "columns": blank(19, 19), "places": blank(19, dtype="i4")}
    gather(table=table, picks=picks, count=19, **results)
    for ours, theirs in zip(
        results.values(), (table[picks], table[:, picks], picks.argsort()), strict=True
    ):
        np.testing.assert_array_equal(ours, theirs)


def test_two_kernels_joined_by_a_workspace(rng, way):
    with building() as builder:
        x, out = (
            builder.declare(Tensor("x", F32, 1, 0)),
            builder.declare(Tensor("out", F32, 1, 0, True)),
        )
        length = builder.scalar("length")
        blocks = ops.ceil_div(length, 32)
        sums = builder.declare(Tensor("sums", F32, 1, 0, True, (blocks,)))

        def add_blocks(item):
            axis, i = tile("element", 32, item * 32, length)
            ops.store(sums, [item], ops.reduce("add", ops.load(x, [i]), axis))

        def subtract_total(item):
            def add(block, total):
                return [total[0] + ops.load(sums, [block])]

            (total,) = ops.loop(0, blocks, 1, [ops.const(0, F32)], add)
            _, i = tile("element", 50, item * 50, length)
            ops.store(out, [i], ops.load(x, [i]) - total)

        builder.kernel("add_blocks", blocks, add_blocks)
        builder.kernel("subtract_total", ops.ceil_div(length, 50), subtract_total)
        subtract = runner(builder.finish("tile"), *way)
    for length in (0, 1, 33, 500):
        x = rng.integers(-9, 9, length).astype(np.float32)
        subtract(x=x, out=(out := blank(length)), length=length)
        np.testing.assert_array_equal(out, x - x.sum())


@pytest.mark.thorough
def test_a_wave_reads_what_the_last_one_wrote(way):
    """Each item adds two of the last wave's sums, by way of its thread's own place."""
    with building() as builder:
        sums = builder.declare(Tensor("sums", I32, 3, 2, True))
        waves, wave, threads = map(builder.scalar, ("waves", "wave", "threads"))
        own = builder.declare(Tensor("own", I32, 2, 1, True, (threads, ops.const(512))))

        def add(item):
            last, at, worker = item // wave, item % wave, ops.worker()
            i = ops.iota(ops.span("element", 512, 512))
            ops.store(own, [worker, i], ops.load(sums, [last, (at + 1) % wave, i]))
            total = ops.load(own, [worker, i]) + ops.load(sums, [last, at, i])
            ops.store(sums, [last + 1, at, i], total)

        builder.kernel("add", waves * wave, add, wave=wave)
        run = runner(builder.finish("tile"), *way)
    waves = 2000 if way[0] == "native" else 2
    sums = np.zeros((waves + 1, 3, 512), np.int32)
    sums[0] = np.arange(3 * 512).reshape(3, -1) * 2 + 1
    attnc.set_num_threads(3)
    run(sums=sums, waves=waves, wave=3, threads=3)
    np.testing.assert_array_equal(sums[1:], sums[:-1] + np.roll(sums[:-1], -1, 1))


def test_tiles_that_trade_places_in_a_loop(way):
    with building() as builder:
        out, steps = builder.declare(Tensor("out", I32, 2, 1, True)), builder.scalar("steps")

        def run(_):
            axis = ops.span("series", 11, 11)
            first = [ops.iota(axis, I32), ops.full((axis,), 1, I32)]
            pair = ops.loop(0, steps, 1, first, lambda _, old: [old[1], old[0] + old[1]])
            for index, values in enumerate(pair):
                ops.store(out, [index, ops.iota(axis)], values)

        builder.kernel("fibonacci", 1, run)
        runner(builder.finish("tile"), *way)(out=(out := blank(2, 11, dtype="i4")), steps=6)
    np.testing.assert_array_equal(out, [5 * np.arange(11) + 8, 8 * np.arange(11) + 13])


def test_a_product_is_reduced_over_the_rows_that_exist(rng, way):
    with building() as builder:
        a, b = (builder.declare(Tensor(name, F32, 2, 1)) for name in "ab")
        out = builder.declare(Tensor("out", F32, 2, 1, written=True))
        rows = builder.scalar("rows")

        def run(item):
            (m, i), (k, inner) = tile("m", 20, 0, rows), tile("k", 4, 0, 4)
            _, j = tile("n", 40, 0, 37, across_lanes=True)
            product = ops.contract(ops.load(a, [i, inner]), ops.load(b, [inner, j]), k)
            for index, result in enumerate([ops.reduce(x, product, m) for x in ("add", "max")]):
                ops.store(out, [index, j], result)

        builder.kernel("columns", 1, run)
        columns = runner(builder.finish("tile"), *way)
    b = rng.integers(-9, 0, (4, 37)).astype(np.float32)
    for rows in (20, 13, 12, 1):
        a = guarded(rng.integers(1, 9, (rows, 4)).astype(np.float32), "end")
        columns(a=a, b=b, out=(out := blank(2, 37)), rows=rows)
        np.testing.assert_array_equal(out, [(a @ b).sum(0), (a @ b).max(0)])
