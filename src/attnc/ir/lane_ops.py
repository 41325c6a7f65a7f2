"""The operations that only lane IR has. Offsets are in bytes."""

from __future__ import annotations

from collections.abc import Sequence

from attnc.ir.builder import current
from attnc.ir.dtypes import U8, DType
from attnc.ir.nodes import Tensor, Value, lane_axes
from attnc.ir.ops import broadcast

ARENA = Tensor("arena", U8, 1, 0, written=True)  # one thread's scratch memory
WORKSPACE = Tensor("workspace", U8, 1, 0, written=True)  # all of a program's workspaces
ON_TILES = ("clear_tile", "load_tile", "multiply_tiles", "store_tile")


def splat(value: Value, lanes: int) -> Value:
    return broadcast(value, lane_axes(lanes))


def quotient(a: Value, b: Value | int) -> Value:
    """`a // b` for an `a` that is not negative, which saves the steps that round down."""
    is_shift = isinstance(b, int) and b.bit_count() == 1
    return a // b if is_shift else current().apply("quotient", a, b)


def shuffle(a: Value, b: Value, picks: Sequence[int]) -> Value:
    """The lanes `picks` of `a` followed by `b`."""
    if list(picks) == list(range(a.lanes)):
        return a
    if a.lanes == 1 and not any(picks):
        return splat(a, len(picks))
    result = (a.dtype, lane_axes(len(picks)))
    return current().pure("shuffle", (a, b), result, picks=tuple(picks))


def look_up(table: Value, picks: Value) -> Value:
    """Of 16 floats, those that the lowest 4 bits of each of 16 integers name."""
    return current().pure("look_up", (table, picks), (table.dtype, table.axes))


def nibbles_of(words: Value) -> Value:
    """Lane i of 16 has nibble i of two words in its lowest bits, and anything above them."""
    return current().pure("nibbles_of", (words,), (words.dtype, lane_axes(16)))


def regroup(vector: Value, dtype: DType) -> Value:
    """The same bits, as elements of another size. In a wider one, the first lies lowest."""
    lanes = vector.size_bytes // dtype.size_bytes
    return current().pure("regroup", (vector,), (dtype, lane_axes(lanes)))


def multiply(unit: object, sums: Value, a: Value, b: Value) -> Value:
    """One matrix instruction on vectors: `sums[i * n + j]` gains word i of `a` dot word j of `b`.

    If m is 1, `a` holds its word in every lane.
    """
    return current().pure("multiply", (sums, a, b), (sums.dtype, sums.axes), unit=unit)


def clear_tile(tile: int) -> None:
    """A tile register holds 16 rows of 64 bytes."""
    current().add("clear_tile", [], [], {"tile": tile})


def load_tile(tile: int, offset: Value, stride: Value) -> None:
    current().add("load_tile", [offset, stride], [], {"tile": tile, "tensor": ARENA})


def multiply_tiles(unit: object, sums: int, a: int, b: int) -> None:
    """`a` holds a row's words in each of its rows, and `b` holds a column's in each column."""
    current().add("multiply_tiles", [], [], {"unit": unit, "tiles": (sums, a, b)})


def store_tile(tile: int, offset: Value, stride: Value) -> None:
    current().add("store_tile", [offset, stride], [], {"tile": tile, "tensor": ARENA})


def read(
    memory: Tensor, offset: Value, dtype: DType, lanes: int, count: Value | None = None
) -> Value:
    """Adjacent elements. With a `count`, only so many are touched and the rest are zero."""
    operands = [offset] if count is None else [offset, count]
    return current().add("read", operands, [(dtype, lane_axes(lanes))], {"tensor": memory})[0]


def write(memory: Tensor, offset: Value, value: Value, count: Value | None = None) -> None:
    operands = [value, offset] if count is None else [value, offset, count]
    current().add("write", operands, [], {"tensor": memory})


def gather(memory: Tensor, offsets: Value, dtype: DType) -> Value:
    return current().add("gather", [offsets], [(dtype, offsets.axes)], {"tensor": memory})[0]


def scatter(memory: Tensor, offsets: Value, value: Value) -> None:
    current().add("scatter", [value, offsets], [], {"tensor": memory})


def poll() -> None:
    """Leave the item, with its results unfinished, if the caller has asked the program to stop."""
    current().add("poll", [], [], {})


def prefetch(memory: Tensor, offset: Value) -> None:
    """Start fetching a cache line. Any offset is allowed."""
    current().add("prefetch", [offset], [], {"tensor": memory})
