"""Run a user's mods once on stand-in values. Whatever goes wrong is told with the user's line."""

from __future__ import annotations

import linecache
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from attnc.calls.mods.functions import as_kind
from attnc.calls.mods.traced import Table, Trace, Traced, Untraceable
from attnc.errors import Error, InputError
from attnc.op.formula import Formula
from attnc.runtime.arrays.view import LISTS, View, from_list, view_of

_LIBRARIES = ("attnc", "numpy", "torch")
_COORDINATES = ("b", "h", "p", "key")


def table(array: Any) -> Table:
    """Let a mod index `array` with traced values. The array is read in place, at each call."""
    if isinstance(array, Table):
        return array
    name = "The argument of attnc.table"
    array = from_list(name, array) if isinstance(array, LISTS) else array
    view_of(name, array)  # refuses what is not an array
    return Table(array)


def trace_mod(trace: Trace, name: str, mod: Callable[..., Any]) -> Formula:
    """`name` is "score_mod" or "mask_mod"."""
    if not callable(mod):
        raise InputError(f"{name} is a {type(mod).__name__}; pass a function.")
    score = [trace.add("score", "float")] if name == "score_mod" else []
    coordinates = [trace.add("coordinate", "int", detail=x) for x in _COORDINATES]
    try:
        returned = mod(*score, *coordinates)
        if returned is None:
            raise Untraceable("it returns nothing; add a return statement")
        result = trace.lift(returned)
        if name == "mask_mod" and result.kind != "bool":
            raise Untraceable(f"it returns {result.kind}, not bool; return a comparison")
        if name == "score_mod" and result.kind == "bool":
            raise Untraceable("it returns bool, not a score; pass it as mask_mod instead")
    except Exception as error:
        raise _located(name, mod, error) from error
    return trace.formula(as_kind(result, "float") if score else result)


def replayed(
    formula: Formula, numbers: Mapping[str, float], tables: Sequence[View]
) -> Callable[..., Traced]:
    """A mod that does what a traced one did, whatever has since become of its variables."""

    def mod(*arguments: Traced) -> Traced:
        trace, values = arguments[0].trace, list[Traced]()
        for term in formula:
            inputs = [values[position] for position in term.inputs]
            match term.name:
                case "score":
                    values.append(arguments[0])
                case "coordinate":
                    values.append(arguments[-4:][_COORDINATES.index(str(term.detail))])
                case "number" | "wide":
                    values.append(trace.lift(numbers[str(term.detail)]))
                case "lookup":
                    values.append(trace.look_up(tables[int(term.detail or 0)], inputs))
                case _:
                    values.append(trace.add(term.name, term.kind, inputs, term.detail))
        return values[-1]

    return mod


def _located(name: str, mod: Callable[..., Any], error: Exception) -> Error:
    # NumPy replaces some of the errors that are raised inside it.
    cause = error.__cause__ if isinstance(error.__cause__, Untraceable) else error
    own_frames = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").split(".")[0] not in _LIBRARIES
    ]
    reason = str(cause) if isinstance(cause, Error) else f"{type(cause).__name__}: {cause}"
    if not own_frames and not isinstance(cause, Error):
        reason += f"; it is called as ({'score, ' * (name == 'score_mod')}b, h, p, key)"
    if code := getattr(getattr(mod, "func", mod), "__code__", None):
        own_frames.insert(0, (code.co_filename, code.co_firstlineno))
    message = f"{name} cannot be compiled: {reason.rstrip('.')}."
    if own_frames:
        path, line = own_frames[-1]
        message += f"\n  {path}:{line}\n    {linecache.getline(path, line).strip()}".rstrip()
    return (type(cause) if isinstance(cause, Error) else Untraceable)(message)
