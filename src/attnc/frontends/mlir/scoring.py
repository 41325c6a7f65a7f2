"""Compile an op's region, and any mask that is computed from positions, into its mods.

What can be written as "this key is hidden" becomes the mask_mod, so that whole tiles are skipped.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from attnc.calls.mods import functions as f
from attnc.calls.mods.traced import Trace, Traced, kind_of
from attnc.calls.wrapper_graph import Node, Size
from attnc.errors import UnsupportedError
from attnc.frontends.mlir import scalars, shaping
from attnc.frontends.mlir.bodies import Body
from attnc.frontends.mlir.calling import is_straight
from attnc.frontends.mlir.draft import Draft
from attnc.frontends.mlir.follow import Follower
from attnc.frontends.mlir.structure import Op
from attnc.ir.dtypes import BOOL, BY_NAME, F32
from attnc.op.formula import Formula

_MOST_STEPS = 100


class Scoring(NamedTuple):
    score_mod: Formula | None
    mask_mod: Formula | None
    captured: dict[str, Node]  # the run-time numbers and tables that they read
    has_mask: bool  # whether the op's mask is part of them


def read_scoring(draft: Draft, follower: Follower, mask: Node | None) -> Scoring:
    source, inliner = draft.source, _Inliner()
    trace = inliner.trace
    score = plain = trace.add("score", "float")
    if source.regions and draft.axes:
        body = Body(follower.value)
        yielded = body.run(source, [body.trace.add("score", "float")], range(len(draft.axes)))
        if [x.kind for x in yielded] != ["float"]:
            source.fail("The region must end by yielding one float.")
        positions = [trace.add("axis", "int", detail=axis) for axis in draft.axes]
        roles = draft.description.op.roles
        region = body.node(yielded[0], F32, ())
        for term in region.detail if region.kind == "map" else ():
            if term.name == "axis" and draft.axes[term.detail] in roles.head_dim + roles.value_dim:
                source.fail(f"A score has no position along dimension {term.detail}.")
        try:
            if region.kind == "map":
                score = inliner.inline(region, positions, plain)
            else:
                score = inliner.element(region, ())
        except UnsupportedError:
            source.refuse("The region rounds to an 8-bit float, which attnc cannot compile.")
    if function := draft.mods.get("score_mod"):
        score = _of_function(function, follower, inliner, plain)
    score, conditions = _without_hiding(score)
    if function := draft.mods.get("mask_mod"):
        visible = _of_function(function, follower, inliner, None)
        conditions += [] if _is(visible, 1) else [visible]
    has_mask = False
    if mask is not None and (traced := inliner.mask(draft, mask)) is not None:
        has_mask = True
        if traced.kind == "float":
            bias, more = _without_hiding(traced)
            score, conditions = score if _is(bias, 0) else f.add(score, bias), conditions + more
        elif not _is(traced, 1):
            conditions.append(traced if traced.kind == "bool" else _odd(traced))
    score_mod = None if score.position == plain.position else trace.formula(score)
    mask_mod = trace.formula(functools.reduce(f.both, conditions)) if conditions else None
    terms = (score_mod or ()) + (mask_mod or ())
    read = {term.detail for term in terms if term.name == "number"}
    captured = {name: node for node, name in inliner.numbers.items() if name in read}
    captured |= {f"table{slot}": node for node, slot in inliner.tables.items()}
    return Scoring(score_mod, mask_mod, captured, has_mask)


def _of_function(
    function: Op, follower: Follower, inliner: _Inliner, score: Traced | None
) -> Traced:
    """A score_mod or, with no `score`, a mask_mod. They take what FlexAttention's do."""
    body, region = Body(follower.value), function.regions[-1]
    arguments = [body.trace.add("score", "float")] if score else []
    arguments += [body.trace.add("coordinate", "int", detail=x) for x in ("b", "h", "p", "key")]
    if len(region.arguments) != len(arguments) or not is_straight(function):
        function.refuse(
            f"@{function.symbol} must be one block that takes {'the score, ' * bool(score)}the "
            "batch, the head, the query and the key. Tensors that it captured are not in the file."
        )
    returned, kind = body.run_region(region, arguments), "float" if score else "bool"
    if [x.kind for x in returned] != [kind]:
        function.fail(f"@{function.symbol} must return one {kind}.")
    node = body.node(returned[0], F32 if score else BOOL, ())
    try:
        return inliner.inline(node, (), score) if node.kind == "map" else inliner.element(node, ())
    except UnsupportedError:
        function.refuse(f"@{function.symbol} rounds to an 8-bit float, which attnc cannot compile.")


def _odd(x: Traced) -> Traced:
    return f.as_kind(f.both(x, x.trace.const(1)), "bool")


def _is(x: Traced, number: float) -> bool:
    term = x.trace.terms[x.position]
    return term.name == "const" and term.detail == number


def _without_hiding(x: Traced) -> tuple[Traced, list[Traced]]:
    """Take `select(c, y, -inf)` apart into y and the condition for a key to be visible."""
    trace, conditions = x.trace, []
    while (term := trace.terms[x.position]).name == "select":
        test, a, b = (Traced(trace, n, trace.terms[n].kind) for n in term.inputs)
        reads_score = any(each.name == "score" for each in trace.formula(test))
        if reads_score or not (_is(a, -math.inf) or _is(b, -math.inf)):
            break
        x, visible = (a, test) if _is(b, -math.inf) else (b, f.invert(test))
        conditions.append(visible)
    return x, conditions


class _Inliner:
    """Writes one element of a node as terms, or raises `UnsupportedError`."""

    def __init__(self) -> None:
        self.trace = Trace(F32)
        self.numbers: dict[Node, str] = {}
        self.tables: dict[Node, int] = {}
        self._steps = 0

    def mask(self, draft: Draft, node: Node) -> Traced | None:
        operand, sizes = draft.description.op.mask, draft.description.sizes
        assert operand
        indices = []
        for dim, size in zip(operand.dims[::-1], node.shape[::-1], strict=False):
            axes = [self.trace.add("axis", "int", detail=axis) for axis in dim if size != 1]
            indices.append(self._flat(axes, [sizes[axis] for axis in dim]))
        try:
            return self.element(node, indices[::-1])
        except UnsupportedError:
            return None

    def element(self, node: Node, indices: Sequence[Traced]) -> Traced:
        if not node.shape:
            return self._scalar(node)
        self._steps += 1
        if self._steps > _MOST_STEPS or node.kind not in ("map", "spread", "cast", "reshape"):
            raise UnsupportedError
        if node.kind == "map":
            return self.inline(node, indices, None)
        (source,) = node.inputs
        if node.kind == "spread":
            return self.element(source, [indices[dim] for dim in node.detail])
        if node.kind == "reshape":
            return self.element(source, self._before_reshape(node, list(indices)))
        if node.dtype.size_bytes == 1 and node.dtype.is_float:
            raise UnsupportedError
        value = f.as_kind(self.element(source, indices), kind_of(node.dtype))
        return scalars.narrowed(value, node.dtype)

    def inline(self, node: Node, indices: Sequence[Traced], score: Traced | None) -> Traced:
        values: list[Traced] = []
        for name, kind, inputs, detail in node.detail:
            if name == "narrow" and kind == "float" and BY_NAME[detail].size_bytes == 1:
                raise UnsupportedError
            if name == "lookup":
                detail = self.tables.setdefault(node.inputs[detail], len(self.tables))
            if name == "input":
                values.append(self.element(node.inputs[detail], indices))
            elif name == "axis":
                values.append(indices[detail])
            elif name == "score" and score is not None:
                values.append(score)
            else:
                values.append(self.trace.add(name, kind, [values[n] for n in inputs], detail))
        return values[-1]

    def _scalar(self, node: Node) -> Traced:
        if (value := shaping.uniform_value(node)) is not None:
            return self.trace.const(float(value) if node.dtype.is_float else value)
        name = self.numbers.setdefault(node, f"number{len(self.numbers)}")
        return self.trace.add("number", kind_of(node.dtype), detail=name)

    def _size(self, size: Size) -> Traced:
        return self._scalar(shaping.as_node(size))

    def _flat(self, indices: Sequence[Traced], sizes: Sequence[Size]) -> Traced:
        flat = indices[0] if indices else self.trace.const(0)
        for index, size in zip(indices[1:], sizes[1:], strict=False):
            flat = f.add(f.mul(flat, self._size(size)), index)
        return flat

    def _before_reshape(self, node: Node, indices: list[Traced]) -> list[Traced]:
        """The last dimensions usually pass through as they are, and so keep their bounds."""
        old, new = list(node.inputs[0].shape), list(node.shape)
        found = []
        while old and new and (old[-1] == new[-1] or 1 in (old[-1], new[-1])):
            if old[-1] == new[-1]:
                del old[-1], new[-1]
                found.append(indices.pop())
            elif new[-1] == 1:
                del new[-1], indices[-1]
            else:
                old.pop()
                found.append(self.trace.const(0))
        flat = self._flat(indices, new)
        for size in old[:0:-1]:
            found.append(f.mod(flat, self._size(size)))
            flat = f.floordiv(flat, self._size(size))
        return [*[flat] * bool(old), *reversed(found)]
