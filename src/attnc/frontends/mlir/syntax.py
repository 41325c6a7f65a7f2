"""The pieces that ops share: types, operand lists, attributes and affine maps."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from typing import NamedTuple

from attnc.calls.type_names import (
    ELEMENT_TYPES,
    MOST_DIMENSIONS,
    MOST_ELEMENTS,
    spelled,
    split_shape,
)
from attnc.frontends.mlir.lexer import Token, Tokens, after, first, inside, quoted, split
from attnc.frontends.mlir.structure import Op
from attnc.ir.dtypes import BOOL, F64, I64, DType

_SCALARS = {**ELEMENT_TYPES, "!torch.float": F64, "!torch.int": I64, "!torch.bool": BOOL}
MUTABLE = ("!torch.tensor", "memref")
_MEANINGFUL = re.compile(
    "causal|mask|scale|window|cap\\b|dropout|bias|alibi|sink|transpose|head|gqa|group|rotary|rope"
    "|softmax|exp2|offset|_mod|_fn|seq|quant|layout|logit|temperature",
    re.IGNORECASE,
)
_MOST_NAMED = 12
_INTEGER = re.compile(r"-?[0-9]{1,18}")


class Type(NamedTuple):
    dtype: DType
    shape: tuple[int | None, ...] = ()

    def __str__(self) -> str:
        return spelled(self.shape, self.dtype)


class Use(NamedTuple):
    """An operand, and the tokens of its type."""

    value: Token
    type: Tokens


def parse_type(op: Op, tokens: Tokens) -> Type:
    name, words = first(tokens), split(inside(tokens[1:2], "<"))
    if name in _SCALARS:
        return Type(_SCALARS[name])
    if name in ("tensor", "memref") and words:
        spelling = "".join(token.text for token in words[0])
    elif name in ("!torch.vtensor", "!torch.tensor") and len(words) == 2 and first(words[0]) == "[":
        sizes = split(words[0][0].inside)
        spelling = "x".join(map(first, [*sizes, words[1]]))
    else:
        op.fail(f"Expected a tensor or a scalar type, but found {described(tokens)}.", tokens)
    if not (parts := split_shape(spelling)):
        op.fail(f"{spelling[:80]!r} is not a shape of up to {MOST_DIMENSIONS} sizes.", tokens)
    shape, element = parts
    if element not in ELEMENT_TYPES:
        op.refuse(f"attnc has no element type {element[:40]}.")
    if math.prod(filter(None, shape)) >= MOST_ELEMENTS:
        op.fail(f"{spelling} has more elements than any memory holds.", tokens)
    return Type(ELEMENT_TYPES[element], shape)


def described(tokens: Tokens) -> str:
    is_alias = first(tokens)[:1] in ("#", "!") and "." not in first(tokens)
    return quoted(tokens) + ", which is not defined" * is_alias


def _type_list(tokens: Tokens) -> list[Tokens]:
    return split(tokens[0].inside if first(tokens) == "(" else tokens)


def result_types(op: Op) -> list[Tokens]:
    """They come last, after an arrow, `to`, `into` or a colon. An import's follows any `as`."""
    words = ("->", "to", "into", ":", *["as"] * (op.name == "hal.tensor.import"))
    marks = [n for n, token in enumerate(op.tokens) if token.text in words]
    return _type_list(op.tokens[marks[-1] + 1 :]) if marks else []


def result_type(op: Op, position: int = -1) -> Type:
    types = result_types(op)
    return parse_type(op, types[position] if max(position, 0) < len(types) else ())


def uses(op: Op, values: Tokens) -> list[Use]:
    """`values` with the types that follow the op's colon."""
    before_arrow = next(iter(split(after(op.tokens, ":"), "->")), ())
    return _paired(op, values, _type_list(before_arrow))


def ins_and_outs(op: Op, outs: int) -> tuple[list[Use], list[Use]]:
    """`outs` is how many there are in the generic form, which does not mark them."""
    if op.is_generic:
        both = uses(op, op.operands)
        return both[: max(0, len(both) - outs)], both[-outs:]

    def clause(word: str) -> list[Use]:
        tokens = inside(after(op.tokens, word)[:1], "(")
        values = [token for token in tokens if token.text[0] == "%"]
        return _paired(op, values, split(after(tokens, ":")))

    return clause("ins"), clause("outs")


def _paired(op: Op, values: Tokens, types: list[Tokens]) -> list[Use]:
    if len(values) != len(types):
        op.fail(f"{op.name} lists {len(values)} operands, but {len(types)} types.", values)
    return [Use(*pair) for pair in zip(values, types, strict=True)]


def attributes(op: Op) -> dict[str, Tokens]:
    """Whether in `{...}`, `<...>` or `<{...}>`."""
    found: dict[str, Tokens] = {}
    for before, token in zip([None, *op.tokens], op.tokens, strict=False):
        is_of_a_type = before and (before.text in ("tensor", "memref") or before.text[0] in "!#")
        if token.text == "{" or (token.text == "<" and not is_of_a_type):
            found |= entries(token.inside)
    return found


def ignored(op: Op, known: Collection[str]) -> list[str]:
    """A note on its other attributes. MLIR lets tools attach any, and they change no result.

    But an op may have gained an attribute of its own, so one that looks like that is refused.
    """
    own = entries(op.tokens[0].inside) if first(op.tokens) == "<" else {}
    if op.is_generic and first(op.tokens[1:]) == "<":
        own = entries(op.tokens[1].inside)
    others = [name for name in attributes(op) if name not in known and "." not in name]
    for name in others:
        if name in own or _MEANINGFUL.search(name):
            op.refuse(f"attnc does not know what the attribute {name[:60]!r} means.")
    listed = ", ".join(repr(name[:60]) for name in others[:_MOST_NAMED])
    return [f"These attributes were taken to have no effect on the result: {listed}."] * bool(
        others
    )


def entries(tokens: Tokens) -> dict[str, Tokens]:
    """`key = value, ...`, in braces or not. A key alone has no value."""
    tokens = tokens[0].inside if first(tokens) == "{" else tokens
    return {part[0].text.strip('"'): part[2:] for part in split(tokens) if part}


def find(tokens: Tokens, key: str) -> Tokens:
    """The value of the first `key = value` at any depth; nothing if there is none."""
    for position, token in enumerate(tokens):
        if token.text == key and first(tokens[position + 1 : position + 2]) == "=":
            return next(iter(split(tokens[position + 2 :])), ())
        if token.inside and (found := find(token.inside, key)):
            return found
    return ()


def integer(op: Op, tokens: Tokens) -> int:
    if not _INTEGER.fullmatch(first(tokens)):
        op.fail(f"Expected an integer, but found {described(tokens)}.", tokens)
    return int(first(tokens))


def items(op: Op, tokens: Tokens) -> list[Tokens]:
    """Of `[a, b]` or `array<i64: a, b>`."""
    if first(tokens) == "array":
        return split(after(inside(tokens, "<"), ":"))
    if first(tokens) != "[":
        op.fail(f"Expected a list in brackets, but found {described(tokens)}.", tokens)
    return split(tokens[0].inside)


def integers(op: Op, tokens: Tokens) -> list[int]:
    return [integer(op, item) for item in items(op, tokens)]


class Map(NamedTuple):
    rank: int
    results: tuple[int | None, ...]  # a dimension, or None for the constant 0
    tokens: Tokens


def parse_maps(op: Op, tokens: Tokens) -> list[Map]:
    maps = [_parse_map(op, item) for item in items(op, tokens)]
    for other in maps[1:]:
        if other.rank != maps[0].rank:
            cause = f"This map has {other.rank} dimensions, but the first has {maps[0].rank}."
            op.fail(cause, other.tokens)
    return maps


def _parse_map(op: Op, tokens: Tokens) -> Map:
    parts = inside(tokens[1:2], "<")
    if first(tokens) != "affine_map" or [part.text for part in parts] != ["(", "->", "("]:
        op.fail(f"Expected an affine_map with no symbols, but found {described(tokens)}.", tokens)
    names = [first(name) for name in split(parts[0].inside)]
    if len(set(names)) != len(names) or len(names) > MOST_DIMENSIONS:
        op.fail(f"A map must name up to {MOST_DIMENSIONS} dimensions, each once.", tokens)
    results: list[int | None] = []
    for result in split(parts[2].inside):
        if len(result) != 1 or first(result) not in (*names, "0"):
            spelling = " ".join(token.text for token in result)[:60]
            op.fail(f"A map's results must be its own bare dimensions, not {spelling!r}.", result)
        results.append(names.index(first(result)) if first(result) in names else None)
    if any(dim is not None and results.count(dim) > 1 for dim in results):
        op.fail("A map uses one dimension twice.", tokens)
    return Map(len(names), tuple(results), tokens)
