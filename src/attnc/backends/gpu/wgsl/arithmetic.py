"""One elementwise operation on scalars, as a WGSL expression.

Every value is held in a type that WGSL has. A short integer fills a word, extended by its sign or
by zeros. An f16 is its bits in a `u32`. A 64-bit integer is a `pair`, or only its lower word.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from attnc.backends.gpu.wgsl.widths import is_long
from attnc.ir.dtypes import BOOL, F16, F32, DType
from attnc.ir.verify import MalformedProgram

PAIR = "pair"
_OPERATORS = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "quotient": "/"},
    **{"and": "&", "or": "|", "xor": "^", "lt": "<", "le": "<=", "eq": "==", "ne": "!="},
}
_FUNCTIONS = {
    **{name: name for name in ("abs", "sqrt", "floor", "fma", "min", "max")},
    **{"fmin": "min", "fmax": "max", "quick_exp2": "exp2"},
}
_ON_BOOLEANS = {
    **dict.fromkeys(["and", "min", "mul"], "{0} & {1}"),
    **dict.fromkeys(["or", "max"], "{0} | {1}"),
    **dict.fromkeys(["xor", "ne", "add", "sub"], "{0} != {1}"),
    **{"not": "!{0}", "eq": "{0} == {1}", "lt": "!{0} & {1}", "le": "!{0} | {1}"},
}
_ON_PAIRS = {
    **{"add": "add64({0}, {1})", "sub": "sub64({0}, {1})", "mul": "mul64({0}, {1})"},
    **{"neg": "neg64({0})", "abs": "abs64({0})", "quotient": "quotient_{type}({0}, {1})"},
    **{"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "~{0}"},
    **{"shl": "shl64({0}, {1}.x)", "shr": "shr_{type}({0}, {1}.x)"},
    **{"eq": "all({0} == {1})", "ne": "any({0} != {1})"},
    **{"lt": "lt_{type}({0}, {1})", "le": "!lt_{type}({1}, {0})"},
    "min": "select({1}, {0}, lt_{type}({0}, {1}))",
    "max": "select({0}, {1}, lt_{type}({0}, {1}))",
}


class Scalar(NamedTuple):
    text: str  # needs no brackets around it
    type: str  # WGSL's

    def to(self, type: str) -> str:
        """The same integer in another of WGSL's types, or as much of it as that holds."""
        if type == self.type:
            return self.text
        if type == PAIR:
            return f"extend({self.text})" if self.type == "i32" else f"pair({self.to('u32')}, 0u)"
        if self.type == PAIR:
            return Scalar(f"{self.text}.x", "u32").to(type)
        return f"{type}({self.text})"


def held_as(dtype: DType, *, paired: bool = False) -> str:
    if dtype.is_float and dtype not in (F32, F16):
        raise MalformedProgram(f"WGSL has no {dtype}")
    if is_long(dtype):
        return PAIR if paired else "i32"
    return {BOOL: "bool", F32: "f32"}.get(dtype, "i32" if dtype.kind == "int" else "u32")


def literal(number: float, dtype: DType, type: str) -> str:
    if dtype is BOOL:
        return "true" if number else "false"
    if dtype is F16:
        return f"{np.float16(number).view(np.uint16):#x}u"
    if dtype is F32:
        with np.errstate(over="ignore"):
            single = np.float32(number)
        if not math.isfinite(single):
            raise MalformedProgram(f"WGSL has no {single}")
        return f"({single!s}f)" if np.signbit(single) else f"{single!s}f"
    high, low = divmod(int(number) % 2**64, 2**32)
    if type == PAIR:
        return f"pair({low}u, {high}u)"
    if type == "u32":
        return f"{low}u"
    return f"{low}i" if low < 2**31 else f"i32({low - 2**32})"


def wrapped(text: str, dtype: DType) -> str:
    """The lowest bits of a word, as a short integer is held."""
    short = dtype.is_integer and dtype.size_bytes < 4
    return f"extractBits({text}, 0u, {8 * dtype.size_bytes}u)" if short else text


def operation(name: str, dtype: DType, type: str, operands: Sequence[Scalar]) -> str:
    """`name` on operands of `dtype`, computed in `type`."""
    texts = [x.to(type) for x in operands]
    if dtype is BOOL:
        return _ON_BOOLEANS[name].format(*texts)
    if type == PAIR:
        return _ON_PAIRS[name].format(*texts, type=dtype.name)
    if name in ("lt", "le", "eq", "ne"):
        return f" {_OPERATORS[name]} ".join(texts)
    if name in _OPERATORS:
        return wrapped(f" {_OPERATORS[name]} ".join(texts), dtype)
    if name in _FUNCTIONS:
        return wrapped(f"{_FUNCTIONS[name]}({', '.join(texts)})", dtype)
    if name in ("neg", "not"):
        sign = "~" if name == "not" else "0u - " if type == "u32" else "-"
        return wrapped(sign + texts[0], dtype)
    count = operands[1].to("u32")
    if not is_long(dtype):
        return wrapped(f"{texts[0]} {'<<' if name == 'shl' else '>>'} ({count} & 31u)", dtype)
    if name == "shl":  # the count may pass the width of the one word
        return f"select({texts[0]} << ({count} & 31u), 0i, {count} >= 32u)"
    return f"{texts[0]} >> min({count}, 31u)"


def cast(x: Scalar, old: DType, new: DType, type: str) -> str:
    if old is F16:
        return cast(Scalar(f"unpack2x16float({x.text}).x", "f32"), F32, new, type)
    if new is F16:
        return f"f32_to_f16({cast(x, old, F32, 'f32')})"
    if new is BOOL:
        return f"any({x.text} != {x.type}())"
    if new is F32:
        return f"{old}_to_f32({x.text})" if x.type == PAIR else x.to("f32")
    if old is not F32:
        return wrapped(x.to(type), new)
    if new.size_bytes < 4:
        return f"{type}(clamp({x.text}, {new.limits[0]}f, {new.limits[1]}f))"
    return Scalar(f"f32_to_{new}({x.text})", held_as(new, paired=True)).to(type)


def bitcast(x: Scalar, new: DType, type: str) -> str:
    if "f32" in (x.type, type):
        return x.text if x.type == type else f"bitcast<{type}>({x.text})"
    if new is BOOL:
        return f"bool({x.text})"
    return f"{x.to(type)} & 0xffffu" if new is F16 else wrapped(x.to(type), new)
