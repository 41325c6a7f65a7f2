"""Name the ops around an attention op that are not part of its kernel."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile

from attnc.calls.wrapper_graph import Node
from attnc.frontends.mlir.constants import CONSTANTS
from attnc.frontends.mlir.draft import Draft
from attnc.frontends.mlir.lexer import first
from attnc.frontends.mlir.structure import FUNCTIONS, Definition, Op
from attnc.frontends.mlir.syntax import result_types

_LOADS = ("dispatch.tensor.load", "load_from_buffer", "hal.tensor.import")
_STORES = ("dispatch.tensor.store", "store_to_buffer", "return")
_PLUMBING = (*_LOADS, *CONSTANTS, "tensor.empty", "linalg.fill")
_MODULES = ("module", "builtin.module")
_MOST_NAMED = 12


def left_out(draft: Draft, arguments: Mapping[str, Node]) -> Iterator[str]:
    """`arguments` are the values that the caller supplies in place of those ops."""
    source, makers = draft.source, dict[Op, list[str]]()
    for name, node in arguments.items():
        origin = _maker(source, draft.uses[name].value.text) if name in draft.uses else node.detail
        if isinstance(origin, Op) and not _only_fetches(origin):
            makers.setdefault(origin, []).append(name)
    for maker, names in makers.items():
        yield f"Left out: {maker} before it, which makes {', '.join(names)}."
    made = [definition for definition, _ in draft.results.values()]
    users = [user for each in made for user in source.region.users.get(each, ())]
    takers = [user for user in dict.fromkeys(users) if not user.name.endswith(_STORES)]
    for taker in takers:
        yield f"Left out: {taker} after it, which takes its result."
    for outer in takewhile(lambda op: op.name not in (*FUNCTIONS, *_MODULES), source.ancestors):
        yield f"Left out: {outer} around it, and all that follows that."
    if any(op.name.endswith(_STORES[:2]) for op in source.region.ops[-_MOST_NAMED:]):
        named = {source, *makers, *takers, *(definition.owner for definition in made)}
        if others := [str(op) for op in _fused(source.region.ops) if op not in named]:
            more = f" and {len(others) - _MOST_NAMED} more" * (len(others) > _MOST_NAMED)
            yield f"Also in the dispatch: {', '.join(others[:_MOST_NAMED])}{more}."


def _maker(user: Op, name: str) -> Op | None:
    definition: Definition | None = user.region.find(name)
    return definition.owner if definition and isinstance(definition.owner, Op) else None


def _only_fetches(op: Op) -> bool:
    if op.name == "arith.trunci":  # an i1 mask is stored as i8
        op = _maker(op, first(op.operands)) or op
    return op.name.endswith(_LOADS)


def _fused(ops: Iterable[Op]) -> Iterator[Op]:
    """Those that compute a tensor."""
    for op in ops:
        computes = op.result_count and not op.name.endswith(_PLUMBING) and not _only_fetches(op)
        if computes and any(first(type) == "tensor" for type in result_types(op)):
            yield op
