"""The program behind `attnc.merge`: join finished results over disjoint sets of keys."""

from __future__ import annotations

from collections.abc import Sequence

from attnc.algorithm import softmax
from attnc.algorithm.addressing import unravel
from attnc.algorithm.softmax import Softmax
from attnc.ir import ops
from attnc.ir.builder import building
from attnc.ir.dtypes import DType
from attnc.ir.nodes import Axis, Program, Tensor, Value

_ROWS, _COLUMNS = 16, 128


def join(dtype: DType, sum_type: DType) -> Program:
    """outs[part, row, column] and lses[part, row] give out[row, column] and lse[row]."""
    with building() as builder:
        outs = builder.declare(Tensor("outs", dtype, 3, 2))
        lses = builder.declare(Tensor("lses", sum_type, 2, 1))
        out = builder.declare(Tensor("out", dtype, 2, 1, written=True))
        lse = builder.declare(Tensor("lse", sum_type, 1, 0, written=True))
        parts, rows, columns = map(builder.scalar, ("parts", "rows", "columns"))
        column_tiles = ops.maximum(ops.ceil_div(columns, _COLUMNS), 1)

        def run(item: Value) -> None:
            row_tile, column_tile = unravel(item, [column_tiles])
            row, i = _tile("row", _ROWS, row_tile, rows)
            column, j = _tile("value_dim", _COLUMNS, column_tile, columns)

            def add(part: Value, state: Sequence[Value]) -> Softmax:
                value = ops.load(outs, [part, i, j]).to(sum_type)
                return softmax.merge(
                    Softmax(*state), softmax.single(ops.load(lses, [part, i]), value)
                )

            state = Softmax(*ops.loop(0, parts, 1, softmax.empty(row, column, sum_type), add))
            result, total = softmax.finish(state, ops.const(1, sum_type))
            ops.store(out, [i, j], result)
            ops.when(column_tile.eq(0), lambda: ops.store(lse, [i], total))

        builder.kernel("join", ops.ceil_div(rows, _ROWS) * column_tiles, run)
        return builder.finish("tile")


def _tile(name: str, size: int, index: Value, length: Value) -> tuple[Axis, Value]:
    axis = ops.span(name, size, ops.minimum(length - index * size, size))
    return axis, index * size + ops.iota(axis)
