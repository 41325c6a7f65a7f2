"""What a function does to its arguments before its attention op, and to the op's results after.

It is a small graph that NumPy evaluates at each call. Reshapes, transposes, broadcasts and slices
give views, so in the usual case nothing is copied.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from attnc.calls.options import small_array
from attnc.errors import InputError
from attnc.ir.dtypes import BOOL, I8, U8, DType
from attnc.op.formula import Term
from attnc.op.reference import Array, evaluate
from attnc.spelling import spelled

Size: TypeAlias = "int | Node"


@dataclass(frozen=True, eq=False)
class Node:
    """An array; a scalar has the shape (). A size that is not static is itself a node.

    argument    number `detail` of the function's
    size        of dimension `detail[1]` of argument `detail[0]`
    constant    the array `detail`
    result      the attention op's result `detail`
    reshape     its input, in this shape
    spread      its input, whose dimension i becomes `detail[i]`, repeated along the others
    slice       its input, from `detail[i][0]` in steps of `detail[i][1]` along dimension i
    cast        its input, in this type
    map         the formula `detail` at each position, whose leaves are "input" and "axis" terms
    """

    kind: str
    dtype: DType
    shape: tuple[Size, ...] = ()
    inputs: tuple[Node, ...] = ()
    detail: Any = None

    @property
    def sources(self) -> tuple[Node, ...]:
        return (*self.inputs, *(size for size in self.shape if isinstance(size, Node)))


def in_order(roots: Iterable[Node]) -> list[Node]:
    """Every node that `roots` need, each after its sources."""
    done: dict[Node, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        node, ready = pending.pop()
        if ready:
            done[node] = None
        elif node not in done:
            pending += [(node, True), *((source, False) for source in reversed(node.sources))]
    return list(done)


class Argument(NamedTuple):
    name: str
    dtype: DType | None  # None: never read, and of no stated type
    shape: tuple[int | None, ...]

    def __str__(self) -> str:
        return spelled(self.shape, self.dtype) if self.dtype else "anything"

    def checked(self, value: Any) -> Array:
        if self.dtype is None:
            return np.zeros(())
        array = small_array(self.name, value)
        if not self.shape and array.size == 1 and array.dtype.kind not in "cOSU":
            with np.errstate(all="ignore"):
                scalar = array.reshape(()).astype(self.dtype.numpy)
            if not self.dtype.is_float and scalar.item() != array.item():
                raise InputError(f"{self.name} is {array.item()}, but the function takes {self}.")
            return scalar
        if self.dtype is BOOL and array.dtype in (I8.numpy, U8.numpy):  # as a dispatch stores it
            array = (array & 1).view(np.bool_)
        if self.dtype is I8 and array.dtype == np.bool_:
            array = array.view(np.int8)
        sizes = zip(self.shape, array.shape, strict=False)
        fits = array.ndim == len(self.shape) and all(a in (None, b) for a, b in sizes)
        if not fits or array.dtype != self.dtype.numpy:
            raise InputError(
                f"{self.name} has shape {array.shape} and type {array.dtype}, "
                f"but the function takes {self}."
            )
        return array


@dataclass(frozen=True, eq=False)
class Wiring:
    arguments: tuple[Argument, ...]
    operands: Mapping[str, Node]  # the op's tensors, and any number that is known only at run time
    results: tuple[Node, ...]

    def place_of(self, name: str) -> int | None:
        """The argument that is this operand, give or take its shape and type."""
        node = self.operands.get(name)
        while node and node.kind != "argument":
            is_computed = node.kind == "map" and not node.shape
            node = node.inputs[0] if len(node.inputs) == 1 and not is_computed else None
        return node.detail if node else None


class Values:
    """The nodes' values in one call."""

    def __init__(self, arguments: Sequence[Array] = ()) -> None:
        self._arguments = arguments
        self._known: dict[Node, Array] = {}
        self.results: Mapping[str, Array] = {}

    def __getitem__(self, root: Node) -> Array:
        for node in in_order([root]):
            if node not in self._known:
                with np.errstate(all="ignore"):
                    self._known[node] = self._compute(node)
        return self._known[root]

    def _compute(self, node: Node) -> Array:
        inputs = [self._known[source] for source in node.inputs]
        shape = tuple(int(self._known[x]) if isinstance(x, Node) else x for x in node.shape)
        if min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**56:
            raise InputError(f"For these arguments the function makes a tensor of shape {shape}.")
        match node.kind:
            case "argument":
                return self._arguments[int(node.detail)]
            case "size":
                return np.array(self._arguments[node.detail[0]].shape[node.detail[1]])
            case "constant":
                return np.broadcast_to(node.detail, shape)  # read-only, so a result is a copy
            case "result":
                return self.results[node.detail]
            case "reshape":
                _require(inputs[0].size == math.prod(shape), "reshape", inputs[0], shape)
                return inputs[0].reshape(shape)
            case "spread":
                fits = tuple(shape[dim] for dim in node.detail) == inputs[0].shape
                _require(fits, "transpose or broadcast", inputs[0], shape)
                turned = inputs[0].transpose(np.argsort(node.detail).tolist())
                new = [dim for dim in range(len(shape)) if dim not in node.detail]
                return np.broadcast_to(np.expand_dims(turned, new), shape) if new else turned
            case "slice":
                cuts = zip(node.detail, shape, strict=True)
                piece = inputs[0][tuple(slice(a, a + n * step, step) for (a, step), n in cuts)]
                _require(piece.shape == shape, "slice", inputs[0], shape)
                return np.asarray(piece)
            case "cast":
                return inputs[0].astype(node.dtype.numpy)
        for array in inputs:
            _require(array.shape in ((), shape), "combine", array, shape)
        positions = np.indices(shape, sparse=True)

        def leaf(term: Term, indices: Sequence[Array]) -> Any:
            return (inputs if term.name == "input" else positions)[int(term.detail or 0)]

        return np.broadcast_to(evaluate(node.detail, leaf).astype(node.dtype.numpy), shape)


def _require(holds: bool, verb: str, array: Array, shape: tuple[int, ...]) -> None:
    if not holds:
        raise InputError(
            f"For these arguments the function would {verb} a tensor of shape {array.shape} "
            f"into shape {shape}; check that their dynamic sizes agree."
        )
