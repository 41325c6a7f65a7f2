"""`attnc sweep`: its flags, its progress and its summary."""

from __future__ import annotations

import importlib.util
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from attnc.calls.kernel import compile
from attnc.calls.type_names import ELEMENT_TYPES
from attnc.errors import InputError
from attnc.ir.dtypes import FLOATS
from attnc.op.schedule import Schedule
from attnc.tools.cli.flags import flag, is_count, parse_schedule
from attnc.tools.cli.terminal import duration, show, show_table, tell
from attnc.tools.sweep.findings import Findings, by_problem, findings
from attnc.tools.sweep.grid import Study
from attnc.tools.sweep.measure import described, measure, setting_of
from attnc.tools.sweep.results import Results, Row, claimed

_LARGEST = 1 << 28
_LIST = "N,..."
_QUESTIONS = {
    "fusing": "fused over decomposed",
    "static": "static over dynamic lengths",
    "default": "the compiler's tile over the best",
}


def _listed(values: Sequence[int | None], word: str = "") -> str:
    return ", ".join(str(value or word) for value in values)


def sweep(
    output: Annotated[
        str, typer.Option("-o", "--output", metavar="FOLDER", help="For the CSV and the plots.")
    ],
    queries: Annotated[
        str, flag("--queries", "self is as many as there are keys.", _LIST)
    ] = _listed(Study.queries, "self"),
    keys: Annotated[str, flag("--keys", "Key lengths.", _LIST)] = _listed(Study.keys),
    head_dims: Annotated[str, flag("--head-dims", "Head sizes.", _LIST)] = _listed(Study.head_dims),
    tiles: Annotated[str, flag("--tiles", "Query tiles; auto is the compiler's.", _LIST)] = _listed(
        Study.tiles, "auto"
    ),
    heads: Annotated[int, flag("--heads", "Enough to fill the device.", "N")] = Study.heads,
    dtype: Annotated[str, flag("--type", "Of Q, K and V.", "TYPE")] = Study.dtype.name,
    causal: Annotated[bool, flag("--causal", "Hide the keys after each query.")] = False,
    target: Annotated[str, flag("--target", "See `attnc targets`.", "NAME")] = Study.target,
    schedule: Annotated[
        str | None, flag("--schedule", "Fields to fix, as key_tile=64.", "TILES")
    ] = None,
    memory_limit: Annotated[int | None, flag("--memory-limit", "As for compile.", "BYTES")] = None,
) -> None:
    """Measure query tiles, fused against decomposed, and static against dynamic lengths.

    Run it again with the same folder to go on after an interruption.
    """
    if ELEMENT_TYPES.get(dtype) not in FLOATS:
        raise InputError(f"--type is {dtype!r}; give one of {', '.join(map(str, FLOATS))}.")
    if not output:
        raise InputError("-o is empty; name a folder.")
    study = Study(
        queries=_counts("--queries", queries, "self"),
        keys=_counts("--keys", keys),
        head_dims=_counts("--head-dims", head_dims),
        tiles=_counts("--tiles", tiles, "auto"),
        heads=_counts("--heads", str(heads))[0],
        dtype=ELEMENT_TYPES[dtype],
        causal=causal,
        target=target,
        schedule=parse_schedule(schedule or ""),
        memory_limit=memory_limit,
    )
    _check(study)
    with claimed(Path(output)):
        if not _run(study, Path(output)):
            raise typer.Exit(1)


def _counts(flag: str, text: str, word: str | None = None) -> tuple[Any, ...]:
    """`word` gives None."""
    parts = "".join(text.split()).split(",")
    for part in parts:
        if part != word and not (is_count(part) and 1 <= int(part) <= _LARGEST):
            raise InputError(
                f"{flag} has {part!r}; give whole numbers from 1 to {_LARGEST:,}"
                + (f", or {word}." if word else ".")
            )
    return tuple(None if part == word else int(part) for part in parts)


def _check(study: Study) -> None:
    """Whatever is wrong with the whole study is said now, not an hour into it."""
    if study.schedule.query_tile:
        raise InputError("A sweep varies query_tile; give its values to --tiles instead.")
    for tile in study.tiles:
        Schedule(query_tile=tile)
    ops = [described(study, problem) for problem in study.problems]
    compile(ops[0], study.target, replace(study.schedule, fused=True), study.memory_limit)


def _run(study: Study, folder: Path) -> bool:
    """Whether every result matched the reference."""
    setting, obstacle = setting_of(study)
    results, problems = Results(folder, setting), study.problems
    left = {x: [y for y in study.variants if (x, y) not in results.rows] for x in problems}
    left = {problem: variants for problem, variants in left.items() if variants}
    done = len(problems) - len(left)
    resumed = f"; {done} already in {results.path}" if done else ""
    counted = f"{len(problems)} problem{'s' * (len(problems) != 1)}"
    tell(f"{counted}, {len(study.variants)} kernels for each{resumed}.")
    if obstacle:
        tell(f"note: Nothing is timed; these are the resource figures alone. {obstacle}")
    if not (can_draw := importlib.util.find_spec("matplotlib")):
        tell("note: Plots need matplotlib; pip install 'attnc[plots]', then run this again.")
    try:
        for number, (problem, variants) in enumerate(left.items(), done + 1):
            started = time.perf_counter()
            results.add(rows := measure(study, problem, variants, timed=not obstacle))
            tell(
                f"[{number:>{len(str(len(problems)))}}/{len(problems)}] "
                f"{problem.queries} x {problem.keys}, head_dim {problem.head_dim}: "
                f"{_gist(rows)} ({duration(time.perf_counter() - started)})"
            )
    except KeyboardInterrupt:
        tell(f"Interrupted. What is done is in {results.path}; the same command goes on.")
        raise typer.Exit(130) from None
    rows, paths = list(results.rows.values()), [results.path]
    _summarise(rows)
    if can_draw:
        from attnc.tools.sweep.plots import draw

        paths += draw(rows, setting, folder)
    show(f"In {folder}: {', '.join(path.name for path in paths)}")
    return all(row.status != "wrong" for row in rows)


def _gist(rows: Sequence[Row]) -> str:
    parts = []
    if timed := [row for row in rows if row.gflops]:
        best = max(timed, key=lambda row: row.gflops or 0)
        kind = "fused" if best.fused else "decomposed"
        parts.append(f"{best.gflops:,.1f} GFLOP/s with tile {best.tile or 'auto'}, {kind}")
    elif sizes := [row.memory_bytes for row in rows if row.memory_bytes is not None]:
        parts.append(f"{min(sizes):,} to {max(sizes):,} bytes")
    for status, words in (("no fit", "did not fit"), ("wrong", "gave a WRONG result")):
        if count := sum(row.status == status for row in rows):
            parts.append(f"{count} {words}")
    return "; ".join(parts)


def _summarise(rows: Sequence[Row]) -> None:
    found: list[Findings] = [findings(its) for its in by_problem(rows).values()]
    lines = []
    for name, question in _QUESTIONS.items():
        if ratios := [ratio for each in found if (ratio := getattr(each, name))]:
            figures = (min(ratios), statistics.geometric_mean(ratios), max(ratios))
            lines.append([question, *(f"{figure:.2f}" for figure in figures)])
    if lines:
        show_table(lines, ["speed", "least", "geometric mean", "most"], right=[1, 2, 3])
    if winners := [each.best_tile for each in found if each.best_tile]:
        counts = (f"{tile} on {winners.count(tile)}" for tile in sorted(set(winners)))
        show(f"  The fastest query tile: {', '.join(counts)} of {len(winners)} problems.")
    if wrong := sum(row.status == "wrong" for row in rows):
        show(f"  {wrong} kernels did not match the reference; see the CSV's remarks.", "red")
