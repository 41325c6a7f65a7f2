"""The user's own op as the subject of a study, at its own sizes or at others."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from attnc.calls.description import Description
from attnc.errors import InputError
from attnc.lazy import lazy_property
from attnc.op.attention_op import GROUP


class Problem(NamedTuple):
    head_dim: int
    queries: int
    keys: int


@dataclass(frozen=True)
class Subject:
    source: str  # the name of the file, or the shape
    description: Description

    @lazy_property
    def _open(self) -> tuple[str, ...]:
        """A shape is only an example, so it leaves open all that a study varies."""
        described = self.description
        if described.wiring:
            return described.dynamic
        return tuple(x for role in described.op.roles[1:] for x in role if x != GROUP)

    @lazy_property
    def _axes(self) -> list[tuple[str, ...]]:
        """For each size of a `Problem`, the one axis that sets it, or else all that make it up."""
        op, found = self.description.op, list[tuple[str, ...]]()
        roles = (op.roles.head_dim, op.roles.query, op.roles.key)
        for axes, position in zip(roles, (None, op.names.query, op.names.key), strict=True):
            free = tuple(x for x in axes if x in self._open)
            free = (position,) if position and position in free else free
            found.append(free if len(free) == 1 else tuple(x for x in axes if x != GROUP))
        return found

    @lazy_property
    def own(self) -> Problem:
        return Problem(*map(self._count, self._axes))

    @property
    def heads(self) -> int:
        """How many times the op holds a problem's queries."""
        roles = self.description.op.roles
        return self._count(tuple(x for x in roles.batch + roles.query if x not in self._axes[1]))

    @property
    def digest(self) -> str:
        """Of the op, its scale and its sizes, other than those that a study varies."""
        pairs = zip(self._axes, self.own, strict=True)
        call = self.at(Problem(*(1 if self._can_vary(x) else n for x, n in pairs))).example()
        facts = call.op, sorted(call.sizes.items()), sorted(call.scalars.items())
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]

    def at(self, problem: Problem) -> Description:
        """No axis is left open, so that its lengths can be compiled in."""
        described, sizes = self.description, {}
        for name, axes, size, own in zip(
            Problem._fields, self._axes, problem, self.own, strict=True
        ):
            if self._can_vary(axes):
                sizes[axes[0]] = size
            elif size != own and (several := [x for x in axes if x in self._open]):
                raise InputError(
                    f"{described.name} has several dynamic axes of {name}, so a sweep cannot vary "
                    f"it; set {', '.join(several)} with --dims."
                )
            elif size != own:
                raise InputError(
                    f"{described.name} fixes {name} at {own:,}, so it cannot be {size:,}; sweep a "
                    "file in which that size is dynamic, or the op's shape."
                )
        columns = described.op.roles.value_dim
        if self._can_vary(columns) and self._count(columns) == self.own.head_dim:
            sizes |= {columns[0]: problem.head_dim} if self._can_vary(self._axes[0]) else {}
        return replace(replace(described, dynamic=self._open).with_sizes(sizes), dynamic=())

    def _can_vary(self, axes: tuple[str, ...]) -> bool:
        return len(axes) == 1 and axes[0] in self._open

    def _count(self, axes: tuple[str, ...]) -> int:
        return math.prod(self.description.sizes[x] for x in axes)
