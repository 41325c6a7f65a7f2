"""Constant attributes. A model's weights are decoded only if an attention op needs them."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

import numpy as np

from attnc.calls.type_names import number, numbers
from attnc.calls.wrapper_graph import Node
from attnc.frontends.mlir import shaping
from attnc.frontends.mlir.lexer import Token, Tokens, after, first, inside, quoted
from attnc.frontends.mlir.structure import Op
from attnc.frontends.mlir.syntax import Type, attributes, parse_type
from attnc.ir.dtypes import BOOL, F64, I64, Array

CONSTANTS = (
    *("arith.constant", "index.constant", "util.unfoldable_constant", "flow.tensor.constant"),
    "flow.tensor.dynamic_constant",
    *("torch.constant.float", "torch.constant.int", "torch.constant.bool", "torch.vtensor.literal"),
)
_IMPLIED = {"torch.constant.float": F64, "torch.constant.int": I64, "index.constant": I64}
_ALIGNMENT_BYTES = 4  # a resource begins with its alignment
_LONGEST_SPLAT = 80


@dataclass(frozen=True)
class _Dense:
    op: Op
    data: Token
    type: Type

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        shape = tuple(size or 0 for size in self.type.shape)
        try:
            values = self._flat(math.prod(shape))
        except ValueError as error:
            self.op.fail(f"This {self.type} constant is malformed: {error!s:.100}.", [self.data])
        return np.broadcast_to(values[0], shape) if values.size == 1 else values.reshape(shape)

    def _flat(self, count: int) -> Array:
        dtype, is_resource = self.type.dtype, self.data.text[0] == '"'
        text = self.data.text if is_resource else self.data.text.partition("<")[2][:-1]
        text = re.sub("//.*", "", text).strip()
        if not text.startswith('"0x'):
            values = numbers(text, dtype)
        else:
            raw = np.frombuffer(bytes.fromhex(text[3:-1]), np.uint8)
            raw = raw[_ALIGNMENT_BYTES * is_resource :]
            if dtype is BOOL and raw.size == -(-count // 8) != count:
                raw = np.unpackbits(raw, count=count, bitorder="little")
            values = raw != 0 if dtype is BOOL else raw.view(dtype.numpy)
        if values.size not in (1, count):
            raise ValueError(f"it has {values.size:,} elements, not {count:,}")
        return values


def constant_of(op: Op) -> Node:
    """The value of one of `CONSTANTS`."""
    if op.is_generic:
        return parse_constant(op, attributes(op).get("value", ()))
    tokens = inside(op.tokens, "(") if op.name == "torch.vtensor.literal" else op.tokens
    return parse_constant(op, tokens[1:] if first(tokens) == "{" else tokens)


def parse_constant(op: Op, tokens: Tokens) -> Node:
    """`value : type`."""
    word = first(tokens)
    if word in ("true", "false"):
        return shaping.scalar(word == "true", BOOL)
    if word == "sparse" or (word[:1] == "#" and "." in word):  # such as a parameter, kept elsewhere
        op.refuse(f"attnc cannot read a constant that is given as {word[:60]}.")
    implied = _IMPLIED.get(op.name, F64 if len(tokens) == 1 and "." in word else None)
    type = Type(implied) if implied else parse_type(op, after(tokens, ":"))
    if not word.startswith("dense"):
        if first(tokens[1:]) not in ("", ":", "{"):
            op.fail(f"Expected a colon after {quoted(tokens)}, not {quoted(tokens[1:])}.", tokens)
        try:
            if not type.shape:
                return shaping.scalar(number(word, type.dtype), type.dtype)
        except ValueError:
            pass
        op.fail(f"{quoted(tokens)} is not a constant of type {type}.", tokens)
    data = tokens[0]
    if word == "dense_resource":
        name = first(inside(tokens, "<"))
        if not (blob := op.region.module.resource(name)):
            op.refuse(f"The file does not hold the data of {name}.")
        data = blob
    if None in type.shape:
        op.fail(f"A constant cannot have the dynamic type {type}.", tokens)
    shape = tuple(size or 0 for size in type.shape)
    if len(data.text) < _LONGEST_SPLAT and not {*'["'} & {*data.text} and 0 not in shape:
        value = np.asarray(_Dense(op, data, Type(type.dtype)))
        return shaping.spread(Node("constant", type.dtype, detail=value), (), shape)
    return Node("constant", type.dtype, shape, detail=_Dense(op, data, type))
