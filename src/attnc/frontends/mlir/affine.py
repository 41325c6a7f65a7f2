"""`affine.apply`, `affine.min` and `affine.max`, with which IREE works out sizes and positions."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from itertools import pairwise

from attnc.calls.mods import functions as f
from attnc.calls.mods.traced import Trace, Traced
from attnc.frontends.mlir.lexer import Token, Tokens, after, everything, first, inside, split
from attnc.frontends.mlir.structure import Op

AFFINE = {"affine.apply": f.add, "affine.min": f.minimum, "affine.max": f.maximum}
_SUMS: dict[str, f.Function] = {"+": f.add, "-": f.sub}
_PRODUCTS: dict[str, f.Function] = {
    **{"*": f.mul, "floordiv": f.floordiv, "mod": f.mod},
    "ceildiv": lambda a, b: f.neg(f.floordiv(f.neg(a), b)),
}
_MOST_TOKENS = 200


def apply(op: Op, trace: Trace, value: Callable[[Op, Token], Traced]) -> Traced:
    parts = next(
        (b.inside for a, b in pairwise(everything(op.tokens)) if a.text == "affine_map"), ()
    )
    results = split(inside(after(parts, "->"), "("))
    names = [
        x.text for part in next(iter(split(parts, "->")), ()) for x in part.inside if x.text != ","
    ]
    values = [value(op, x) for x in everything(op.header) if x.text[0] == "%"]
    is_sound = len(names) == len(values) and all(x.kind == "int" for x in values)
    if not is_sound or not results or (len(results) > 1 and op.name == "affine.apply"):
        op.fail(f"{op.name} needs an affine_map, and an index for each of its names.")
    if sum(1 for _ in everything(parts)) > _MOST_TOKENS:
        op.refuse(f"The map is longer than the limit of {_MOST_TOKENS} tokens.")
    known = dict(zip(names, values, strict=True))
    return functools.reduce(AFFINE[op.name], (_sum(op, trace, known, x) for x in results))


def _sum(op: Op, trace: Trace, known: Mapping[str, Traced], tokens: Tokens) -> Traced:
    pending: list[Token] = []
    for token in tokens:  # the lexer leaves a minus on the word that follows it
        is_signed = token.text[0] == "-" and len(token.text) > 1
        pending += [Token("-", token.at), Token(token.text[1:], token.at)] if is_signed else [token]

    def factor() -> Traced:
        if not pending:
            op.fail("An affine expression ends too early.", tokens)
        token = pending.pop(0)
        if token.text == "-":
            return f.neg(factor())
        if token.text == "(":
            return _sum(op, trace, known, token.inside)
        if re.fullmatch("[0-9]{1,18}", token.text):
            return trace.const(int(token.text))
        return known.get(token.text) or op.fail(f"The map has no {token.text[:40]!r}.", [token])

    def chain(operators: Mapping[str, f.Function], operand: Callable[[], Traced]) -> Traced:
        result = operand()
        while first(pending) in operators:
            result = operators[pending.pop(0).text](result, operand())
        return result

    result = chain(_SUMS, lambda: chain(_PRODUCTS, factor))
    if pending:
        op.fail(f"{first(pending)[:40]!r} has no place in an affine expression.", pending)
    return result
