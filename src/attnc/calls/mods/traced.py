"""The stand-in values on which a mod runs once, and the record that they leave.

`Traced` gets its operators, and its NumPy and torch functions, from `functions.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

import numpy as np

from attnc.errors import InputError, UnsupportedError
from attnc.ir.dtypes import BY_LONG_NAME, DType
from attnc.op.formula import SMALL, Formula, Kind, Term
from attnc.runtime.arrays import numpy_arrays
from attnc.runtime.arrays.library import Library, is_array, is_resident
from attnc.runtime.arrays.view import View, view_of
from attnc.runtime.binder import bound

KINDS: tuple[Kind, ...] = ("bool", "int", "float")  # each converts to the next
_DEEPEST = 150  # the compiler recurses along a chain
_OPERAND_NAMES = ("condition", "input", "other", "exponent")  # as torch has them, in order
_view_of = bound(view_of)


class Untraceable(InputError, UnsupportedError):
    """A mod did something that cannot become part of a kernel."""


def kind_of(dtype: DType) -> Kind:
    return "int" if dtype.kind == "uint" else dtype.kind


class Trace:
    """The terms recorded so far, and the numbers and arrays that they refer to."""

    def __init__(
        self, float_type: DType, library: Library = numpy_arrays.LIBRARY, *, idle: bool = False
    ) -> None:
        self.terms: list[Term] = []
        self.numbers: dict[str, float] = {}
        self.tables: list[View] = []
        self.float_type = float_type
        self.library = library  # of the call's arrays
        self.idle = idle  # there are no queries, so the mod's values will not be used
        self._depths: list[int] = []

    def add(
        self,
        name: str,
        kind: Kind,
        inputs: Iterable[Traced] = (),
        detail: str | float | None = None,
    ) -> Traced:
        depths, positions, depth = self._depths, [], 0
        for each in inputs:  # a mod is traced at every call, so this is kept plain and quick
            positions.append(position := each.position)
            depth = depth if depth > depths[position] else depths[position]
        if depth >= _DEEPEST:
            raise Untraceable(
                f"it chains more than {_DEEPEST} operations; work the values out beforehand and "
                "look them up in a table"
            )
        depths.append(depth + 1)
        self.terms.append(tuple.__new__(Term, (name, kind, tuple(positions), detail)))
        return Traced(self, len(depths) - 1, kind)

    def const(self, number: float) -> Traced:
        """A number that belongs to a function's definition, and is compiled in."""
        return self.add("const", _kind_of_number(number), detail=number)

    def lift(self, value: Any) -> Traced:
        """`value`, as a term. A number becomes a run-time parameter."""
        if isinstance(value, Traced):
            if value.trace is not self:
                raise Untraceable("it uses a traced value kept from an earlier call; recompute it")
            return value
        if type(number := value) is not float and type(value) is not int:
            if is_resident(value) and value.numel() == 1:  # reading it would wait for the GPU
                view = view_of("an array that it captures", value.reshape(1))
                return self.look_up(view, [self.const(0)])
            number = _number_in(value)
        kind, name = _kind_of_number(number), f"number{len(self.numbers)}"
        if kind == "int" and not -(2**63) <= number < 2**63:
            raise Untraceable(f"{number} does not fit in 64 bits; use a smaller integer")
        self.numbers[name] = number
        return self.add(
            "wide" if kind == "int" and abs(number) >= SMALL else "number", kind, (), name
        )

    def look_up(self, view: View, indices: Sequence[Any]) -> Traced:
        places = [self.lift(index) for index in indices]
        if view.empty and self.idle:
            view = view_of("a stand-in", np.zeros([1] * len(view.shape), view.dtype.numpy))
        _check_look_up(view, [place.kind for place in places])
        slot = next((i for i, known in enumerate(self.tables) if known.owner is view.owner), None)
        if slot is None:
            slot = len(self.tables)
            self.tables.append(view)
        return self.add("lookup", kind_of(view.dtype), places, slot)

    def formula(self, result: Traced) -> Formula:
        """The terms that `result` needs."""
        return _pruned(tuple(self.terms), result.position)


@lru_cache(maxsize=256)
def _pruned(terms: Formula, last: int) -> Formula:
    needed = {last}
    for position in range(last, -1, -1):
        if position in needed:
            needed.update(terms[position].inputs)
    renumbered = {old: new for new, old in enumerate(sorted(needed))}
    kept = (terms[old] for old in renumbered)
    return tuple(Term(a, b, tuple([renumbered[i] for i in c]), d) for a, b, c, d in kept)


def _check_look_up(view: View, index_kinds: Iterable[Kind]) -> None:
    if any(kind != "int" for kind in index_kinds):
        raise Untraceable("an array's index must be an integer; convert it with .long() or //")
    if view.empty:
        raise Untraceable(f"it indexes an empty array of shape {view.shape}; give it an element")


def _kind_of_number(number: float) -> Kind:
    return "bool" if isinstance(number, bool) else "int" if isinstance(number, int) else "float"


def _number_in(value: Any) -> float:
    if isinstance(value, Table):
        if value.chosen:
            raise Untraceable("it uses a whole row of an array; give an index for every dimension")
        value = value.view
    if isinstance(value, View) or is_array(value):
        view = view_of("an array that it captures", value)
        if any(size != 1 for size in view.shape):
            raise Untraceable(f"it uses a whole array of shape {view.shape}; index one element")
        value = view.numpy().reshape(())[()]
    if isinstance(value, np.generic):
        value = value.item()
    if not isinstance(value, int | float):
        raise Untraceable(f"it uses a {type(value).__name__} where a number is needed")
    return value


class Table:
    """An array that a mod may index with traced values. Made by `attnc.table`."""

    def __init__(self, array: Any, chosen: tuple[Any, ...] = ()) -> None:
        self.array = array
        self.chosen = chosen  # for each dimension so far: its index, or None while it is open

    @property
    def view(self) -> View:
        """Never kept, since a tensor's memory may be replaced between calls."""
        return _view_of("an array that it captures", self.array)

    @property
    def shape(self) -> tuple[int, ...]:
        whole = self.view.shape
        return tuple(whole[dim] for dim in self._open_dims())

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> NoReturn:
        raise Untraceable("a table can only be indexed; loop over range(len(table))")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"a table, or a row of an array, has no `{name}`; give an index for every dimension "
            "first, or apply it to the array before the mod runs"
        )

    def _open_dims(self) -> list[int]:
        dims = range(len(self.chosen or self.view.shape))
        return [dim for dim in dims if not self.chosen or self.chosen[dim] is None]

    def __getitem__(self, key: Any) -> Any:
        indices, dims = list(key) if isinstance(key, tuple) else [key], self._open_dims()
        for position, index in enumerate(indices):
            if index is Ellipsis:
                indices[position : position + 1] = [slice(None)] * (len(dims) - len(indices) + 1)
        if len(indices) > len(dims):
            raise Untraceable(f"it gives {len(indices)} indices to an array of shape {self.shape}")
        chosen = list(self.chosen or [None] * len(dims))
        for dim, index in zip(dims, indices, strict=False):
            if index is None or (isinstance(index, slice) and index != slice(None)):
                raise Untraceable("it slices a table; slice the array before the mod runs")
            chosen[dim] = None if isinstance(index, slice) else index
        if any(index is None for index in chosen):
            return Table(self.array, tuple(chosen))
        traced = next((index for index in chosen if isinstance(index, Traced)), None)
        if traced is not None:
            return traced.trace.look_up(self.view, chosen)
        numbers = [_number_in(index) for index in chosen]
        _check_look_up(self.view, map(_kind_of_number, numbers))
        spots = zip(numbers, self.view.shape, strict=True)
        array = self.array if is_resident(self.array) else self.view.numpy()
        return array[tuple(int(min(max(i, -n), n - 1)) for i, n in spots)]


class Traced:
    """A score, a position, or something computed from them."""

    __slots__ = ("kind", "position", "trace")
    functions: ClassVar[dict[str, Callable[..., Any]]] = {}
    shape, ndim, device = (), 0, "cpu"

    def __init__(self, trace: Trace, position: int, kind: Kind) -> None:
        self.trace = trace
        self.position = position
        self.kind = kind

    def __repr__(self) -> str:
        return f"<traced {self.kind}>"

    @property
    def dtype(self) -> Any:
        name = {"bool": "bool", "int": "int64"}.get(self.kind, self.trace.float_type.long_name)
        return self.trace.library.element(BY_LONG_NAME[name])

    def __bool__(self) -> NoReturn:
        raise Untraceable(
            "it branches on a traced value; write where(condition, a, b) for `if`, "
            "& | ~ for `and` `or` `not`, and minimum or maximum for `min` or `max`"
        )

    def __hash__(self) -> NoReturn:
        raise Untraceable(
            "it looks for a traced value in a set or a dict; put the answers in an array, "
            "wrap that in attnc.table(...) and index it"
        )

    def __index__(self) -> NoReturn:
        raise Untraceable(
            "it needs a traced value as a Python number; use NumPy's or torch's functions for "
            "those of `math`, and wrap a list or a NumPy array in attnc.table(...) to index it"
        )

    __int__ = __float__ = __index__

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise Untraceable(
            "it indexes a bare NumPy array with a traced value, or makes an array of one; "
            "wrap the array in attnc.table(...) and index that, or convert a value with .astype"
        )

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        function = _function(name, "method")
        return lambda *args, **kwargs: function(self, *args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return _function(name, "ufunc")(*args, **kwargs)

    def __array_function__(
        self, function: Callable[..., Any], _: object, args: Any, kwargs: Mapping[str, Any]
    ) -> Any:
        return _function(function.__name__)(*args, **kwargs)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        _: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name = function.__name__
        if name == "__getitem__":
            return Table(args[0])[args[1]]
        is_method = getattr(function, "__qualname__", "").startswith("TensorBase.")
        return _function(name, "method" if is_method else "")(*args, **kwargs or {})


def _function(name: str, form: str = "") -> Callable[..., Traced]:
    """A few names mean something else as a "method" or as a "ufunc"."""
    known = Traced.functions
    in_place = name.endswith("_") and not name.endswith("__")  # as in torch's `add_`
    function = known.get(f"{form}_{name}") or known.get(name) or known.get(name.removesuffix("_"))
    if function is None:
        raise Untraceable(
            f"`{name}` cannot be traced; use arithmetic, comparisons, where, clamp, abs, tanh, "
            "exp, log and casts, or work the values out beforehand and look them up in a table"
        )

    def call(*args: Any, **named: Any) -> Any:
        operands = [named.pop(key) for key in _OPERAND_NAMES if key in named]
        try:
            result = function(*args, *operands, **named)
        except TypeError as error:
            raise Untraceable(
                f"`{name}` cannot be traced with these arguments; a mod sees one score at a time, "
                "so give it single values, and no axis or `out`"
            ) from error
        if not isinstance(result, Traced):
            return result
        if in_place and isinstance(args[0], Traced):
            args[0].position, args[0].kind = result.position, result.kind
            return args[0]
        return Traced(result.trace, result.position, result.kind)  # so `clone` gives no alias

    return call
