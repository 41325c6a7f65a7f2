"""The backward pass as a program. With the tiles of `retrace.py`:

    d_q = scale * d_scaled k        d_k = scale * d_scaled^T q        d_v = weights^T d_out

An item owns a tile of rows or of keys, and sums their gradients over the other axis, so no two
items write to one place. In every kernel `query_tile` sizes the owned axis, and `key_tile` the
streamed one.

Two sweeps, one for each side, take seven products. With `accumulates_d_q` one sweep takes five:
the item that owns keys also adds their terms of d_q into a workspace.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from attnc.algorithm.addressing import Entry, Problem, unravel
from attnc.algorithm.backward.mask_gradient import MaskGradient
from attnc.algorithm.backward.retrace import Retracer
from attnc.algorithm.backward.row_terms import RowTerms, all_rows, row_number, with_owned
from attnc.algorithm.scores import Run, run_of
from attnc.algorithm.sweep import Carried, over_visible
from attnc.ir import ops
from attnc.ir.builder import Builder, building
from attnc.ir.nodes import Program, Tensor, Value
from attnc.op.attention_op import AttentionOp
from attnc.op.schedule import Tiling

# For each gradient: the role of its columns, the streamed operand that it sums, and its factor.
_RECIPES = {
    "d_q": ("head_dim", "k", "scale"),
    "d_k": ("head_dim", "q", "scale"),
    "d_v": ("value_dim", "d_out", "v_scale"),
}
_MOST_PARTS = 8
_KEYS_PER_PART = 256
_ENTRIES_PER_CORE = 4


def sweeps_once(op: AttentionOp, tiling: Tiling) -> bool:
    return tiling.accumulates_d_q and _has_whole_columns(op, tiling)


def _has_whole_columns(op: AttentionOp, tiling: Tiling) -> bool:
    return tiling.value_tile >= max(op.head_dim, op.value_dim)


def backward(op: AttentionOp, tiling: Tiling) -> Program:
    with building() as builder:
        problem = Problem(builder, op, tiling)
        terms = RowTerms(builder, problem, tiling)
        if sweeps_once(op, tiling):
            _OneSweep(builder, problem, tiling, terms)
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
    tiles = ops.ceil_div(
        problem.count(op.roles.query if owns_rows else op.roles.key), tiling.query_tile
    )
    pieces = max(1, -(-getattr(op, _RECIPES[names[0]][0]) // tiling.value_tile))

    def run(item: Value) -> None:
        batch, tile, piece = unravel(item, [tiles, pieces])
        entry = Entry(problem, batch)

        def own(owned: Run) -> None:
            _sum_gradients(Retracer(entry, owned, tiling, terms), names, piece)

        # Under a causal mask late rows and early keys have the most work, so they go first.
        name, tile = ("row", tiles - 1 - tile) if owns_rows else ("key", tile)
        with_owned(entry, name, tiling, tile, own)

    name = "d_" + "".join(name.removeprefix("d_") for name in names)
    builder.kernel(name, problem.count(op.roles.batch) * tiles * pieces, run)


def _sum_gradients(
    retracer: Retracer,
    names: Sequence[str],
    piece: Value,
    also: Callable[[Run, Value], None] = lambda run, d_scaled: None,
) -> None:
    """Sweep, and store one piece of the owned tile's gradients. `also` sees each streamed tile."""
    entry, owned, problem = retracer.entry, retracer.owned, retracer.entry.problem
    columns = {name: retracer.columns(_RECIPES[name][0], piece) for name in names}

    def add(sums: Carried, run: Run, mixed: Value) -> Carried:
        tile, grown = retracer.retrace(run, mixed), []
        for name, total in zip(names, sums, strict=True):
            vectors = retracer.factor(_RECIPES[name][1], run, columns[name])
            vectors = retracer.harmless(vectors) if name == "d_q" else vectors
            shares = tile.weights if name == "d_v" else tile.d_scaled
            grown.append((total + ops.contract(shares, vectors, run.axis)).named(name))
        also(run, tile.d_scaled)
        return grown

    reach = entry.key_range if retracer.owns_rows else functools.partial(_row_range, entry)
    first, last = reach(owned.start, ops.extent_of(owned.axis))
    zeros = [ops.full((owned.axis, columns[name].axis), 0, problem.op.sum_type) for name in names]
    for name, total in zip(names, over_visible(retracer, first, last, zeros, add), strict=True):
        factor = problem.factor(_RECIPES[name][2])
        entry.store(name, {**owned.at, **columns[name].at}, total * factor)


def _row_range(entry: Entry, first_key: Value, key_count: Value) -> tuple[Value, Value]:
    """Where the rows that might see these keys begin and end."""
    problem, op = entry.problem, entry.problem.op
    if not op.band:
        return ops.const(0), entry.rows
    per_position = problem.per_position(op.roles.key, op.names.key)
    first = first_key // per_position - entry.offset
    last = (first_key + key_count - 1) // per_position - entry.offset
    stop = ops.clamp(last + problem.scalar("left") + 1, 0, entry.queries)
    start = ops.clamp(first - problem.scalar("right"), 0, stop)
    return start * entry.rows_per_query, stop * entry.rows_per_query


class _OneSweep:
    """An entry's tiles of keys are dealt out to parts, and each part sums its own terms of d_q.

    The parts depend on the entry's length alone, and are added up in order. If there are too few
    entries to keep the cores busy, every part is an item with a slot of its own in the workspace.
    Otherwise one item does them in turn, and two slots serve. The bits are the same either way.
    """

    def __init__(self, builder: Builder, problem: Problem, tiling: Tiling, terms: RowTerms) -> None:
        op = problem.op
        self._problem, self._tiling, self._terms = problem, tiling, terms
        self._keys_per_position = problem.per_position(op.roles.key, op.names.key)
        entries, cores = problem.count(op.roles.batch), problem.scalar("cores")
        self._in_turn = cores.eq(1) | (entries >= cores * _ENTRIES_PER_CORE)
        most_parts = self._parts(problem.size(op.names.key))
        self._items = ops.where(self._in_turn, 1, most_parts)  # for each entry
        slots = ops.where(self._in_turn, ops.minimum(most_parts, 2), most_parts)
        shape = (slots, all_rows(problem), ops.const(op.head_dim))
        self._partials = builder.declare(Tensor("partial_d_q", op.sum_type, 3, 2, True, shape))
        self._row_tiles = ops.ceil_div(problem.count(op.roles.query), tiling.key_tile)
        builder.kernel("d_qkv", entries * self._items, self._sweep)
        builder.kernel("combine", entries * self._row_tiles, self._combine)

    def _parts(self, positions: Value) -> Value:
        return ops.clamp(positions * self._keys_per_position // _KEYS_PER_PART, 1, _MOST_PARTS)

    def _columns(self, entry: Entry) -> Run:
        """Here head_dim lies across the lanes, as it does in memory, so nothing is transposed."""
        op = self._problem.op
        axis = ops.span("head_dim", max(op.head_dim, 1), op.head_dim, across_lanes=True)
        return run_of(entry, op.roles.head_dim, axis, ops.const(0))

    def _rows(self, entry: Entry, start: Value) -> Run:
        step = self._tiling.key_tile
        axis = ops.span("row", step, ops.minimum(entry.rows - start, step))
        return run_of(entry, self._problem.op.roles.query, axis, start)

    def _place(self, entry: Entry, slot: Value, rows: Run, columns: Run) -> list[Value]:
        first = row_number(entry, dict.fromkeys(rows.at, ops.const(0)))
        return [slot, first + rows.flat, columns.flat]

    def _sweep(self, item: Value) -> None:
        batch, own_part = unravel(item, [self._items])
        entry, tiling = Entry(self._problem, batch), self._tiling
        parts, columns = self._parts(entry.keys), self._columns(entry)
        tiles = ops.ceil_div(entry.keys * self._keys_per_position, tiling.query_tile)

        def add_to(slot: Value, rows: Run, terms: Value) -> None:
            place = self._place(entry, slot, rows, columns)
            ops.store(self._partials, place, ops.load(self._partials, place) + terms)

        def clear(slot: Value, start: Value) -> None:
            place = self._place(entry, slot, self._rows(entry, start), columns)
            ops.store(self._partials, place, ops.const(0, self._partials.dtype))

        def hand_in(slot: Value, start: Value) -> None:
            rows = self._rows(entry, start)
            terms = ops.load(self._partials, self._place(entry, slot, rows, columns))
            add_to(ops.const(0), rows, terms)

        def own(slot: Value, keys: Run) -> None:
            retracer = Retracer(entry, keys, tiling, self._terms)
            k = entry.load("k", {**keys.at, **columns.at}).to(retracer.factor_type)
            k = retracer.harmless(ops.broadcast(k, (keys.axis, columns.axis)).named("k"))

            def add_d_q(rows: Run, d_scaled: Value) -> None:
                add_to(slot, rows, ops.contract(d_scaled, k, keys.axis).named("d_q"))

            _sum_gradients(retracer, ("d_k", "d_v"), ops.const(0), add_d_q)

        def do_part(part: Value) -> None:
            slot = ops.where(self._in_turn, ops.minimum(part, 1), part)

            def do_tile(turn: Value) -> None:
                # Dealt back and forth, so that under a causal mask all parts get equal work.
                tile = turn * parts + ops.where((turn % 2).eq(0), part, parts - 1 - part)
                with_owned(entry, "key", tiling, tile, functools.partial(own, slot))

            ops.repeat(0, entry.rows, tiling.key_tile, functools.partial(clear, slot))
            ops.repeat(0, ops.ceil_div(tiles, parts), 1, do_tile)
            rows = ops.where(self._in_turn & (part > 0), entry.rows, 0)
            ops.repeat(0, rows, tiling.key_tile, functools.partial(hand_in, slot))

        stop = ops.where(self._in_turn, parts, ops.minimum(own_part + 1, parts))
        ops.repeat(own_part, stop, 1, do_part)

    def _combine(self, item: Value) -> None:
        batch, tile = unravel(item, [self._row_tiles])
        entry, start = Entry(self._problem, batch), tile * self._tiling.key_tile

        def run() -> None:
            rows, columns = self._rows(entry, start), self._columns(entry)

            def part(slot: Value) -> Value:
                return ops.load(self._partials, self._place(entry, slot, rows, columns))

            slots = ops.where(self._in_turn, 1, self._parts(entry.keys))
            (total,) = ops.loop(1, slots, 1, [part(ops.const(0))], lambda i, x: [x[0] + part(i)])
            entry.store("d_q", {**rows.at, **columns.at}, total * self._problem.factor("scale"))

        ops.when(start < entry.rows, run)
