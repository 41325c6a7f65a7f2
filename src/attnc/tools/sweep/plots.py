"""Draw a study. This is the only module that needs matplotlib."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle

from attnc.errors import InputError
from attnc.tools.sweep.findings import Findings, by_problem, findings
from attnc.tools.sweep.grid import Problem
from attnc.tools.sweep.results import Row, Setting

_COLOURS = ("#56b4e9", "#009e73", "#e69f00", "#cc79a7", "#d55e00", "#0072b2", "#f0e442", "#999999")
_KINDS = {True: ("fused", _COLOURS[5], -0.2), False: ("decomposed", _COLOURS[4], 0.2)}
_FULL_COLOUR_AT = 2  # a ratio of this, or of its inverse
_EMPTY = "#f4f4f4"
_RESOURCES = {"memory_bytes": "KiB of fast memory", "registers": "registers", "spills": "spills"}


class _Cell(NamedTuple):
    text: str
    colour: Any
    is_noisy: bool


def draw(rows: Sequence[Row], setting: Setting, folder: Path) -> list[Path]:
    """Those of the plots for which the rows hold figures."""
    found = {problem: findings(its) for problem, its in by_problem(rows).items()}
    tiles = sorted({row.tile for row in rows if row.tile})
    colours = {None: "black"} | {x: _COLOURS[n % len(_COLOURS)] for n, x in enumerate(tiles)}

    def winner(each: Findings) -> _Cell | None:
        if each.best_tile is None:
            return None
        margin = f"\n+{each.margin - 1:.0%}" if each.margin else ""
        return _Cell(f"{each.best_tile}{margin}", colours[each.best_tile], "margin" in each.noisy)

    figures = {
        "fused": (
            "Speed of fused over decomposed, each at its best query tile",
            _map(found, lambda x: _ratio(x, "fusing"), _sides("fused", "decomposed")),
        ),
        "static": (
            "Speed with lengths compiled in, over dynamic lengths",
            _map(found, lambda x: _ratio(x, "static"), _sides("static", "dynamic")),
        ),
        "tiles": (
            "The fastest query tile, and its lead over the next",
            _map(found, winner, [Patch(color=colours[x], label=f"tile {x}") for x in tiles]),
        ),
        "throughput": (
            "GFLOP/s with dynamic lengths",
            _throughput(rows, colours) if len(found) > 1 else _bars(rows),
        ),
        "resources": ("The most that any kernel needs, by query tile", _resources(rows)),
    }
    paths = []
    for name, (title, figure) in figures.items():
        if figure is not None:
            # matplotlib's own wrapping would parse what lies between two dollar signs.
            lines = textwrap.wrap(_caption(setting), int(10 * figure.get_figwidth()), max_lines=3)
            figure.suptitle("\n".join([title, *lines]), fontsize=11, parse_math=False, usetex=False)
            paths.append(folder / f"{name}.png")
            try:
                figure.savefig(paths[-1], dpi=110)
            except OSError as error:
                raise InputError(f"{paths[-1]} cannot be written: {error.strerror}.") from error
    return paths


def _caption(setting: Setting) -> str:
    threads = setting.threads and f"{setting.threads} thread{'s' * (setting.threads > 1)}"
    heads = f"{setting.heads} head{'s' * (setting.heads > 1)}"
    names = setting.source[:60], setting.function[:60]
    parts = [*names, setting.target, setting.device, threads, setting.type, heads, setting.fixed]
    text = ", ".join(str(part) for part in [*parts, "causal" * setting.causal] if part)
    font = get_font(findfont(FontProperties()))
    return "".join(x if font.get_char_index(ord(x)) else ascii(x)[1:-1] for x in text)


def _figure(rows: int, columns: int, width: float, height: float, **shared: Any) -> tuple[Any, Any]:
    figure = Figure((max(7, width * columns), height * rows + 1.1), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **shared)


def _legend(figure: Any, handles: Sequence[Any]) -> None:
    figure.legend(handles=handles, loc="outside lower center", ncols=7, frameon=False)


def _ratio(found: Findings, name: str) -> _Cell | None:
    if (ratio := getattr(found, name)) is None:
        return None
    share = max(-1, min(1, math.log(ratio, _FULL_COLOUR_AT)))
    return _Cell(f"{ratio:.2f}", colormaps["RdBu"](0.5 + 0.3 * share), name in found.noisy)


def _sides(above: str, below: str) -> list[Any]:
    ends = {above: 0.8, below: 0.2}
    return [Patch(color=colormaps["RdBu"](at), label=f"{x} is faster") for x, at in ends.items()]


def _series(problems: Iterable[Problem]) -> dict[str, Callable[[int], int]]:
    """For each line of a plot, its number of queries at a given number of keys."""
    pairs = {problem[1:] for problem in problems}
    counts = sorted({queries for queries, keys in pairs if queries != keys})
    series = {f"{count:,}": lambda _, count=count: count for count in counts}
    has_self = any(queries == keys and queries not in counts for queries, keys in pairs)
    return series | ({"self": lambda keys: keys} if has_self else {})


def _map(
    found: Mapping[Problem, Findings], cell_of: Callable[[Findings], _Cell | None], key: list[Any]
) -> Any:
    """Queries by keys, for each head_dim."""
    cells = {problem: cell for problem, each in found.items() if (cell := cell_of(each))}
    if not cells:
        return None
    dims, keys = sorted({x.head_dim for x in found}), sorted({x.keys for x in found})
    series = _series(found)
    figure, grid = _figure(len(dims), 1, 0.8 * len(keys) + 1, 0.5 * len(series) + 0.9)
    for dim, (axes,) in zip(dims, grid, strict=True):
        for y, queries_at in enumerate(series.values()):
            for x, count in enumerate(keys):
                problem = Problem(dim, queries_at(count), count)
                text, colour, is_noisy = cells.get(problem, ("", _EMPTY, False))
                style: dict[str, Any] = {
                    "fc": colour,
                    "ec": "white",
                    "lw": 2,
                    "hatch": "//" * is_noisy,
                }
                axes.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, **style))
                axes.text(x, y, text + " ?" * is_noisy, ha="center", va="center", fontsize=9)
        axes.set_xticks(range(len(keys)), [f"{count:,}" for count in keys])
        axes.set_yticks(range(len(series)), list(series))
        axes.set(xlim=(-0.5, len(keys) - 0.5), ylim=(-0.5, len(series) - 0.5), frame_on=False)
        axes.set(title=f"head_dim {dim}", xlabel="keys", ylabel="queries")
        axes.tick_params(length=0)
    noise = Patch(fc="grey", ec="white", hatch="//", label="? within the noise")
    _legend(figure, key + [noise] * any(cell.is_noisy for cell in cells.values()))
    return figure


def _throughput(rows: Sequence[Row], colours: Mapping[int | None, str]) -> Any:
    timed = sorted((x for x in rows if x.gflops and not x.static), key=lambda row: row.keys)
    if not timed:
        return None
    dims, series = sorted({x.head_dim for x in timed}), _series(x.problem for x in timed)
    figure, grid = _figure(len(dims), len(series), 2.9, 2.7, sharex=True, sharey=True)
    for dim, line in zip(dims, grid, strict=True):
        for (name, queries_at), axes in zip(series.items(), line, strict=True):
            here = [x for x in timed if x.problem == (dim, queries_at(x.keys), x.keys)]
            for variant in dict.fromkeys(row.variant for row in here):
                points = [(row.keys, row.gflops) for row in here if row.variant == variant]
                style = "o-" if variant.fused else "x--"
                axes.plot(*zip(*points, strict=True), style, c=colours[variant.tile], ms=3, lw=1.2)
            title = "self-attention" if name == "self" else f"{name} queries"
            axes.set_title(f"{title}, head_dim {dim}", fontsize=10)
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter("{x:.0f}")
            axes.set(xlabel="keys", ylabel="GFLOP/s")
            axes.grid(alpha=0.3)
            axes.label_outer()
    grid[0, 0].set_ylim(bottom=0)
    used = [tile for tile in colours if any(row.tile == tile for row in timed)]
    handles = [Line2D([], [], c=colours[tile], label=f"tile {tile or 'auto'}") for tile in used]
    kinds = {"fused": "-", "decomposed": "--"}
    _legend(figure, handles + [Line2D([], [], c="grey", ls=x, label=y) for y, x in kinds.items()])
    return figure


def _bars(rows: Sequence[Row]) -> Any:
    """Of a lone problem. A whisker is as long as the spread."""
    if not (timed := [row for row in rows if row.gflops and not row.static]):
        return None
    tiles = sorted({row.tile for row in timed}, key=lambda tile: tile or math.inf)
    figure, ((axes,),) = _figure(1, 1, 0.8 * len(tiles) + 1, 3)
    for row in timed:
        (_, colour, offset), speed = _KINDS[row.fused], row.gflops or 0
        whisker = speed * min((row.spread or 0) / 2, 1)
        axes.bar(tiles.index(row.tile) + offset, speed, 0.4, color=colour, yerr=whisker)
    axes.set_xticks(range(len(tiles)), [str(tile or "auto") for tile in tiles])
    head_dim, queries, keys = timed[0].problem
    axes.set_title(f"{queries:,} x {keys:,}, head_dim {head_dim}", fontsize=10)
    axes.set(xlabel="query tile", ylabel="GFLOP/s")
    _legend(figure, [Patch(color=colour, label=label) for label, colour, _ in _KINDS.values()])
    return figure


def _resources(rows: Sequence[Row]) -> Any:
    names = [name for name in _RESOURCES if any(getattr(x, name) is not None for x in rows)]
    if not names:
        return None
    dims = sorted({row.head_dim for row in rows})
    tiles = sorted({row.tile for row in rows}, key=lambda tile: tile or math.inf)
    figure, grid = _figure(len(names), len(dims), 0.8 * len(tiles) + 1, 2.3, sharey="row")
    for name, line in zip(names, grid, strict=True):
        for dim, axes in zip(dims, line, strict=True):
            for x, tile in enumerate(tiles):
                for fused, (_, colour, offset) in _KINDS.items():
                    alike = [r for r in rows if (r.head_dim, r.tile, r.fused) == (dim, tile, fused)]
                    known = [n for row in alike if (n := getattr(row, name)) is not None]
                    most = max(known, default=0) / (1024 if name == "memory_bytes" else 1)
                    label = f"{most:.0f}" if known else "no fit" if alike else ""
                    axes.bar_label(axes.bar(x + offset, most, 0.4, color=colour), [label], size=8)
            axes.set_xticks(range(len(tiles)), [str(tile or "auto") for tile in tiles])
            axes.set(title=f"head_dim {dim}", xlabel="query tile", ylabel=_RESOURCES[name])
            axes.margins(y=0.15)
        line[0].set_ylim(0, max(1, line[0].get_ylim()[1]))
    _legend(figure, [Patch(color=colour, label=label) for label, colour, _ in _KINDS.values()])
    return figure
