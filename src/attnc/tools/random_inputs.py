"""Seeded random arguments for a kernel."""

from __future__ import annotations

import math

import numpy as np

from attnc.calls.description import Description
from attnc.calls.wrapper_graph import Argument, Node, Values, in_order
from attnc.errors import InputError
from attnc.ir.dtypes import BOOL, Array

_RANDOM_AT_ONCE = 1 << 20
_UNRELATED_SIZE = 2  # of an argument's dynamic dimension that is not itself an axis of the op


def random_inputs(described: Description) -> list[Array]:
    sizes: dict[tuple[int, int], int] = {}
    scales: set[int] = set()
    if wiring := described.wiring:
        for name, node in wiring.operands.items():
            lengths = described.shape(name) if name in described.op.operands else ()
            for size, length in zip(node.shape[::-1], lengths[::-1], strict=False):
                if isinstance(size, Node) and size.kind == "size":
                    sizes.setdefault(size.detail, length)
            if name == "scale":
                scales = {x.detail for x in in_order([node]) if x.kind == "argument"}
    generator, inputs = np.random.default_rng(0), []
    for position, argument in enumerate(described.arguments):
        shape = [
            sizes.get((position, dim), _UNRELATED_SIZE) if size is None else size
            for dim, size in enumerate(argument.shape)
        ]
        array = _random(generator, argument, shape)
        if position in scales and not shape and argument.dtype and argument.dtype.is_float:
            array[...] = max(described.op.head_dim, 1) ** -0.5
        inputs.append(array)
    for position, node in wiring.overwritten.items() if wiring else ():
        if (fitting := Values(inputs).shape(node)) != inputs[position].shape:
            inputs[position] = _random(generator, described.arguments[position], list(fitting))
    return inputs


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
