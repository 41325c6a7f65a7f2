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
    noisy: frozenset[str]  # of "fusing", "static" and "margin", those that are within the noise


def by_problem(rows: Iterable[Row]) -> dict[Problem, list[Row]]:
    grouped = defaultdict(list)
    for row in rows:
        grouped[row.problem].append(row)
    return dict(sorted(grouped.items()))


def findings(rows: Sequence[Row]) -> Findings:
    """Lengths are dynamic except where they are the question, and kernels fused if any are."""
    timed = fastest_first(rows)
    fused = any(row.fused for row in timed)

    def tiles(fused: bool, static: bool = False) -> dict[int | None, Row]:
        return {x.tile: x for x in timed if (x.fused, x.static) == (fused, static)}

    dynamic, static = tiles(fused), tiles(fused, static=True)
    ranked = [row for tile, row in dynamic.items() if tile]
    sides = [row for x in (True, False) for row in list(tiles(x).values())[:1]]
    pairs = {
        "fusing": [sides] if len(sides) == 2 else [],
        "static": [[static[tile], dynamic[tile]] for tile in dynamic if tile in static],
        "margin": [ranked[:2]] if len(ranked) > 1 else [],
        "default": [[dynamic[None], ranked[0]]] if ranked and None in dynamic else [],
    }
    ratios = {name: _ratio(each) if each else None for name, each in pairs.items()}
    noisy = [x for x in ("fusing", "static", "margin") if pairs[x] and is_noise(pairs[x])]
    return Findings(**ratios, best_tile=ranked[0].tile if ranked else None, noisy=frozenset(noisy))


def fastest_first(rows: Iterable[Row]) -> list[Row]:
    """Those that were timed."""
    return sorted((row for row in rows if row.gflops), key=lambda row: -(row.gflops or 0))


def is_noise(pairs: Sequence[Sequence[Row]]) -> bool:
    """Whether the lead of one side is no more than the mean of the kernels' own spreads.

    For one pair, their ranges of times would then overlap if each were centred on its median.
    """
    ratio = _ratio(pairs)
    spread = statistics.fmean(row.spread or 0 for pair in pairs for row in pair)
    return max(ratio, 1 / ratio) - 1 <= spread


def _ratio(pairs: Sequence[Sequence[Row]]) -> float:
    """The speed of the first of a pair over that of the second."""
    ratios = [(a.gflops or 1) / (b.gflops or 1) for a, b in pairs]
    return statistics.geometric_mean(ratios) if len(ratios) > 1 else ratios[0]
