"""Ops that piece a tensor together. One that cannot be read raises `UnsupportedError`."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence

from attnc.calls.mods import functions as f
from attnc.calls.mods.traced import Traced
from attnc.calls.wrapper_graph import Node, Size
from attnc.errors import Error, UnsupportedError
from attnc.frontends.mlir import shaping
from attnc.frontends.mlir.bodies import Body
from attnc.frontends.mlir.calling import maker
from attnc.frontends.mlir.lexer import Tokens, after, first, inside
from attnc.frontends.mlir.reshapes import Names, bracketed, inferred, require, static_slice
from attnc.frontends.mlir.structure import Op
from attnc.frontends.mlir.syntax import find, ins_and_outs, integer, integers, items, result_type
from attnc.ir.dtypes import BOOL


def _sizes(names: Names, op: Op, tokens: Tokens) -> list[Size]:
    """`[%a, 2]`"""
    return [
        names.size(op, x[0]) if first(x)[:1] == "%" else integer(op, x) for x in items(op, tokens)
    ]


def _box(names: Names, op: Op, rank: int) -> list[tuple[Size, Size, Size]]:
    """An offset, a size and a step for each dimension."""
    lists = [_sizes(names, op, tokens) for tokens in bracketed(op)]
    require([len(x) for x in lists] == [rank] * 3)
    return list(zip(*lists, strict=True))


def stepped(source: Node, box: Sequence[tuple[Size, Size, Size]]) -> Node:
    """A slice whose offsets or steps are known only at run time. It is a copy."""
    body = Body()
    places = [
        f.add(body.size(offset), f.mul(at, body.size(step)))
        for at, (offset, _, step) in zip(body.positions(len(box)), box, strict=True)
    ]
    return body.node(body.look_up(source, places), source.dtype, [size for _, size, _ in box])


def _slice(names: Names, op: Op) -> Node:
    source = names.data(op, op.operands)
    with contextlib.suppress(Error):
        return static_slice(names, op)
    box = _box(names, op, len(source.shape))
    piece, type = stepped(source, box), result_type(op)
    if len(type.shape) == len(box):
        return piece
    kept = [size for size in piece.shape if size != 1]
    require(len(kept) == len(type.shape) - type.shape.count(1))
    return shaping.reshape(piece, [1 if size == 1 else kept.pop(0) for size in type.shape])


def inserted(piece: Node, whole: Node, offsets: Sequence[Size]) -> Node:
    if 0 in piece.shape:
        return whole
    body, places, tests = Body(), [], []
    zero = body.size(0)
    for at, offset, size in zip(body.positions(len(offsets)), offsets, piece.shape, strict=True):
        own = f.sub(at, body.size(offset))
        tests.append(f.both(f.le(zero, own), f.lt(own, body.size(size))))
        places.append(f.where(tests[-1], own, zero))
    chosen = f.where(functools.reduce(f.both, tests), body.look_up(piece, places), body.read(whole))
    return body.node(chosen, whole.dtype, whole.shape)


def _insert(names: Names, op: Op) -> Node:
    piece, whole = names.data(op, op.operands), names.data(op, op.operands[1:])
    box = _box(names, op, len(whole.shape))
    require(box and all(step == 1 for _, _, step in box))
    return inserted(shaping.reshape(piece, [x for _, x, _ in box]), whole, [x for x, _, _ in box])


def _pad(names: Names, op: Op) -> Node:
    source = names.data(op, op.operands)
    low, high = (_sizes(names, op, after(op.tokens, word)[:1]) for word in ("low", "high"))
    require(op.regions and op.regions[0].ops and 0 < len(low) == len(high) == len(source.shape))
    last = op.regions[0].ops[-1]
    filler = names.data(last, last.operands)
    require(not filler.shape)
    shape = [shaping.total(sizes) for sizes in zip(low, source.shape, high, strict=True)]
    return inserted(source, shaping.spread(filler, (), shape), low)


def _concat(names: Names, op: Op) -> Node:
    parts, dim = [names.data(op, [x]) for x in op.operands], integer(op, inside(op.tokens, "("))
    require(parts and 0 <= dim < len(parts[0].shape))
    return shaping.joined(parts, dim)


def _gather(names: Names, op: Op) -> Node:
    """IREE's: the result has the indices' leading dimensions, then those of a slice."""
    ins, outs = ins_and_outs(op, 1)
    require(len(ins) == 2 and outs and not op.regions)
    source, indices = (names.data(op, [use.value]) for use in ins)
    dims, shape = integers(op, find(op.tokens, "dimension_map")), names.use(op, outs[0]).shape
    leading, body = len(shape) - len(source.shape) + len(dims), Body()
    require(dims and sorted(dims) == list(range(len(dims))) and len(dims) <= len(source.shape))
    require(len(indices.shape) - leading in ((0, 1) if len(dims) == 1 else (1,)))
    require(leading >= 0 and indices.dtype.is_integer)
    at, has_last = body.positions(len(shape)), len(indices.shape) > leading
    chosen = {
        dim: body.look_up(indices, at[:leading] + [body.size(n)] * has_last)
        for n, dim in enumerate(dims)
    }
    places = [*(chosen[dim] for dim in sorted(dims)), *at[leading:]]
    return body.node(body.look_up(source, places), source.dtype, shape)


def _extract(names: Names, op: Op) -> Node:
    source, body = names.data(op, op.operands), Body()
    if all(size == 1 for size in source.shape):
        return shaping.reshape(source, ())
    tokens = op.operands[1:] or [x for x in inside(op.header, "[") if x.text[0] == "%"]
    require(len(tokens) == len(source.shape))
    places = [body.size(names.size(op, token)) for token in tokens]
    return body.node(body.look_up(source, places), source.dtype, ())


def _from_elements(names: Names, op: Op) -> Node:
    parts, shape = [names.data(op, [x]) for x in op.operands], result_type(op).shape
    require(parts and None not in shape and not any(x.shape for x in parts))
    flat = (
        parts[0] if len(parts) == 1 else shaping.joined([shaping.reshape(x, [1]) for x in parts], 0)
    )
    return shaping.reshape(flat, [size or 0 for size in shape])


def _reshape(names: Names, op: Op) -> Node:
    source, type = names.data(op, op.operands), result_type(op)
    if type.shape.count(None) <= 1:
        return shaping.reshape(source, inferred(source.shape, type.shape))
    listed = [x for x in (*op.operands[1:], *inside(op.header, "(")) if x.text[0] == "%"]
    sizes = maker(op, listed[-1]) if listed else None
    if not sizes or sizes.name != "tensor.from_elements" or len(sizes.operands) != len(type.shape):
        raise UnsupportedError
    return shaping.reshape(source, [names.size(sizes, token) for token in sizes.operands])


def _copy(names: Names, op: Op) -> Node:
    source = names.data(op, [use.value for use in ins_and_outs(op, 1)[0]])
    require(source.dtype is result_type(op).dtype)
    return source


def _flat_index(body: Body, shape: Sequence[Size]) -> Traced:
    flat = body.size(0)
    for at, size in zip(body.positions(len(shape)), shape, strict=True):
        flat = f.add(f.mul(flat, body.size(size)), at)
    return flat


def _bits(names: Names, op: Op) -> Node:
    """A mask that is packed eight to a byte, lowest bit first."""
    source, type, body = names.data(op, op.operands), result_type(op), Body()
    require(type.dtype is BOOL and source.dtype.is_integer and None not in type.shape)
    shape, width = [size or 0 for size in type.shape], 8 * source.dtype.size_bytes
    require(all(isinstance(x, int) for x in source.shape))
    require(shaping.product([*source.shape, width]) == math.prod(shape))
    flat, words = _flat_index(body, shape), shaping.reshape(source, [shaping.product(source.shape)])
    word = body.look_up(words, [f.floordiv(flat, body.size(width))])
    bit = f.both(f.shr(word, f.mod(flat, body.size(width))), body.size(1))
    return body.node(f.ne(bit, body.size(0)), BOOL, shape)


HANDLERS: dict[str, Callable[[Names, Op], Node]] = {
    **{"tensor.extract_slice": _slice, "tensor.insert_slice": _insert, "tensor.pad": _pad},
    **{"tensor.concat": _concat, "iree_linalg_ext.gather": _gather, "tensor.extract": _extract},
    **{"tensor.from_elements": _from_elements, "tensor.reshape": _reshape, "linalg.copy": _copy},
    **{"flow.tensor.bitcast": _bits, "iree_tensor_ext.bitcast": _bits},
}
