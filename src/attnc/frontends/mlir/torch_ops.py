"""PyTorch's attention ops and `tm_tensor.attention`. They mean what `attnc.attention` does."""

from __future__ import annotations

import math
from dataclasses import replace

from attnc.calls.description import Description, stand_in
from attnc.calls.prepare import prepare
from attnc.frontends.mlir import flex, shaping, syntax
from attnc.frontends.mlir.constants import parse_constant
from attnc.frontends.mlir.draft import DEFAULT_SIZES, Draft, Nodes, blamed_on
from attnc.frontends.mlir.follow import Follower
from attnc.frontends.mlir.lexer import first
from attnc.frontends.mlir.structure import Definition, Op
from attnc.frontends.mlir.syntax import (
    Type,
    Use,
    attributes,
    ignored,
    ins_and_outs,
    parse_type,
    result_type,
    result_types,
)
from attnc.op.attention_op import GROUP, Operand
from attnc.op.parameters import Options

_TM_TENSOR = "tm_tensor.attention"
_FLEX = "torch.hop_flex_attention"
_SDPA = "torch.aten.scaled_dot_product_attention"
_FUSED = "torch.aten._scaled_dot_product_"
_ON_CARD = f"{_FUSED}flash_attention"
_ORDER = {  # after q, k and v
    _SDPA: "mask dropout is_causal scale enable_gqa",
    f"{_FUSED}flash_attention_for_cpu": "dropout is_causal mask scale",
    _ON_CARD: "dropout is_causal debug scale",
    f"{_FUSED}efficient_attention": "mask with_lse dropout is_causal scale",
    f"{_FUSED}cudnn_attention": "mask with_lse dropout is_causal debug scale",
    f"{_FUSED}attention_math": "mask dropout is_causal dropped scale enable_gqa",
    _FLEX: "scale with_lse with_max",
}
TORCH_OPS = (_TM_TENSOR, *_ORDER)
_SEGMENTS = ("operandSegmentSizes", "operand_segment_sizes")
_LAST_TWO = {"q": ("q", "d"), "k": ("k", "d"), "v": ("k", "v"), "mask": ("q", "k")}
_ROLES = {"q": "query", "k": "key", "d": "head_dim", "v": "value_dim"}


def read_torch_op(source: Op) -> Draft:
    name = source.name
    uses, options, grouped = _tm_tensor(source) if name == _TM_TENSOR else _aten(source, name)
    known = {_TM_TENSOR: ("scale", *_SEGMENTS), _FLEX: flex.ATTRIBUTES}.get(name)
    notes = ignored(source, known) if known else []
    further = ("lse", "max") if name == _FLEX else ("lse",) * ("flash" in name)
    results = {
        result: (Definition(source, n), result_type(source, n))
        for n, result in enumerate(("out", *further))
        if not n or _is_used(Definition(source, n))
    }
    types = {x: parse_type(source, use.type) for x, use in uses.items() if x in _LAST_TWO}
    repeats = _repeats(source, types) if grouped else {}
    for held, times in repeats.items():
        *outer, heads, keys, dims = types[held].shape
        types[held] = types[held]._replace(shape=(*outer, times * (heads or 1), keys, dims))
        notes.append(
            f"K and V have different heads, so those of {held.upper()} are copied {times} times."
        )
    description = describe(source, types, options._replace(return_lse=len(results) > 1), grouped)
    for result, (_, type) in results.items():
        _check_result(source, description, "out" if result == "out" else "lse", type)

    def before(nodes: Nodes) -> Nodes:
        return {x: shaping.repeated(nodes[x], -3, times) for x, times in repeats.items()}

    description = replace(description, notes=(*description.notes, *notes))
    draft = Draft(source, description, uses, results, before=before if repeats else None)
    return flex.completed(draft) if name == _FLEX else draft


def _is_used(result: Definition) -> bool:
    source = result.owner
    assert isinstance(source, Op)
    types, users = result_types(source)[result.position :], source.region.users.get(result, ())
    return bool(users and types) and first(types[0]) != "!torch.none"


def _check_result(source: Op, description: Description, name: str, type: Type) -> None:
    dims = zip(description.op.operands[name].dims, description.shape(name), strict=True)
    made = tuple(None if {*dim} & {*description.dynamic} else size for dim, size in dims)
    if not shaping.agree(type, Type(type.dtype, made)) or not type.dtype.is_float:
        source.fail(f"The {name} has type {type}, but these operands give shape {made}.")


def _repeats(source: Op, types: dict[str, Type]) -> dict[str, int]:
    """How often each head of K, and of V, must be taken for the two to have as many."""
    q, k, v = ((types[x].shape[-3:-2] or (1,))[0] or 1 for x in "qkv")
    if k == v or 1 in (k, v):
        return {}
    if q % k or q % v:
        source.fail(f"Q has {q} heads, which must be a multiple of K's {k} and of V's {v}.")
    common = math.lcm(k, v)
    return {name: common // heads for name, heads in (("k", k), ("v", v)) if heads != common}


def _tm_tensor(source: Op) -> tuple[dict[str, Use], Options, bool]:
    ins, outs = ins_and_outs(source, 1)
    if len(ins) not in (3, 4) or len(outs) != 1:
        source.fail(f"{source.name} has {len(ins)} ins; it takes Q, K, V and perhaps a mask.")
    options = Options()
    if (value := attributes(source).get("scale")) is not None:
        if (scale := parse_constant(source, value)).shape:
            source.fail("The scale must be a scalar.", value)
        options = Options(scale=shaping.uniform_value(scale))
    return dict(zip(_LAST_TWO, ins, strict=False)), options, False


def _aten(source: Op, name: str) -> tuple[dict[str, Use], Options, bool]:
    values, order = source.operands, ("q", "k", "v", *_ORDER[name].split())
    if not len(order) - ("enable_gqa" in order) <= len(values) <= len(order):
        source.fail(f"{name} has {len(values)} operands; it takes {', '.join(order)}.")
    pairs = zip(order, syntax.uses(source, values), strict=False)
    uses = {key: use for key, use in pairs if key in "qkv" or first(use.type) != "!torch.none"}

    def setting(key: str) -> float:
        if key not in uses:
            return 0
        value = shaping.uniform_value(Follower(goes_far=True).use(source, uses[key]))
        if value is None:
            source.refuse(f"{key} is not a constant, and attnc must know it to compile {name}.")
        return value

    if dropout := setting("dropout"):
        source.refuse(f"dropout is {dropout:g}, and attnc has no dropout; export in eval mode.")
    options = Options(q_offset=0) if name == _FLEX else Options()
    if setting("is_causal"):  # only the card's own op puts the last query on the last key
        options = Options(causal=True, q_offset="end" if name == _ON_CARD else 0)
    grouped = bool(setting("enable_gqa")) or name not in (_SDPA, f"{_FUSED}attention_math")
    if name == _FLEX:
        grouped = first(attributes(source).get("enable_gqa", ())) != "false"
    return {x: use for x, use in uses.items() if x in (*_LAST_TWO, "scale")}, options, grouped


def describe(source: Op, types: dict[str, Type], options: Options, grouped: bool) -> Description:
    # Leading dimensions are matched from the right, so they are named by their distance from it.
    axes: dict[str, list[str]] = {}
    for name, type in types.items():
        if len(type.shape) < 2 and name != "mask":
            source.fail(f"{name} has type {type}; it needs [..., length, dim].")
        names = [*map(str, range(len(type.shape) - 2, 0, -1)), *_LAST_TWO[name]]
        axes[name] = names[len(names) - len(type.shape) :]
    static = {
        axis: size
        for name in ("v", "k", "q")
        for axis, size in zip(axes[name], types[name].shape, strict=True)
        if size is not None and (size != 1 or axis in _ROLES)
    }
    views, open_axes = {}, set()
    for name, type in types.items():
        shape = []
        for axis, size in zip(axes[name], type.shape, strict=True):
            if size is None and axis not in static and name != "mask":
                open_axes.add(axis)
            known = axis in static or axis in open_axes
            default = static.get(axis, DEFAULT_SIZES[_ROLES.get(axis, "batch")] if known else 1)
            shape.append(default if size is None else size)
        views[name] = stand_in(Operand(type.dtype, ()), tuple(shape))
    with blamed_on(source):
        call = prepare(views, options)
    op, notes = call.op, []
    if op.static_sizes.get(GROUP, 1) > 1 and not grouped and call.sizes["h"] != 1:
        source.fail("Q has more heads than K and V, but the op does not enable grouped heads.")
    leading = {str(n): dim[0] for n, dim in enumerate(op.out.dims[-3::-1], 1)}
    dynamic = tuple(leading.get(axis, axis) for axis in sorted(open_axes))
    if grouped and any(types[name].shape[-3:-2] == (None,) for name in "qk"):
        notes.append("The head counts are dynamic, so K and V are taken to have as many as Q.")
    return Description(op, call.sizes, options, dynamic=dynamic, notes=tuple(notes))
