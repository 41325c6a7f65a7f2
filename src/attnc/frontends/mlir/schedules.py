"""Turn `lowering_config`, `translation_info` and `compilation_info` into a `Schedule`."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from attnc.errors import ScheduleError
from attnc.frontends.mlir.lexer import Tokens, everything, first, inside
from attnc.frontends.mlir.structure import Op
from attnc.frontends.mlir.syntax import (
    attributes,
    described,
    entries,
    find,
    integer,
    integers,
    items,
)
from attnc.op.attention_op import Roles
from attnc.op.schedule import Advice, Schedule

_GPU_WORDS = ("iree_gpu", "LLVMGPU", "SPIRV", '"rocm', '"cuda', '"vulkan', '"metal')
_INSTRUCTION = re.compile(r"(V?MFMA|V?WMMA|NV_)\w{0,60}", re.ASCII)
_PARALLEL = ("workgroup", "distribution")
_SERIAL = ("reduction", "partial_reduction", "cache_reduction", "vector_reduction")
_SUBGROUP_KEYS = ("workgroup_size", "subgroup_size", "mma_schedule")
_FIELDS = {"query": "query_tile", "key": "key_tile", "head_dim": "head_tile"}
_FIELDS |= {"value_dim": "value_tile"}


def read_schedule(
    source: Op, axes: Sequence[str], roles: Roles, sizes: Mapping[str, int], *, has_scale: bool
) -> tuple[Advice | None, list[str]]:
    """`sizes` has the static axes. Also gives a note on each field that is not followed."""
    given = attributes(source)
    both = given.get("compilation_info", ())
    config = given.get("lowering_config") or find(both, "lowering_config")
    launch = find(source.tokens, "translation_info") or _outer_launch(source)
    for value in (both, config, launch):
        if value and not (first(value).startswith(("#iree", "<"))):
            source.fail(f"Expected one of IREE's configurations, not {described(value)}.", value)
    if not config and not launch:
        return None, []
    fields = entries(inside(config, "<"))
    parallel, serial = _levels(source, fields, has_scale=has_scale)
    tiles, notes = dict[str, Any](), []
    for role, members in roles._asdict().items():
        levels = serial if role in ("key", "head_dim") else parallel
        tile = _tile(source, levels, axes, members, sizes)
        if role != "batch":
            tiles[_FIELDS[role]] = tile
        elif tile and tile > 1:
            notes.append(f"The file tiles the batch by {tile}; here a work item has one entry.")
    around = [x.tokens for x in source.ancestors if x.name == "hal.executable.variant"]
    words = {x.text for tokens in (config, launch, *around) for x in everything(tokens)}
    for_gpu = any(mark in word for word in words for mark in _GPU_WORDS)
    subgroups = _subgroups(source, [*source.tokens, *launch], axes, roles) if for_gpu else None
    unused = [x for x in fields if x not in (*_PARALLEL, *_SERIAL, "tile_sizes", "mma_kind")]
    unused += ["the inner levels of tile_sizes"] * (len(serial) > 1 and "tile_sizes" in fields)
    unused += [first(config)] * bool(config and not fields)
    unused += ["decomposition_config"] * ("decomposition_config" in given)
    if launch:
        keys = list(entries(inside(inside(launch, "<"), "{")))
        keys[:0] = [x for x in ("workgroup_size", "subgroup_size") if find(launch, x)]
        keys = [key for key in keys if not (subgroups and key in _SUBGROUP_KEYS)]
        unused.append(f"translation_info ({', '.join(['the pipeline', *keys])})")
    if unused:
        notes.append(f"These are the compiler's to decide, and were ignored: {', '.join(unused)}.")
    schedule, tiles["subgroups"] = Schedule(), subgroups
    for name, size in tiles.items():
        try:
            schedule = replace(schedule, **{name: size})
        except ScheduleError:
            notes.append(f"The file's {name}, {size}, is out of range, and was ignored.")
    instructions = _instructions([*source.tokens, *launch])
    says_something = str(schedule) or (for_gpu and instructions)
    return Advice(schedule, for_gpu, instructions) if says_something else None, notes


def _instructions(tokens: Tokens) -> tuple[str, ...]:
    named = (x.text for x in everything(tokens) if _INSTRUCTION.fullmatch(x.text))
    return tuple(dict.fromkeys(named))


def _outer_launch(source: Op) -> Tokens:
    """It is on the function or, in older files, on the export of that name."""
    function = source.function
    if function is None:
        return ()
    variants = [op for op in source.ancestors if op.name == "hal.executable.variant"]
    exports = [
        op for each in variants for op in each.regions[0].ops if op.symbol == function.symbol
    ]
    return find([x for op in (function, *exports) for x in op.tokens], "translation_info")


def _levels(
    source: Op, fields: Mapping[str, Tokens], *, has_scale: bool
) -> tuple[list[list[int]], list[list[int]]]:
    """The lists that tile parallel dimensions, and those that tile reductions, outermost first."""

    def level(tokens: Tokens) -> list[int]:
        # A scalable size is written in brackets, and sizes may share braces with an interchange.
        sizes = items(source, find(tokens, "sizes") or tokens)
        return [integer(source, inside(size, "[") or size) for size in sizes]

    if "tile_sizes" not in fields:
        parallel, serial = (
            [level(fields[x]) for x in xs if x in fields] for xs in (_PARALLEL, _SERIAL)
        )
        return parallel, serial
    levels = [level(each) for each in items(source, fields["tile_sizes"])]
    if not has_scale and levels and len(levels[0]) >= 2:  # the first form tiled K2 as it did M
        return levels[:1], [[0, 0, 0, levels[0][1]], *([] for _ in levels[1:])]
    return levels[:1], levels


def _tile(
    source: Op,
    levels: list[list[int]],
    axes: Sequence[str],
    members: Sequence[str],
    sizes: Mapping[str, int],
) -> int | None:
    """The tile of one role, from the first level that cuts it. An axis left uncut is whole."""
    for level in levels:
        if len(level) > len(axes) or min(level, default=0) < 0:
            source.fail(f"The tile sizes {level} do not suit an op of {len(axes)} dimensions.")
        cuts = {axis: size for axis, size in zip(axes, level, strict=False) if axis in members}
        if any(cuts.values()):
            return math.prod(cuts.get(axis) or sizes.get(axis) or 1 for axis in members)
    return None


def _subgroups(
    source: Op, tokens: Tokens, axes: Sequence[str], roles: Roles
) -> int | tuple[int, int, int] | None:
    if basis := inside(find(tokens, "subgroup_basis"), "["):
        counts = dict(zip(axes, integers(source, basis), strict=False))
        along = (roles.query, roles.key, roles.value_dim)
        m, k2, n = (math.prod(counts.get(axis, 1) for axis in role) for role in along)
        return m, k2, n
    if (rows := find(tokens, "subgroup_m_count")) and (columns := find(tokens, "subgroup_n_count")):
        return integer(source, rows), 1, integer(source, columns)
    if (group := find(tokens, "workgroup_size")) and (lanes := find(tokens, "subgroup_size")):
        return max(1, math.prod(integers(source, group)) // max(1, integer(source, lanes)))
    return None
