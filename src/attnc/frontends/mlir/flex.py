"""What `torch.hop_flex_attention` adds to plain attention: its mods, and its further results."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from attnc.calls.mods import functions as f
from attnc.calls.wrapper_graph import Node
from attnc.frontends.mlir import shaping
from attnc.frontends.mlir.bodies import Body
from attnc.frontends.mlir.calling import function_named, reach
from attnc.frontends.mlir.draft import Draft, Nodes
from attnc.frontends.mlir.lexer import first
from attnc.frontends.mlir.structure import Definition, Op
from attnc.frontends.mlir.syntax import attributes
from attnc.frontends.mlir.torch_scalars import setting

ATTRIBUTES = ("score_mod_fn", "mask_mod_fn", "enable_gqa", "kernel_options")


def completed(draft: Draft) -> Draft:
    source, mods = draft.source, {}
    for name in ("score_mod", "mask_mod"):
        if (symbol := attributes(source).get(f"{name}_fn")) is not None:
            if not (function := function_named(source, first(symbol))):
                source.fail(f"The file has no function {first(symbol)[:60]} with a body.", symbol)
            reach(function)
            mods[name] = function
    draft = _with_max(draft) if "max" in draft.results else draft
    in_log2 = [x for x, (place, _) in draft.results.items() if x != "out" and _is_rescaled(place)]
    if not in_log2:
        return replace(draft, mods=mods)

    def after(nodes: Nodes) -> Nodes:
        made = draft.after(nodes) if draft.after else {}
        return made | {name: _times((nodes | made)[name], math.log2(math.e)) for name in in_log2}

    return replace(draft, mods=mods, after=after)


def _is_rescaled(result: Definition) -> bool:
    """torch's op gives the lse and the max over log 2, and its exporter then multiplies them.

    A file that takes them as they are was written for IREE, which means them to be natural.
    """
    source = result.owner
    assert isinstance(source, Op)
    return any(
        isinstance(factor := setting(user, token), float)
        and math.isclose(factor, math.log(2), rel_tol=1e-5)
        for user in source.region.users.get(result, ())
        if user.name.startswith("torch.aten.mul")
        for token in user.operands
    )


def _times(node: Node, factor: float) -> Node:
    body = Body()
    return body.node(f.mul(body.read(node), body.trace.const(factor)), node.dtype, node.shape)


def _with_max(draft: Draft) -> Draft:
    """Only a softmax that is left unfinished shows its max."""
    described = draft.description
    op, dtype = described.op, described.op.sum_type
    running = replace(
        op,
        out=op.out._replace(dtype=dtype),
        lse=False,
        running=op.operands["lse"],
        natural_max=True,
    )
    lowest = float(np.finfo(dtype.numpy).min)

    def before(nodes: Nodes) -> Nodes:
        made = draft.before(nodes) if draft.before else {}
        rows, columns = nodes["q"].shape[:-1], nodes["v"].shape[-1]
        starts = {"out": (0, (*rows, columns)), "max": (lowest, rows), "sum": (0, rows)}
        return made | {f"old_{x}": shaping.filled(a, dtype, b) for x, (a, b) in starts.items()}

    def after(nodes: Nodes) -> Nodes:
        out, rows, body = nodes["out"], nodes["sum"].shape, Body()
        zero = body.trace.const(0.0)
        each = body.read(shaping.spread(nodes["sum"], range(len(rows)), out.shape))
        mean = f.where(f.eq(each, zero), zero, f.divide(body.read(out), each))
        peak, total = body.read(nodes["max"]), body.read(nodes["sum"])
        highest = f.where(f.eq(total, zero), body.trace.const(-math.inf), peak)
        return {
            "out": body.node(mean, dtype, out.shape),
            "lse": body.node(f.add(peak, f.log(total)), dtype, rows),
            "max": body.node(highest, dtype, rows),
        }

    options = described.options._replace(return_lse=False)
    description = replace(described, op=running, options=options)
    return replace(draft, description=description, before=before, after=after)
