"""Printing. Results go to standard output, and remarks to standard error."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.padding import Padding
from rich.table import Table

_WIDTH_IN_A_FILE = 100


def _printable(text: str) -> str:
    """Names come from files, and must not be able to steer the terminal."""
    return "".join(x if x.isprintable() or x == "\n" else ascii(x)[1:-1] for x in text)


def _console() -> Console:
    width = None if sys.stdout.isatty() else _WIDTH_IN_A_FILE
    return Console(markup=False, highlight=False, emoji=False, width=width)


def tell(text: str) -> None:
    print(_printable(text), file=sys.stderr)


def show(text: str = "", style: str | None = None) -> None:
    _console().print(_printable(text), style=style, soft_wrap=True)


def show_table(
    rows: Iterable[Sequence[object]], headings: Sequence[str] = (), right: Sequence[int] = ()
) -> None:
    """The columns numbered in `right` are aligned to the right."""
    cells = [[_printable(str(cell)) for cell in row] for row in rows]
    table = Table(box=None, show_header=bool(headings), header_style="dim", pad_edge=False)
    for column in range(len(cells[0]) if cells else 0):
        heading = headings[column] if headings else ""
        table.add_column(heading, justify="right" if column in right else "left", overflow="fold")
    for row in cells:
        table.add_row(*row)
    console = _console()
    with console.capture() as captured:
        console.print(Padding(table, (0, 0, 0, 2), expand=False))
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def duration(seconds: float) -> str:
    unit, size = next((u, x) for u, x in (("s", 1), ("ms", 1e-3), ("us", 0)) if seconds >= x)
    return f"{seconds / (size or 1e-6):.3g} {unit}".replace("1e+03", "1000")
