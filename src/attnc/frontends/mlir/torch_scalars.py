"""torch's elementwise ops. They mean what the same functions do in a Python mod."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from attnc.calls.mods import tracing  # noqa: F401 (it gives stand-ins their functions)
from attnc.calls.mods.elementwise import converted
from attnc.calls.mods.promotion import GRID, NUMBER, SCALAR, Type
from attnc.calls.mods.stand_ins import Operand, StandIn
from attnc.calls.mods.tables import operand
from attnc.calls.mods.traced import Trace, Traced, Untraceable, kind_of
from attnc.errors import Error
from attnc.frontends.mlir import shaping, syntax
from attnc.frontends.mlir.calling import maker
from attnc.frontends.mlir.constants import constant_of
from attnc.frontends.mlir.lexer import Token, first
from attnc.frontends.mlir.structure import Op
from attnc.frontends.mlir.syntax import Use, parse_type, result_type

SETTINGS = (
    *("torch.constant.none", "torch.constant.str", "torch.constant.device"),
    "torch.prim.ListConstruct",
)
_NUMBERS = ("torch.constant.int", "torch.constant.float", "torch.constant.bool")
_FUNCTIONS = {
    *("add", "sub", "rsub", "mul", "div", "floor_divide", "remainder", "fmod", "pow", "square"),
    *("neg", "abs", "sign", "sgn", "copysign", "minimum", "maximum", "fmin", "fmax", "lerp"),
    *("clamp", "clamp_min", "clamp_max", "floor", "ceil", "trunc", "round", "frac", "nan_to_num"),
    *("lt", "le", "gt", "ge", "eq", "ne", "isnan", "isinf", "isfinite", "where", "masked_fill"),
    *(f"{kind}_{x}" for kind in ("bitwise", "logical") for x in ("and", "or", "xor", "not")),
    *("bitwise_left_shift", "bitwise_right_shift", "__and__", "__or__", "__xor__"),
    *("__lshift__", "__rshift__", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("sqrt", "rsqrt", "reciprocal", "sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc", "logaddexp", "logit"),
    *("relu", "relu6", "leaky_relu", "gelu", "silu", "mish", "sigmoid", "log_sigmoid", "softplus"),
    *("hardtanh", "hardsigmoid", "hardswish", "dropout"),
}
_RENAMED = {"floordiv": "floor_divide", "__not__": "logical_not"}
_LAST_BY_NAME = {"rsub": "alpha", "div": "rounding_mode"}
_CONVERSIONS = {
    *("to", "_to_copy", "convert_element_type", "type_as", "clone", "contiguous", "alias"),
    *("detach", "lift_fresh_copy", "item", "_local_scalar_dense", "Int", "Float", "Bool"),
    *("NumToTensor", "scalar_tensor", "tensor", "IntImplicit", "FloatImplicit", "ScalarImplicit"),
}
_FILLS: dict[str, tuple[str, int]] = {  # a number, or the position of the operand that holds it
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "empty", "empty_like"), ("number", 0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), ("number", 1)),
    **dict.fromkeys(("full", "full_like", "fill"), ("operand", 1)),
    "new_full": ("operand", 2),
}


def short_name(op: Op) -> str:
    parts = op.name.split(".")
    return parts[2] if len(parts) > 2 and parts[0] == "torch" else ""


def is_elementwise(op: Op) -> bool:
    name = _RENAMED.get(short_name(op), short_name(op))
    return op.result_count == 1 and (name in _FUNCTIONS or name in _CONVERSIONS or name in _FILLS)


def is_fill(op: Op) -> bool:
    return short_name(op) in _FILLS


def setting(op: Op, token: Token) -> Any:
    """The Python value of a constant that is no tensor. For anything else, the token."""
    made = maker(op, token)
    if made and made.name in _NUMBERS:
        return shaping.uniform_value(constant_of(made))
    if made and made.name == "torch.constant.str":
        words = syntax.attributes(made).get("value", ()) if made.is_generic else made.tokens
        return first(words).strip('"')
    return None if made and made.name in SETTINGS[:3] else token


def apply(op: Op, trace: Trace, value: Callable[[Op, Token], Traced]) -> Traced:
    name, uses = _RENAMED.get(short_name(op), short_name(op)), syntax.uses(op, op.operands)

    def given(use: Use) -> Any:
        if not isinstance(known := setting(op, use.value), Token):
            return known
        type, term = parse_type(op, use.type), value(op, use.value)
        if term.kind != kind_of(type.dtype):
            op.fail(f"{use.value.text} is used as {type}, but it is not one.", [use.value])
        standing = NUMBER if "tensor" not in first(use.type) else GRID if type.shape else SCALAR
        return StandIn(trace, term, Type(type.dtype, standing))

    try:
        if name in _FILLS:
            kind, number = _FILLS[name]
            result = number if kind == "number" else given(uses[number])
        elif name in _CONVERSIONS:
            result = given(uses[0])
        else:
            head, *rest = map(given, uses)
            named = {_LAST_BY_NAME[name]: rest.pop()} if name in _LAST_BY_NAME and rest[1:] else {}
            if name in ("add", "sub") and len(rest) == 2 and type(rest[1]) is int and rest[1] == 1:
                rest.pop()
            result = Operand.functions[name](operand(trace, head), *rest, **named)
        term: Traced = converted(
            operand(trace, result), result_type(op).dtype, stated=name in _CONVERSIONS
        ).terms
    except Untraceable as error:
        op.refuse(f"attnc cannot compile {op.name}: {error}.")
    except (TypeError, ValueError, IndexError, KeyError) as error:
        if isinstance(error, Error):
            raise
        op.fail(f"{op.name} does not take these operands.")
    return term
