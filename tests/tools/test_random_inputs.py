"""Random arguments give the op the sizes that were asked for, whatever lies between."""

import pytest
from support.command_line import cli as cli
from support.mlir import YIELD, maps

from attnc.tools.sweep import plots
from attnc.tools.tuning.bench import Bench

OPEN = "tensor<?x?x4xf32>"
CASES = {  # the arguments, the ops that make %q, %k and %v of them, and the sizes that result
    "a cache is joined": (
        f"%q: {OPEN}, %old: {OPEN}, %new: {OPEN}",
        f"""%k = tensor.concat dim(1) %old, %new : ({OPEN}, {OPEN}) -> {OPEN}
        %v = arith.negf %k : {OPEN}""",
        "batch=3,query=5,key=9",
    ),
    "only an elementwise op ties an argument to the rest": (
        f"%x: {OPEN}, %gate: {OPEN}, %k: {OPEN}, %v: {OPEN}",
        f"%q = arith.mulf %x, %gate : {OPEN}",
        "batch=3,query=5,key=9",
    ),
    "pages hold the keys": (
        f"%q: {OPEN}, %pages: tensor<?x?x4x4xf32>",
        f"""%k = tensor.collapse_shape %pages [[0], [1, 2], [3]] : tensor<?x?x4x4xf32> into {OPEN}
        %v = arith.negf %k : {OPEN}""",
        "batch=3,query=5,key=12",
    ),
    "heads are folded into the batch": (
        "%x: tensor<?x2x?x4xf32>, %y: tensor<?x2x?x4xf32>",
        f"""%q = tensor.collapse_shape %x [[0, 1], [2], [3]] : tensor<?x2x?x4xf32> into {OPEN}
        %k = tensor.collapse_shape %y [[0, 1], [2], [3]] : tensor<?x2x?x4xf32> into {OPEN}
        %v = arith.negf %k : {OPEN}""",
        "batch=4,query=5,key=9",
    ),
}
DIMS = "--dims=batch=3,query=5,key=9"


def write(path, arguments, before):
    path.write_text(f"""func.func @main({arguments}) -> {OPEN} {{
      {before}
      %scale = arith.constant 0.5 : f32
      %out = iree_linalg_ext.attention <{maps()}>
          ins(%q, %k, %v, %scale : {OPEN}, {OPEN}, {OPEN}, f32) outs(%q : {OPEN}) {YIELD} -> {OPEN}
      return %out : {OPEN}
    }}""")
    return path


@pytest.mark.parametrize("name", CASES)
def test_the_op_gets_its_sizes_or_the_next_that_it_can(cli, tmp_path, name):
    arguments, before, sizes = CASES[name]
    status, _, errors = cli("run", write(tmp_path / "a.mlir", arguments, before), DIMS, "--check")
    assert (status, "warning" in errors, "Random integers" in errors) == (0, False, False)
    assert f"The dynamic sizes are {sizes};" in errors


def test_a_sweep_takes_the_batch_that_the_function_can_make(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(Bench, "seconds", lambda *_: 1e-6)
    monkeypatch.setattr(plots, "draw", lambda *_: [])
    path = write(tmp_path / "a.mlir", *CASES["heads are folded into the batch"][:2])
    flags = "--tiles=4", "--schedule=fused=true", "-o", "study"
    status, _, errors = cli("sweep", path, DIMS, *flags)
    assert (status, "works out axis b, and makes it 4." in errors) == (0, True)


def test_random_integers_that_steer_the_op_are_named(cli, tmp_path):
    before = f"%k = arith.sitofp %codes : tensor<?x?x4xi32> to {OPEN}"
    path = write(tmp_path / "a.mlir", f"%q: {OPEN}, %codes: tensor<?x?x4xi32>, %v: {OPEN}", before)
    assert "Random integers are 0 or 1. If codes holds" in cli("run", path, DIMS)[2]
