"""One attention op as its own text describes it, before its operands are followed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from attnc.calls.description import Description
from attnc.calls.wrapper_graph import Node
from attnc.errors import Error
from attnc.frontends.mlir.structure import Definition, Op
from attnc.frontends.mlir.syntax import Type, Use

# What a dynamic size is taken to be until a call, or --dims, says otherwise.
DEFAULT_SIZES = {"batch": 2, "query": 1024, "key": 1024, "head_dim": 64, "value_dim": 64}
Nodes = dict[str, Node]


@dataclass(frozen=True)
class Draft:
    source: Op
    description: Description  # with no wiring yet
    uses: dict[str, Use]  # by the names of the op's operands, and "scale"
    results: dict[str, tuple[Definition, Type]]
    axes: tuple[str, ...] = ()  # of each iteration dimension, if there may be a region
    mods: Mapping[str, Op] = field(default_factory=dict)  # the functions "score_mod" and "mask_mod"
    # For an op that does more than the kernel. Each gives values, by name, to add or to replace.
    before: Callable[[Nodes], Nodes] | None = None  # from its uses, the kernel's operands
    after: Callable[[Nodes], Nodes] | None = None  # from those and the kernel's results, its own


@contextmanager
def blamed_on(op: Op) -> Iterator[None]:
    """Give a place in the file to an error from the compiler's own checks."""
    try:
        yield
    except Error as error:
        raise type(error)(f"{op.region.module.text.place(op.at)}: {error}") from error
