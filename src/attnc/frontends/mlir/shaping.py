"""Build wiring nodes, folding what is known without running anything."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from attnc.calls.wrapper_graph import Node, Size, Values, in_order
from attnc.errors import UnsupportedError
from attnc.frontends.mlir.structure import Op
from attnc.frontends.mlir.syntax import Type
from attnc.ir.dtypes import I64, DType
from attnc.op.formula import Term


def scalar(value: float, dtype: DType) -> Node:
    with np.errstate(all="ignore"):
        return Node("constant", dtype, detail=np.array(value).astype(dtype.numpy))


def argument(position: int, type: Type) -> Node:
    shape = tuple(
        Node("size", I64, detail=(position, dim)) if size is None else size
        for dim, size in enumerate(type.shape)
    )
    return Node("argument", type.dtype, shape, detail=position)


def unknown(origin: Op | None, type: Type) -> Node:
    """A value that the reader does not compute. It never reaches a finished wiring."""
    shape = tuple(Node("unknown", I64, detail=origin) if x is None else x for x in type.shape)
    return Node("unknown", type.dtype, shape, detail=origin)


def type_of(node: Node) -> Type:
    return Type(node.dtype, tuple(None if isinstance(x, Node) else x for x in node.shape))


def agree(a: Type, b: Type) -> bool:
    sizes = zip(a.shape, b.shape, strict=False)
    alike = a.dtype is b.dtype and len(a.shape) == len(b.shape)
    return alike and all(x is None or y is None or x == y for x, y in sizes)


def is_constant(node: Node) -> bool:
    return not any(x.kind in ("argument", "size", "result", "unknown") for x in in_order([node]))


def uniform_value(node: Node) -> float | None:
    """The number in every element, if that is known."""
    while node.shape and node.kind in ("spread", "reshape", "slice"):
        node = node.inputs[0]
    if node.shape or not is_constant(node):
        return None
    value: float = Values()[node].item()
    return value


def as_node(size: Size) -> Node:
    return size if isinstance(size, Node) else scalar(size, I64)


def as_size(node: Node) -> Size:
    value = uniform_value(node)
    return node if value is None else int(value)


def _arithmetic(name: str, a: Size, b: Size) -> Node:
    formula = (Term("input", "int", (), 0), Term("input", "int", (), 1), Term(name, "int", (0, 1)))
    return Node("map", I64, (), (as_node(a), as_node(b)), formula)


def product(sizes: Sequence[Size]) -> Size:
    result: Size = math.prod(size for size in sizes if isinstance(size, int))
    for size in sizes:
        if isinstance(size, Node):
            result = size if result == 1 else _arithmetic("mul", result, size)
    return result


def remaining(whole: Sequence[Size], known: Sequence[int]) -> Size:
    """The one size which, with the `known` ones, holds as many elements as `whole`."""
    static = math.prod(size for size in whole if isinstance(size, int))
    divisor = max(1, math.prod(known))
    if static % divisor:
        return _arithmetic("floordiv", product(whole), divisor)
    return product([static // divisor, *(size for size in whole if isinstance(size, Node))])


def reshape(source: Node, shape: Sequence[Size]) -> Node:
    if tuple(shape) == source.shape:
        return source
    return Node("reshape", source.dtype, tuple(shape), (source,))


def spread(source: Node, dims: Sequence[int], shape: Sequence[Size]) -> Node:
    if list(dims) == list(range(len(shape))) and tuple(shape) == source.shape:
        return source
    return Node("spread", source.dtype, tuple(shape), (source,), tuple(dims))


def common_shape(nodes: Sequence[Node]) -> list[Size]:
    """By torch's rule. A dynamic size is not 1, as its exporter assumes."""
    shape: list[Size] = [1] * max(len(node.shape) for node in nodes)
    for node in nodes:
        for dim, size in enumerate(node.shape, len(shape) - len(node.shape)):
            if size != 1 and (shape[dim] == 1 or isinstance(size, int)):
                shape[dim] = size
    return shape


def broadcast(source: Node, shape: Sequence[Size]) -> Node:
    if len(source.shape) > len(shape):
        raise UnsupportedError
    sizes = enumerate(source.shape, len(shape) - len(source.shape))
    kept = {dim: size for dim, size in sizes if size != 1 or shape[dim] == 1}
    return spread(reshape(source, list(kept.values())), list(kept), shape)


def filled(value: float, dtype: DType, shape: Sequence[Size]) -> Node:
    return spread(scalar(value, dtype), (), shape)


def repeated(source: Node, dim: int, times: Size) -> Node:
    """Each entry along `dim`, so many times in a row."""
    before, size, after = source.shape[:dim], source.shape[dim], source.shape[dim:][1:]
    dims = [n + (n > len(before)) for n in range(len(source.shape))]
    apart = spread(source, dims, [*before, size, times, *after])
    return reshape(apart, [*before, product([size, times]), *after])


def cut(source: Node, dim: int, start: int, size: Size, step: int = 1) -> Node:
    shape, cuts = list(source.shape), [(0, 1)] * len(source.shape)
    shape[dim], cuts[dim] = size, (start, step)
    if tuple(shape) == source.shape and cuts[dim] == (0, 1):
        return source
    return Node("slice", source.dtype, tuple(shape), (source,), tuple(cuts))


def total(sizes: Sequence[Size]) -> Size:
    result: Size = sum(size for size in sizes if isinstance(size, int))
    for size in sizes:
        if isinstance(size, Node):
            result = size if result == 0 else _arithmetic("add", result, size)
    return result


def joined(parts: Sequence[Node], dim: int) -> Node:
    shape = list(parts[0].shape)
    if any(len(x.shape) != len(shape) or x.dtype is not parts[0].dtype for x in parts):
        raise UnsupportedError
    shape[dim] = total([x.shape[dim] for x in parts])
    return Node("concat", parts[0].dtype, tuple(shape), tuple(parts), dim % len(shape))


def transpose(source: Node, order: Sequence[int]) -> Node:
    """Dimension i of the result is `order[i]` of the source."""
    dims = [order.index(dim) for dim in range(len(order))]
    return spread(source, dims, [source.shape[dim] for dim in order])


def cast(source: Node, dtype: DType) -> Node:
    return source if source.dtype is dtype else Node("cast", dtype, source.shape, (source,))


def unit_dim(node: Node) -> int | None:
    """The dimension along which its elements will be adjacent, for dense arguments."""
    path = [node]
    while path[-1].kind in ("spread", "reshape", "slice", "cast"):
        path.append(path[-1].inputs[0])
    dim = len(path[-1].shape) - 1
    for step in reversed(path[:-1]):
        source = step.inputs[0].shape
        if dim < 0 or (step.kind == "slice" and step.detail[dim][1] != 1):
            return None
        if step.kind == "spread":
            dim = step.detail[dim]
        elif step.kind == "reshape":  # a view if it leaves the last sizes alone, else a copy
            kept = source[dim:] == step.shape[dim - len(source) :]
            dim = len(step.shape) - (len(source) - dim if kept else 1)
    return dim if dim >= 0 else None


def substituted(roots: Sequence[Node], replacements: dict[Node, Node]) -> list[Node]:
    """Also decodes every constant, so that the result does not depend on the file's text."""
    new = dict(replacements)
    for node in in_order(roots):
        if node not in new:
            new[node] = replace(
                node,
                shape=tuple(new[x] if isinstance(x, Node) else x for x in node.shape),
                inputs=tuple(new[x] for x in node.inputs),
                detail=np.asarray(node.detail) if node.kind == "constant" else node.detail,
            )
    return [new[root] for root in roots]
