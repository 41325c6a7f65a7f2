"""Ops that rearrange or convert a tensor. One that cannot be read raises `UnsupportedError`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from attnc.calls.wrapper_graph import Node, Size
from attnc.errors import UnsupportedError
from attnc.frontends.mlir import shaping
from attnc.frontends.mlir.calling import maker
from attnc.frontends.mlir.lexer import Token, Tokens, after, first, inside
from attnc.frontends.mlir.structure import Op
from attnc.frontends.mlir.syntax import (
    Type,
    Use,
    attributes,
    find,
    ins_and_outs,
    integer,
    integers,
    items,
    result_type,
)


class Names(Protocol):
    """What these need of a `Follower`."""

    def value(self, op: Op, token: Token) -> Node: ...
    def use(self, op: Op, use: Use) -> Node: ...
    def data(self, op: Op, tokens: Sequence[Token]) -> Node: ...
    def size(self, op: Op, token: Token) -> Size: ...
    def shape(self, op: Op, type: Type, dynamic: Sequence[Token]) -> list[Size]: ...


def require(condition: object) -> None:
    if not condition:
        raise UnsupportedError


def bracketed(op: Op) -> list[Tokens]:
    return [[token] for token in op.tokens if token.text == "["]


def _groups(op: Op, rank: int) -> list[list[int]]:
    tokens = attributes(op).get("reassociation") or next(iter(bracketed(op)), ())
    groups = [integers(op, group) for group in items(op, tokens)]
    require(not groups or [dim for group in groups for dim in group] == list(range(rank)))
    return groups


def inferred(whole: Sequence[Size], parts: Sequence[int | None]) -> list[Size]:
    require(parts.count(None) <= 1)
    known = [size for size in parts if size is not None]
    return [shaping.remaining(whole, known) if size is None else size for size in parts]


def _collapse(names: Names, op: Op) -> Node:
    source = names.data(op, op.operands)
    groups = _groups(op, len(source.shape))
    sizes = [shaping.product([source.shape[dim] for dim in group]) for group in groups]
    return shaping.reshape(source, sizes)


def _expand(names: Names, op: Op) -> Node:
    source, type = names.data(op, op.operands), result_type(op)
    parts = [[type.shape[dim] for dim in group] for group in _groups(op, len(type.shape))]
    require(len(parts) == len(source.shape))
    if not parts or any(part.count(None) > 1 for part in parts):
        dynamic = inside(after(op.header, "output_shape"), "[") or op.operands[1:]
        return shaping.reshape(source, names.shape(op, type, dynamic))
    pairs = zip(source.shape, parts, strict=True)
    return shaping.reshape(source, [x for size, part in pairs for x in inferred([size], part)])


def _reshape(names: Names, op: Op) -> Node:
    """To the result's type. If that leaves several sizes open, the op lists them."""
    source, type = names.data(op, op.operands), result_type(op)
    if type.shape.count(None) <= 1:
        return shaping.reshape(source, inferred(source.shape, type.shape))
    if op.name == "flow.tensor.reshape":
        return shaping.reshape(source, names.shape(op, type, op.header[-1].inside))
    require(op.name.endswith(("view", "reshape")))
    sizes = torch_list(names, op)
    require(len(sizes) == len(type.shape) and -1 not in sizes)
    return shaping.reshape(source, sizes)


def torch_list(names: Names, op: Op, position: int = 1) -> list[Size]:
    require(len(op.operands) > position)
    owner = maker(op, op.operands[position])
    if not owner or owner.name != "torch.prim.ListConstruct":
        raise UnsupportedError
    return [names.size(owner, token) for token in owner.operands]


def _permuted(source: Node, order: Sequence[Size]) -> Node:
    rank = len(source.shape)
    dims = [dim + rank * (dim < 0) for dim in order if isinstance(dim, int)]
    require(sorted(dims) == list(range(rank)))
    return shaping.transpose(source, dims)


def _transpose(names: Names, op: Op) -> Node:
    source = names.data(op, [use.value for use in ins_and_outs(op, 1)[0]])
    return _permuted(source, integers(op, find(op.tokens, "permutation")))


def _swap(names: Names, op: Op) -> Node:
    source = names.data(op, op.operands)
    order = list(range(len(source.shape)))
    dims = [names.size(op, token) for token in op.operands[1:]]
    pair = [dim for dim in dims if isinstance(dim, int) and -len(order) <= dim < len(order)]
    require(len(pair) == 2)
    order[pair[0]], order[pair[1]] = order[pair[1]], order[pair[0]]
    return shaping.transpose(source, order)


def _permute(names: Names, op: Op) -> Node:
    return _permuted(names.data(op, op.operands), torch_list(names, op))


def _broadcast(names: Names, op: Op) -> Node:
    ins, outs = ins_and_outs(op, 1)
    require(outs)
    source, shape = names.data(op, [use.value for use in ins]), names.use(op, outs[0]).shape
    added = integers(op, find(op.tokens, "dimensions"))
    dims = [dim for dim in range(len(shape)) if dim not in added]
    require(len(dims) == len(source.shape))
    return shaping.spread(source, dims, shape)


def static_slice(names: Names, op: Op) -> Node:
    source, type, lists = names.data(op, op.operands), result_type(op), bracketed(op)
    require(len(lists) == 3)
    offsets, steps = integers(op, lists[0]), integers(op, lists[2])
    sizes = [
        names.size(op, item[0]) if first(item)[:1] == "%" else integer(op, item)
        for item in items(op, lists[1])
    ]
    require(len(offsets) == len(sizes) == len(steps) == len(source.shape))
    require(min(offsets, default=0) >= 0 and min(steps, default=1) >= 1)
    cuts = tuple(zip(offsets, steps, strict=True))
    piece = Node("slice", source.dtype, tuple(sizes), (source,), cuts)
    if len(type.shape) == len(sizes):
        return piece
    return shaping.reshape(piece, inferred(sizes, type.shape))


def _convert(names: Names, op: Op) -> Node:
    return shaping.cast(names.data(op, op.operands), result_type(op).dtype)


_TORCH_RESHAPES = ("view", "reshape", "_unsafe_view", "unsqueeze", "squeeze.dim")
HANDLERS: dict[str, Callable[[Names, Op], Node]] = {
    **{"tensor.collapse_shape": _collapse, "tensor.expand_shape": _expand},
    **{"tensor.extract_slice": static_slice, "flow.tensor.reshape": _reshape},
    **{"linalg.transpose": _transpose, "linalg.broadcast": _broadcast},
    **{f"torch.aten.{name}": _reshape for name in _TORCH_RESHAPES},
    **{"torch.aten.transpose.int": _swap, "torch.aten.permute": _permute},
    **{"torch.aten.to.dtype": _convert, "torch.prims.convert_element_type": _convert},
}
