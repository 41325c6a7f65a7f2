"""What a function does to its arguments before its attention op, and to the op's results after.

It is a small graph that NumPy evaluates at each call. Reshapes, transposes, broadcasts and slices
give views, so in the usual case nothing is copied. Tensors on a GPU stay there, and torch does the
same to them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from attnc.calls.options import small_array
from attnc.calls.reference import evaluate
from attnc.calls.type_names import spelled
from attnc.errors import InputError, UnsupportedError
from attnc.ir.dtypes import BOOL, I8, U8, Array, DType
from attnc.op.formula import Formula, Term
from attnc.runtime.arrays.library import is_resident, library_of
from attnc.runtime.arrays.view import view_of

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
    concat      its inputs, one after another along dimension `detail`
    cast        its input, in this type
    map         the formula `detail` at each position. An "input" term is that input's element
                there, and a "lookup" its element anywhere; an "axis" term is the position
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

    def checked(self, value: Any) -> Any:
        if self.dtype is None:
            return np.zeros(())
        if is_resident(value):
            return self._checked_on_gpu(value)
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
        self._check(array.shape, array.dtype)
        return array

    def _checked_on_gpu(self, tensor: Any) -> Any:
        if not self.shape:
            raise InputError(
                f"{self.name} is on {tensor.device}, and reading it would wait for the GPU; "
                "give a Python number."
            )
        if self.dtype is BOOL and view_of(self.name, tensor).dtype in (I8, U8):
            tensor = (tensor & 1).bool()
        if self.dtype is I8 and view_of(self.name, tensor).dtype is BOOL:
            tensor = tensor.view(library_of(tensor).element(I8))
        self._check(tuple(tensor.shape), view_of(self.name, tensor).dtype.numpy)
        return tensor

    def fits(self, shape: tuple[int, ...]) -> bool:
        sizes = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(a is None or a == b for a, b in sizes)

    def _check(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        if not self.fits(shape) or (self.dtype and dtype != self.dtype.numpy):
            raise InputError(
                f"{self.name} has shape {shape} and type {dtype}, but the function takes {self}."
            )


@dataclass(frozen=True, eq=False)
class Wiring:
    arguments: tuple[Argument, ...]
    operands: Mapping[str, Node]  # the op's tensors, and any number that is known only at run time
    results: tuple[Node, ...]
    overwritten: Mapping[int, Node] = field(default_factory=dict)  # by the argument's position

    @property
    def roots(self) -> list[Node]:
        return [*self.operands.values(), *self.results, *self.overwritten.values()]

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

    def shape(self, node: Node) -> tuple[int, ...]:
        return tuple(int(self[x]) if isinstance(x, Node) else x for x in node.shape)

    def _compute(self, node: Node) -> Any:
        inputs: list[Any] = [self._known[source] for source in node.inputs]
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
                _require(
                    math.prod(inputs[0].shape) == math.prod(shape), "reshape", inputs[0], shape
                )
                return inputs[0].reshape(shape)
            case "spread":
                fits = tuple(shape[dim] for dim in node.detail) == inputs[0].shape
                _require(fits, "transpose or broadcast", inputs[0], shape)
                return _spread(inputs[0], node.detail, shape)
            case "slice":
                cuts = zip(node.detail, shape, strict=True)
                piece = inputs[0][tuple(slice(a, a + n * step, step) for (a, step), n in cuts)]
                _require(piece.shape == shape, "slice", inputs[0], shape)
                return piece if is_resident(piece) else np.asarray(piece)
            case "cast" if is_resident(inputs[0]):
                return inputs[0].to(library_of(inputs[0]).element(node.dtype))
            case "cast":
                return inputs[0].astype(node.dtype.numpy)
        if any(map(is_resident, inputs)):
            raise UnsupportedError(
                "The function computes on its tensors outside the attention op, which attnc "
                "does on the host; pass host arrays."
            )
        if node.kind == "concat":
            return _joined(inputs, node.detail, shape)
        return np.broadcast_to(_mapped(node.detail, inputs, shape).astype(node.dtype.numpy), shape)


def _joined(arrays: Sequence[Array], dim: int, shape: tuple[int, ...]) -> Array:
    for array in arrays:
        _require(
            array.shape == (*shape[:dim], array.shape[dim], *shape[dim + 1 :]), "join", array, shape
        )
    return np.concatenate(arrays, dim)


def _mapped(formula: Formula, inputs: Sequence[Array], shape: tuple[int, ...]) -> Array:
    positions = np.indices(shape, sparse=True)

    def leaf(term: Term, indices: Sequence[Array]) -> Any:
        if term.name == "axis":
            return positions[int(term.detail or 0)]
        array = inputs[int(term.detail or 0)]
        if term.name == "input":
            _require(array.shape in ((), shape), "combine", array, shape)
            return array[tuple(slice(None if step else 1) for step in array.strides)]
        for index, size in zip(indices, array.shape, strict=True):
            if (outside := index[(index < -size) | (index >= size)]).size:
                raise InputError(
                    f"For these arguments the function would take index {outside[0]} of a "
                    f"dimension of size {size}, in a tensor of shape {array.shape}."
                )
        return array[tuple(indices)]

    return evaluate(formula, leaf)


def _spread(array: Any, dims: Sequence[int], shape: tuple[int, ...]) -> Any:
    order = np.argsort(dims).tolist()
    turned = array.permute(order) if is_resident(array) else array.transpose(order)
    if len(dims) == len(shape):
        return turned
    widened = turned[(*(slice(None) if dim in dims else None for dim in range(len(shape))), ...)]
    return library_of(widened).broadcast(widened, shape)


def _require(holds: bool, verb: str, array: Array, shape: tuple[int, ...]) -> None:
    if not holds:
        raise InputError(
            f"For these arguments the function would {verb} a tensor of shape {tuple(array.shape)} "
            f"into shape {shape}; check that their dynamic sizes agree."
        )
