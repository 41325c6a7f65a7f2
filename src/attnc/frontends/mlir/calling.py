"""Look through calls.

Each call gets its own copy of its function's body. A value that crosses a call, in or out, is
then simply the value on the other side, and the rest of the reader need not know of calls.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NoReturn

from attnc.errors import UnsupportedError
from attnc.frontends.mlir.lexer import Token, first, inside
from attnc.frontends.mlir.structure import RETURNS, BadName, Definition, Op, Region
from attnc.frontends.mlir.syntax import attributes

CALLS = ("call", "func.call", "util.call")
DEEPEST_CALL = 32
MOST_CALLED_OPS = 100_000
_RUN_ONCE = {"flow.dispatch.region": "flow.return", "scf.execute_region": "scf.yield"}
_ACROSS_MOST = 10_000  # steps of one value, in and out of calls


def function_named(user: Op, name: str) -> Op | None:
    """The nearest of that name. None unless the file holds its body."""
    module, name = user.region.module, name.removeprefix("@").strip('"')
    found = (module.functions.get((op.region, name)) for op in user.ancestors)
    function = next(filter(None, found), module.shared.functions.get(name))
    return function if function and function.regions else None


def callee(op: Op) -> Op | None:
    if op.name not in CALLS:
        return None
    return function_named(
        op, first(attributes(op).get("callee", ())) if op.is_generic else op.symbol
    )


def arguments_of(call: Op) -> list[Token]:
    return [token for token in inside(call.header, "(") if token.text[0] == "%"]


def is_straight(function: Op) -> bool:
    """Whether its body is one block, which ends by returning."""
    body = function.regions[-1]
    return body.labels <= function.is_generic and bool(body.ops) and body.ops[-1].name in RETURNS


def reach(function: Op, chain: tuple[Op, ...] = ()) -> tuple[int, int]:
    """How deep the calls within it nest, and how many ops they run. `chain` called it."""
    known = function.region.module.reaches
    if function not in known:
        depth = count = 0
        for op in function.regions[-1].walk():
            if not (inner := callee(op)):
                continue
            if inner in (*chain, function):
                _stop(op, f"@{inner.symbol} calls itself, and attnc cannot follow recursion.")
            deeper, more = (
                (0, 0) if len(chain) >= DEEPEST_CALL else reach(inner, (*chain, function))
            )
            depth, count = max(depth, deeper + 1), count + more + len(inner.regions[-1].ops)
            if len(chain) + depth > DEEPEST_CALL:
                _stop(op, f"Calls nest more than {DEEPEST_CALL} deep, which is the limit.")
            if count > MOST_CALLED_OPS:
                _stop(
                    op, f"The calls here run more than {MOST_CALLED_OPS:,} ops, which is the limit."
                )
        known[function] = depth, count
    return known[function]


class _PastLimit(BadName, UnsupportedError):
    """It is always reported."""


def _stop(op: Op, cause: str) -> NoReturn:
    raise _PastLimit(f"{op.region.module.text.place(op.at)}: {cause}")


def body_for(op: Op) -> Region | None:
    """What a call runs, or an op that runs its region once. None if that cannot be followed."""
    if op.name in _RUN_ONCE and op.regions:
        body = op.regions[0]
        ends = bool(body.ops) and body.ops[-1].name == _RUN_ONCE[op.name]
        return body if ends and not body.labels else None
    if op.called is None and (function := callee(op)):
        if op.function and op.function.regions:
            reach(op.function)
        if not is_straight(function):
            return None
        body = copy_of(function)
        if len(body.arguments) != len(arguments_of(op)):
            op.fail(
                f"@{function.symbol} takes {len(body.arguments)} arguments, but is given "
                f"{len(arguments_of(op))}."
            )
        op.called, body.caller = body, op
    return op.called


def copy_of(function: Op) -> Region:
    body = Region(function.region.module, function, function.regions[-1].tokens)
    if not function.is_generic:
        body.declare(inside(function.header, "("))
    return body


def _across(definition: Definition, enters: bool) -> tuple[Op, Token] | None:
    owner, position = definition
    if isinstance(owner, Region):
        return (owner.caller, arguments_of(owner.caller)[position]) if owner.caller else None
    if not (enters and (body := body_for(owner))):
        return None
    last = body.ops[-1]
    if len(last.operands) != owner.result_count:
        owner.fail(f"This has {owner.result_count} results, but {last} gives {len(last.operands)}.")
    return last, last.operands[position]


def origin(op: Op, name: Token, *, enters: bool = True) -> Definition | None:
    """Where a value is really made. Unless it `enters`, a call counts as making its results."""
    definition = op.definition_of(name)
    for _ in range(_ACROSS_MOST):
        if not (definition and (step := _across(definition, enters))):
            return definition
        if not (definition := step[0].definition_of(step[1])):
            raise BadName(
                f"{op.region.module.text.place(step[1].at)}: {step[1].text} is not defined."
            )
    _stop(op, f"{name.text} passes through more than {_ACROSS_MOST:,} calls, which is the limit.")


def maker(op: Op, name: Token) -> Op | None:
    definition = origin(op, name)
    return definition.owner if definition and isinstance(definition.owner, Op) else None


def in_turn(region: Region) -> Iterator[Op]:
    """The ops as they run, with those of each call in its place. Other regions stay closed."""
    pending = region.ops[::-1]
    while pending:
        if body := body_for(op := pending.pop()):
            pending += body.ops[-2::-1]
        else:
            yield op
