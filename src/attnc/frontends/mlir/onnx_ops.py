"""`onnx.GroupQueryAttention`, as torch-mlir imports it. It means what ONNX Runtime's op does.

Besides attending, it cuts its operands into heads, rotates Q and K, and adds K and V to a cache.
"""

from __future__ import annotations

from dataclasses import dataclass

from attnc.calls.mods import functions as f
from attnc.calls.wrapper_graph import Node, Size
from attnc.frontends.mlir import shaping, syntax
from attnc.frontends.mlir.bodies import Body
from attnc.frontends.mlir.constants import parse_constant
from attnc.frontends.mlir.draft import Draft, Nodes
from attnc.frontends.mlir.lexer import first
from attnc.frontends.mlir.structure import Definition, Op
from attnc.frontends.mlir.syntax import Type, attributes, parse_type, result_type
from attnc.frontends.mlir.torch_ops import describe
from attnc.ir.dtypes import BOOL, I64
from attnc.op.parameters import Options

GROUP_QUERY = "onnx.GroupQueryAttention"
_RANKS = {  # of the operands, in order
    **{"query": 3, "key": 3, "value": 3, "past_key": 4, "past_value": 4},
    **{"seqlens_k": None, "total_sequence_length": None, "cos_cache": 2, "sin_cache": 2},
}
_RESULTS = ("output", "present_key", "present_value")
_DEFAULTS: dict[str, float] = {
    **{"num_heads": 0, "kv_num_heads": 0, "scale": 0, "softcap": 0, "local_window_size": -1},
    **{"do_rotary": 0, "rotary_interleaved": 0},
}
_NEUTRAL = {"smooth_softmax": (0, -1), "qk_output": (0,)}


def read_onnx_op(source: Op) -> Draft:
    settings, given = _settings(source), syntax.uses(source, source.operands)
    names = list(_RANKS)
    if len(given) == 5 + 2 * bool(settings["do_rotary"]):  # packed, with no `none` for K and V
        del names[1:3]
    if any(first(use.type) != "!torch.none" for use in given[len(names) :]):
        source.refuse(f"attnc takes the operands of {GROUP_QUERY} only as far as sin_cache.")
    pairs = zip(names, given, strict=False)
    uses = {name: use for name, use in pairs if first(use.type) != "!torch.none"}
    types = {name: parse_type(source, use.type) for name, use in uses.items()}
    op = _checked(source, settings, types)
    batch, queries, _ = types["query"].shape
    cached = result_type(source, 1).shape[2:3] if source.result_count > 1 else ()
    keys, dtype = next(iter(cached), None), types["query"].dtype
    cache = Type(dtype, (batch, op.kv_heads, keys, op.head_dim))
    shapes = {"q": Type(dtype, (batch, op.heads, queries, op.head_dim)), "k": cache, "v": cache}
    options = Options(scale=settings["scale"] or None, softcap=settings["softcap"] or None)
    mask = {"mask": Type(BOOL, (batch, 1, queries, keys))}
    results = {
        name: (Definition(source, n), result_type(source, n))
        for n, name in enumerate(_RESULTS[: source.result_count])
    }
    description = describe(source, shapes | mask, options, grouped=True)
    return Draft(
        source, description, uses, results, before=lambda x: op.before(x, keys), after=_after
    )


def _settings(source: Op) -> dict[str, float]:
    settings = dict(_DEFAULTS)
    for key, tokens in attributes(source).items():
        if (name := key.removeprefix("torch.onnx.")) != key:
            value = shaping.uniform_value(parse_constant(source, tokens))
            if value is None or (name not in _DEFAULTS and value not in _NEUTRAL.get(name, ())):
                source.refuse(f"attnc cannot follow the attribute {name[:60]!r} of {GROUP_QUERY}.")
            settings[name] = value
    return settings


def _checked(source: Op, settings: dict[str, float], types: dict[str, Type]) -> _GroupQuery:
    needed = ["query", "seqlens_k", "total_sequence_length"]
    needed += ["cos_cache", "sin_cache"] * bool(settings["do_rotary"])
    for pair in (("key", "value"), ("past_key", "past_value")):
        needed += pair * any(name in types for name in pair)
    for name in needed:
        if name not in types:
            source.fail(f"{GROUP_QUERY} needs the operand {name}.")
        if _RANKS[name] not in (None, len(types[name].shape)):
            source.fail(f"{name} has type {types[name]}; it needs {_RANKS[name]} dimensions.")
        if types[name].dtype.is_float != bool(_RANKS[name]) or not types[name].dtype.size_bytes > 1:
            source.fail(f"{name} has type {types[name]}, which {GROUP_QUERY} does not take.")
        if _RANKS[name] in (3, 4) and types[name].dtype is not types["query"].dtype:
            source.refuse(f"{name} has type {types[name]}, and attnc needs that of the query.")
    heads, kv_heads = int(settings["num_heads"]), int(settings["kv_num_heads"])
    width, packed = types["query"].shape[2], heads + 2 * kv_heads * ("key" not in types)
    if not (width and heads > 0 and kv_heads > 0) or width % packed or heads % kv_heads:
        source.fail(f"A query of type {types['query']} cannot hold {heads} and {kv_heads} heads.")
    turned = types["cos_cache"].shape[1] if settings["do_rotary"] else 0
    if turned is None or 2 * turned > width // packed:
        source.fail(f"cos_cache has type {types['cos_cache']}; it may cover half a head at most.")
    interleaves, window = bool(settings["rotary_interleaved"]), int(settings["local_window_size"])
    return _GroupQuery(heads, kv_heads, width // packed, turned, interleaves, window)


@dataclass(frozen=True)
class _GroupQuery:
    heads: int
    kv_heads: int
    head_dim: int
    turned_pairs: int
    interleaves: bool
    window: int

    def before(self, nodes: Nodes, keys: Size | None) -> Nodes:
        q, k, v = self._in_heads(nodes)
        batch, _, queries, _ = q.shape
        lengths = shaping.reshape(shaping.cast(nodes["seqlens_k"], I64), [batch])
        longest = shaping.reshape(shaping.cast(nodes["total_sequence_length"], I64), ())
        body = Body()
        # A first prompt may be padded on the right, so its lengths say nothing of a past.
        earlier = f.sub(f.add(body.read(lengths), body.size(1)), body.size(queries))
        earlier = f.where(f.eq(body.read(longest), body.size(queries)), body.size(0), earlier)
        starts = body.node(f.maximum(earlier, body.size(0)), I64, [batch])
        if keys is None:
            held = nodes["past_key"].shape[2] if "past_key" in nodes else 0
            keys = body.as_size(f.maximum(body.read(longest), body.size(held)))
        if self.turned_pairs:
            q, k = (
                self._rotated(x, starts, nodes["cos_cache"], nodes["sin_cache"]) for x in (q, k)
            )
        return {
            "q": q,
            "k": _appended(nodes.get("past_key"), k, starts, keys),
            "v": _appended(nodes.get("past_value"), v, starts, keys),
            "mask": self._visible(starts, lengths, [batch, 1, queries, keys]),
        }

    def _in_heads(self, nodes: Nodes) -> list[Node]:
        counts = {"query": self.heads, "key": self.kv_heads, "value": self.kv_heads}
        parts, start = [], 0
        for name, count in counts.items():
            width = count * self.head_dim
            part = nodes[name] if "key" in nodes else shaping.cut(nodes["query"], 2, start, width)
            apart = shaping.reshape(part, [*nodes["query"].shape[:2], count, self.head_dim])
            parts.append(shaping.transpose(apart, (0, 2, 1, 3)))
            start += width
        return parts

    def _rotated(self, x: Node, starts: Node, cos: Node, sin: Node) -> Node:
        body = Body()
        b, h, token, dim = body.positions(4)
        gap, count = (
            body.size(1 if self.interleaves else self.turned_pairs),
            body.size(self.turned_pairs),
        )
        is_turned = f.lt(dim, body.size(2 * self.turned_pairs))
        is_first = f.eq(f.mod(f.floordiv(dim, gap), body.size(2)), body.size(0))
        pair = f.mod(f.floordiv(dim, body.size(2)) if self.interleaves else dim, count)
        other = f.where(is_turned, f.where(is_first, f.add(dim, gap), f.sub(dim, gap)), dim)
        angle = [f.add(body.look_up(starts, [b]), token), pair]
        partner = f.mul(body.look_up(x, [b, h, token, other]), body.look_up(sin, angle))
        own = f.mul(body.read(x), body.look_up(cos, angle))
        turned = f.where(is_first, f.sub(own, partner), f.add(own, partner))
        return body.node(f.where(is_turned, turned, body.read(x)), x.dtype, x.shape)

    def _visible(self, starts: Node, lengths: Node, shape: list[Size]) -> Node:
        body = Body()
        b, _, query, key = body.positions(4)
        position = f.minimum(f.add(body.look_up(starts, [b]), query), body.look_up(lengths, [b]))
        visible = f.le(key, position)
        if self.window > 0:
            visible = f.both(visible, f.lt(f.sub(position, body.size(self.window)), key))
        return body.node(visible, BOOL, shape)


def _appended(past: Node | None, new: Node, starts: Node, length: Size) -> Node:
    """Each sequence's past, then its new tokens, then zeros."""
    batch, heads, count, dims = new.shape
    zeros, body = shaping.filled(0, new.dtype, [batch, heads, 1, dims]), Body()
    pool = shaping.joined([new, zeros, *([past] if past else [])], 2)
    b, h, token, dim = body.positions(4)
    fresh, most = f.sub(token, body.look_up(starts, [b])), body.size(count)
    older = f.add(token, f.add(most, body.size(1)))
    row = f.where(f.lt(fresh, body.size(0)), older, f.minimum(fresh, most))
    return body.node(body.look_up(pool, [b, h, row, dim]), new.dtype, [batch, heads, length, dims])


def _after(nodes: Nodes) -> Nodes:
    batch, heads, queries, dims = nodes["out"].shape
    by_token = shaping.transpose(nodes["out"], (0, 2, 1, 3))
    output = shaping.reshape(by_token, [batch, queries, shaping.product([heads, dims])])
    return {"output": output, "present_key": nodes["k"], "present_value": nodes["v"]}
