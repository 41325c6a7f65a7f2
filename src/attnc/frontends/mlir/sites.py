"""Read one attention op, with as much of the function around it as can be run."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from attnc.calls.description import Description
from attnc.errors import UnsupportedError
from attnc.frontends.mlir.assemble import as_function, on_its_own
from attnc.frontends.mlir.calling import in_turn, is_straight
from attnc.frontends.mlir.draft import Draft
from attnc.frontends.mlir.effects import Effects
from attnc.frontends.mlir.iree_ops import IREE_OPS, read_iree_op
from attnc.frontends.mlir.lexer import everything
from attnc.frontends.mlir.normalise import normalised
from attnc.frontends.mlir.onnx_ops import GROUP_QUERY, read_onnx_op
from attnc.frontends.mlir.structure import Op
from attnc.frontends.mlir.torch_ops import TORCH_OPS, read_torch_op

_READERS = {
    **dict.fromkeys(IREE_OPS, lambda op: normalised(read_iree_op(op))),
    **dict.fromkeys(TORCH_OPS, read_torch_op),
    GROUP_QUERY: read_onnx_op,
}


class Site(NamedTuple):
    """An attention op that has been found, but not yet read."""

    op: Op
    function: str
    name: str
    is_alone: bool  # in its function
    callers: tuple[Op, ...] = ()  # the functions that run it once, through calls, and no other
    entry: Op | None = None  # the one of them that is to be run
    notes: tuple[str, ...] = ()

    def by_default(self) -> Site:
        """A private function is run through its one public caller."""
        public = [function for function in self.callers if not _is_private(function)]
        is_hidden = bool(self.op.function and _is_private(self.op.function))
        return self.through(public[0].symbol) if is_hidden and len(public) == 1 else self

    def through(self, name: str) -> Site:
        for function in filter(None, (self.op.function, *self.callers)):
            if function.symbol == name and self.is_alone:
                entry = None if function is self.op.function else function
                return self._replace(function=name, name=name, entry=entry)
        return self

    def describe(self) -> Description:
        described = self._described()
        return replace(described, notes=(*described.notes, *self.notes))

    def _described(self) -> Description:
        function = self.entry or self.op.function
        if not function or not self.is_alone:
            cause = f"{self.function} holds several attention ops" if function else ""
            return _said_alone(self._named(on_its_own(_draft(self.op))), cause)
        body = function.regions[-1]
        copies = (
            [op for op in in_turn(body) if op.at == self.op.at] if is_straight(function) else []
        )
        inner, is_function = self._inner(copies)
        if not copies:
            whole: Description | str = "the op lies within a branch, a loop or a dispatch"
        else:
            effects = Effects(body, copies[0])
            if is_function and not (self.entry or effects.held or effects.obstacle):
                return replace(inner, notes=(*inner.notes, *self._on_callers()))
            whole = as_function(_draft(copies[0]), body, effects)
        if isinstance(whole, Description):
            notes = (*whole.notes, *self._on_callers(), *_on_overwriting(whole))
            return replace(whole, name=self.name, notes=notes, inner=inner)
        cause = f"{function.symbol} cannot be run as it is written: {whole}"
        if not is_function:
            return _said_alone(inner, cause if body.arguments else "")
        note = f"{cause}. The op runs alone, and gives only what {inner.name} returns."
        return replace(inner, notes=(*inner.notes, f"{note} {_inputs(inner, 'arguments')}"))

    def _inner(self, copies: list[Op]) -> tuple[Description, bool]:
        """By the short list of ops: its own function if that will do, or else the op alone."""
        try:
            draft, holder = _draft(self.op), self.op.function
        except UnsupportedError:
            if not (self.entry and copies):
                raise
            return self._named(on_its_own(_draft(copies[0]))), False  # its caller has its settings
        is_direct = holder and self.op.region.parent is holder and is_straight(holder)
        found = as_function(draft, self.op.region, None) if is_direct else ""
        is_function = isinstance(found, Description)
        return self._named(on_its_own(draft) if isinstance(found, str) else found), is_function

    def _named(self, inner: Description) -> Description:
        return replace(inner, name=self._holder if self.entry else self.name)

    @property
    def _holder(self) -> str:
        return self.op.function.symbol if self.op.function else ""

    def _on_callers(self) -> list[str]:
        holder = self._holder
        if self.entry:
            return [
                f"This is {self.name}, which calls {holder}; --function {holder} runs only that."
            ]
        others = [x.symbol for x in self.callers if f"{x.symbol}$async" != holder]
        return [f"This is {holder}; --function {x} runs a caller of it." for x in others[:1]]


def _draft(op: Op) -> Draft:
    if (name := op.name) not in _READERS:
        op.refuse(
            f"attnc cannot compile {name}; docs/mlir.md lists the attention ops that it reads."
        )
    return _READERS[name](op)


def _is_private(function: Op) -> bool:
    words = everything(function.header) if function.is_generic else function.header[:1]
    return any(word.text.strip('"') in ("private", "nested") for word in words)


def _inputs(described: Description, what: str) -> str:
    listed = ", ".join(f"{x.name}: {x}" for x in described.arguments)
    return (
        f"The inputs are its {what}, in this order: {listed}." if listed else "It takes no inputs."
    )


def _said_alone(alone: Description, cause: str) -> Description:
    note = f"{cause}. " * bool(cause) + f"The op runs alone. {_inputs(alone, 'operands')}"
    return replace(alone, notes=(*alone.notes, note))


def _on_overwriting(described: Description) -> list[str]:
    assert described.wiring
    names = ", ".join(described.arguments[place].name for place in described.wiring.overwritten)
    return [f"The function overwrites {names}."] * bool(names)
