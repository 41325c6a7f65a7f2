"""Follow a name back through the ops that only make, move or convert values.

Each becomes a wiring node. Any other op, and anything computed from one, is an "unknown" node
that remembers where it came from.

To run a whole function, the reader goes as far as it can. An op that runs alone takes as an
argument whatever a shorter list of ops does not make, so that list must never grow.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from attnc.calls.wrapper_graph import Node, Size, in_order
from attnc.errors import Error, UnsupportedError
from attnc.frontends.mlir import (
    affine,
    gathers,
    reshapes,
    scalars,
    shaping,
    torch_scalars,
    torch_tensors,
)
from attnc.frontends.mlir.bodies import Body
from attnc.frontends.mlir.calling import origin
from attnc.frontends.mlir.constants import CONSTANTS, constant_of, parse_constant
from attnc.frontends.mlir.lexer import Token, after, everything, first, inside
from attnc.frontends.mlir.structure import FUNCTIONS, BadName, Definition, Op, Region
from attnc.frontends.mlir.syntax import (
    MUTABLE,
    Map,
    Type,
    Use,
    attributes,
    find,
    ins_and_outs,
    integer,
    parse_maps,
    parse_type,
    result_type,
)
from attnc.ir.dtypes import F32, I64

_LONGEST_CHAIN = 48
_GIVES_AN_INDEX = (  # whatever type its text ends with
    *("tensor.dim", "tensor.rank", "memref.dim", "affine.apply", "affine.min", "affine.max"),
)
_UNCHANGED = (
    *("util.optimization_barrier", "util.assume.int", "hal.tensor.export", "hal.tensor.barrier"),
    *("torch_c.from_builtin_tensor", "torch_c.to_builtin_tensor", "torch.tensor_static_info_cast"),
    *("torch.aten.contiguous", "torch.aten.clone", "flow.tensor.clone", "tensor.cast"),
    *("flow.dispatch.workload.ordinal", "iree_tensor_ext.dispatch.workload.ordinal"),
    *("flow.tensor.tie_shape", "flow.dispatch.tie_shape", "torch_c.from_f64"),
)
_ALSO_UNCHANGED = (
    *("torch.copy.to_tensor", "torch.copy.to_vtensor", "torch.derefine", "torch.aten.alias"),
    *("torch.aten.detach", "torch.aten.lift_fresh_copy", "torch.prims.view_of", "hal.tensor.alias"),
    *("torch_c.to_f64", "torch_c.to_i64", "torch_c.from_i64", "torch_c.to_i1", "torch_c.from_i1"),
    *("iree_encoding.set_encoding", "iree_encoding.unset_encoding", "flow.tensor.encode"),
    *("flow.tensor.transfer", "flow.tensor.barrier", "hal.tensor.transients"),
    *("iree_tensor_ext.compute_barrier.start", "iree_tensor_ext.compute_barrier.end"),
    *("iree_tensor_ext.compute_barrier", "bufferization.materialize_in_destination"),
)


class _Blocked(UnsupportedError):
    """By an operand, for which the op `args[0]` is to blame."""


class Follower:
    def __init__(
        self,
        known: Mapping[Definition, Node] = {},
        *,
        goes_far: bool = False,
        same: Mapping[Definition, Definition] = {},
    ) -> None:
        """`same` has the value that each read of a mutable tensor finds."""
        self.known = dict(known)
        self._goes_far, self._same = goes_far, same
        self._open: set[Definition] = set()

    def use(self, op: Op, use: Use) -> Node:
        """An operand whose type is spelled out."""
        type, node = parse_type(op, use.type), self.value(op, use.value)
        if shaping.agree(type, found := shaping.type_of(node)):
            return node
        if node.kind != "unknown":  # the type of an unknown value is only a guess
            op.fail(f"{use.value.text} is used as {type}, but it is {found}.", [use.value])
        return shaping.unknown(node.detail, type)

    def value(self, op: Op, token: Token) -> Node:
        definition, place = origin(op, token, enters=self._goes_far), op.region.module.text.place
        if definition is None:
            for outer in op.ancestors:  # loops and the like name values in syntax of their own
                if any(x.text == token.text for x in everything(outer.header)):
                    return shaping.unknown(outer, Type(I64))
            raise BadName(f"{place(token.at)}: {token.text} is not defined.")
        if definition in self._open:
            raise BadName(f"{place(token.at)}: {token.text} is defined in terms of itself.")
        return self.of(definition)

    def of(self, definition: Definition) -> Node:
        definition = self._same.get(definition, definition)
        if definition not in self.known:
            self._open.add(definition)
            self.known[definition] = self._defined(*definition)
            self._open.discard(definition)
        return self.known[definition]

    def _defined(self, owner: Op | Region, position: int) -> Node:
        if isinstance(owner, Region):
            assert owner.parent
            around = None if owner.parent.name in FUNCTIONS else owner.parent
            return shaping.unknown(around, argument_type(owner, position) or Type(F32))
        try:
            if len(self._open) <= _LONGEST_CHAIN:
                return self._result(owner, position)
        except BadName:
            raise
        except _Blocked as blocked:
            if self._goes_far:
                return shaping.unknown(blocked.args[0] or owner, _best_guess(owner, position))
        except UnsupportedError:
            pass
        except Error:
            if owner.name in CONSTANTS:
                raise
        return shaping.unknown(owner, _best_guess(owner, position))

    def _result(self, op: Op, position: int) -> Node:
        if op.name in CONSTANTS:
            return constant_of(op)
        if op.name in _UNCHANGED or (self._goes_far and op.name in _ALSO_UNCHANGED):
            joined = inside(after(op.header, "join"), "(")
            values = [token for token in joined or op.operands if token.text[0] == "%"]
            return self.data(op, values[position : position + 1])
        if op.name == "linalg.generic":
            return self._generic(op, position)
        if scalars.is_elementwise(op):
            return self._elementwise(op)
        handler = _MAKERS.get(op.name) or reshapes.HANDLERS.get(op.name)
        if self._goes_far:
            if op.name in torch_tensors.PIECES:
                return torch_tensors.PIECES[op.name](self, op, position)
            handler = _FURTHER.get(op.name, handler)
            if handler is None and torch_scalars.is_elementwise(op):
                handler = torch_tensors.elementwise
        if handler is None:
            raise UnsupportedError
        return handler(self, op)

    def data(self, op: Op, tokens: Sequence[Token]) -> Node:
        """The first of `tokens`, which must be a value that the reader can compute."""
        if not tokens:
            raise UnsupportedError
        if (node := self.value(op, tokens[0])).kind == "unknown":
            raise _Blocked(node.detail)
        return node

    def size(self, op: Op, token: Token) -> Size:
        node = self.value(op, token)
        if node.shape or not node.dtype.is_integer:
            raise UnsupportedError
        return shaping.as_size(node)

    def shape(self, op: Op, type: Type, dynamic: Sequence[Token]) -> list[Size]:
        """With each `?` of the type taken from the values in `dynamic`."""
        sizes = [self.size(op, token) for token in dynamic if token.text[0] == "%"]
        if len(sizes) != type.shape.count(None):
            raise UnsupportedError
        return [sizes.pop(0) if size is None else size for size in type.shape]

    def _elementwise(self, op: Op) -> Node:
        body, nodes = Body(self.value), [self.data(op, [token]) for token in op.operands]
        result = scalars.apply(op, [body.read(node) for node in nodes])
        shape = max((node.shape for node in nodes), key=len)
        if any(len(node.shape) not in (0, len(shape)) for node in nodes):
            raise UnsupportedError
        return body.node(result, scalars.element_type(op), shape)

    def _generic(self, op: Op, position: int) -> Node:
        ins, outs = ins_and_outs(op, op.result_count)
        maps = parse_maps(op, attributes(op).get("indexing_maps", ()))
        kinds = {x.text.strip('"') for x in everything(find(op.tokens, "iterator_types"))}
        if "reduction" in kinds or len(maps) != len(ins + outs) or position >= len(outs):
            raise UnsupportedError
        nodes, result = [self.use(op, use) for use in ins + outs], len(ins) + position
        order = [dim for dim in maps[result].results if dim is not None]
        ranks = [(len(x.shape), len(y.results)) for x, y in zip(nodes, maps, strict=True)]
        if not op.regions or any(a != b for a, b in [*ranks, (len(order), maps[0].rank)]):
            raise UnsupportedError
        axes = [order.index(dim) for dim in range(len(order))]
        sizes = {
            dim: size
            for node, map in reversed(list(zip(nodes, maps, strict=True)))
            for dim, size in zip(map.results, node.shape, strict=True)
        }
        shape = [sizes[dim] for dim in order]
        body = Body(self.value)
        values = [_along(x, y, axes, shape) for x, y in zip(nodes, maps, strict=True)]
        if not self._goes_far and not all(map(_is_plain, op.regions[0].ops)):
            raise UnsupportedError
        yielded = body.run(op, [body.read(value) for value in values], axes)
        if len(yielded) != len(outs):
            raise UnsupportedError
        node = body.node(yielded[position], nodes[result].dtype, shape)
        if self._goes_far:
            return node
        looks_up = node.kind == "map" and any(term.name == "lookup" for term in node.detail)
        if looks_up or any(x.kind == "unknown" and x.shape for x in in_order([node])):
            raise UnsupportedError
        return node


def _is_plain(op: Op) -> bool:
    return op.name.partition(".")[0] in ("arith", "math", "linalg", "tensor", "index", "util")


def _along(node: Node, map: Map, axes: Sequence[int], shape: Sequence[Size]) -> Node:
    """An operand of a generic, laid along the dimensions of its result."""
    kept = {
        axes[dim]: size
        for dim, size in zip(map.results, node.shape, strict=True)
        if dim is not None
    }
    if any(dim is None and x != 1 for dim, x in zip(map.results, node.shape, strict=True)):
        raise UnsupportedError
    if not kept:
        return shaping.reshape(node, ())
    return shaping.spread(shaping.reshape(node, list(kept.values())), list(kept), shape)


def argument_type(region: Region, position: int, *, may_change: bool = True) -> Type | None:
    assert region.parent
    try:
        tokens = region.module.expanded(after(region.arguments[position], ":"))
        is_taken = may_change or first(tokens) not in MUTABLE
        return parse_type(region.parent, tokens) if is_taken else None
    except Error:
        return None


def _best_guess(op: Op, position: int) -> Type:
    if op.name in _GIVES_AN_INDEX:
        return Type(I64)
    try:
        type = result_type(op, position if op.result_count > 1 else -1)
        if op.name == "tensor.extract":
            return Type(type.dtype)
        return type._replace(dtype=scalars.element_type(op)) if ".cmp" in op.name else type
    except Error:
        return Type(F32)


def _empty(follower: Follower, op: Op) -> Node:
    type = result_type(op)
    shape = follower.shape(op, type, inside(op.header, "("))
    return shaping.spread(shaping.scalar(0, type.dtype), (), shape)


def _fill(follower: Follower, op: Op) -> Node:
    ins, outs = ins_and_outs(op, 1)
    value = follower.data(op, [use.value for use in ins])
    if value.shape or not outs:
        raise UnsupportedError
    filled = follower.use(op, outs[0])
    return shaping.spread(shaping.cast(value, filled.dtype), (), filled.shape)


def _splat(follower: Follower, op: Op) -> Node:
    value, type = follower.data(op, op.operands), result_type(op)
    dynamic = inside(op.header, "[") or inside(op.header, "{") or op.operands[1:]
    if value.shape:
        raise UnsupportedError
    return shaping.spread(value, (), follower.shape(op, type, dynamic))


def _dim(follower: Follower, op: Op) -> Node:
    if len(op.operands) != 2:
        raise UnsupportedError
    shape, dim = follower.value(op, op.operands[0]).shape, follower.size(op, op.operands[1])
    if not isinstance(dim, int) or not -len(shape) <= dim < len(shape):
        raise UnsupportedError
    return shaping.as_node(shape[dim])


def _view_dim(follower: Follower, op: Op) -> Node:
    """A buffer view has the sizes of the tensor that it is imported as."""
    view = op.region.find(first(op.operands or inside(op.header, "<")))
    if view is None or not isinstance(view.owner, Region) or not (made := import_of(view)):
        raise UnsupportedError
    shape = follower.value(made, made.names[0]).shape
    dim = integer(op, attributes(op).get("index") or inside(op.header, "["))
    if not 0 <= dim < len(shape):
        raise UnsupportedError
    return shaping.as_node(shape[dim])


def import_of(argument: Definition) -> Op | None:
    """The one op that makes a tensor of a buffer view."""
    assert isinstance(argument.owner, Region)
    users = argument.owner.users.get(argument, ())
    imports = [op for op in users if op.name == "hal.tensor.import" and op.names]
    return imports[0] if len(imports) == 1 else None


def _extract(follower: Follower, op: Op) -> Node:
    source = follower.data(op, op.operands)
    if any(size != 1 for size in source.shape):
        raise UnsupportedError
    return shaping.reshape(source, ())


def _affine(follower: Follower, op: Op) -> Node:
    body = Body()
    result = affine.apply(op, body.trace, lambda op, x: body.size(follower.size(op, x)))
    return body.node(result, I64, ())


def _onnx_constant(follower: Follower, op: Op) -> Node:
    if not (value := find(op.tokens, "torch.onnx.value")):
        raise UnsupportedError
    return parse_constant(op, value)


def _global(follower: Follower, op: Op) -> Node:
    module = op.region.module
    found = (module.globals.get((outer.region, op.symbol)) for outer in op.ancestors)
    declared = next(filter(None, found), None)
    if declared is None or op.symbol in module.stored_globals:
        raise UnsupportedError
    if any(token.text == "mutable" for token in declared.header):
        raise UnsupportedError
    return parse_constant(declared, after(declared.tokens, "="))


_MAKERS: dict[str, Callable[[Follower, Op], Node]] = {
    **{"tensor.empty": _empty, "linalg.fill": _fill, "util.global.load": _global},
    **{"tensor.splat": _splat, "flow.tensor.splat": _splat},
    **{"tensor.dim": _dim, "torch.aten.size.int": _dim, "hal.buffer_view.dim": _view_dim},
    **{"tensor.extract": _extract, "torch.aten.item": _extract},
}
_FURTHER: dict[str, Callable[[Follower, Op], Node]] = {
    **gathers.HANDLERS,
    **torch_tensors.HANDLERS,
    **dict.fromkeys(affine.AFFINE, _affine),
    "memref.dim": _dim,
    "onnx.Constant": _onnx_constant,
}
