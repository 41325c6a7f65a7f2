"""Read attention ops from MLIR text.

    text -> lexer -> structure -> iree_ops | torch_ops -> assemble -> Description

Custom syntax has no grammar, so most ops are only delimited. Attention ops are parsed in full,
and `follow` traces their operands back through a short list of others.
"""

from __future__ import annotations

import os

from attnc.calls.description import Description
from attnc.calls.kernel import checked_path
from attnc.errors import InputError


def read_mlir(path: str | os.PathLike[str]) -> list[Description]:
    """The attention ops in a file of MLIR text, in order. Pass one to `compile`."""
    from attnc.frontends.mlir.reader import find_sites

    return [site.describe() for site in find_sites(str(path), read_bytes(path))]


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        return checked_path(path).read_bytes()
    except OSError as error:
        raise InputError(f"{path!s:.200} cannot be read: {error.strerror}.") from error
