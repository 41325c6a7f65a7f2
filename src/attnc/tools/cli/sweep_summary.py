"""What `attnc sweep` says about its results."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence

from attnc.tools.cli.terminal import duration, show, show_table
from attnc.tools.sweep.findings import Findings, by_problem, fastest_first, findings, is_noise
from attnc.tools.sweep.results import Row

_QUESTIONS = {
    "fusing": "fused over decomposed",
    "static": "static over dynamic lengths",
    "default": "the compiler's tile over the best",
}
_NOISE = "within the noise"


def gist(rows: Sequence[Row]) -> str:
    """Of one problem."""
    parts = []
    if timed := fastest_first(rows):
        best = timed[0]
        # The same tiles under another name, or with other lengths, are no rival.
        rivals = [x for x in timed if (x.query_tile, x.fused) != (best.query_tile, best.fused)]
        doubt = f", a lead {_NOISE}" if rivals and is_noise([[best, rivals[0]]]) else ""
        parts.append(
            f"{best.gflops:,.1f} GFLOP/s with tile {best.tile or 'auto'}, {_kind(best)}{doubt}"
        )
    elif sizes := [row.memory_bytes for row in rows if row.memory_bytes is not None]:
        parts.append(f"{min(sizes):,} to {max(sizes):,} bytes")
    for status, words in (("no fit", "did not fit"), ("wrong", "gave a WRONG result")):
        if count := sum(row.status == status for row in rows):
            parts.append(f"{count} {words}")
    return "; ".join(parts)


def summarise(rows: Sequence[Row]) -> None:
    found = [findings(its) for its in by_problem(rows).values()]
    if len(found) == 1 and (timed := fastest_first(rows)):
        headings = ["tile", "kernel", "lengths", "median", "spread", "GFLOP/s"]
        show_table(map(_kernel, timed), headings, right=[0, 3, 4, 5])
    if lines := list(_ratios(found)):
        show_table(lines, ["speed", "least", "geometric mean", "most", ""], right=[1, 2, 3])
    if winners := [each.best_tile for each in found if each.best_tile]:
        counts = (_wins(tile, found) for tile in sorted(set(winners)))
        problems = f"{len(winners)} problem{'s' * (len(winners) > 1)}"
        show(f"  The fastest query tile, of {problems}: {', '.join(counts)}.")
    if wrong := sum(row.status == "wrong" for row in rows):
        show(f"  {wrong} kernels did not match the reference; see the CSV's remarks.", "red")


def _kind(row: Row) -> str:
    return "fused" if row.fused else "decomposed"


def _kernel(row: Row) -> list[object]:
    figures = duration(row.seconds or 0), f"{row.spread or 0:.0%}", f"{row.gflops:,.1f}"
    tile = row.tile or f"auto ({row.query_tile})"
    return [tile, _kind(row), "static" if row.static else "dynamic", *figures]


def _ratios(found: Sequence[Findings]) -> Iterator[list[str]]:
    for name, question in _QUESTIONS.items():
        if ratios := [ratio for each in found if (ratio := getattr(each, name))]:
            figures = (min(ratios), statistics.geometric_mean(ratios), max(ratios))
            noisy = sum(name in each.noisy for each in found)
            doubt = f"{_NOISE} on {noisy} of {len(ratios)}" if noisy else ""
            yield [question, *(f"{figure:.2f}" for figure in figures), doubt]


def _wins(tile: int, found: Sequence[Findings]) -> str:
    doubts = ["margin" in each.noisy for each in found if each.best_tile == tile]
    return f"{tile} on {len(doubts)}" + f" ({sum(doubts)} {_NOISE})" * any(doubts)
