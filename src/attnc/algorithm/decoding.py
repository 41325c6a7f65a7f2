"""A tile of a quantised K or V: a load, and the steps from each stored number to its value."""

from __future__ import annotations

import math

from attnc.algorithm.addressing import Coordinates, Entry
from attnc.ir import ops
from attnc.ir.dtypes import I32, U4X2
from attnc.ir.nodes import Axis, Value
from attnc.op.attention_op import Scaling


def decoded(
    entry: Entry,
    name: str,
    at: Coordinates,
    upcoming: Coordinates | None,
    columns: Axis,
    start: Value,
) -> Value:
    """`columns` is the tile's axis along head_dim or value_dim, and begins at `start`."""
    problem, op = entry.problem, entry.problem.op
    tensor, indices = problem.tensors[name], entry.indices(name, at)
    later = entry.indices(name, {**at, **upcoming}) if upcoming else []
    counted = start + ops.iota(columns)

    def run_of(index: Value, run: int) -> Value:
        if index is not counted:
            return index // run
        return ops.run_number(
            index, run, run if start.constant == 0 else math.gcd(run, columns.size)
        )

    def load(scaling: Scaling) -> Value:
        places = [
            index // problem.scalar(scaling.run_name(dim)) if run is None
            else run_of(index, run) if run else ops.const(0)
            for dim, (index, run) in enumerate(zip(indices, scaling.runs, strict=True))
        ]  # fmt: skip
        return ops.load(problem.tensors[scaling.name], places).to(op.sum_type)

    if op.operands[name].dtype is U4X2:
        pairs = ops.load(tensor, *([*x[:-1], run_of(x[-1], 2)] for x in (indices, later) if x))
        stored = ops.decode("nibble", pairs.to(I32), indices[-1].to(I32))
    else:
        stored = ops.load(tensor, indices, later)
    tile = stored.to(op.sum_type)
    if zero := op.scaling(f"{name}_zeros"):
        tile = ops.decode("sub", tile, load(zero))
    scale = op.scaling(f"{name}_scales")
    assert scale is not None
    return ops.decode("mul", tile, load(scale))
