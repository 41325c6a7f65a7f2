"""What a mod finds in place of its globals and objects, while `capture` makes its call."""

from __future__ import annotations

import builtins
import functools
import math
import types
from collections.abc import Callable
from typing import Any

import torch

from attnc.runtime.arrays.tracers import symbol_kind

ABSENT = "attnc: there is no such attribute"


def _keeping_symbols(plain: Callable[..., Any], symbolic: Callable[..., Any]) -> Callable[..., Any]:
    """Python's own function would tie the graph to the length that it is given."""

    def function(*arguments: Any, **named: Any) -> Any:
        are_numbers = all(isinstance(x, int | float) or symbol_kind(x) for x in arguments)
        if named or not are_numbers or not any(map(symbol_kind, arguments)):
            return plain(*arguments, **named)
        return functools.reduce(symbolic, arguments) if arguments[1:] else symbolic(*arguments)

    return function


_BUILTINS = vars(builtins) | {
    "max": _keeping_symbols(max, torch.sym_max),
    "min": _keeping_symbols(min, torch.sym_min),
}
MATH = types.ModuleType("math")
vars(MATH).update(vars(math), sqrt=_keeping_symbols(math.sqrt, torch.sym_sqrt))


class Globals(dict[str, Any]):
    def __init__(self, module: str, get: Callable[[str], Any]) -> None:
        super().__init__(__name__=module, __builtins__=_BUILTINS)
        self._get = get

    def __missing__(self, name: str) -> Any:
        return self._get(name)


class Substitute:
    """For an object, a class or a module of the user's."""

    def __init__(self, kind: type, get: Callable[[str], Any]) -> None:
        vars(self).update(_attnc_kind=kind, _attnc_get=get)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._attnc_kind

    def __getattr__(self, name: str) -> Any:
        if isinstance(value := self._attnc_get(name), str) and value == ABSENT:
            raise AttributeError(f"{self._attnc_kind.__name__!r} object has no attribute {name!r}")
        return value

    def __bool__(self) -> bool:
        name = next((x for x in ("__bool__", "__len__") if hasattr(self._attnc_kind, x)), None)
        return name is None or bool(self._attnc_get(name)())


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *arguments, **named: self.__getattr__(name)(*arguments, **named)


def _operator(name: str) -> Callable[..., Any]:
    """If the user's class lacks it, the other operand gets its turn."""

    def method(self: Substitute, *others: Any) -> Any:
        is_defined = any(name in vars(kind) for kind in self._attnc_kind.__mro__)
        return self.__getattr__(name)(*others) if is_defined else NotImplemented

    return method


for _name in ("call", "getitem", "len", "iter", "contains", "instancecheck", "neg", "invert"):
    setattr(Substitute, f"__{_name}__", _forwarded(f"__{_name}__"))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(Substitute, _method, _operator(_method))
