"""The `attnc` command."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from attnc.errors import Error
from attnc.tools.cli.commands import app
from attnc.tools.cli.iree_flags import translated
from attnc.tools.cli.terminal import tell


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 when done, 1 if a result did not match, and 2 for bad input or no device."""
    try:
        app(translated(sys.argv[1:] if arguments is None else arguments), prog_name="attnc")
    except Error as error:
        tell(f"error: {error}")
        sys.exit(2)
    except MemoryError as error:
        tell(f"error: Out of memory; use smaller sizes. {error}")
        sys.exit(2)
