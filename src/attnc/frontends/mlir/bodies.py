"""A region, a mod's function or any other elementwise work, as a formula over wiring nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from attnc.calls.mods import functions as f
from attnc.calls.mods.precision import settled
from attnc.calls.mods.promotion import Dialect
from attnc.calls.mods.traced import Trace, Traced, kind_of
from attnc.calls.wrapper_graph import Node, Size
from attnc.frontends.mlir import affine, scalars, shaping, torch_scalars
from attnc.frontends.mlir.calling import DEEPEST_CALL, in_turn, maker, origin
from attnc.frontends.mlir.constants import CONSTANTS
from attnc.frontends.mlir.lexer import Token
from attnc.frontends.mlir.structure import RETURNS, Definition, Op, Region
from attnc.frontends.mlir.syntax import attributes, ins_and_outs, integer
from attnc.ir.dtypes import F32, F64, I64, DType
from attnc.op.formula import Term

_INDICES = ("linalg.index", "iree_linalg_ext.index")
_YIELDS = ("linalg.yield", "iree_linalg_ext.yield", "scf.yield", *RETURNS)
_FROM_OUTSIDE = ("tensor.dim", "tensor.empty", "util.global.load")
_LOOK_UPS = ("tensor.extract", "torch.aten.index.Tensor", "torch.aten.index.Tensor_hacked_twin")
_SAME = (
    *("tensor.from_elements", "tensor.cast", "util.optimization_barrier"),
    *("torch_c.from_builtin_tensor", "torch_c.to_builtin_tensor", "torch.tensor_static_info_cast"),
    *(f"torch_c.{way}_{type}" for way in ("from", "to") for type in ("i1", "i64", "f64")),
)
_IDLE = ("torch.aten._assert_tensor_metadata", "torch.bind_symbolic_shape", "cf.assert")
_MOST_TERMS = 2000
_MOST_STEPS = 10 * _MOST_TERMS


class Body:
    """Gathers terms, and the nodes that their "input" and "lookup" leaves stand for.

    A tensor of no dimensions is its one element here.
    """

    def __init__(self, follow: Callable[[Op, Token], Node] | None = None) -> None:
        self.trace = Trace(F64)
        self.trace.dialect = Dialect("torch", is_final=True)
        self._follow = follow
        self._inputs: list[Node] = []
        self._known: dict[Definition, Traced] = {}
        self._running: list[Region] = []
        self._steps = 0
        self._has_types = False

    def read(self, node: Node) -> Traced:
        if (value := shaping.uniform_value(node)) is not None:
            return self.trace.const(float(value) if node.dtype.is_float else value)
        self._inputs.append(node)
        return self.trace.add("input", kind_of(node.dtype), detail=len(self._inputs) - 1)

    def size(self, size: Size) -> Traced:
        return self.read(shaping.as_node(size))

    def positions(self, rank: int) -> list[Traced]:
        return [self.trace.add("axis", "int", detail=dim) for dim in range(rank)]

    def look_up(self, table: Node, indices: Sequence[Traced]) -> Traced:
        if not indices:
            return self.read(table)
        self._inputs.append(table)
        return self.trace.add("lookup", kind_of(table.dtype), indices, len(self._inputs) - 1)

    def run(self, owner: Op, arguments: Sequence[Traced], axes: Sequence[int]) -> list[Traced]:
        """What the owner's region yields. Its `index N` is the position along `axes[N]`."""
        region = owner.regions[0]
        if len(region.arguments) != len(arguments) or region.labels != 1:
            owner.fail(f"The region of {owner.name} must be one block of {len(arguments)} values.")
        return self.run_region(region, arguments, axes)

    def run_region(
        self, region: Region, arguments: Sequence[Traced], axes: Sequence[int] = ()
    ) -> list[Traced]:
        self._known |= {Definition(region, n): argument for n, argument in enumerate(arguments)}
        self._running.append(region)
        yielded = []
        for op in in_turn(region):
            self._steps += 1
            if len(self.trace.terms) > _MOST_TERMS or self._steps > _MOST_STEPS:
                op.refuse(f"The region is longer than the limit of {_MOST_TERMS:,} terms.")
            if len(self._running) > DEEPEST_CALL:
                op.refuse(f"Regions nest more than {DEEPEST_CALL} deep, which is the limit.")
            if op.name in _YIELDS:
                yielded = [self._value(op, token) for token in op.operands]
                break
            for position, result in enumerate(self._results(op, axes)):
                self._known[Definition(op, position)] = result
        self._running.pop()
        return yielded

    def _results(self, op: Op, axes: Sequence[int]) -> Sequence[Traced]:
        if op.name in _INDICES:
            dim = integer(op, attributes(op).get("dim", ()) if op.is_generic else op.tokens)
            if not 0 <= dim < len(axes):
                op.fail(f"{op.name} names dimension {dim}, but there are {len(axes)}.")
            return [self.trace.add("axis", "int", detail=axes[dim])]
        if op.name in _IDLE or op.name in torch_scalars.SETTINGS:
            return []
        if op.names and (op.name in CONSTANTS or op.name in _FROM_OUTSIDE):
            node = self._followed(op, op.names[0])
            return [] if node.shape else [self.read(node)]
        if op.name in _LOOK_UPS and op.operands:
            return [self._looked_up(op)]
        if op.name in _SAME and len(op.operands) == 1:
            return [] if self._is_table(op, op.operands[0]) else [self._value(op, op.operands[0])]
        if op.name == "linalg.generic" and op.regions:
            ins, outs = ins_and_outs(op, op.result_count)
            return self.run(op, [self._value(op, use.value) for use in ins + outs], ())
        if op.name == "scf.if" and len(op.regions) == 2 and op.operands:
            return self._chosen(op, axes)
        if op.name in affine.AFFINE:
            return [affine.apply(op, self.trace, self._value)]
        if torch_scalars.is_elementwise(op):
            return [self.in_torch(op, self._value)]
        if not scalars.is_elementwise(op):
            op.refuse(
                f"attnc cannot compile {op.name} in a region; docs/mlir.md lists what it can."
            )
        return [scalars.apply(op, [self._value(op, x) for x in op.operands])]

    def in_torch(self, op: Op, value: Callable[[Op, Token], Traced]) -> Traced:
        self._has_types = True
        return torch_scalars.apply(op, self.trace, value)

    def _chosen(self, op: Op, axes: Sequence[int]) -> list[Traced]:
        test = self._value(op, op.operands[0])
        then, otherwise = (self.run_region(region, (), axes) for region in op.regions)
        if test.kind != "bool" or [x.kind for x in then] != [x.kind for x in otherwise]:
            op.fail("scf.if needs an i1, and branches that yield the same types.")
        return [f.where(test, a, b) for a, b in zip(then, otherwise, strict=True)]

    def _looked_up(self, op: Op) -> Traced:
        user, places = op, [x for group in op.header for x in group.inside if x.text[0] == "%"]
        places = places[op.is_generic :]
        if op.name != "tensor.extract":
            user = maker(op, op.operands[-1]) or op
            places = list(user.operands)
        if not places and not self._is_table(op, op.operands[0]):
            return self._value(op, op.operands[0])
        indices = [self._value(user, x) for x in places]
        table = self._followed(op, op.operands[0])
        if len(indices) != len(table.shape) or any(x.kind != "int" for x in indices):
            op.fail(f"{op.name} needs {len(table.shape)} indices into this tensor.")
        return self.look_up(table, indices)

    def _is_table(self, op: Op, token: Token) -> bool:
        return origin(op, token) not in self._known and bool(self._followed(op, token).shape)

    def _value(self, op: Op, token: Token) -> Traced:
        definition = origin(op, token)
        if definition in self._known:
            return self._known[definition]
        owner = definition.owner if definition else None
        if isinstance(owner, Op) and owner.region is op.region and owner.at >= op.at:
            op.fail(f"{token.text} is used before it is defined.", [token])
        if (node := self._followed(op, token)).shape:
            op.fail(f"{token.text} is a tensor, where a scalar is needed.", [token])
        if node.kind == "unknown" and isinstance(owner, Op) and owner.region in self._running:
            op.fail(f"{token.text} is not a number.", [token])
        return self.read(node)

    def _followed(self, op: Op, token: Token) -> Node:
        assert self._follow
        return self._follow(op, token)

    def as_size(self, result: Traced) -> Size:
        return shaping.as_size(self.node(result, I64, ()))

    def _formula(self, result: Traced) -> list[Term]:
        """What torch's functions took as run-time numbers is constant in a file."""
        formula, numbers = self.trace.formula(result), self.trace.numbers
        return [
            Term("const", x.kind, (), numbers[str(x.detail)]) if x.name in ("number", "wide") else x
            for x in (settled(formula, F32, False) if self._has_types else formula)
        ]

    def node(self, result: Traced, dtype: DType, shape: Sequence[Size]) -> Node:
        """A node that reads only those inputs that `result` needs."""
        formula, inputs = self._formula(result), dict[Node, int]()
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
