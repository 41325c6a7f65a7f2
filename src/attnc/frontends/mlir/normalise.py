"""Recognise `online_attention` from a fresh state, followed by its division, as plain attention."""

from __future__ import annotations

from dataclasses import replace

from attnc.calls.wrapper_graph import Node
from attnc.frontends.mlir import shaping
from attnc.frontends.mlir.draft import Draft
from attnc.frontends.mlir.follow import Follower
from attnc.frontends.mlir.structure import Definition
from attnc.frontends.mlir.syntax import result_type
from attnc.op.attention_op import Operand
from attnc.op.formula import Formula

_NO_MAX_YET = -65504  # the most negative value of any type that a max may have is at most this
_SUMS = ("sum", "max(sum,1)", "max(1,sum)")  # a sum is 0 or at least 1, so the guard is ours too
_QUOTIENTS = {
    form.format(total)
    for total in _SUMS
    for form in ("div(out,{})", "mul(div(1,{}),out)", "mul(out,div(1,{}))")
}
_LONGEST = 12


def normalised(draft: Draft) -> Draft:
    """The same draft, if it is anything else."""
    return (_as_plain(draft) if draft.description.op.running else None) or draft


def _as_plain(draft: Draft) -> Draft | None:
    source, op = draft.source, draft.description.op
    stand_ins = {
        definition: replace(shaping.unknown(None, type), kind="result", detail=name)
        for name, (definition, type) in draft.results.items()
    }
    follower = Follower(stand_ins)
    out, peak, total = (
        shaping.uniform_value(follower.use(source, draft.uses[f"old_{name}"]))
        for name in draft.results
    )
    users = {user for each in stand_ins for user in source.region.users.get(each, ())}
    if (out, total) != (0, 0) or peak is None or peak > _NO_MAX_YET or len(users) != 1:
        return None
    (user,) = users
    if user.name != "linalg.generic" or user.result_count != 1:
        return None
    node = follower.value(user, user.names[0])
    if node.kind != "map" or len(node.detail) > _LONGEST or node.dtype.size_bytes == 1:
        return None
    leaves = [x.inputs[0] if x.kind == "spread" else x for x in node.inputs]
    if any(x.kind != "result" for x in leaves):
        return None
    if _spelled(node.detail, [x.detail for x in leaves]) not in _QUOTIENTS:
        return None
    # The generic may transpose as it divides, so long as it divides each row by its own sum.
    placed = {
        (place, dim)
        for each, leaf in zip(node.inputs, leaves, strict=True)
        for place, dim in zip(_places(each), op.operands[leaf.detail].dims, strict=True)
    }
    if not len(placed) == len(node.shape) == len(op.out.dims):
        return None
    result = Operand(node.dtype, tuple(dim for _, dim in sorted(placed)), op.out.unit_dim)
    note = f"{source} starts from a fresh state and {user} divides by its sum: plain attention."
    description = replace(
        draft.description,
        op=replace(op, out=result, running=None, running_sum=None, natural_max=False),
        notes=(*draft.description.notes, note),
    )
    uses = {name: use for name, use in draft.uses.items() if not name.startswith("old_")}
    results = {"out": (Definition(user, 0), result_type(user))}
    return replace(draft, description=description, uses=uses, results=results)


def _places(node: Node) -> tuple[int, ...]:
    return tuple(node.detail if node.kind == "spread" else range(len(node.shape)))


def _spelled(formula: Formula, inputs: list[str]) -> str:
    """As nested calls, without the roundings."""
    texts: list[str] = []
    for name, _, operands, detail in formula:
        if name == "input":
            texts.append(inputs[int(detail or 0)])
        elif name == "const":
            texts.append(f"{detail:g}")
        else:
            listed = ",".join(texts[position] for position in operands)
            texts.append(listed if name == "narrow" else f"{name}({listed})")
    return texts[-1]
