"""The verifier, the printer, and the interpreter's own checks."""

from dataclasses import replace

import numpy as np
import pytest
from support.arrays import qkv
from support.running import LEVELS, lowering_of, runner

from attnc.ir import ops
from attnc.ir.builder import building, current
from attnc.ir.dtypes import F16, F32, I32
from attnc.ir.nodes import Axis, Tensor
from attnc.ir.printer import print_program
from attnc.ir.verify import MalformedProgram, verify
from attnc.runtime.checked_memory import OutOfBounds

X, OUT = Tensor("x", F32, 1, 0), Tensor("out", F32, 1, 0, written=True)


def program_of(body):
    """`body(i, x[i])` gives out[i]."""
    with building() as builder:
        builder.declare(X)
        builder.declare(OUT)

        def run(_):
            i = ops.iota(Axis("i", 8))
            ops.store(OUT, [i], body(i, ops.load(X, [i])))

        builder.kernel("test", 1, run)
        return builder.finish("tile")


def escaping(i, x):
    inside = []
    ops.when(ops.present(X), lambda: inside.append(x + 1) or ops.store(OUT, [i], inside[0]))
    return inside[0]


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        (lambda i, x: x + i, "mixes the types"),
        (lambda i, x: x.to(F16) + x.to(F16), "only for storage"),
        (lambda i, x: x & x, "not defined for f32"),
        (lambda i, x: ops.tanh(i), "not defined for i64"),
        (lambda i, x: ops.where(i, x, x + 1), "boolean condition"),
        (lambda i, x: i.bits_as(F32), "size of an element"),
        (lambda i, x: current().apply("add", x), "number of operands"),
        (lambda i, x: current().apply("quotient", i, i), "not an operation of tile IR"),
        (lambda i, x: ops.load(X, [i, i, i]), "3 indices"),
        (lambda i, x: ops.load(X, [i.to(I32)]), "indices of type"),
        (lambda i, x: ops.store(X, [i], x) or x, "writes to an input"),
        (lambda i, x: ops.store(OUT, [0], x) or x, "several elements to one place"),
        (lambda i, x: ops.branch(x > 0, lambda: [x], lambda: [-x])[0], "steered by scalars"),
        (lambda i, x: ops.branch(ops.present(X), lambda: [x], lambda: [i])[0], "yields types"),
        (escaping, "outside the block"),
    ],
)
def test_the_verifier_finds(body, fault):
    with pytest.raises(MalformedProgram, match=fault):
        verify(program_of(body))


def test_each_level_refuses_the_others_operations(rng):
    lowering = lowering_of(*qkv(rng, 1, 9))
    for level, other in (LEVELS, LEVELS[::-1]):
        program = verify(getattr(lowering, level))
        with pytest.raises(MalformedProgram):
            verify(replace(program, level=other))


def test_printing_tells_programs_apart():
    bodies = [
        lambda i, x: x,
        lambda i, x: x + 1,
        lambda i, x: x + 2,
        lambda i, x: 2 + x,
        lambda i, x: x - 2,
    ]
    assert len({print_program(program_of(body)) for body in bodies}) == len(bodies)


@pytest.mark.parametrize("queries", [1, 40])
def test_every_stage_prints_the_same_each_time(rng, queries):
    arrays, options = qkv(rng, queries, 40), {"mask_mod": lambda b, h, p, key: p % 3 < key}
    first, second = (lowering_of(*arrays, **options) for _ in range(2))
    for stage in ("tile", "placed", "plan", "lane", "llvm"):
        assert first.text(stage) == second.text(stage) != ""


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("shift", [-1, 1])
def test_the_interpreter_catches_an_access_outside_an_array(level, shift):
    run = runner(program_of(lambda i, x: ops.load(X, [i + shift])), level)
    with pytest.raises(OutOfBounds):
        run(x=np.zeros(8, np.float32), out=np.zeros(8, np.float32))
