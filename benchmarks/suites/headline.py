"""Draw the README's plot from the results of `speed --json`."""

import json
from pathlib import Path

from benchmarks.harness import plot
from benchmarks.harness.tables import DOCS


def add_flags(parser):
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path, nargs="?", default=DOCS / "headline.svg")


def run(flags):
    results = json.loads(flags.results.read_text())
    if results.get("format") != 2 or not any(row["peers"] for row in results["rows"]):
        flags.error(f"{flags.results} is not from a run of this speed suite with peers")
    plot.draw(results, flags.picture)
