"""Decide what a kernel's arguments and results are, and wire them to the op.

A function that is one attention op, give or take what `follow` reads, keeps its own arguments and
results. Any other op runs alone with its own operands, and the notes name what was left out.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from attnc.calls.description import Description, stand_in
from attnc.calls.mods.tracing import Formulas, Mods
from attnc.calls.wrapper_graph import Argument, Node, Size, Wiring, in_order
from attnc.frontends.mlir import shaping
from attnc.frontends.mlir.calling import origin
from attnc.frontends.mlir.draft import Draft, Nodes, blamed_on
from attnc.frontends.mlir.effects import Effects
from attnc.frontends.mlir.follow import Follower, argument_type, import_of
from attnc.frontends.mlir.left_out import left_out
from attnc.frontends.mlir.lexer import first
from attnc.frontends.mlir.scoring import Scoring, read_scoring
from attnc.frontends.mlir.structure import Definition, Region
from attnc.frontends.mlir.syntax import result_type, result_types
from attnc.op.attention_op import Operand


def as_function(draft: Draft, body: Region, effects: Effects | None) -> Description | str:
    """Or else why it cannot be run as one. Without `effects`, only the short list is followed."""
    if effects and effects.obstacle:
        return f"attnc cannot tell what {effects.obstacle} does to a tensor in place"
    arguments, known = _function_arguments(body, may_change=bool(effects))
    follower = Follower(known, goes_far=bool(effects), same=effects.same if effects else {})
    values = _followed(draft, follower)
    operands, scoring = _operands(draft, follower, values)
    if unknowns := _unknowns(operands.values()):
        return _missing(unknowns[0])
    follower.known |= _results(draft, values, operands)
    last, held = body.ops[-1], effects.held if effects else {}
    absent = {n for n, type in enumerate(result_types(last)) if first(type) == "!torch.none"}
    results = [
        follower.of(held[place])
        if held and (place := origin(last, x)) in held
        else follower.value(last, x)
        for n, x in enumerate(last.operands)
        if n not in absent
    ]
    overwritten = {}
    for place, value in held.items():
        node = follower.of(value)
        if place.owner is body:
            position = _position(place)
            overwritten[position] = node
            if arguments[position].dtype is None:  # storage has the type of what is stored
                arguments[position] = Argument(arguments[position].name, *shaping.type_of(node))
            elif arguments[position].dtype is not node.dtype:
                return f"it overwrites {arguments[position].name} with another type"
    made = [*results, *overwritten.values()]
    if unknowns := _unknowns(made):
        return _missing(unknowns[0])
    if not any(node.kind == "result" for node in in_order(made)):
        return "the op's result goes to none of its results or arguments"
    wiring = Wiring(tuple(arguments), operands, tuple(results), dict(sorted(overwritten.items())))
    return _finished(draft, scoring, wiring, {}, [])


def _missing(unknown: Node) -> str:
    return (
        f"attnc does not compute {unknown.detail}"
        if unknown.detail
        else "attnc cannot take one of its arguments"
    )


def _is_fence(body: Region, position: int) -> bool:
    return first(body.arguments[position][2:]) == "!hal.fence"


def _position(argument: Definition) -> int:
    body = argument.owner
    assert isinstance(body, Region)
    return sum(not _is_fence(body, position) for position in range(argument.position))


def _function_arguments(
    body: Region, *, may_change: bool
) -> tuple[list[Argument], dict[Definition, Node]]:
    """A buffer view has the type that it is imported as, and fences are not arguments."""
    arguments: list[Argument] = []
    known = {}
    for position, tokens in enumerate(body.arguments):
        if _is_fence(body, position):
            continue
        definition = Definition(body, position)
        type = argument_type(body, position, may_change=may_change)
        if type is None and (made := import_of(definition)):
            definition, type = Definition(made, 0), result_type(made)
        if type:
            known[definition] = shaping.argument(len(arguments), type)
        arguments.append(Argument(tokens[0].text[1:], *(type or (None, ()))))
    return arguments, known


def _followed(draft: Draft, follower: Follower) -> Nodes:
    return {name: follower.use(draft.source, use) for name, use in draft.uses.items()}


def _operands(draft: Draft, follower: Follower, values: Nodes) -> tuple[Nodes, Scoring]:
    """The kernel's. They are added to `values` too."""
    values |= draft.before(values) if draft.before else {}
    wanted = {*draft.description.op.operands, "scale"}
    nodes = {name: node for name, node in values.items() if name in wanted}
    if "scale" in nodes and nodes["scale"].shape:
        draft.source.fail("The scale must be a scalar.")
    scoring = read_scoring(draft, follower, nodes.get("mask"))
    if scoring.has_mask:
        del nodes["mask"]
    return nodes | scoring.captured, scoring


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


def _results(draft: Draft, values: Nodes, operands: Nodes) -> dict[Definition, Node]:
    op = draft.description.op
    made = {
        name: Node(
            "result", op.operands[name].dtype, tuple(_shape(draft, name, operands)), (), name
        )
        for name in op.results
    }
    made |= draft.after(values | made) if draft.after else {}
    return {place: shaping.cast(made[x], type.dtype) for x, (place, type) in draft.results.items()}


def on_its_own(draft: Draft) -> Description:
    arguments: list[Argument] = []
    replacements: dict[Node, Node] = {}
    unread: Nodes = {}

    def take(name: str, node: Node) -> Node:
        given = shaping.argument(len(arguments), shaping.type_of(node))
        arguments.append(Argument(name, *shaping.type_of(node)))
        for old, new in zip(node.shape, given.shape, strict=True):
            if isinstance(old, Node) and isinstance(new, Node):
                replacements.setdefault(old, new)
        unread[name] = node
        return given

    values = _followed(draft, follower := Follower())
    if draft.before:  # what it makes is part of the op
        values = {name: take(name, x) if _unknowns([x]) else x for name, x in values.items()}
    operands, scoring = _operands(draft, follower, values)
    tensors = [name for name in draft.description.op.operands if name in operands]
    for name in tensors:
        value = shaping.uniform_value(node := operands[name])
        if not _unknowns([node]):
            continue
        if value is not None and name not in "qkv":  # only its size was unknown
            operands[name] = shaping.filled(value, node.dtype, _shape(draft, name, operands))
        else:
            operands[name] = take(name, node)
    for name in [name for name in operands if name not in tensors]:
        if any(node not in replacements for node in _unknowns([operands[name]])):
            operands[name] = take(name, operands[name])
    results = tuple(_results(draft, values, operands).values())
    wiring = Wiring(tuple(arguments), operands, results)
    return _finished(draft, scoring, wiring, replacements, list(left_out(draft, unread)))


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


def _finished(
    draft: Draft,
    scoring: Scoring,
    wiring: Wiring,
    replacements: dict[Node, Node],
    notes: list[str],
) -> Description:
    described = draft.description
    nodes = shaping.substituted(wiring.roots, replacements)
    new = dict(zip(wiring.roots, nodes, strict=True))
    operands = {name: new[node] for name, node in wiring.operands.items()}
    results = tuple(new[node] for node in wiring.results)
    overwritten = {place: new[node] for place, node in wiring.overwritten.items()}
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
    if any(node.kind in ("map", "cast", "concat") and node.shape for node in in_order(nodes)):
        notes.append("Casts and elementwise ops around the op run in NumPy, outside the kernel.")
    if heads := [x for x in op.roles.head_dim + op.roles.value_dim if x in described.dynamic]:
        notes.append(f"Head sizes are compiled in: each size of {', '.join(heads)} is a kernel.")
    described = replace(
        described,
        op=op,
        options=options,
        captured=Mods(Formulas(op.score_mod, op.mask_mod), numbers, views),
        wiring=Wiring(wiring.arguments, operands, results, overwritten),
        notes=(*described.notes, *notes),
    )
    with blamed_on(draft.source):
        described = described.with_sizes(_fixed_by_operands(described))
        described.example()
    return described
