"""Work out the indexing maps that a call's shapes, or its `layout`, stand for."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from attnc.errors import InputError, UnsupportedError
from attnc.op.attention_op import GROUP, KV_TOKEN, PAGE, SLOT, TOKEN, Names, Roles, infer_roles
from attnc.op.parameters import Options
from attnc.runtime.arrays.view import View
from attnc.runtime.recording import pinned

Dims: TypeAlias = tuple[tuple[str, ...], ...]
_LAYOUT = re.compile(r"([a-zA-Z]*),([a-zA-Z]*),([a-zA-Z]*)(?:,([a-zA-Z]*))?->([a-zA-Z]*)")


class Maps(NamedTuple):
    dims: dict[str, Dims]  # for q, k, v, mask and out
    names: Names
    group: int
    broadcasts: bool


@dataclass(frozen=True)
class Stacked:
    """A layout with `depth` more batch axes before the others, as `vmap` adds them."""

    layout: str
    depth: int


def axes_for(
    views: Mapping[str, View], options: Options
) -> tuple[dict[str, list[str]], Names, bool]:
    """Those of each operand, what the options call them, and whether Q, K and V broadcast."""
    if any(x is not None for x in (options.page_table, options.q_starts, options.kv_starts)):
        axes, names = _indirect(views, options)
    elif options.layout is None:
        axes, names = _trailing(views)
    else:
        axes, names = _spelled(pinned(options.layout), has_mask="mask" in views)
    broadcasts = options.layout is None and axes["k"][-2:] == ["k", "d"]
    for name in ("q", "k", "v"):
        shape = views[name].shape
        if len(shape) != len(axes[name]) and not broadcasts:
            raise InputError(
                f"{name} has shape {shape}, but should have {len(axes[name])} dimensions, "
                f"[{', '.join(axes[name])}]; reshape it."
            )
    return axes, names, broadcasts


def maps_for(views: Mapping[str, View], options: Options) -> Maps:
    axes, names, broadcasts = axes_for(views, options)
    group = _group(views, axes, broadcasts)
    dims: dict[str, Dims] = {}
    for name, letters in axes.items():
        grouped = group != 1 and name in ("q", "mask", "out")
        dims[name] = tuple(("h", GROUP) if x == "h" and grouped else (x,) for x in letters)
    if group != 1:
        names = names._replace(head=("h", GROUP))
    return Maps(dims, names, group, broadcasts)


def _trailing(views: Mapping[str, View]) -> tuple[dict[str, list[str]], Names]:
    for name in ("q", "k", "v"):
        if len(views[name].shape) < 2:
            raise InputError(f"{name} has shape {views[name].shape}; it needs [..., length, dim].")
    rank = max(len(views[name].shape) for name in ("q", "k", "v"))
    batch, head = [f"b{position}" for position in range(rank - 3)], ["h"] * (rank > 2)
    ends = {"q": "qd", "k": "kd", "v": "kv", "mask": "qk", "out": "qv"}
    axes = {name: [*batch, *head, *end] for name, end in ends.items()}
    return axes, Names(tuple(batch), tuple(head), "q", "k")


def _indirect(views: Mapping[str, View], options: Options) -> tuple[dict[str, list[str]], Names]:
    packed, paged = options.q_starts is not None, options.page_table is not None
    if options.layout is not None:
        raise UnsupportedError("Paged and packed calls take no layout; pass transposed views.")
    if packed and "mask" in views:
        raise UnsupportedError("Packed sequences take no mask array; write the rule as a mask_mod.")
    if paged == (options.kv_starts is not None) or not (packed or paged):
        raise InputError("Give page_table (with or without q_starts), or q_starts and kv_starts.")
    rows = [TOKEN, "h"] if packed else ["b", "h", "q"]
    keys = [PAGE, "h", SLOT] if paged else [KV_TOKEN, "h"]
    axes = {"q": [*rows, "d"], "k": [*keys, "d"], "v": [*keys, "v"], "out": [*rows, "v"]}
    return axes | {"mask": list("bhqk")}, Names(("b",), ("h",), "q", "k")


def _spelled(layout: object, *, has_mask: bool) -> tuple[dict[str, list[str]], Names]:
    if isinstance(layout, Stacked):
        inner, names = _spelled(layout.layout, has_mask=has_mask)
        outer = [f"b{position}" for position in range(layout.depth)]
        stacked = {name: [*outer, *letters] for name, letters in inner.items()}
        return stacked, names._replace(batch=(*outer, *names.batch))
    match = _LAYOUT.fullmatch("".join(layout.split())) if isinstance(layout, str) else None
    if match is None:
        raise InputError(
            f"layout is {layout!r}; give letters for Q, K, V, an optional mask and the result, "
            'as in "bqhd,bkhd,bkhv->bqhv".'
        )
    q, k, v, mask, out = match.groups()
    if mask is not None and not has_mask:
        raise InputError(f"layout {layout!r} names a mask, but none was passed; pass one.")
    names = Names(("b",) * ("b" in out), ("h",) * ("h" in out), "q", "k")
    roles = infer_roles(tuple(q), tuple(k), tuple(v), tuple(out), names)
    if mask is None:  # as without a layout: [..., heads, queries, keys]
        mask = weight_axes(roles, list(out))
    names = names._replace(
        head=names.head if "h" in roles.batch + roles.query else (),
        query="q" if "q" in roles.query else None,
        key="k" if "k" in roles.key else None,
    )
    axes = {"q": q, "k": k, "v": v, "mask": mask, "out": out}
    return {name: list(letters) for name, letters in axes.items()}, names


def shape_of_values(q: Sequence[int], k: Sequence[int], options: Options) -> tuple[int, ...]:
    """Of a V with one column, which gives its roles to an op that has only weights."""
    if any(x is not None for x in (options.page_table, options.q_starts, options.kv_starts)):
        raise UnsupportedError("weights takes no pages or starts; give it one sequence's keys.")
    if options.layout is None:
        return (*k[:-1], 1)
    axes, _ = _spelled(pinned(options.layout), has_mask=options.mask is not None)
    known = dict(zip(axes["q"], q, strict=False)) | dict(zip(axes["k"], k, strict=False))
    return tuple([known.get(axis, 1) for axis in axes["v"]])


def weight_axes(roles: Roles, out: list[str]) -> list[str]:
    """Those of the weights, and of a mask that has no letters of its own."""
    axes = sorted(roles.batch, key=lambda axis: axis == "h")
    rows = [axis for axis in out if axis in roles.query]
    axes += sorted(rows, key=lambda axis: (axis != "h", axis == "q"))
    return axes + sorted(roles.key, key=lambda axis: axis == "k")


def _group(views: Mapping[str, View], axes: Mapping[str, list[str]], broadcasts: bool) -> int:
    heads = {}
    for name in ("q", "k", "v"):
        if "h" in axes[name]:
            from_end = axes[name].index("h") - len(axes[name])
            heads[name] = views[name].shape[from_end] if len(views[name].shape) >= -from_end else 1
    kv_heads = [heads[name] for name in ("k", "v") if name in heads]
    if "q" not in heads or not kv_heads or "h" not in axes["out"]:
        return 1
    counts = [count for count in kv_heads if count != 1 or not broadcasts] or [1]
    if counts[0] != counts[-1]:
        raise InputError(f"k has {heads['k']} heads but v has {heads['v']}; they must be equal.")
    shared = counts[0]
    if heads["q"] == shared or (broadcasts and heads["q"] == 1):
        return 1
    if shared == 0 or heads["q"] % shared:
        raise InputError(
            f"q has {heads['q']} heads but k and v have {shared}; "
            "the first must be a multiple of the second."
        )
    group: int = pinned(heads["q"] // shared)
    return group
