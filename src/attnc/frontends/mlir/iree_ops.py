"""`iree_linalg_ext.attention` in all of its spellings, and `online_attention`."""

from __future__ import annotations

import math
from dataclasses import replace

from attnc.calls.description import Description
from attnc.frontends.mlir.draft import DEFAULT_SIZES, Draft, blamed_on
from attnc.frontends.mlir.lexer import first
from attnc.frontends.mlir.schedules import read_schedule
from attnc.frontends.mlir.shaping import agree
from attnc.frontends.mlir.structure import Definition, Op
from attnc.frontends.mlir.syntax import (
    Type,
    Use,
    attributes,
    find,
    ignored,
    ins_and_outs,
    parse_maps,
    parse_type,
    result_type,
    result_types,
)
from attnc.ir.dtypes import BOOL, F32, I8
from attnc.op.attention_op import AttentionOp, Names, Operand, infer_roles, regime_for
from attnc.op.parameters import Options

ONLINE = "iree_linalg_ext.online_attention"
IREE_OPS = ("iree_linalg_ext.attention", ONLINE)
_ATTRIBUTES = (
    *("indexing_maps", "transpose_v", "operandSegmentSizes", "operand_segment_sizes", "root_op"),
    *("lowering_config", "compilation_info", "translation_info", "decomposition_config"),
    "use_exp2",
)
_LETTERS = {"batch": "b", "query": "m", "key": "k2", "head_dim": "k1", "value_dim": "n"}
_IMPLIED_MAPS = {"q": (0, 1, 2), "k": (0, 3, 2), "v": (0, 3, 4), "out": (0, 1, 4)}
Maps = dict[str, tuple[int, ...]]


def read_iree_op(source: Op) -> Draft:
    results = ("out", "max", "sum") if source.name == ONLINE else ("out",)
    ins, outs = ins_and_outs(source, len(results))
    if not 3 <= len(ins) <= 5 or len(outs) != len(results):
        source.fail(
            f"{source.name} has {len(ins)} ins and {len(outs)} outs; it takes Q, K, V, a scale "
            f"and perhaps a mask, then {len(results)} outs."
        )
    notes = ignored(source, _ATTRIBUTES)
    uses = dict(zip(("q", "k", "v", "scale", "mask"), ins, strict=False))
    uses |= dict(zip(results, outs, strict=True))
    types = {name: parse_type(source, use.type) for name, use in uses.items()}
    _check_types(source, uses, types, results)
    maps, rank = _maps(source, uses, types)
    axes, names = _axes(source, maps, rank)
    sizes = _sizes(source, uses, types, maps, axes)
    description = _describe(source, types, maps, axes, names, sizes)
    description = replace(description, notes=(*description.notes, *notes))
    inputs = {name: use for name, use in uses.items() if name not in results}
    inputs |= {f"old_{name}": uses[name] for name in results if source.name == ONLINE}
    made = {name: (Definition(source, n), types[name]) for n, name in enumerate(results)}
    return Draft(source, description, inputs, made, axes)


def _check_types(
    source: Op, uses: dict[str, Use], types: dict[str, Type], results: tuple[str, ...]
) -> None:
    for name, type in types.items():
        if not type.dtype.is_float and not (name == "mask" and type.dtype in (BOOL, I8)):
            also = ", i1 or i8" * (name == "mask")
            source.fail(f"{name} has type {type}; it must be float{also}.", uses[name].type)
    if first(uses["out"].type) == "memref":  # it is written, and the op has no results
        return
    if len(result_types(source)) != len(results):
        source.fail(f"{source.name} must end with its {len(results)} result types, after `->`.")
    for position, name in enumerate(results):
        if not agree(result := result_type(source, position), types[name]):
            source.fail(f"Result {position} has type {result}, but its outs has {types[name]}.")


def _maps(source: Op, uses: dict[str, Use], types: dict[str, Type]) -> tuple[Maps, int]:
    given = attributes(source)
    if "indexing_maps" not in given:
        if "mask" in uses or source.name == ONLINE:
            source.fail(f"{source.name} with these operands needs indexing_maps.")
        maps, rank = dict[str, tuple[int, ...]](_IMPLIED_MAPS), 5
        transposed = first(given["transpose_v"]) if "transpose_v" in given else "false"
        if transposed not in ("true", "false"):
            source.fail("transpose_v must be true or false.")
        if transposed == "true":
            maps["v"] = (0, 4, 3)
    else:
        parsed = parse_maps(source, given["indexing_maps"])
        has_scale = len(parsed) > 3 and not parsed[3].results and len(parsed) == len(uses)
        names = [name for name in uses if name != "scale" or has_scale]
        if len(parsed) != len(names) or ("mask" in uses and not has_scale):
            source.fail(
                f"There are {len(parsed)} maps for the {len(uses)} operands {', '.join(uses)}; "
                "each needs one, and the scale's is `()`.",
                given["indexing_maps"],
            )
        maps, rank = {}, parsed[0].rank
        for name, map in zip(names, parsed, strict=True):
            if None in map.results:
                source.fail(f"The map of {name} must hold only bare dimensions.", map.tokens)
            maps[name] = tuple(dim or 0 for dim in map.results)
    for name, type in types.items():
        if len(type.shape) != (wanted := len(maps.get(name, ()))):
            cause = f"{name} has type {type}, but its map has {wanted} results."
            source.fail(cause, [uses[name].value])
    return {name: dims for name, dims in maps.items() if name != "scale"}, rank


def _axes(source: Op, maps: Maps, rank: int) -> tuple[tuple[str, ...], Names]:
    """Each dimension is named after its role, with IREE's letters."""
    q, k, v, out = (tuple(map(str, maps[name])) for name in ("q", "k", "v", "out"))
    roles, named = infer_roles(q, k, v, out, Names())._asdict(), dict[int, str]()
    for role, dims in roles.items():
        for position, dim in enumerate(sorted(map(int, dims))):
            if dim in named:
                source.fail(f"The maps give dimension {dim} two roles.")
            named[dim] = _LETTERS[role] + (f"_{position}" if len(dims) > 1 else "")
    if missing := [dim for dim in range(rank) if dim not in named]:
        source.fail(f"Dimension {missing[0]} is in none of the maps of Q, K and V.")
    kept = {int(dim) for role in ("batch", "query", "value_dim") for dim in roles[role]}
    rows = kept - set(map(int, roles["value_dim"]))
    if set(maps["out"]) != kept or any(set(maps.get(x, rows)) != rows for x in ("max", "sum")):
        source.fail(
            f"The result's map must hold the batch, M and N dimensions, {sorted(kept)}"
            + (", and those of max and sum the same less N." if "max" in maps else ".")
        )
    if maps.get("max") != maps.get("sum"):
        source.refuse("The max and the sum must have the same map.")
    batch, queries, keys = (
        [named[dim] for dim in sorted(map(int, x))] for x in [*roles.values()][:3]
    )
    names = Names(tuple(batch), (), queries[-1] if queries else None, keys[-1] if keys else None)
    return tuple(named[dim] for dim in range(rank)), names


def _sizes(
    source: Op, uses: dict[str, Use], types: dict[str, Type], maps: Maps, axes: tuple[str, ...]
) -> dict[str, int]:
    """Of the static axes."""
    found: dict[str, tuple[int, str]] = {}
    for name, dims in maps.items():
        for dim, size in zip(dims, types[name].shape, strict=True):
            if size is not None and (known := found.setdefault(axes[dim], (size, name)))[0] != size:
                source.fail(
                    f"The maps and shapes disagree: dimension {dim} ({axes[dim]}) has size "
                    f"{known[0]} in {known[1]}, but {size} in {name}.",
                    [uses[name].value],
                )
    return {axis: size for axis, (size, _) in found.items()}


def _describe(
    source: Op,
    types: dict[str, Type],
    maps: Maps,
    axes: tuple[str, ...],
    names: Names,
    static: dict[str, int],
) -> Description:
    operands = {}
    for name, dims in maps.items():
        narrow = name in ("out", "max", "sum") and types[name].dtype.size_bytes == 1
        dtype, last = F32 if narrow else types[name].dtype, len(dims) - 1 if dims else None
        operands[name] = Operand(dtype, tuple((axes[dim],) for dim in dims), last)
    q, k, v, out = (operands[name] for name in ("q", "k", "v", "out"))
    roles, sizes = infer_roles(q.axes, k.axes, v.axes, out.axes, names), dict(static)
    for role, members in roles._asdict().items():
        for position, axis in enumerate(x for x in members if x not in static):
            sizes[axis] = DEFAULT_SIZES["batch" if position else role]
    running = operands["max"]._replace(unit_dim=None) if "max" in operands else None
    if running and types["max"].dtype.size_bytes == 1:
        source.refuse(f"attnc cannot round a running max to {types['max'].dtype}.")
    sum_type = operands["sum"].dtype if running else None
    with blamed_on(source):
        op = AttentionOp(
            *(q, k, v, out),
            sizes=tuple((axis, sizes[axis]) for axis in roles.head_dim + roles.value_dim),
            mask=operands.get("mask"),
            names=names,
            regime=regime_for(math.prod(sizes[axis] for axis in roles.query), 1),
            running=running,
            running_sum=None if running and sum_type is running.dtype else sum_type,
            natural_max=bool(running) and first(find(source.tokens, "use_exp2")) in ("false", "0"),
        )
    advice, notes = read_schedule(source, axes, roles, static, has_scale="scale" in types)
    options = Options()
    if "scale" not in types:
        options = Options(scale=1.0)
        notes.insert(
            0,
            "This early form of the op has no scale, so 1 is assumed. Models usually want "
            f"1/sqrt(head_dim); for that pass --scale {max(op.head_dim, 1) ** -0.5:.6g}.",
        )
    dynamic = tuple(axis for axis in axes if axis not in static)
    return Description(op, sizes, options, dynamic=dynamic, advice=advice, notes=tuple(notes))
