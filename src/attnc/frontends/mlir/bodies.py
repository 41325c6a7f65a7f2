"""The region of an attention op or of a `linalg.generic`, as a formula over wiring nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from attnc.calls.mods.traced import Trace, Traced, kind_of
from attnc.calls.wrapper_graph import Node, Size
from attnc.frontends.mlir import scalars, shaping
from attnc.frontends.mlir.constants import CONSTANTS
from attnc.frontends.mlir.lexer import Token
from attnc.frontends.mlir.structure import Definition, Op, Region
from attnc.frontends.mlir.syntax import attributes, integer
from attnc.ir.dtypes import F64, DType

_INDICES = ("linalg.index", "iree_linalg_ext.index")
_YIELDS = ("linalg.yield", "iree_linalg_ext.yield")
_MOST_TERMS = 2000


class Body:
    """Gathers terms, and the nodes that their "input" and "lookup" leaves stand for."""

    def __init__(self, follow: Callable[[Op, Token], Node]) -> None:
        self.trace = Trace(F64)
        self._follow = follow
        self._inputs: list[Node] = []

    def read(self, node: Node) -> Traced:
        if (value := shaping.uniform_value(node)) is not None:
            return self.trace.const(float(value) if node.dtype.is_float else value)
        self._inputs.append(node)
        return self.trace.add("input", kind_of(node.dtype), detail=len(self._inputs) - 1)

    def run(self, owner: Op, arguments: Sequence[Traced], axes: Sequence[int]) -> list[Traced]:
        """What the owner's region yields. Its `index N` is the position along `axes[N]`."""
        region = owner.regions[0]
        if len(region.arguments) != len(arguments) or region.labels != 1:
            owner.fail(f"The region of {owner.name} must be one block of {len(arguments)} values.")
        known = {Definition(region, n): argument for n, argument in enumerate(arguments)}
        for op in region.ops:
            if len(self.trace.terms) > _MOST_TERMS:
                op.refuse(f"The region is longer than the limit of {_MOST_TERMS:,} terms.")
            if op.name in _YIELDS:
                return [self._value(op, token, region, known) for token in op.operands]
            known[Definition(op, 0)] = self._result(op, region, known, axes)
        return []

    def _result(
        self, op: Op, region: Region, known: dict[Definition, Traced], axes: Sequence[int]
    ) -> Traced:
        if op.name in _INDICES:
            dim = integer(op, attributes(op).get("dim", ()) if op.is_generic else op.tokens)
            if not 0 <= dim < len(axes):
                op.fail(f"{op.name} names dimension {dim}, but there are {len(axes)}.")
            return self.trace.add("axis", "int", detail=axes[dim])
        if op.names and (op.name in CONSTANTS or op.name == "tensor.dim"):
            return self._captured(op, op.names[0])
        if op.name == "tensor.extract" and op.operands:
            places = [x for group in op.header for x in group.inside if x.text[0] == "%"]
            indices = [self._value(op, x, region, known) for x in places[op.is_generic :]]
            table = self._follow(op, op.operands[0])
            if len(indices) != len(table.shape) or any(x.kind != "int" for x in indices):
                op.fail(f"tensor.extract needs {len(table.shape)} indices into this tensor.")
            if not indices:
                return self.read(table)
            self._inputs.append(table)
            return self.trace.add("lookup", kind_of(table.dtype), indices, len(self._inputs) - 1)
        if not scalars.is_elementwise(op):
            op.refuse(
                f"attnc cannot compile {op.name} in a region; docs/mlir.md lists what it can."
            )
        return scalars.apply(op, [self._value(op, x, region, known) for x in op.operands])

    def _value(
        self, op: Op, token: Token, region: Region, known: dict[Definition, Traced]
    ) -> Traced:
        definition = op.definition_of(token)
        if definition in known:
            return known[definition]
        if definition and isinstance(definition.owner, Op) and definition.owner.region is region:
            op.fail(f"{token.text} is used before it is defined.", [token])
        return self._captured(op, token)

    def _captured(self, op: Op, token: Token) -> Traced:
        node = self._follow(op, token)
        if node.shape:
            op.fail(f"{token.text} is a tensor, where a scalar is needed.", [token])
        return self.read(node)

    def node(self, result: Traced, dtype: DType, shape: Sequence[Size]) -> Node:
        """A node that reads only those inputs that `result` needs."""
        formula, inputs = list(self.trace.formula(result)), dict[Node, int]()
        for position, term in enumerate(formula):
            if term.name in ("input", "lookup"):
                slot = inputs.setdefault(self._inputs[int(term.detail or 0)], len(inputs))
                formula[position] = term._replace(detail=slot)
        names = [term.name for term in formula]
        if names == ["input"] or (names == ["input", "narrow"] and formula[1].detail == dtype.name):
            (source,) = inputs
            if not source.shape:
                return shaping.spread(shaping.cast(source, dtype), (), shape)
            return shaping.cast(source, dtype)
        if names == ["const"]:
            assert isinstance(formula[0].detail, int | float)
            return shaping.spread(shaping.scalar(formula[0].detail, dtype), (), shape)
        return Node("map", dtype, tuple(shape), tuple(inputs), tuple(formula))
