"""Reduce a tile: within each thread, then between lanes, then between subgroups.

Every thread ends with the same bits, so a scalar result can steer a branch.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence

from attnc.backends.gpu.lower.elements import Elements
from attnc.backends.gpu.lower.layout import ByThread, Side
from attnc.backends.gpu.lower.sheets import Shelves
from attnc.ir import gpu_ops, ops
from attnc.ir.builder import current
from attnc.ir.dtypes import BOOL, F32, I32, I64, DType
from attnc.ir.nodes import Axis, Value

_WORD_BYTES = 4


def reduce(here: Elements, shelves: Shelves, how: str, tile: Value, result: Value) -> None:
    """Define `result`, which lacks some of the axes of `tile`."""
    over = [axis for axis in tile.axes if axis not in result.axes]
    between_threads(here, shelves, how, within_thread(here, how, tile, result), over, result)


def within_thread(here: Elements, how: str, tile: Value, result: Value) -> list[Value]:
    """This thread's part of each of its elements of `result`."""
    over = [axis for axis in tile.axes if axis not in result.axes]
    nothing = ops.identity(how, tile.dtype)
    if tile.dtype.is_float:
        for axis in over:
            here.fill(tile, axis, nothing)
    groups = defaultdict(list)
    for place in here.places(tile.axes):
        x = here.at(tile, place)
        x = x if tile.dtype.is_float else ops.where(here.exists(over, place), x, nothing)
        groups[tuple(place[axis] for axis in result.axes)].append(x)
    return [_combine(how, group) for group in groups.values()]


def between_threads(
    here: Elements,
    shelves: Shelves,
    how: str,
    values: Sequence[Value],
    over: Sequence[Axis],
    result: Value,
) -> None:
    """Define `result` from the parts that the threads along the axes `over` hold."""
    grid, sides = here.layout.grid, {axis: here.layout.spread(axis).side for axis in over}
    for bit in (bit for axis in over for bit in grid.in_lanes(sides[axis])):
        values = [_combine(how, [x, _exchange(x, 1 << bit)]) for x in values]

    def finished() -> Sequence[Value]:
        return values

    for axis in over:
        between = grid.across_subgroups(sides.pop(axis))
        if between:
            others = [here.layout.spread(x).side for x in result.axes]
            others += [grid.across_subgroups(sides[x]) for x in over if x in sides]
            apart = tuple(bit for side in others for bit in side)
            finished = _gather(here, shelves, how, result, finished(), between, apart)
    if result.axes:
        here.owe(result, finished)  # the later it is read, the likelier a barrier is there already
    else:
        (x,) = finished()
        here.define(result, [_whole([gpu_ops.uniform(word) for word in _words(x)], x.dtype)])


def _gather(
    here: Elements,
    shelves: Shelves,
    how: str,
    result: Value,
    values: Sequence[Value],
    between: Side,
    apart: Side,
) -> Callable[[], Sequence[Value]]:
    """Put each subgroup's values into shared memory. The function returned combines them."""
    grid, words = here.layout.grid, [_words(x) for x in values]
    kind, parts, rows = words[0][0].dtype, 1 << len(between), 1 << len(apart)
    part_bytes = rows * _WORD_BYTES
    used = len(words) * len(words[0]) * parts * part_bytes
    shape = {"subgroup": parts, "value": rows * len(values)}
    memory = shelves.buffer(f"{result.label or how}_parts", kind, shape, used)
    row = ByThread.along(apart, _WORD_BYTES).value() + (memory.size_bytes - used)
    own = row + ByThread.along(between, part_bytes).value()
    copies = tuple(sorted(set(grid.major + grid.minor) - set(between + apart)))
    is_first = ByThread.along(copies).value().eq(0)
    starts = iter(range(0, used, parts * part_bytes))
    placed = [[(next(starts), word) for word in each] for each in words]
    for start, word in (pair for each in placed for pair in each):
        gpu_ops.put(memory, own + start, word, is_first)

    def part(each: Sequence[tuple[int, Value]], number: int) -> Value:
        found = [
            gpu_ops.get(memory, row + (start + number * part_bytes), kind) for start, _ in each
        ]
        return _whole(found, values[0].dtype)

    return lambda: [_combine(how, [part(each, n) for n in range(parts)]) for each in placed]


def _combine(how: str, values: Sequence[Value]) -> Value:
    name = f"f{how}" if how in ("max", "min") and values[0].dtype.is_float else how
    return functools.reduce(lambda a, b: current().apply(name, a, b), values)


def _exchange(x: Value, mask: int) -> Value:
    return _whole([gpu_ops.exchange(word, mask) for word in _words(x)], x.dtype)


def _words(x: Value) -> list[Value]:
    """Lanes pass 4 bytes at a time."""
    if x.dtype.size_bytes > _WORD_BYTES:
        return [x.bits_as(I64).to(I32), (x.bits_as(I64) >> 32).to(I32)]
    return [x if x.dtype is F32 else x.to(I32)]


def _whole(words: Sequence[Value], dtype: DType) -> Value:
    if len(words) == 2:
        low, high = (word.to(I64) for word in words)
        return (low & 0xFFFFFFFF | high << 32).bits_as(dtype)
    return words[0].ne(0) if dtype is BOOL else words[0].to(dtype)
