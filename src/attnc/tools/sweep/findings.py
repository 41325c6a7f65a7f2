"""What the rows of one problem say about each choice."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from attnc.tools.sweep.grid import Problem
from attnc.tools.sweep.results import Row


class Findings(NamedTuple):
    """Each is None if a side of its comparison was not timed."""

    fusing: float | None  # speedup of fused over decomposed, each at its best tile
    static: float | None  # speedup from compiling lengths in, averaged over the tiles
    best_tile: int | None
    margin: float | None  # speedup of the best tile over the next
    default: float | None  # speed of the compiler's own tile, as a share of the best tile's


def by_problem(rows: Iterable[Row]) -> dict[Problem, list[Row]]:
    grouped = defaultdict(list)
    for row in rows:
        grouped[row.problem].append(row)
    return dict(sorted(grouped.items()))


def findings(rows: Sequence[Row]) -> Findings:
    """Lengths are dynamic except where they are the question, and kernels fused if any are."""
    speeds = {row.variant: row.gflops for row in rows if row.gflops}
    fused = any(variant.fused for variant in speeds)

    def tiles(fused: bool, static: bool = False) -> dict[int | None, float]:
        return {x.tile: speed for x, speed in speeds.items() if x[1:] == (fused, static)}

    dynamic, static = tiles(fused), tiles(fused, static=True)
    paired = [static[tile] / dynamic[tile] for tile in dynamic if tile in static]
    ranked = sorted(((speed, tile) for tile, speed in dynamic.items() if tile), reverse=True)
    best, second = ([speed for speed, _ in ranked] + [0, 0])[:2]
    return Findings(
        fusing=_ratio(*(max(tiles(x).values(), default=0) for x in (True, False))),
        static=statistics.geometric_mean(paired) if paired else None,
        best_tile=ranked[0][1] if ranked else None,
        margin=_ratio(best, second),
        default=_ratio(dynamic.get(None, 0), best),
    )


def _ratio(a: float, b: float) -> float | None:
    return a / b if a and b else None
