"""Which 64-bit integers need both of their words. WGSL has none, and a pair of words is slow.

One word is enough for a value whose range is known to fit in it. It is also enough where only
the lower word is ever looked at, as with an offset: the lower word of a sum or a product depends
on the lower words of its operands alone. So no assumption is made, and no result changes.
"""

from __future__ import annotations

from collections.abc import Sequence

from attnc.ir.dtypes import I32, DType
from attnc.ir.nodes import Block, Op, Value

Range = tuple[float, float]
# The lower word of these results follows from the lower words of their operands.
WRAPPING = frozenset(
    {"add", "sub", "mul", "neg", "not", "and", "or", "xor", "shl", "select", "pack", "shuffle"}
    | {"cast", "bitcast"}
)


def is_long(dtype: DType) -> bool:
    return dtype.is_integer and dtype.size_bytes == 8


def paired_values(prelude: Block, body: Block) -> set[Value]:
    """The values of one kernel that are held as two words. Any other long one is an `i32`."""
    survey = _Survey()
    survey.ranges[body.arguments[0]] = (0, I32.limits[1])  # the launcher allows no more items
    survey.visit(prelude)
    survey.visit(body)
    paired: set[Value] = set()
    while survey.wanted_whole:
        value = survey.wanted_whole.pop()
        if is_long(value.dtype) and value not in paired and not survey.fits(value):
            paired.add(value)
            survey.wanted_whole += survey.sources.get(value, ())
    return paired


class _Survey:
    def __init__(self) -> None:
        self.ranges: dict[Value, Range] = {}
        self.sources: dict[Value, Sequence[Value]] = {}  # where a value's upper word comes from
        self.wanted_whole: list[Value] = []

    def range(self, value: Value) -> Range:
        return self.ranges.get(value, value.dtype.limits)

    def fits(self, value: Value) -> bool:
        low, high = self.range(value)
        return I32.limits[0] <= low and high <= I32.limits[1]

    def visit(self, block: Block) -> None:
        for op in block.ops:
            if op.name == "for":
                self._loop(op)
            elif op.name == "if":
                self._branch(op)
            elif op.name == "put":
                self.wanted_whole.append(op.operands[0])
            elif op.results and op.name != "get":
                self._arithmetic(op, op.results[0])

    def _loop(self, op: Op) -> None:
        (body,), (start, stop, *initial) = op.blocks, op.operands
        index, *carried = body.arguments
        last = max(self.range(start)[1], self.range(stop)[1] + op.attrs["step"])
        self.ranges[index] = (min(self.range(start)[0], self.range(stop)[0]), last)
        self.wanted_whole += [index, start, stop]
        self.visit(body)
        for argument, result, *given in zip(carried, op.results, initial, body.yields, strict=True):
            self.sources[argument], self.sources[result] = given, [argument]

    def _branch(self, op: Op) -> None:
        for block in op.blocks:
            self.visit(block)
        for result, *given in zip(op.results, *(x.yields for x in op.blocks), strict=True):
            self.sources[result] = given
            self.ranges[result] = _hull([self.range(value) for value in given])

    def _arithmetic(self, op: Op, result: Value) -> None:
        if op.name in WRAPPING and result.dtype.is_integer:
            self.sources[result] = op.operands
        else:
            self.wanted_whole += op.operands
        if result.dtype.is_integer:
            reach = _range_of(op, [self.range(value) for value in op.operands])
            least, greatest = result.dtype.limits
            if reach and least <= reach[0] and reach[1] <= greatest:
                self.ranges[result] = reach


def _hull(ranges: Sequence[Range]) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _range_of(op: Op, ranges: Sequence[Range]) -> Range | None:
    """Before any wrapping."""
    match op.name, ranges:
        case "const", _:
            return op.attrs["value"], op.attrs["value"]
        case "thread", _:
            return 0, 1023
        case (("cast" | "uniform"), [a]):
            return a
        case "add", [a, b]:
            return a[0] + b[0], a[1] + b[1]
        case "sub", [a, b]:
            return a[0] - b[1], a[1] - b[0]
        case "mul", [a, b]:
            return _hull([(x * y, x * y) for x in a for y in b])
        case "min", [a, b]:
            return min(a[0], b[0]), min(a[1], b[1])
        case "max", [a, b]:
            return max(a[0], b[0]), max(a[1], b[1])
        case "select", [_, *arms]:
            return _hull(arms)
        case "and", _ if any(low >= 0 for low, _ in ranges):
            return 0, min(high for low, high in ranges if low >= 0)
        case "shr", [a, b]:
            return _hull([(0, 0), *((int(x) >> max(int(b[0]), 0),) * 2 for x in a)])
        case (("quotient" | "neg" | "abs"), [a, *_]):
            size = max(map(abs, a))
            return -size, size
    return None
