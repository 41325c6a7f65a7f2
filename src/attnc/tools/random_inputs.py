"""Seeded random arguments for a kernel."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from attnc.calls.description import Description
from attnc.calls.quantized import Quantized, shapes_of
from attnc.calls.wrapper_graph import Argument, Node, Values, in_order
from attnc.errors import InputError
from attnc.ir.dtypes import BOOL, U4X2, Array
from attnc.op.attention_op import AttentionOp
from attnc.tools.argument_shapes import argument_shapes

_RANDOM_AT_ONCE = 1 << 20


def random_inputs(described: Description) -> list[Any]:
    wiring, scales = described.wiring, set[int]()
    if wiring and "scale" in wiring.operands:
        scales = _read_by([wiring.operands["scale"]])
    generator, inputs = np.random.default_rng(0), list[Any]()
    for position, shape in enumerate(argument_shapes(described)):
        argument = described.arguments[position]
        if not wiring and described.op.is_quantised(argument.name):
            inputs.append(_quantised(generator, described.op, argument, tuple(shape)))
            continue
        array = _random(generator, argument, shape)
        if position in scales and not shape and argument.dtype and argument.dtype.is_float:
            array[...] = max(described.op.head_dim, 1) ** -0.5
        inputs.append(array)
    for position, node in wiring.overwritten.items() if wiring else ():
        if (fitting := Values(inputs).shape(node)) != inputs[position].shape:
            inputs[position] = _random(generator, described.arguments[position], list(fitting))
    return inputs


def on_integers(described: Description) -> str:
    """A note, if lengths or indices steer the op. Random ones may leave it next to no work."""
    if not (wiring := described.wiring):
        return ""
    steering = [described.arguments[n] for n in sorted(_read_by(wiring.operands.values()))]
    names = [x.name for x in steering if x.dtype and x.dtype.is_integer and x.dtype.size_bytes > 1]
    return (
        f"Random integers are 0 or 1. If {', '.join(names)} holds lengths or indices, the op may "
        "see far fewer keys than in use."
    ) * bool(names)


def _read_by(nodes: Iterable[Node]) -> set[int]:
    return {x.detail for x in in_order(nodes) if x.kind == "argument"}


def _quantised(
    generator: np.random.Generator, op: AttentionOp, argument: Argument, shape: tuple[int, ...]
) -> Quantized:
    """Values of any bits but those of a NaN, which stand for numbers near 1."""
    name, parts = argument.name, dict[str, Array]()
    for part, sizes in shapes_of(op, name, shape).items():
        dtype, _, unit_dim = op.operands[name]
        if scaling := op.scaling(part):
            dtype, unit_dim = scaling.dtype, scaling.unit_dim
        order = sorted(range(len(sizes)), key=lambda dim: dim == unit_dim)
        laid = [sizes[dim] for dim in order]
        if scaling:
            array = np.full(laid, 1 / 64 if part.endswith("scales") else 8, dtype.numpy)
        else:
            array = generator.integers(0, 0x48 if dtype.is_float else 256, laid, np.uint8)
        parts[part] = array.view(dtype.numpy).transpose(np.argsort(order))
    bits = 4 if argument.dtype is U4X2 else 8
    return Quantized(parts[name], parts[f"{name}_scales"], parts.get(f"{name}_zeros"), bits)


def _random(generator: np.random.Generator, argument: Argument, shape: list[int]) -> Array:
    dtype = argument.dtype or BOOL
    if math.prod(filter(None, shape)) >= 2**56:
        raise InputError(f"{argument.name} would have shape {shape}; use smaller sizes.")
    flat = np.empty(math.prod(shape), dtype.numpy)
    for start in range(0, flat.size, _RANDOM_AT_ONCE):
        piece = flat[start : start + _RANDOM_AT_ONCE]
        normal = generator.standard_normal(piece.size, np.float32)
        piece[...] = normal if dtype.is_float else normal > -1  # a mask keeps most keys
    return flat.reshape(shape)
