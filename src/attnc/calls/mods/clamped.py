"""Warn of a look-up that certainly leaves its table. torch and NumPy would raise an error there.

Each index is worked out at the first and last of every coordinate. Those are positions of the
call, so a warning is never false. In a binder, all of this becomes a few comparisons.
"""

from __future__ import annotations

import itertools
import operator
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from attnc.calls.call import Call
from attnc.calls.indexing import extremes
from attnc.ir.dtypes import BY_NAME, U64
from attnc.op.formula import Formula
from attnc.runtime.binder import effect, largest

_RULES: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "max": largest,
    "min": lambda a, b: -largest(-a, -b),
}
_LIBRARIES = ("attnc", "torch")
_told: set[tuple[Any, ...]] = set()


def warn_if_clamped(call: Call) -> None:
    for name in ("score_mod", "mask_mod"):
        formula: Formula = getattr(call.op, name) or ()
        uses = _coordinates_used(formula)
        indices = {
            (str(term.detail), dim, at): None
            for term in formula
            if term.name == "lookup"
            for dim, at in enumerate(term.inputs)
            if at in uses and formula[at].name != "const"
        }
        for slot, dim, at in indices:
            shape = call.tensors[f"table{slot}"].shape
            if shape[dim] == 1:  # it broadcasts
                continue
            for corner in _corners(call, uses[at]):
                index = _value(formula, at, {**call.scalars, **corner})
                if index >= shape[dim] or index < -shape[dim]:
                    effect(_warn)(name, formula, shape, dim, index, corner)
                    return


def _coordinates_used(formula: Formula) -> dict[int, set[str]]:
    """For each integer that follows from coordinates and numbers alone."""
    uses: dict[int, set[str]] = {}
    for at, term in enumerate(formula):
        if term.kind != "int" or term.type is U64 or not uses.keys() >= set(term.inputs):
            continue
        if term.name == "coordinate":
            uses[at] = {str(term.detail)}
        elif term.name in (*_RULES, "const", "number", "narrow"):
            uses[at] = set().union(*(uses[each] for each in term.inputs))
    return uses


def _corners(call: Call, used: set[str]) -> list[dict[str, Any]]:
    """None where the positions are not known to the host, or differ between batch entries."""
    names, tensors = call.op.names, call.tensors
    queries, keys = (call.sizes.get(axis or "", 1) for axis in (names.query, names.key))
    lengths, from_end = tensors.get("kv_lengths"), call.scalars["from_end"]
    if any(size == 0 for size in call.sizes.values()) or not call.sizes.keys() >= set(names.head):
        return []
    if "key" in used and (call.op.indirect or lengths):
        if call.op.unchecked or used & {"b", "p"}:
            return []
        keys = extremes(lengths)[1] if lengths else keys
    if "p" in used and (call.op.indirect or "q_offsets" in tensors or (lengths and from_end)):
        return []
    first = keys - queries if from_end else call.scalars["q_offset"]
    ends = {
        "b": (0, call.count(names.batch) - 1),
        "h": (0, call.count(names.head) - 1),
        "p": (first, first + queries - 1),
        "key": (0, keys - 1) if keys else (),
    }
    ends = {name: x for name, x in ends.items() if name in used}
    return [dict(zip(ends, x, strict=True)) for x in itertools.product(*ends.values())]


def _value(formula: Formula, last: int, leaves: Mapping[Any, Any]) -> Any:
    values: dict[int, Any] = {}

    def of(at: int) -> Any:
        name, _, inputs, detail = formula[at]
        if not inputs:
            return detail if name == "const" else leaves[detail]
        if at not in values:
            value = of(*inputs) if name == "narrow" else _RULES[name](*map(of, inputs))
            if detail:  # it wraps to this type
                low, high = BY_NAME[str(detail)].limits
                value = (value - low) % (high - low + 1) + low
            values[at] = value
        return values[at]

    return of(last)


def _warn(
    name: str, formula: Formula, shape: tuple[int, ...], dim: int, index: int, at: dict[str, int]
) -> None:
    if (key := (formula, shape, dim)) in _told:
        return
    _told.add(key)
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "attnc").split(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    place = ", ".join(f"{coordinate} = {value}" for coordinate, value in at.items())
    warnings.warn(
        f"{name} looks up index {index} along dimension {dim} of an array of shape {shape}"
        f"{f', at {place}' if place else ''}. The index is clamped; make the array longer, or "
        "clamp the index in the mod.",
        stacklevel=level,
    )
