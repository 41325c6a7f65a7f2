"""Decide what a kernel's arguments and results are, and wire them to the op.

A function that is one attention op, give or take what `follow` reads, keeps its own arguments and
results. Any other op stands alone with its own operands, and the notes name what was left out.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from attnc.calls.description import Description, stand_in
from attnc.calls.mods.tracing import Formulas, Mods
from attnc.calls.wrapper_graph import Argument, Node, Size, Wiring, in_order
from attnc.frontends.mlir import shaping
from attnc.frontends.mlir.draft import Draft, blamed_on
from attnc.frontends.mlir.follow import Follower, argument_type, import_of
from attnc.frontends.mlir.left_out import left_out
from attnc.frontends.mlir.lexer import first
from attnc.frontends.mlir.scoring import Scoring, read_scoring
from attnc.frontends.mlir.structure import RETURNS, Definition, Region
from attnc.frontends.mlir.syntax import result_type
from attnc.op.attention_op import Operand


def assemble(draft: Draft, name: str, *, is_alone: bool) -> Description:
    """`is_alone`: whether its function holds no other attention op."""
    description = (_as_function(draft) if is_alone else None) or _on_its_own(draft)
    with blamed_on(draft.source):
        description = description.with_sizes(_fixed_by_operands(description))
        description.example()
    return replace(description, name=name)


def _fixed_by_operands(described: Description) -> dict[str, int]:
    """The op may call a size dynamic although the function knows it."""
    assert described.wiring
    sizes: dict[str, int] = {}
    for name in "qkv":
        dims, shape = described.op.operands[name].dims, described.wiring.operands[name].shape
        for dim, size in zip(dims[::-1], shape[::-1], strict=False):
            if isinstance(size, int) and size != 1:
                sizes[dim[0]] = size
    return sizes


def _operands(draft: Draft, follower: Follower) -> tuple[dict[str, Node], Scoring]:
    nodes = {name: follower.use(draft.source, use) for name, use in draft.uses.items()}
    if "scale" in nodes and nodes["scale"].shape:
        draft.source.fail("The scale must be a scalar.")
    scoring = read_scoring(draft, follower, nodes.get("mask"))
    if scoring.has_mask:
        del nodes["mask"]
    return nodes | scoring.captured, scoring


def _as_function(draft: Draft) -> Description | None:
    body, function = draft.source.region, draft.source.function
    if function is None or body.parent is not function or body.labels > function.is_generic:
        return None
    last = body.ops[-1]
    if last.name not in RETURNS or not last.operands:
        return None
    arguments, known = _function_arguments(body)
    follower = Follower(known)
    operands, scoring = _operands(draft, follower)
    if _unknowns(operands.values()):
        return None
    follower.known |= _results(draft, operands)
    results = [follower.value(last, token) for token in last.operands]
    if _unknowns(results) or not any(node.kind == "result" for node in in_order(results)):
        return None
    return _finished(draft, scoring, arguments, operands, results, {}, [])


def _function_arguments(body: Region) -> tuple[list[Argument], dict[Definition, Node]]:
    """A buffer view has the type that it is imported as, and fences are not arguments."""
    arguments: list[Argument] = []
    known = {}
    for position, tokens in enumerate(body.arguments):
        if first(tokens[2:]) == "!hal.fence":
            continue
        definition, type = Definition(body, position), argument_type(body, position)
        if type is None and (made := import_of(definition)):
            definition, type = Definition(made, 0), result_type(made)
        if type:
            known[definition] = shaping.argument(len(arguments), type)
        arguments.append(Argument(tokens[0].text[1:], *(type or (None, ()))))
    return arguments, known


def _unknowns(roots: Iterable[Node]) -> list[Node]:
    return [node for node in in_order(roots) if node.kind == "unknown"]


def _shape(draft: Draft, name: str, operands: Mapping[str, Node]) -> list[Size]:
    """Of one of the op's tensors, from the sizes of Q, K and V."""
    op, described = draft.description.op, draft.description
    sizes: dict[str, Size] = dict(described.sizes)
    for held in "vkq":
        dims = zip(op.operands[held].dims[::-1], operands[held].shape[::-1], strict=False)
        sizes |= {dim[0]: x for dim, x in dims if dim[0] in described.dynamic and x != 1}
    return [shaping.product([sizes[axis] for axis in dim]) for dim in op.operands[name].dims]


def _results(draft: Draft, operands: Mapping[str, Node]) -> dict[Definition, Node]:
    results = {}
    for name, (definition, type) in draft.results.items():
        dtype, shape = draft.description.op.operands[name].dtype, _shape(draft, name, operands)
        results[definition] = shaping.cast(
            Node("result", dtype, tuple(shape), (), name), type.dtype
        )
    return results


def _on_its_own(draft: Draft) -> Description:
    operands, scoring = _operands(draft, Follower())
    arguments: list[Argument] = []
    replacements: dict[Node, Node] = {}
    unread: dict[str, Node] = {}

    def take(name: str, node: Node) -> Node:
        given = shaping.argument(len(arguments), shaping.type_of(node))
        arguments.append(Argument(name, *shaping.type_of(node)))
        for old, new in zip(node.shape, given.shape, strict=True):
            if isinstance(old, Node) and isinstance(new, Node):
                replacements.setdefault(old, new)
        unread[name] = node
        return given

    tensors = [name for name in draft.description.op.operands if name in operands]
    for name in tensors:
        value = shaping.uniform_value(node := operands[name])
        if shaping.is_constant(node):
            continue
        if value is not None and name not in "qkv":  # only its size was unknown
            filler = shaping.scalar(value, node.dtype)
            operands[name] = shaping.spread(filler, (), _shape(draft, name, operands))
        else:
            operands[name] = take(name, node)
    for name in [name for name in operands if name not in tensors]:
        if any(node not in replacements for node in _unknowns([operands[name]])):
            operands[name] = take(name, operands[name])
    notes = list(left_out(draft, unread))
    results = list(_results(draft, operands).values())
    return _finished(draft, scoring, arguments, operands, results, replacements, notes)


def _finished(
    draft: Draft,
    scoring: Scoring,
    arguments: list[Argument],
    operands: dict[str, Node],
    results: list[Node],
    replacements: dict[Node, Node],
    notes: list[str],
) -> Description:
    described = draft.description
    nodes = shaping.substituted([*operands.values(), *results], replacements)
    operands, results = dict(zip(operands, nodes, strict=False)), nodes[len(operands) :]
    options = described.options
    if "scale" in operands and (scale := shaping.uniform_value(operands["scale"])) is not None:
        options = options._replace(scale=float(scale))
        del operands["scale"]
    laid_out: dict[str, Any] = {"mask": None}
    for name in {"q", "k", "v", "mask"} & set(operands):
        operand, dim = described.op.operands[name], shaping.unit_dim(operands[name])
        lacking = len(operand.dims) - len(operands[name].shape)
        laid_out[name] = operand._replace(unit_dim=None if dim is None else dim + lacking)
    tables = [node for name, node in operands.items() if name.startswith("table")]
    op = replace(
        described.op,
        **laid_out,
        score_mod=scoring.score_mod,
        mask_mod=scoring.mask_mod,
        tables=tuple((node.dtype, len(node.shape)) for node in tables),
    )
    numbers = {name: 0 for name in operands if name.startswith("number")}
    views = tuple(stand_in(Operand(x.dtype, ()), (1,) * len(x.shape)) for x in tables)
    if scoring.has_mask:
        notes.append("The mask reads no tensor, so it is compiled in.")
    if any(node.kind in ("map", "cast") and node.shape for node in in_order(nodes)):
        notes.append("Casts and elementwise ops around the op run in NumPy, outside the kernel.")
    if heads := [x for x in op.roles.head_dim + op.roles.value_dim if x in described.dynamic]:
        notes.append(f"Head sizes are compiled in: each size of {', '.join(heads)} is a kernel.")
    return replace(
        described,
        op=op,
        options=options,
        captured=Mods(Formulas(op.score_mod, op.mask_mod), numbers, views),
        wiring=Wiring(tuple(arguments), operands, tuple(results)),
        notes=(*described.notes, *notes),
    )
