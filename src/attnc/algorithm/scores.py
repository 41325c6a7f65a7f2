"""One work item's rows, and what they make of a run of keys: scores, visibility and values.

The order is: scale, softcap, score_mod, float mask, then everything that hides keys.
"""

from __future__ import annotations

import functools
import operator
from math import inf
from typing import NamedTuple

from attnc.algorithm.mods import apply_formula, narrowed
from attnc.algorithm.problem import Coordinates, Entry, Problem
from attnc.algorithm.softmax import Values
from attnc.ir import ops
from attnc.ir.dtypes import BOOL, I8, I32
from attnc.ir.intervals import truth
from attnc.ir.nodes import Axis, Value
from attnc.op.attention_op import PAGE
from attnc.op.formula import Formula, Term
from attnc.op.schedule import Tiling


class Run(NamedTuple):
    """Neighbouring positions of one role: a tile's axis, and the coordinates along it."""

    axis: Axis
    start: Value
    at: Coordinates

    @property
    def flat(self) -> Value:
        return self.start + ops.iota(self.axis)


def run_of(entry: Entry, axes: tuple[str, ...], axis: Axis, start: Value) -> Run:
    return Run(axis, start, entry.problem.coordinates(axes, start + ops.iota(axis)))


def piece_of(entry: Entry, role: str, tile: int, start: Value) -> Run:
    """A tile of head_dim or value_dim."""
    axes = getattr(entry.problem.op.roles, role)
    size = entry.problem.op.static_count(axes)
    extent = tile if size and size % tile == 0 else ops.minimum(size - start, tile)
    return run_of(entry, axes, ops.span(role, tile, extent), start)


def _mask(entry: Entry, rows: Run, keys: Run) -> Value:
    mask = entry.load("mask", {**rows.at, **keys.at}).named("mask")
    return mask.to(entry.problem.op.sum_type) if mask.dtype.is_storage_only else mask


def mask_keeps(entry: Entry, rows: Run, keys: Run) -> Value:
    mask = _mask(entry, rows, keys)
    if mask.dtype is I8:  # only bit 0 counts, as in IREE
        mask &= 1
    return mask.ne(-inf if mask.dtype.is_float else 0)


def stages_values(problem: Problem, tiling: Tiling) -> Value:
    """Whether V is copied before use. For some tilings that hangs on how far apart its keys lie."""
    if tiling.compact_bytes is None:
        return ops.const(tiling.stage_values, BOOL)
    dim = problem.op.v.dims.index(problem.op.roles.key)
    return abs(ops.stride(problem.tensors["v"], dim)) > tiling.compact_bytes


class Scorer:
    def __init__(self, entry: Entry, rows: Run, tiling: Tiling) -> None:
        self._entry, self._problem, self._op = entry, entry.problem, entry.problem.op
        self._rows, self._tiling = rows, tiling
        self._whole: tuple[Run, Value] | None = None
        if tiling.head_tile >= self._op.head_dim:  # then Q is loaded once, for all keys
            self._whole = self._queries(ops.const(0))

    def prepare(self, start: Value) -> None:
        """Build whatever depends on the rows alone, so that a loop over keys finds it done."""
        no_keys = self.keys(start, start)
        self.scores(no_keys)
        if self._op.hides_keys:
            truth(self.visible(no_keys), (self._rows.axis, no_keys.axis), thorough=False)

    def keys(self, start: Value, stop: Value) -> Run:
        axis = ops.span("key", self._tiling.key_tile, stop - start)
        return run_of(self._entry, self._op.roles.key, axis, start)

    def scores(self, keys: Run) -> Value:
        """Before any key is hidden."""
        op, problem = self._op, self._problem
        scores = self._dot_products(keys) * problem.factor("scale")
        if op.softcap:
            cap = problem.factor("softcap")
            scores = cap * ops.tanh(scores * (1 / cap))
        if op.score_mod:
            scores = self._mod(op.score_mod, keys, scores)
        if op.mask and op.mask.dtype.is_float:
            scores += narrowed(_mask(self._entry, self._rows, keys), op.sum_type)
        return ops.broadcast(scores, (self._rows.axis, keys.axis)).named("scores")

    def visible(self, keys: Run) -> Value:
        op, conditions = self._op, []
        if op.band:
            p, key = self._coordinate("p", keys).to(I32), self._coordinate("key", keys).to(I32)
            conditions.append(p - self._problem.scalar("left").to(I32) <= key)
            conditions.append(key <= p + self._problem.scalar("right").to(I32))
        if op.mask:
            conditions.append(mask_keeps(self._entry, self._rows, keys))
        if op.mask_mod:
            conditions.append(self._mod(op.mask_mod, keys))
        visible: Value = functools.reduce(operator.and_, conditions)
        return visible

    def values(self, keys: Run, columns: Run) -> Values:
        tile = self._stream("v", keys, columns)
        staged = stages_values(self._problem, self._tiling)
        if staged.constant:  # then one copy serves every use
            return Values(ops.keep(tile).named("v"), ops.const(False, BOOL))
        return Values(tile, staged)

    def _queries(self, start: Value) -> tuple[Run, Value]:
        dims = piece_of(self._entry, "head_dim", self._tiling.head_tile, start)
        q = self._entry.load("q", {**self._rows.at, **dims.at}).to(self._op.sum_type)
        return dims, ops.broadcast(q, (self._rows.axis, dims.axis)).named("q")

    def _dot_products(self, keys: Run) -> Value:
        def part(dims: Run, q: Value) -> Value:
            k = self._stream("k", keys, dims)
            k = ops.keep(k).named("k") if self._tiling.stage_keys else k
            return ops.contract(q, k, dims.axis).named("scores")

        if self._whole:
            return part(*self._whole)
        # Every piece of head_dim is summed before the softmax sees any of it.
        zeros = ops.full((self._rows.axis, keys.axis), 0, self._op.sum_type)
        (total,) = ops.loop(
            0,
            self._op.head_dim,
            self._tiling.head_tile,
            [zeros],
            lambda start, sums: [sums[0] + part(*self._queries(start))],
        )
        return total.named("scores")

    def _stream(self, name: str, keys: Run, dims: Run) -> Value:
        later = keys.flat + self._tiling.key_tile
        if PAGE in self._op.indirect:  # finding a page is a real load, so it must be in range
            later = ops.minimum(later, self._entry.keys - 1)
        upcoming = self._problem.coordinates(self._op.roles.key, later)
        tile = self._entry.load(name, {**keys.at, **dims.at}, upcoming).to(self._op.sum_type)
        return ops.broadcast(tile, (keys.axis, dims.axis)).named(name)

    def _coordinate(self, name: object, keys: Run) -> Value:
        names, at = self._op.names, {**self._entry.at, **self._rows.at, **keys.at}
        axes = {"b": names.batch, "h": names.head, "p": [names.query], "key": [names.key]}[
            str(name)
        ]
        index = self._problem.flat([axis for axis in axes if axis], at)
        return index + self._entry.offset if name == "p" else index

    def _mod(self, formula: Formula, keys: Run, score: Value | None = None) -> Value:
        def leaf(term: Term) -> Value:
            if term.name == "axis":
                return {**self._entry.at, **self._rows.at, **keys.at}[str(term.detail)]
            if term.name == "coordinate":
                return self._coordinate(term.detail, keys)
            assert score is not None
            return score

        return apply_formula(self._problem, formula, leaf)
