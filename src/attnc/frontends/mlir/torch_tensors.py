"""torch's ops on whole tensors. One that cannot be read raises `UnsupportedError`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from attnc.calls.mods import functions as f
from attnc.calls.mods.traced import Traced, kind_of
from attnc.calls.wrapper_graph import Node, Size
from attnc.errors import UnsupportedError
from attnc.frontends.mlir import shaping
from attnc.frontends.mlir.bodies import Body
from attnc.frontends.mlir.calling import maker
from attnc.frontends.mlir.gathers import inserted, stepped
from attnc.frontends.mlir.lexer import Token
from attnc.frontends.mlir.reshapes import Names, inferred, require, torch_list
from attnc.frontends.mlir.structure import Op
from attnc.frontends.mlir.syntax import result_type
from attnc.frontends.mlir.torch_scalars import is_fill, setting, short_name

_TO_THE_END = 2**62  # torch writes the largest integer


def elementwise(names: Names, op: Op) -> Node:
    body, nodes, type = Body(), dict[str, Node](), result_type(op)
    if is_fill(op):
        name = short_name(op)
        is_like = name.endswith(("like", "fill"))
        at = 1 if name.startswith("new_") else 0
        shape = names.data(op, op.operands).shape if is_like else torch_list(names, op, at)
    else:
        tensors = op.operands[: 1 if short_name(op) in ("to", "type_as") else None]
        nodes = {x.text: names.data(op, [x]) for x in tensors if isinstance(setting(op, x), Token)}
        shape = shaping.common_shape(list(nodes.values())) if nodes and type.shape else []

    def value(op: Op, token: Token) -> Traced:
        node = nodes.get(token.text) or names.data(op, [token])
        if not shape:
            return body.read(shaping.reshape(node, ()))
        return body.read(shaping.broadcast(node, shape) if node.shape else node)

    return body.node(body.in_torch(op, value), type.dtype, shape)


def _number(names: Names, op: Op, position: int) -> Size:
    require(position < len(op.operands))
    return names.size(op, op.operands[position])


def _constant(names: Names, op: Op, position: int) -> int:
    if not isinstance(number := _number(names, op, position), int):
        raise UnsupportedError
    return number


def _dim(names: Names, op: Op, position: int, rank: int) -> int:
    require(-rank <= (dim := _constant(names, op, position)) < rank)
    return dim % rank


def _is_none(op: Op, position: int) -> bool:
    return position >= len(op.operands) or setting(op, op.operands[position]) is None


def _listed(op: Op, position: int) -> Op:
    made = maker(op, op.operands[position]) if position < len(op.operands) else None
    if not made or made.name != "torch.prim.ListConstruct":
        raise UnsupportedError
    return made


def _with_open(whole: Sequence[Size], sizes: Sequence[Size]) -> list[Size]:
    """With the size that is -1 worked out."""
    if -1 not in sizes:
        return list(sizes)
    require(sizes.count(-1) == 1)
    others, body = [x for x in sizes if x != -1], Body()
    if all(isinstance(x, int) for x in others):
        missing = shaping.remaining(whole, [x for x in others if isinstance(x, int)])
    else:
        divisor = f.maximum(body.size(shaping.product(others)), body.size(1))
        missing = body.as_size(f.floordiv(body.size(shaping.product(whole)), divisor))
    return [missing if x == -1 else x for x in sizes]


def _view(names: Names, op: Op) -> Node:
    source, type = names.data(op, op.operands), result_type(op)
    require(source.dtype is type.dtype)
    if type.shape.count(None) <= 1:
        return shaping.reshape(source, inferred(source.shape, type.shape))
    return shaping.reshape(source, _with_open(source.shape, torch_list(names, op)))


def _ones_moved(names: Names, op: Op) -> Node:
    source, type = names.data(op, op.operands), result_type(op)
    kept = [size for size in source.shape if size != 1]
    if len(kept) != len(type.shape) - type.shape.count(1):
        return shaping.reshape(source, inferred(source.shape, type.shape))
    return shaping.reshape(source, [1 if size == 1 else kept.pop(0) for size in type.shape])


def _flatten(names: Names, op: Op) -> Node:
    shape = (source := names.data(op, op.operands)).shape
    start, end = (_dim(names, op, position, len(shape)) for position in (1, 2))
    require(start <= end)
    middle = shaping.product(shape[start : end + 1])
    return shaping.reshape(source, [*shape[:start], middle, *shape[end + 1 :]])


def _unflatten(names: Names, op: Op) -> Node:
    shape = (source := names.data(op, op.operands)).shape
    dim, is_listed = _dim(names, op, 1, len(shape)), short_name(op) == "unflatten"
    parts = torch_list(names, op, 2) if is_listed else [_number(names, op, 2), -1]
    return shaping.reshape(
        source, [*shape[:dim], *_with_open([shape[dim]], parts), *shape[dim + 1 :]]
    )


def _expand(names: Names, op: Op) -> Node:
    source = names.data(op, op.operands)
    if short_name(op) == "expand_as":
        return shaping.broadcast(source, names.data(op, op.operands[1:]).shape)
    sizes = torch_list(names, op)
    own = [1] * (len(sizes) - len(source.shape)) + list(source.shape)
    require(len(own) == len(sizes))
    return shaping.broadcast(source, [a if b == -1 else b for a, b in zip(own, sizes, strict=True)])


def _repeat(names: Names, op: Op) -> Node:
    source, counts = names.data(op, op.operands), torch_list(names, op)
    own: list[Size] = [*[1] * (len(counts) - len(source.shape)), *source.shape]
    require(len(own) == len(counts))
    pairs = list(zip(counts, own, strict=True))
    dims, apart = range(1, 2 * len(own), 2), [size for pair in pairs for size in pair]
    tiled = shaping.spread(shaping.reshape(source, own), dims, apart)
    return shaping.reshape(tiled, [shaping.product(pair) for pair in pairs])


def _interleave(names: Names, op: Op) -> Node:
    source = names.data(op, op.operands)
    return shaping.repeated(source, _dim(names, op, 2, len(source.shape)), _number(names, op, 1))


def _turn(names: Names, op: Op) -> Node:
    source = names.data(op, op.operands)
    return shaping.transpose(source, range(len(source.shape))[::-1])


def _move(names: Names, op: Op) -> Node:
    source = names.data(op, op.operands)
    old, new = (_dim(names, op, position, len(source.shape)) for position in (1, 2))
    order = [dim for dim in range(len(source.shape)) if dim != old]
    return shaping.transpose(source, [*order[:new], old, *order[new:]])


def _dims(names: Names, op: Op, position: int, rank: int) -> list[int]:
    listed = _listed(op, position)
    return [_dim(names, listed, n, rank) for n in range(len(listed.operands))]


def _flip(names: Names, op: Op) -> Node:
    source, body = names.data(op, op.operands), Body()
    at = body.positions(len(source.shape))
    for dim in _dims(names, op, 1, len(at)):
        at[dim] = f.sub(f.sub(body.size(source.shape[dim]), body.size(1)), at[dim])
    return body.node(body.look_up(source, at), source.dtype, source.shape)


def _roll(names: Names, op: Op) -> Node:
    source, body = names.data(op, op.operands), Body()
    at = body.positions(len(source.shape))
    shifts, dims = torch_list(names, op), _dims(names, op, 2, len(at))
    require(len(shifts) == len(dims))
    for shift, dim in zip(shifts, dims, strict=True):
        at[dim] = f.mod(f.sub(at[dim], body.size(shift)), body.size(source.shape[dim]))
    return body.node(body.look_up(source, at), source.dtype, source.shape)


def _pad(names: Names, op: Op) -> Node:
    """The amounts come in pairs, from the last dimension back. A negative one crops."""
    source, amounts = names.data(op, op.operands), torch_list(names, op)
    has_mode, rank = short_name(op) == "pad", len(source.shape)
    require(len(op.operands) == 3 + has_mode and len(amounts) in range(2, 2 * rank + 1, 2))
    require(not has_mode or setting(op, op.operands[2]) == "constant")
    is_zero = _is_none(op, 2 + has_mode)
    filler = shaping.scalar(0, source.dtype) if is_zero else names.data(op, op.operands[-1:])
    require(not filler.shape)
    amounts += [0] * (2 * rank - len(amounts))
    low, high = amounts[-2::-2], amounts[::-2]
    shape = [shaping.total(sizes) for sizes in zip(low, source.shape, high, strict=True)]
    return inserted(source, shaping.spread(shaping.cast(filler, source.dtype), (), shape), low)


def _bound(index: Size, length: Size) -> Size:
    """As Python takes the ends of a slice."""
    if isinstance(index, int) and (index == 0 or index >= _TO_THE_END):
        return length if index else 0
    body = Body()
    at, size, zero = body.size(index), body.size(length), body.size(0)
    return body.as_size(
        f.minimum(f.maximum(f.where(f.lt(at, zero), f.add(at, size), at), zero), size)
    )


def _piece(source: Node, dim: int, start: Size, size: Size, step: int = 1) -> Node:
    if isinstance(start, int):
        require(start >= 0)
        return shaping.cut(source, dim, start, size, step)
    box: list[tuple[Size, Size, Size]] = [(0, length, 1) for length in source.shape]
    box[dim] = start, size, step
    return stepped(source, box)


def _span(names: Names, op: Op, source: Node, at: int) -> tuple[int, Size, Size, int]:
    """The dimension, start, size and step that the operands from `at` on give."""
    dim, step = _dim(names, op, at, len(source.shape)), _constant(names, op, at + 3)
    start, end = (
        _bound(default if _is_none(op, n) else _number(names, op, n), source.shape[dim])
        for n, default in ((at + 1, 0), (at + 2, _TO_THE_END))
    )
    require(step > 0)
    if start == 0 and step == 1:
        return dim, start, end, step
    body = Body()
    span = f.maximum(f.sub(body.size(end), body.size(start)), body.size(0))
    size = body.as_size(f.floordiv(f.add(span, body.size(step - 1)), body.size(step)))
    return dim, start, size, step


def _slice(names: Names, op: Op) -> Node:
    source = names.data(op, op.operands)
    return _piece(source, *_span(names, op, source, 1))


def _scatter_slice(names: Names, op: Op) -> Node:
    whole, piece = names.data(op, op.operands), names.data(op, op.operands[1:])
    dim, start, _, step = _span(names, op, whole, 2)
    require(step == 1 and len(piece.shape) == len(whole.shape))
    return inserted(piece, whole, [start if n == dim else 0 for n in range(len(whole.shape))])


def _narrow(names: Names, op: Op) -> Node:
    dim = _dim(names, op, 1, len((source := names.data(op, op.operands)).shape))
    return _piece(
        source, dim, _bound(_number(names, op, 2), source.shape[dim]), _number(names, op, 3)
    )


def _entry(source: Node, dim: int, index: Size) -> Node:
    start = index if isinstance(index, int) and index >= 0 else _bound(index, source.shape[dim])
    return shaping.reshape(
        _piece(source, dim, start, 1), [*source.shape[:dim], *source.shape[dim + 1 :]]
    )


def _select(names: Names, op: Op) -> Node:
    source = names.data(op, op.operands)
    return _entry(source, _dim(names, op, 1, len(source.shape)), _number(names, op, 2))


def _part(names: Names, op: Op, position: int) -> Node:
    """One of the tensors in the list that `op` cuts its operand into."""
    require(op.name in _CUTS)
    source, name = names.data(op, op.operands), short_name(op)
    dim = _dim(names, op, 1 if name == "unbind" else 2, len(source.shape))
    if name == "unbind":
        return _entry(source, dim, position)
    if name == "split_with_sizes" or op.name.endswith(".sizes"):
        require(position < len(sizes := torch_list(names, op)))
        return _piece(source, dim, shaping.total(sizes[:position]), sizes[position])
    length, each = source.shape[dim], _constant(names, op, 1)
    if not isinstance(length, int) or each < 1:
        raise UnsupportedError
    each = -(-length // each) if name == "chunk" else each
    require(position * each < length)
    return shaping.cut(source, dim, position * each, min(each, length - position * each))


def _unpacked(names: Names, op: Op, position: int) -> Node:
    made = maker(op, op.operands[0]) if op.operands else None
    if made is None:
        raise UnsupportedError
    position = _constant(names, op, 1) if op.name.endswith("__.t") else position
    require(position >= 0)
    if made.name == "torch.prim.ListConstruct":
        return names.data(made, made.operands[position:])
    return _part(names, made, position)


def _concat(names: Names, op: Op) -> Node:
    listed, dtype, stacks = _listed(op, 0), result_type(op).dtype, short_name(op) == "stack"
    parts = [shaping.cast(names.data(listed, [x]), dtype) for x in listed.operands]
    require(parts)
    dim = _dim(names, op, 1, len(parts[0].shape) + stacks)
    if stacks:
        parts = [shaping.reshape(x, [*x.shape[:dim], 1, *x.shape[dim:]]) for x in parts]
    return shaping.joined(parts, dim)


def _taken(source: Node, dim: int, indices: Sequence[Node]) -> Node:
    """`source[:, :, a, b]`, where the index tensors stand from `dim` on."""
    require(all(x.dtype.is_integer for x in indices) and dim + len(indices) <= len(source.shape))
    middle, body = shaping.common_shape(indices), Body()
    shape = [*source.shape[:dim], *middle, *source.shape[dim + len(indices) :]]
    at = body.positions(len(shape))
    chosen = [
        body.look_up(shaping.broadcast(x, middle), at[dim : dim + len(middle)]) for x in indices
    ]
    places = [*at[:dim], *chosen, *at[dim + len(middle) :]]
    return body.node(body.look_up(source, places), source.dtype, shape)


def _index(names: Names, op: Op) -> Node:
    listed = _listed(op, 1)
    given = [n for n in range(len(listed.operands)) if not _is_none(listed, n)]
    require(given and given[-1] - given[0] == len(given) - 1)
    indices = [names.data(listed, listed.operands[n:]) for n in given]
    return _taken(names.data(op, op.operands), given[0], indices)


def _index_select(names: Names, op: Op) -> Node:
    source, indices = names.data(op, op.operands), names.data(op, op.operands[2:])
    flat = shaping.reshape(indices, [shaping.product(indices.shape)])
    return _taken(source, _dim(names, op, 1, len(source.shape)), [flat])


def _embedding(names: Names, op: Op) -> Node:
    return _taken(names.data(op, op.operands), 0, [names.data(op, op.operands[1:])])


def _arange(names: Names, op: Op) -> Node:
    count, body = {"start": 2, "start_step": 3}.get(op.name.rpartition(".")[2], 1), Body()
    given = [_number(names, op, position) for position in range(count)]
    start, end, step = map(body.size, [*[0] * (count == 1), *given, 1][:3])
    size = body.as_size(f.maximum(f.neg(f.floordiv(f.sub(start, end), step)), body.size(0)))
    value, dtype = f.add(start, f.mul(body.positions(1)[0], step)), result_type(op).dtype
    return body.node(f.as_kind(value, kind_of(dtype)), dtype, [given[0] if count == 1 else size])


def _triangle(names: Names, op: Op) -> Node:
    source, body = names.data(op, op.operands), Body()
    require(len(source.shape) >= 2)
    row, column = body.positions(len(source.shape))[-2:]
    edge = f.add(row, body.size(_number(names, op, 1)))
    kept = f.le(column, edge) if short_name(op) == "tril" else f.le(edge, column)
    zero = body.read(shaping.scalar(0, source.dtype))
    return body.node(f.where(kept, body.read(source), zero), source.dtype, source.shape)


def _copy(names: Names, op: Op) -> Node:
    like, source = names.data(op, op.operands), names.data(op, op.operands[1:])
    return shaping.broadcast(shaping.cast(source, like.dtype), like.shape)


_CUTS = {
    f"torch.aten.{name}"
    for name in ("split.Tensor", "split.sizes", "split_with_sizes", "chunk", "unbind.int")
}
PIECES: dict[str, Callable[[Names, Op, int], Node]] = {
    **{"torch.prim.ListUnpack": _unpacked, "torch.aten.__getitem__.t": _unpacked},
}
_BY_NAME: dict[str, Callable[[Names, Op], Node]] = {
    "aten.view aten.reshape aten._unsafe_view": _view,
    "aten.unsqueeze aten.squeeze aten.squeeze.dim aten.squeeze.dims prims.squeeze": _ones_moved,
    "aten.flatten.using_ints prims.collapse": _flatten,
    "aten.unflatten.int prims.split_dim": _unflatten,
    "aten.expand aten.expand_as aten.broadcast_to": _expand,
    "aten.repeat": _repeat,
    "aten.repeat_interleave.self_int": _interleave,
    "aten.t aten.numpy_T": _turn,
    "aten.slice.Tensor": _slice,
    "aten.slice_scatter": _scatter_slice,
    "aten.narrow": _narrow,
    "aten.select.int": _select,
    "aten.cat aten.stack": _concat,
    "aten.index.Tensor aten.index.Tensor_hacked_twin": _index,
    "aten.index_select": _index_select,
    "aten.embedding": _embedding,
    "aten.arange aten.arange.start aten.arange.start_step": _arange,
    "aten.tril aten.triu": _triangle,
    "aten.copy aten.copy_": _copy,
    "aten.movedim.int": _move,
    "aten.flip": _flip,
    "aten.roll": _roll,
    "aten.pad aten.constant_pad_nd": _pad,
}
HANDLERS = {f"torch.{name}": x for names, x in _BY_NAME.items() for name in names.split()}
