"""Which schedule to measure next: the nearest to the best so far that has not been tried."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from attnc.backends.targets import Target
from attnc.calls.description import Description
from attnc.compiler.search import model_of, ranking
from attnc.op.schedule import Schedule

_TILES = ("query_tile", "key_tile", "head_tile", "value_tile")
_REACH = 2  # steps from the best schedule, in all fields together
_KEY_SPLITS = (1, 2, 4, 8, 16, 32, 64)


class Neighbours:
    """Each open field has a ladder of values: the compiler's own, and some past its largest."""

    def __init__(self, described: Description, fixed: Schedule, target: Target) -> None:
        op = described.op
        self._lengths = {
            name: math.prod(described.sizes[axis] for axis in role)
            for name, role in (("query_tile", op.roles.query), ("key_tile", op.roles.key))
        }
        self._fixed, self._costs = fixed, ranking(op, fixed, target)
        ladders = {name: {sizes[n] for sizes in self._costs} for n, name in enumerate(_TILES)}
        largest = {name: max(ladder) for name, ladder in ladders.items()}
        # A taller tile of rows is another kind of kernel: it never shrinks, and lies across lanes.
        self._tallest = largest["query_tile"]
        for name, sizes in model_of(target).more_sizes(op, target, largest).items():
            ladders[name] = ladders.get(name, set()) | sizes
        # The right number of parts hangs on the lengths, and a wrong one can cost many times over.
        if set(op.roles.key) <= set(op.static_sizes):
            ladders["key_splits"] = set(_KEY_SPLITS)
        self._ladders = {x: ladders[x] for x in ladders if getattr(fixed, x) is None}

    def of(self, best: Schedule) -> list[Schedule]:
        """The nearest first, and among those what the cost model likes best."""
        found = []
        for moves in itertools.product(*(self._moves(best, name) for name in self._ladders)):
            if 0 < (distance := sum(steps for steps, _ in moves)) <= _REACH:
                values = dict(zip(self._ladders, (value for _, value in moves), strict=True))
                found.append((distance, replace(self._fixed, **values)))
        cost = self._cost(best)
        found.sort(key=lambda pair: (pair[0], self._cost(pair[1], otherwise=cost)))
        return [schedule for _, schedule in found]

    def _moves(self, best: Schedule, name: str) -> Iterator[tuple[int, Any]]:
        """Values of one field, each with its distance."""
        value = getattr(best, name)
        count = math.prod(value) if isinstance(value, tuple) else value
        ladder = sorted({*self._ladders[name], count})
        # Tiles that hold the whole axis differ only by noise here, but not at other lengths.
        whole = [rung for rung in ladder if rung >= self._lengths.get(name, math.inf)]
        taller = [x for x in whole if name == "query_tile" and x > self._tallest][:1]
        ladder = [x for x in ladder if x not in whole or x in (max(count, whole[0]), *taller)]
        follows_tiles = name == "subgroups"  # so staying put means leaving it to the compiler
        if follows_tiles:
            yield 0, None
        for position, rung in enumerate(ladder):
            if (steps := abs(position - ladder.index(count))) <= _REACH:
                yield max(steps, follows_tiles), rung

    def _cost(self, schedule: Schedule, otherwise: float = 0) -> float:
        return self._costs.get(tuple(getattr(schedule, name) for name in _TILES), otherwise)
