"""Number the tiles of all batch entries, along their rows or along their keys.

Tiles lie in lines. As a rule a line is one batch entry. In a packed batch whose lengths the host
does not know, a line is one head, with the tiles of all sequences end to end and at most one
spare after each. So their number follows from the number of tokens.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

from attnc.algorithm.addressing import Entry, Problem, unravel
from attnc.algorithm.clamping import PACKED
from attnc.algorithm.scores import Run, run_of
from attnc.ir import ops
from attnc.ir.nodes import Value
from attnc.op.schedule import Card, Tiling

_SEQUENCE = "b"
# Of the second-level cache. Each half of an H100's keeps its own copy, and Q and the results pass
# through it too. Not yet measured.
_CACHE_SHARE = 1 / 3


def with_owned(
    entry: Entry, name: str, tiling: Tiling, tile: Value, body: Callable[[Entry, Run], None]
) -> None:
    """Run `body` on this tile of the entry's rows or keys, if it has so many."""
    side, length = ("q", entry.rows) if name == "row" else ("kv", entry.key_count)
    start, count = entry.problem.cuts(side, tiling.query_tile).span(tile, length)

    def run() -> None:
        axis = ops.span(name, tiling.query_tile, count, across_lanes=True)
        body(
            entry.seen_from(side, start), run_of(entry, entry.problem.axes_of(side)[0], axis, start)
        )

    ops.when(count > 0, run)


class Tiles:
    def __init__(
        self, problem: Problem, side: str, tile: int, size: Callable[[str], Value] | None = None
    ) -> None:
        """`side` is "q" or "kv". With a `size` of 1, an axis's first position stands for all."""
        self._problem, self._side, self._cuts = problem, side, problem.cuts(side, tile)
        self._size, op = size or problem.size, problem.op
        along, position = problem.axes_of(side)
        self._is_packed = PACKED[side] in op.indirect
        self._is_listed = bool(problem.clamped and side in problem.clamped.listed)
        self._heads = [axis for axis in op.roles.batch if axis != _SEQUENCE]
        self._axes = self._heads if self._is_listed else op.roles.batch
        self._per_token = problem.per_position(along, position)
        self.lines = self._product(self._axes)
        self._per_entry = self._cuts.tiles_in(self._product(along))
        self.per_line = self._per_head if self._is_listed else self._per_entry
        self.count = self.lines * self.per_line

    def locate(self, line: Value, number: Value) -> tuple[Entry, Value]:
        """The batch entry, and which of its tiles this is. It may not have so many."""
        digits = unravel(line, [self._size(axis) for axis in self._axes[1:]])
        at, problem = dict(zip(self._axes, digits, strict=False)), self._problem
        if not self._is_listed:
            return Entry.placed(problem, at), number
        assert problem.clamped is not None
        at[_SEQUENCE] = problem.clamped.sequence_of(self._side, number)
        entry = Entry.placed(problem, at)
        return entry, number - self._first(entry)

    def in_turn(self, index: Value, card: Card | None) -> tuple[Entry, Value]:
        """As `locate`, for the tile that is worked on at `index`.

        Under a causal rule late rows and early keys have the most work, so they go first. On a
        card that holds across lines, but only for as many as keep what they stream in its cache.
        """
        problem, op = self._problem, self._problem.op
        # Counted from the end, the one group that is not full comes first, where it does no harm.
        index = self.count - 1 - index
        if card and op.hides_by_row and (op.regime == "many" or op.backward):
            width_bytes = op.head_dim * op.k.dtype.size_bytes + op.value_dim * op.v.dtype.size_bytes
            room = ops.const(int(card.cache_bytes * _CACHE_SHARE) // max(width_bytes, 1))
            streamed = problem.count(op.roles.key if self._side == "q" else op.roles.query)
            most = ops.clamp(room // streamed, 1, self.lines)
            first = index // (most * self.per_line) * most
            together = ops.minimum(self.lines - first, most)
            number, line = unravel(index - first * self.per_line, [together])
            line += first
        else:
            line, number = unravel(index, [self.per_line])
        return self.locate(line, number if self._side == "q" else self.per_line - 1 - number)

    @property
    def slots(self) -> Value:
        """How many places a workspace needs, to have one for each tile that exists."""
        return self._product(self._heads) * self._per_head if self._is_packed else self.count

    def slot(self, entry: Entry, tile: Value) -> Value:
        index = ops.const(0)
        for axis in self._heads if self._is_packed else self._axes:
            index = index * self._size(axis) + ops.minimum(entry.at[axis], self._size(axis) - 1)
        if self._is_packed:
            return index * self._per_head + self._first(entry) + tile
        return index * self._per_entry + ops.minimum(tile, self._per_entry - 1)

    @property
    def _per_head(self) -> Value:
        tokens, sequences = self._problem.size(PACKED[self._side]), self._problem.size(_SEQUENCE)
        return self._cuts.first_tile(sequences, tokens * self._per_token)

    def _first(self, entry: Entry) -> Value:
        return self._cuts.first_tile(entry.b, entry.own(f"{self._side}_starts") * self._per_token)

    def _product(self, axes: Sequence[str]) -> Value:
        return functools.reduce(operator.mul, map(self._size, axes), ops.const(1))
