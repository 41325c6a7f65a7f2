"""Every function that a mod can use gives what it gives when run eagerly."""

import math
import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as functional
from support.mod_functions import TORCH_FLOAT_UNARY, compare, named, traced_values
from support.running import interpreted

INTEGERS = [0, 1, -1, 2, -2, 3, -7, 12, 31, 32, 63, 64, 100, -129, 70_000]
EXTREMES = [0, 1, -1, 3, -(2**31), 2**31 - 1]
WIDE = [*EXTREMES, 2**31, 2**40 + 5, -(2**63), 2**63 - 1]
FLOATS = [0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.5, 3.0, -3.75, 1e-3, -1e-5, 0.1, 11.3, -20.0]
SPECIAL = [*FLOATS, math.inf, -math.inf, math.nan]


class _Methods:
    def __getattr__(self, name):
        return lambda x, *rest: getattr(x, name)(*rest)


METHODS = _Methods()
TORCH_BINARY = (
    "add sub subtract mul multiply min max minimum maximum lt le gt ge eq ne less less_equal "
    "greater greater_equal not_equal logical_and logical_or logical_xor"
)
TORCH_BITS = "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"
TORCH_DIVISIONS = "div divide true_divide floor_divide remainder fmod"
NUMPY_UNARY = (
    "negative positive abs fabs square sign exp exp2 expm1 log log2 log10 log1p tanh sqrt "
    "reciprocal floor ceil trunc rint round isnan isinf isfinite logical_not"
)
NUMPY_BINARY = (
    "add subtract multiply divide minimum maximum less less_equal greater greater_equal equal "
    "not_equal logical_and logical_or logical_xor"
)


@pytest.mark.parametrize("module", [torch, METHODS], ids=["functions", "methods"])
class TestTorch:
    def test_of_floats(self, module):
        functions = named(module, TORCH_FLOAT_UNARY, 1) | named(module, TORCH_BINARY, 2)
        compare(functions, SPECIAL, torch.float64)

    def test_of_integers(self, module):
        unary = "neg abs square sign relu bitwise_not logical_not floor ceil trunc round"
        functions = named(module, unary, 1) | named(module, f"{TORCH_BINARY} {TORCH_BITS}", 2)
        compare(functions, INTEGERS, torch.int64, exact=True)

    @pytest.mark.parametrize("values", [INTEGERS, FLOATS], ids=["integers", "floats"])
    def test_divisions(self, module, values):
        functions = named(module, TORCH_DIVISIONS, 2) | {
            "floor": lambda x, y: x.div(y, rounding_mode="floor"),
            "trunc": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
        }
        if values is INTEGERS:  # torch gives their true quotient in f32
            functions = {
                k: f for k, f in functions.items() if k not in ("div", "divide", "true_divide")
            }
        dtype = torch.int64 if values is INTEGERS else torch.float64
        compare(functions, values, dtype, others=values[1:])


def test_numpy_of_floats():
    compare(named(np, NUMPY_UNARY, 1) | named(np, NUMPY_BINARY, 2), SPECIAL, np.float64)


def test_numpy_functions_that_are_built_from_others():
    unary = named(np, "sinh cosh signbit", 1)
    binary = named(np, "fmin fmax hypot copysign logaddexp float_power", 2)
    compare(unary | binary, [*FLOATS, math.inf, math.nan], np.float64)
    compare(named(np, "sin cos", 1), [*FLOATS, 100.0, -1234.5], np.float64)


def test_in_single_precision():
    functions = named(torch, TORCH_FLOAT_UNARY, 1) | named(torch, "pow div", 2)
    compare(functions, FLOATS, torch.float32, others=FLOATS[:10], sums=torch.float32)


def _halves(functions):
    """An f64 score cannot show all 64 bits at once."""
    return {
        f"{name} >> {shift}": lambda x, y, f=f, shift=shift: (f(x, y) >> shift) & 0xFFFFFFFF
        for name, f in functions.items()
        for shift in (0, 32)
    }


def test_integer_operators_wrap_at_64_bits():
    functions = named(operator, "add sub mul floordiv mod and_ or_ xor lshift rshift", 2)
    compare(_halves(functions | named(operator, "neg abs invert", 1)), WIDE, np.int64, exact=True)


@pytest.mark.parametrize("dtype", [np.int32, np.int8, np.uint8, np.uint32])
def test_narrow_tables_are_read_as_64_bit_integers(dtype):
    functions = named(operator, "add sub mul floordiv mod and_ xor lshift rshift lt", 2)
    functions |= named(operator, "neg abs invert", 1)
    functions |= {"// -1": lambda x, y: x // -1, "% -1": lambda x, y: x % -1}
    widened = {
        name: lambda x, y, f=f: f(x.astype(np.int64), y.astype(np.int64))
        for name, f in functions.items()
    }
    compare(widened, np.array(EXTREMES).astype(dtype).tolist(), dtype, exact=True)


def test_python_numbers_on_either_side():
    names = "add sub mul truediv floordiv mod lt le gt ge eq ne and_ or_ xor"
    functions = {}
    for name, f in named(operator, names, 2).items():
        functions[f"x {name} -5"] = lambda x, y, f=f: f(x, -5)
        functions[f"7 {name} y"] = lambda x, y, f=f: f(7, y)
        functions[f"np 7 {name} y"] = lambda x, y, f=f: f(np.int64(7), y)
    compare(functions, INTEGERS, np.int64, others=INTEGERS[1:])


def test_a_tensor_on_the_left():
    names = "add sub mul floordiv mod lt le gt ge eq ne and_ or_ xor lshift rshift"
    functions = {
        name: lambda x, y, f=f: f(torch.tensor([7]), y)
        for name, f in named(operator, names, 2).items()
    }
    compare(functions, [0], torch.int64, others=[1, 2, 7, 12, -3], exact=True)


def test_booleans():
    functions = named(operator, "and_ or_ xor add mul eq ne lt ge", 2) | named(
        operator, "invert", 1
    )
    functions |= named(torch, "minimum maximum", 2) | {"int": lambda x, y: x.int() - y.long()}
    compare(functions, [False, True], torch.bool, exact=True)


def test_powers():
    functions = {"pow": operator.pow, "2 ** x": lambda x, y: 2**x, "x ** 2": lambda x, y: x**2}
    floats = {
        "x ** 0.5": lambda x, y: x**0.5,
        "x ** -1": lambda x, y: x**-1,
        "x ** 3": lambda x, y: x**3,
    }
    compare(functions | floats, FLOATS, torch.float64)
    compare(
        functions, [0, 1, -1, 2, -3, 5], torch.int64, others=[0, 1, 2, 3, 7, 20, -1, -2], exact=True
    )


def test_choices_and_bounds():
    def augmented(x, y):
        x = x + 0
        x += y
        x *= 2
        return x

    def in_place(x, y):
        copy = x.clone()
        copy.add_(y).clamp_(min=0)
        copy.masked_fill_(y > 2, 5)
        return copy - x.clone().zero_().fill_(3).copy_(x.expand_as(y))

    functions = {
        "where": lambda x, y: torch.where(x > y, x, -y),
        "where of numbers": lambda x, y: torch.where(x > y, 1.0, -math.inf),
        "where by name": lambda x, y: torch.where(condition=x > y, input=x, other=y),
        "where method": lambda x, y: x.where(x > 0, y),
        "masked_fill": lambda x, y: x.masked_fill(y < 0, -math.inf),
        "clamp": lambda x, y: torch.clamp(x, -1, 2),
        "clamp by name": lambda x, y: x.clamp(max=y),
        "clip": lambda x, y: torch.clip(input=x, min=y),
        "clamp_min": lambda x, y: x.clamp_min(0.5).clamp_max(2),
        "alpha": lambda x, y: torch.add(x, y, alpha=3).sub(y, alpha=2),
        "other by name": lambda x, y: torch.maximum(x, other=y) + x.mul(other=y),
        "softplus": lambda x, y: functional.softplus(x) + functional.relu(y),
        "special": lambda x, y: torch.special.expit(x) + torch.special.exp2(y),
        "augmented": augmented,
        "in place": in_place,
        "like": lambda x, y: torch.zeros_like(x) + torch.ones_like(x) + torch.full_like(x, 3),
        "new": lambda x, y: (
            x + x.new_ones(()) + x.new_zeros(()) + x.new_full((), 2) + x.new_tensor(4)
        ),
    }
    compare(functions, SPECIAL, torch.float64)
    functions = {
        "where": lambda x, y: np.where(x > y, x, 0),
        "clip": lambda x, y: np.clip(x, -1, y) + x.clip(0, None),
        "divmod": lambda x, y: divmod(x, 4)[0] * 10 + np.divmod(y, 3)[1],
        "bits": lambda x, y: np.left_shift(np.invert(x), 2) + np.right_shift(y, 1),
        "power": lambda x, y: np.power(x, 3) + np.mod(x, 5) + np.fmod(y, 5),
        "like": lambda x, y: np.zeros_like(x) + np.ones_like(x) + np.full_like(x, 3),
    }
    compare(functions, INTEGERS, np.int64, exact=True)


def test_pythons_own_functions():
    values, functions = np.array(FLOATS), [math.floor, math.ceil, round, abs, operator.pos]
    found = traced_values([lambda x, y, f=f: f(x) for f in functions], values, values)
    np.testing.assert_array_equal(found, [[f(x) for x in FLOATS] for f in functions])


def test_casts():
    functions = named(METHODS, "int long bool half bfloat16 float double contiguous", 1) | {
        "to": lambda x, y: x.to(torch.int32) + y.to(dtype=torch.int64),
        "to a device": lambda x, y: x.to(y.device).to("cpu", torch.float16),
        "to another": lambda x, y: x.long().to(y) / 2 + x.long().type_as(y) + x.type(torch.int16),
        "to its dtype": lambda x, y: (x > 0).to(y.dtype) / 4,
        "wrapping": lambda x, y: (x * 40).long().to(torch.int8),
    }
    functions = {name: lambda x, y, f=f: f(x, y).double() for name, f in functions.items()}
    compare(functions, FLOATS, torch.float64, others=[1.5], exact=True)
    functions = {
        "astype": lambda x, y: x.astype(int) + x.astype(np.float16).astype(float),
        "bool": lambda x, y: x.astype(bool),
    }
    compare(functions, FLOATS, np.float64, others=[1.5], exact=True)


def test_in_lane_ir():
    functions = named(torch, "exp log tanh sqrt floor", 1) | named(torch, "maximum", 2)
    compare(functions, SPECIAL, torch.float64, others=[0.5], runs=[interpreted("lane")])
    functions = named(operator, "floordiv mod lshift rshift", 2)
    compare(_halves(functions), EXTREMES, np.int64, exact=True, runs=[interpreted("lane")])
