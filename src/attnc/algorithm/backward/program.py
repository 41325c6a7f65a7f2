"""The backward pass as a program. With the tiles of `retrace.py`:

    d_q = scale * d_scaled k        d_k = scale * d_scaled^T q        d_v = weights^T d_out

An item owns a tile of rows or of keys, and sums their gradients over the other axis, so no two
items write to one place. In every kernel `query_tile` sizes the owned axis, and `key_tile` the
streamed one.

Two sweeps, one for each side, take seven products. With `accumulates_d_q` there is only the one
of `one_sweep.py`, which takes five.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from attnc.algorithm.addressing import Entry, Problem, unravel
from attnc.algorithm.backward.mask_gradient import MaskGradient
from attnc.algorithm.backward.mending import Mending
from attnc.algorithm.backward.one_sweep import OneSweep
from attnc.algorithm.backward.retrace import Retracer, may_hide
from attnc.algorithm.backward.row_terms import RowTerms, with_owned
from attnc.algorithm.backward.sums import RECIPES, Sums, reach
from attnc.algorithm.scores import Run
from attnc.algorithm.tiles import Tiles
from attnc.ir.builder import Builder, building
from attnc.ir.nodes import Program, Value
from attnc.op.attention_op import AttentionOp
from attnc.op.schedule import Tiling


def sweeps_once(op: AttentionOp, tiling: Tiling) -> bool:
    return tiling.accumulates_d_q and _has_whole_columns(op, tiling)


def _has_whole_columns(op: AttentionOp, tiling: Tiling) -> bool:
    return tiling.value_tile >= max(op.head_dim, op.value_dim)


def backward(op: AttentionOp, tiling: Tiling) -> Program:
    with building() as builder:
        problem = Problem(builder, op, tiling)
        terms = RowTerms(builder, problem, tiling)
        if sweeps_once(op, tiling):
            OneSweep(builder, problem, tiling, terms)
        else:
            of_keys = [("d_k", "d_v")] if _has_whole_columns(op, tiling) else [("d_k",), ("d_v",)]
            for names in [("d_q",), *of_keys]:
                _add_sweep(builder, problem, tiling, terms, names)
        if "d_mask" in op.results:
            MaskGradient(builder, problem, tiling, terms)
        return builder.finish("tile")


def _add_sweep(
    builder: Builder, problem: Problem, tiling: Tiling, terms: RowTerms, names: Sequence[str]
) -> None:
    """A kernel for the gradients `names`, all of one side."""
    op, owns_rows = problem.op, names[0] == "d_q"
    tiles = Tiles(problem, "q" if owns_rows else "kv", tiling.query_tile)
    pieces = max(1, -(-getattr(op, RECIPES[names[0]][0]) // tiling.value_tile))
    items = tiles.count * pieces
    is_unguarded = owns_rows and may_hide(op) and not tiling.guards_values
    mending = Mending(builder, tiling, terms, items) if is_unguarded else None

    def sweep(item: Value, entry: Entry, owned: Run, piece: Value) -> None:
        sums = Sums(Retracer(entry, owned, tiling, terms), names, piece)
        sums.store(totals := sums.swept(*reach(entry, owned), sums.zeros()))
        if mending:
            mending.note(item, entry, owned, totals[0])

    def run(work: Callable[[Value, Entry, Run, Value], None], item: Value) -> None:
        index, piece = unravel(item, [pieces])
        (entry, tile), name = tiles.in_turn(index, tiling.card), "row" if owns_rows else "key"
        with_owned(entry, name, tiling, tile, lambda owned: work(item, entry, owned, piece))

    name = "d_" + "".join(name.removeprefix("d_") for name in names)
    builder.kernel(name, items, partial(run, sweep))
    if mending:
        builder.kernel("mend", items, partial(run, mending.mend))
