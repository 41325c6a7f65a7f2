"""Where attnc keeps files between processes, and how it writes them."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Literal

from attnc.backends.guards import exclusive


@exclusive
def folder(kind: Literal["cache", "data"]) -> Path:
    if chosen := os.environ.get("ATTNC_CACHE_DIR"):
        return Path(chosen)
    import platformdirs  # slow to import

    return Path(getattr(platformdirs, f"user_{kind}_dir")("attnc"))


def draft_of(path: Path) -> Path:
    """A name beside `path` that no other writer has. Its folder exists."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path.with_suffix(f".{os.urandom(8).hex()}.draft")


def write_whole(path: Path, data: bytes, *, syncs: bool) -> None:
    """Readers see all of it or none. If it `syncs`, that holds after a loss of power too."""
    draft = draft_of(path)
    try:
        with draft.open("wb") as file:
            file.write(data)
            if syncs:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
