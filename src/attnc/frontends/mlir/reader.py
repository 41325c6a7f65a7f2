"""Find the attention ops in a file, and describe each."""

from __future__ import annotations

import gc
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from attnc.calls.description import Description
from attnc.errors import InputError
from attnc.frontends.mlir.assemble import assemble
from attnc.frontends.mlir.iree_ops import IREE_OPS, read_iree_op
from attnc.frontends.mlir.lexer import Tokens, sections
from attnc.frontends.mlir.normalise import normalised
from attnc.frontends.mlir.structure import Module, Op
from attnc.frontends.mlir.text import Text
from attnc.frontends.mlir.torch_ops import TORCH_OPS, operator_name, read_torch_op

_ATTENTION = re.compile("attention|flash_attn|sdpa", re.IGNORECASE)
_PATTERNS = ("transform.", "pdl.")


class Site(NamedTuple):
    """An attention op that has been found, but not yet read."""

    op: Op
    function: str
    name: str
    is_alone: bool  # in its function
    notes: tuple[str, ...] = ()

    def describe(self) -> Description:
        name = operator_name(self.op)
        if name not in IREE_OPS + TORCH_OPS:
            known = ", ".join(IREE_OPS + TORCH_OPS)
            self.op.refuse(f"attnc cannot compile {name}; it reads {known}.")
        draft = normalised(read_iree_op(self.op)) if name in IREE_OPS else read_torch_op(self.op)
        description = assemble(draft, self.name, is_alone=self.is_alone)
        return replace(description, notes=(*description.notes, *self.notes))


@contextmanager
def _without_collection() -> Iterator[None]:
    """Millions of tokens, none of them garbage, would spend half their time being searched."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collection()
def find_sites(name: str, data: bytes) -> list[Site]:
    """In file order. Later passes cut an op into tiles, so of an IR dump the first copy counts."""
    text, aliases = Text(name, data), dict[str, Tokens]()
    groups: dict[object, list[Site]] = {}
    for tokens, is_dump in sections(text):
        found: dict[Op | None, list[Op]] = {}
        for op in Module(text, tokens, aliases).body.walk():
            if _ATTENTION.search(operator_name(op)) and not op.name.startswith(_PATTERNS):
                found.setdefault(op.function, []).append(op)
        copies = Counter[str]()
        for function, ops in found.items():
            symbol = (function.symbol if function else "") or "attention"
            copies[symbol] += 1
            key, alone = (symbol, copies[symbol]) if is_dump else ops[0], len(ops) == 1
            if key in groups:
                note = f"The dump prints {symbol} more than once; this is the first with the op."
                groups[key] = [site._replace(notes=(note,)) for site in groups[key]]
            else:
                groups[key] = [
                    Site(op, symbol, symbol if alone else f"{symbol}_{position}", alone)
                    for position, op in enumerate(ops)
                ]
    if not groups:
        raise InputError(
            f"{name}:1:1: There is no attention op in the file. If IREE has already decomposed "
            "it into matrix products, give an earlier phase."
        )
    return sorted((site for sites in groups.values() for site in sites), key=lambda x: x.op.at)
