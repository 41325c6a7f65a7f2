"""Bound a boolean tile along some of its axes, without computing all of it.

`truth(tile, over)` adds operations that say whether the tile is true everywhere along `over`,
and whether it may be true anywhere. For `key <= p` over a tile of positions `p`, those are
`key <= min(p)` and `key <= max(p)`.

A part that varies along one axis only is cheap, and is reduced exactly. Parts that vary along
several are bounded from their operands. Only bounds are combined, never sample points, so the
answer is sound for any expression.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from attnc.ir import ops
from attnc.ir.dtypes import BOOL
from attnc.ir.nodes import Axes, Value
from attnc.ir.ops import maximum, minimum, where


class Interval(NamedTuple):
    """For booleans, `low` is "always" and `high` is "maybe"."""

    low: Value
    high: Value


def truth(tile: Value, over: Axes, *, thorough: bool) -> Interval:
    """Where no rule gives a bound, evaluate the tile if `thorough`, or else answer "maybe"."""
    return _Bounds(over, thorough).of_boolean(tile)


class _Bounds:
    def __init__(self, over: Axes, thorough: bool) -> None:
        self._over = over
        self._thorough = thorough
        self._known: dict[Value, Interval | None] = {}

    def of_boolean(self, tile: Value) -> Interval:
        bounds = self._of(tile)
        assert bounds is not None
        return bounds

    def _of(self, tile: Value) -> Interval | None:
        if tile not in self._known:
            self._known[tile] = self._derive(tile)
        return self._known[tile]

    def _derive(self, tile: Value) -> Interval | None:
        if tile.dtype.is_float:
            return None  # NaN has no place in an interval
        if not any(axis in self._over for axis in tile.axes):
            return Interval(tile, tile)
        if tile.kind == "iota":
            return Interval(ops.const(0), ops.extent_of(tile.axes[0]) - 1)
        if len(tile.axes) == 1 and not _is_linear(tile):
            return self._exact(tile)
        bounds = self._from_operands(tile)
        if bounds is None and self._thorough and (tile.dtype is BOOL or tile.kind == "load"):
            return self._exact(tile)
        if bounds is None and tile.dtype is BOOL:
            return Interval(ops.const(False, BOOL), ops.const(True, BOOL))
        return bounds

    def _exact(self, tile: Value) -> Interval:
        over = [axis for axis in tile.axes if axis in self._over]
        if tile.dtype is BOOL:
            return Interval(ops.reduce("and", tile, *over), ops.reduce("or", tile, *over))
        return Interval(ops.reduce("min", tile, *over), ops.reduce("max", tile, *over))

    def _from_operands(self, tile: Value) -> Interval | None:
        if tile.op is None or tile.kind not in _HAS_RULE:
            return None
        if tile.op.attrs.get("wraps"):
            narrows = tile.kind == "cast" and tile.operands[0].dtype.kind == "int"
            return _wrapped(tile, self._of(tile.operands[0])) if narrows else None
        operands = [self._of(operand) for operand in tile.operands]
        known = [bounds for bounds in operands if bounds is not None]
        if len(known) < len(operands):
            return None
        return _boolean_rule(tile, *known) if tile.dtype is BOOL else _integer_rule(tile, *known)


_HAS_RULE = frozenset(
    {"and", "or", "not", "lt", "le", "eq", "ne", "select", "broadcast"}
    | {"add", "sub", "mul", "neg", "abs", "min", "max", "cast"}
)


def _is_linear(tile: Value) -> bool:
    """Whether the bounds of a one-axis tile follow exactly from those of its iota."""
    varying = [operand for operand in tile.operands if operand.axes]
    if tile.kind in ("add", "sub", "cast") and len(varying) == 1 and tile.dtype.is_integer:
        assert tile.op is not None
        return not tile.op.attrs.get("wraps") and _is_linear(varying[0])
    return tile.kind == "iota"


def _wrapped(tile: Value, a: Interval | None) -> Interval | None:
    """A cast to a narrower integer changes nothing where all values fit."""
    if a is None or tile.dtype.size_bytes >= a.low.dtype.size_bytes:
        return None
    least, greatest = tile.dtype.limits
    fits = (a.low >= least) & (a.high <= greatest)
    ends = where(fits, a.low, least), where(fits, a.high, greatest)
    return Interval(*(end.to(tile.dtype) for end in ends))


def _boolean_rule(tile: Value, a: Interval, *rest: Interval) -> Interval | None:
    if tile.kind in ("lt", "le", "eq", "ne") and tile.operands[0].dtype is BOOL:
        return None
    match tile.kind, rest:
        case "broadcast", ():
            return a
        case "not", ():
            return Interval(~a.high, ~a.low)
        case "and", (b,):
            return Interval(a.low & b.low, a.high & b.high)
        case "or", (b,):
            return Interval(a.low | b.low, a.high | b.high)
        case "lt", (b,):
            return Interval(a.high < b.low, a.low < b.high)
        case "le", (b,):
            return Interval(a.high <= b.low, a.low <= b.high)
        case (("eq" | "ne"), (b,)):
            always = (a.high <= b.low) & (b.high <= a.low)
            maybe = (a.low <= b.high) & (b.low <= a.high)
            return Interval(always, maybe) if tile.kind == "eq" else Interval(~maybe, ~always)
        case "select", (b, c):
            may_b, may_c = a.high, ~a.low
            always = (~may_b | b.low) & (~may_c | c.low)
            return Interval(always, may_b & b.high | may_c & c.high)
    return None


def _integer_rule(tile: Value, a: Interval, *rest: Interval) -> Interval | None:
    """The builder of an operation that may overflow marks it `wraps`, so none here does."""
    match tile.kind, rest:
        case "broadcast", ():
            return a
        case "cast", ():
            return Interval(a.low.to(tile.dtype), a.high.to(tile.dtype))
        case "neg", ():
            return Interval(-a.high, -a.low)
        case "abs", ():
            return Interval(maximum(maximum(a.low, -a.high), 0), maximum(-a.low, a.high))
        case "add", (b,):
            return Interval(a.low + b.low, a.high + b.high)
        case "sub", (b,):
            return Interval(a.low - b.high, a.high - b.low)
        case "mul", (b,):
            products = [x * y for x in a for y in b]
            return Interval(*(functools.reduce(pick, products) for pick in (minimum, maximum)))
        case (("min" | "max"), (b,)):
            pick = minimum if tile.kind == "min" else maximum
            return Interval(pick(a.low, b.low), pick(a.high, b.high))
        case "select", (b, c):
            low = where(a.low, b.low, where(a.high, minimum(b.low, c.low), c.low))
            high = where(a.low, b.high, where(a.high, maximum(b.high, c.high), c.high))
            return Interval(low, high)
    return None
