"""The tilings that are worth trying on a GPU, with estimates to rank them.

An estimate only orders the search. The planner says what fits in shared memory, and the assembler
what fits in registers.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import NamedTuple

from attnc.errors import ScheduleError
from attnc.ir.dtypes import BF16, F16, F32, DType
from attnc.lower.gpu.distribute import Tactics
from attnc.lower.gpu.layout import Grid, log2, registers_along, round_up
from attnc.op.attention_op import FEW_ROWS, GROUP, AttentionOp
from attnc.op.schedule import Schedule, Tiling
from attnc.targets.gpu import Gpu

_MOST_SPLITS, _SHORTEST_SPLIT = 128, 256
_BLOCK_TILES = 32
_COLUMNS_PER_REPEAT = 128  # scores are computed again for no narrower pieces, if that can be helped
_TYPICAL_VISIBLE_KEYS = 1024
_SPARE_REGISTERS = 40  # addresses, lengths and fragments on their way
_PAD_BYTES = 16
# What one compute unit does in a cycle, roughly, on all the targets.
_MATRIX_FMAS, _PLAIN_FMAS, _SHARED_BYTES, _CACHE_BYTES = 512, 64, 128, 24


class Candidate(NamedTuple):
    tiling: Tiling
    tactics: Tactics
    cost: float  # cycles of one compute unit per score
    shared_bytes: int
    registers: int
    most_registers: int


@lru_cache(maxsize=16)
def ranked(op: AttentionOp, schedule: Schedule, target: Gpu) -> list[Candidate]:
    """The cheapest first, but those likely to spill last, in the order of how much."""

    def rank(x: Candidate) -> tuple[int, bool, float]:
        is_narrow = score_repeats(op, x.tiling) > -(-op.value_dim // _COLUMNS_PER_REPEAT)
        return max(0, x.registers - x.most_registers) // 16, is_narrow, x.cost

    return sorted(_Model(op, schedule, target).candidates(), key=rank)


def score_repeats(op: AttentionOp, tiling: Tiling) -> int:
    return max(1, -(-op.value_dim // tiling.value_tile))


def matrix_type(op: AttentionOp, target: Gpu) -> DType | None:
    """Both narrow types hold every fp8 exactly. Anything wider is multiplied as f32."""
    wide = {x.dtype for x in (op.q, op.k, op.v) if x.dtype.size_bytes > 1} or {F16}
    return wide.pop() if target.matrix and wide in ({F16}, {BF16}) else None


def _powers(first: int, last: int) -> list[int]:
    return [1 << n for n in range(log2(first), last.bit_length())]


def _pieces(given: int | None, size: int, least: int) -> list[int]:
    """The whole, its halves, and the powers of two."""
    if given:
        return [min(given, size)]
    halves = [round_up(-(-size // 2), 32)] if size > 2 * _COLUMNS_PER_REPEAT else []
    return sorted({size, *halves, *_powers(least, min(size, 512))}, reverse=True)


def _subgroups(schedule: Schedule, target: Gpu) -> list[tuple[int, int, int]]:
    given, most = schedule.subgroups, target.most_threads // target.lanes
    counts = _powers(max(1, 64 // target.lanes), min(most, 512 // target.lanes))
    if given is not None:
        counts = [given if isinstance(given, int) else math.prod(given)]
        if counts[0].bit_count() != 1 or counts[0] > most:
            raise ScheduleError(
                f"subgroups={given} makes {counts[0]:,} subgroups; on {target.name} a workgroup "
                f"has a power of two of them, at most {most:,}."
            )
    if isinstance(given, tuple):
        return [given]
    return [(down, 1, count // down) for count in counts for down in _powers(1, count)]


class _Model:
    def __init__(self, op: AttentionOp, schedule: Schedule, target: Gpu) -> None:
        self._op, self._schedule, self._target = op, schedule, target
        self._type = matrix_type(op, target)
        halves = target.converts_f16 and not target.is_ieee and op.k.dtype is F16
        self._size = self._type.size_bytes if self._type else 2 if halves else F32.size_bytes
        self._head, self._value = max(op.head_dim, 1), max(op.value_dim, 1)
        self._is_backward = getattr(op, "backward", None) is not None
        few = max(1, op.static_sizes.get(GROUP, 1)) if op.regime == "one" else FEW_ROWS
        self._rows = None if op.regime == "many" or self._is_backward else few
        has_mods = op.score_mod or op.mask_mod or op.softcap or getattr(op, "dropout", False)
        self._per_score = 1.5 + 0.5 * bool(has_mods) + 0.75 * bool(op.mask) + self._is_backward
        self._tactics = [
            Tactics(self._type, prefetches, holds, overlays)
            for prefetches, overlays in ((True, False), (True, True), (False, True))
            for holds in ((True, False) if self._type else (False,))
            if not (prefetches and overlays and target.copies_async)
        ]

    def candidates(self) -> Iterator[Candidate]:
        schedule, least = self._schedule, 16 if self._type else 8
        widest = max(self._head, self._value)
        heads = _pieces(schedule.head_tile, widest if self._is_backward else self._head, 2 * least)
        values = _pieces(schedule.value_tile, widest if self._is_backward else self._value, 64)
        for subgroups in _subgroups(schedule, self._target):
            for rows in [schedule.query_tile] if schedule.query_tile else self._heights():
                across = subgroups[1] * subgroups[2]
                grid = Grid.of(self._target, (subgroups[0], across), rows, self._type is not None)
                if grid.down(rows).room > 2 * max(rows, least) and not schedule.subgroups:
                    continue
                fewest = max(least // 2, grid.across(1, contracted=True).room)
                keys = [schedule.key_tile] if schedule.key_tile else _powers(fewest, 128)
                for sizes in itertools.product([rows], keys or [128], heads, values):
                    yield from self._estimate(grid, subgroups, sizes)

    def _heights(self) -> list[int]:
        if self._rows is None:
            return _powers(16 if self._type else 4, 128)
        return [self._rows] if self._type else sorted({self._rows, min(self._rows, 4)})

    def _tiling(self, sizes: tuple[int, int, int, int], subgroups: tuple[int, int, int]) -> Tiling:
        given = self._schedule.key_splits
        splits = 1 if self._is_backward else given or (_MOST_SPLITS if self._rows else 1)
        return Tiling(
            *sizes,
            key_splits=splits,
            shortest_split=1 if given else _SHORTEST_SPLIT,
            rows_across_lanes=True,
            subgroups=subgroups,
            trims=False,
            guards_values=False,
            block_tiles=_BLOCK_TILES if self._op.q.dtype is F32 else None,
            fused=self._schedule.fused is not False,
        )

    def _estimate(
        self, grid: Grid, subgroups: tuple[int, int, int], sizes: tuple[int, int, int, int]
    ) -> Iterator[Candidate]:
        target, size, threads, (rows, keys, dims, columns) = (
            self._target,
            self._size,
            grid.threads,
            sizes,
        )
        # The lengths summed over to make scores, and the widths that scores are then summed into.
        depths, widths, repeats = [self._head], [columns], -(-self._value // columns)
        if self._is_backward:
            depths = [self._head, self._value]
            widths = depths if columns >= max(depths) else widths
            repeats = -(-max(depths) // columns)
        (height, own_rows), (length, own_keys) = _down(grid, rows), _across(grid, keys)
        pieces = [_depth(grid, min(dims, x)) for x in depths]
        spans = [_across(grid, x) for x in widths]
        sums = own_rows * sum(own for _, own in spans)
        if not self._type:  # the product is made apart, and f32 keeps a sum of blocks too
            sums *= 3 if self._op.q.dtype is F32 else 2
        scores = own_rows * own_keys * self._per_score
        registers = _SPARE_REGISTERS + 4 * own_rows + sums + scores * (1 if self._type else 0.5)
        most_registers = min(target.registers, target.workgroup_registers // threads)
        forced = self._schedule.query_tile or self._schedule.subgroups or self._schedule.value_tile
        if registers > 1.5 * most_registers and not forced:
            return

        def sheet(count: int, width: int, size_bytes: int = size) -> int:
            return count * (width * size_bytes + _PAD_BYTES)

        is_whole = dims >= max(depths)
        residents = sum(sheet(height, room) for room, _ in pieces)
        streamed = [sheet(length, room) for room, _ in pieces]
        turned = self._type is not None and not target.gets_matrices
        streamed += [sheet(room, length) if turned else sheet(length, room) for room, _ in spans]
        is_shared = self._type is None or len(grid.across_subgroups(grid.minor)) > 0
        weights = is_shared * sheet(height, length, size if self._type else F32.size_bytes)
        parts = len(grid.across_subgroups(grid.minor)) and 8 * height * math.prod(subgroups[1:])
        held = own_rows * sum(own for _, own in pieces) * size // 4
        first, last = max(streamed[: len(depths)]), max(streamed[len(depths) :])

        depth = sum(room * -(-x // dims) for (room, _), x in zip(pieces, depths, strict=True))
        width = sum(room for room, _ in spans)
        words = _words_per_term(grid)
        moved = threads * size * words * own_keys * depth  # from shared memory to registers
        moved += threads * size * words * length * sum(own for _, own in spans)
        moved += is_shared * threads * size * words * own_rows * length * len(widths)
        resident_reads = threads * size * words * own_rows * depth
        fetched = length * (depth + width) * size + (0 if is_whole else height * depth * size)
        cycles = height * length * (depth + width) / (_MATRIX_FMAS if self._type else _PLAIN_FMAS)
        cycles += height * (8 * length + width + 8 * (1 << len(grid.minor))) / _PLAIN_FMAS
        cycles += fetched / _CACHE_BYTES + (moved + fetched + weights) / _SHARED_BYTES
        per_score = repeats / (min(rows, self._rows or rows) * keys)
        if self._op.hides_keys:  # a tile works on every key that any of its rows sees
            per_score *= 1 + (rows + keys) / 2 / _TYPICAL_VISIBLE_KEYS

        tiling = self._tiling(sizes, subgroups)
        for tactics in self._tactics:
            if tactics.holds and not is_whole:
                continue
            shared = sum(streamed) + weights * len(widths) + (0 if is_whole else residents)
            if tactics.overlays:
                shared = max(first + (0 if is_whole else residents), last + weights)
            shared += parts
            if is_whole:
                shared = max(shared, residents) if tactics.holds else shared + residents
            underway = max(first + (0 if is_whole else residents), last) // threads // 4
            if target.copies_async and is_whole and self._op.k.dtype.size_bytes == size:
                underway = 0
            needed = int(
                registers + tactics.holds * held + underway * (0.5 + 0.5 * tactics.prefetches)
            )
            barriers = (2 + 2 * tactics.overlays + is_shared) + 2 * (depth // pieces[0][0] - 1)
            groups = min(
                max(1, target.memory_limit_bytes // shared),
                max(1, target.workgroup_registers // (threads * needed)),
            )
            # Other workgroups fill the time that one spends at barriers or waiting for memory.
            idle = (60 * barriers + (0 if tactics.prefetches else 300 * barriers)) / groups
            busy = cycles + (0 if tactics.holds else resident_reads / _SHARED_BYTES)
            cost = (busy * (1 + 64 / (groups * threads)) + idle) * per_score
            yield Candidate(tiling, tactics, cost, shared, needed, most_registers)


@cache
def _down(grid: Grid, size: int) -> tuple[int, int]:
    """The room of an axis, and how many of its positions one thread holds."""
    spread = grid.down(size)
    return spread.room, spread.registers


@cache
def _across(grid: Grid, size: int) -> tuple[int, int]:
    spread = grid.across(size, contracted=True)
    return spread.room, spread.registers


@cache
def _depth(grid: Grid, size: int) -> tuple[int, int]:
    spread = grid.depth(size)
    return spread.room, spread.registers


@cache
def _words_per_term(grid: Grid) -> float:
    """Elements that a thread reads for each of its own results, per term of the sum."""
    if grid.instruction is None:
        return 1
    instruction = grid.instruction
    elements = 1 << len(instruction.streamed.elements)
    return elements / registers_along(instruction.result, 1) / instruction.k
