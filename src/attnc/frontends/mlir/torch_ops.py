"""PyTorch's attention ops and `tm_tensor.attention`. They mean what `attnc.attention` does."""

from __future__ import annotations

from attnc.calls.description import Description, stand_in
from attnc.calls.prepare import prepare
from attnc.frontends.mlir import shaping, syntax
from attnc.frontends.mlir.constants import parse_constant
from attnc.frontends.mlir.draft import DEFAULT_SIZES, Draft, blamed_on
from attnc.frontends.mlir.follow import Follower
from attnc.frontends.mlir.lexer import first, inside
from attnc.frontends.mlir.structure import Definition, Op
from attnc.frontends.mlir.syntax import Type, Use, attributes, ins_and_outs, parse_type, result_type
from attnc.op.attention_op import GROUP, Operand
from attnc.op.parameters import Options

_TM_TENSOR = "tm_tensor.attention"
_SDPA = "torch.aten.scaled_dot_product_attention"
_FLASH = "torch.aten._scaled_dot_product_flash_attention_for_cpu"
TORCH_OPS = (_TM_TENSOR, _SDPA, _FLASH)
_ORDER = {
    _SDPA: ("q", "k", "v", "mask", "dropout", "is_causal", "scale", "enable_gqa"),
    _FLASH: ("q", "k", "v", "dropout", "is_causal", "mask", "scale"),
}
_LAST_TWO = {"q": ("q", "d"), "k": ("k", "d"), "v": ("k", "v"), "mask": ("q", "k")}
_ROLES = {"q": "query", "k": "key", "d": "head_dim", "v": "value_dim"}


def operator_name(op: Op) -> str:
    if op.name != "torch.operator":
        return op.name
    return first(attributes(op).get("name", ()) if op.is_generic else op.header).strip('"')


def read_torch_op(source: Op) -> Draft:
    name = operator_name(source)
    uses, options, grouped = _tm_tensor(source) if name == _TM_TENSOR else _aten(source, name)
    results = {"out": (Definition(source, 0), result_type(source, 0))}
    if name == _FLASH and source.region.users.get(Definition(source, 1)):
        results["lse"] = Definition(source, 1), result_type(source, 1)
    types = {x: parse_type(source, use.type) for x, use in uses.items() if x in _LAST_TWO}
    description = _describe(source, types, options._replace(return_lse="lse" in results), grouped)
    for result, (_, type) in results.items():
        shape = description.shape(result)
        open_sizes = [
            {*dim} & {*description.dynamic} for dim in description.op.operands[result].dims
        ]
        made = tuple(None if is_open else x for x, is_open in zip(shape, open_sizes, strict=True))
        if not shaping.agree(type, Type(type.dtype, made)) or not type.dtype.is_float:
            source.fail(f"The {result} has type {type}, but these operands give shape {made}.")
    return Draft(source, description, uses, results)


def _tm_tensor(source: Op) -> tuple[dict[str, Use], Options, bool]:
    ins, outs = ins_and_outs(source, 1)
    if len(ins) not in (3, 4) or len(outs) != 1:
        source.fail(f"{source.name} has {len(ins)} ins; it takes Q, K, V and perhaps a mask.")
    options = Options()
    for name, value in attributes(source).items():
        if name == "scale":
            if (scale := parse_constant(source, value)).shape:
                source.fail("The scale must be a scalar.", value)
            options = Options(scale=shaping.uniform_value(scale))
        elif name not in ("operandSegmentSizes", "operand_segment_sizes") and "." not in name:
            source.refuse(f"attnc does not know what the attribute {name[:60]!r} means.")
    return dict(zip(_LAST_TWO, ins, strict=False)), options, False


def _aten(source: Op, name: str) -> tuple[dict[str, Use], Options, bool]:
    values = source.operands or [x for x in inside(source.header, "(") if x.text[0] == "%"]
    if not 7 <= len(values) <= len(_ORDER[name]):
        source.fail(f"{name} has {len(values)} operands; it takes {', '.join(_ORDER[name])}.")
    pairs = zip(_ORDER[name], syntax.uses(source, values), strict=False)
    uses = {key: use for key, use in pairs if key in "qkv" or first(use.type) != "!torch.none"}

    def setting(key: str) -> float:
        if key not in uses:
            return 0
        value = shaping.uniform_value(Follower().use(source, uses.pop(key)))
        if value is None:
            source.refuse(f"{key} is not a constant, and attnc must know it to compile {name}.")
        return value

    if dropout := setting("dropout"):
        source.refuse(f"dropout is {dropout:g}, and attnc has no dropout; export in eval mode.")
    options = Options(causal=True, q_offset=0) if setting("is_causal") else Options()
    return uses, options, bool(setting("enable_gqa")) or name == _FLASH


def _describe(source: Op, types: dict[str, Type], options: Options, grouped: bool) -> Description:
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
