"""Conversions between types, exhaustively, and the elementary functions."""

import numpy as np
import pytest
from support.arrays import TYPES
from support.running import TARGETS, runner

from attnc.ir import ops
from attnc.ir.builder import building, current
from attnc.ir.dtypes import BY_LONG_NAME
from attnc.ir.nodes import Tensor


def elementwise(function, result, *arrays, target="host"):
    out = np.empty(len(arrays[0]), result)
    with building() as builder:
        *inputs, output = (
            builder.declare(Tensor(f"x{n}", BY_LONG_NAME[x.dtype.name], 1, 0, x is out))
            for n, x in enumerate([*arrays, out])
        )

        def run(item):
            i = item * 1000 + ops.iota(
                ops.span("i", 1000, ops.minimum(len(out) - item * 1000, 1000))
            )
            ops.store(output, [i], function(*(ops.load(x, [i]) for x in inputs)))

        builder.kernel("map", -(-len(out) // 1000), run)
        program = builder.finish("tile")
    runner(program, "native", target)(**{f"x{n}": x for n, x in enumerate([*arrays, out])})
    return out


def every_value(name):
    size_bytes = np.dtype(TYPES[name]).itemsize
    return np.arange(1 << 8 * size_bytes, dtype=f"u{size_bytes}").view(TYPES[name])


@np.errstate(all="ignore")
def assert_converts(values, result, target):
    ours, theirs = elementwise(lambda x: x, result, values, target=target), values.astype(result)
    nan, bits = np.isnan(values), f"u{ours.itemsize}"
    np.testing.assert_array_equal(np.isnan(ours), nan)
    np.testing.assert_array_equal(ours[~nan].view(bits), theirs[~nan].view(bits))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["f16", "bf16", "e4m3fn", "e4m3fnuz", "e5m2"])
def test_widening_is_exact(name, target):
    assert_converts(every_value(name), np.float32, target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_narrowing_rounds_to_the_nearest_even(name, target):
    # Every pattern of the upper 20 bits, and the last bit either side, covers every tie.
    upper = np.arange(1 << 20, dtype=np.uint32) << 12
    assert_converts(
        np.concatenate([upper - 1, upper, upper + 1]).view(np.float32), TYPES[name], target
    )


@pytest.mark.parametrize("target", ["host", "scalar"])
@pytest.mark.parametrize("result", [np.int32, np.int64])
def test_floats_saturate_as_integers(result, target):
    values = np.array([0.9, -0.9, -2.5, 1e30, -1e30, np.inf, -np.inf, np.nan], np.float32)
    low, high = np.iinfo(result).min, np.iinfo(result).max
    ours = elementwise(lambda x: x, result, values, target=target)
    assert ours.tolist() == [0, 0, -2, high, low, high, low, 0]


@pytest.mark.parametrize("target", ["host", "scalar", "64-byte", "16-byte"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["exp_nonpositive", "exp", "exp2", "log", "log2", "tanh"])
@np.errstate(all="ignore")
def test_elementary_functions_to_a_few_last_places(rng, name, dtype, target):
    info = np.finfo(dtype)
    anything = rng.integers(0, 256, 400_000, np.uint8).view(dtype)
    ranges = [rng.uniform(-reach, reach, 30_000) for reach in (2, 20, 130, 1100)]
    special = [0, -0.0, 1, np.inf, -np.inf, np.nan, info.max, info.min, info.tiny]
    x = np.concatenate([anything, *ranges, special]).astype(dtype)
    x = x[~((x != 0) & (abs(x) < info.tiny))]  # kernels treat denormals as zero
    x = -abs(x) if name == "exp_nonpositive" else x
    ours = elementwise(lambda x: current().apply(name, x), dtype, x, target=target)
    exact = getattr(np, name.removesuffix("_nonpositive"))(x.astype(np.longdouble)).astype(dtype)
    # In f32, log2(e) itself is rounded, which costs a sixth of a last place per unit of x.
    places = 4 + (
        np.minimum(abs(x), 100) / 6
        if name in ("exp", "exp_nonpositive") and dtype == np.float32
        else 0
    )
    close = abs(ours - exact) <= places * info.eps * abs(exact) + 4 * info.tiny
    right = (close & np.isfinite(exact)) | (ours == exact) | (np.isnan(ours) & np.isnan(exact))
    assert right.all(), (x[~right], ours[~right], exact[~right])
    if name == "exp_nonpositive":
        assert ours[x == -np.inf].tolist() == [0, 0]
        assert (ours[x == 0] == 1).all()


@pytest.mark.parametrize("target", ["host", "scalar"])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("function", [lambda a, b: a // b, lambda a, b: a % b], ids=["//", "%"])
@np.errstate(all="ignore")
def test_integer_division_rounds_down_and_never_traps(rng, function, dtype, target):
    info = np.iinfo(dtype)
    values = [0, 1, -1, 2, -2, 7, -7, info.max, info.min + 1, *rng.integers(info.min, info.max, 40)]
    a, b = (x.ravel() for x in np.meshgrid(*[np.array(values, dtype)] * 2))
    np.testing.assert_array_equal(elementwise(function, dtype, a, b, target=target), function(a, b))
