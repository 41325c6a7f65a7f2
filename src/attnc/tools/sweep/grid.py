"""What a study covers: problems, and the variants of a kernel that meet on each."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

from attnc.ir.dtypes import F16, DType
from attnc.op.schedule import Schedule
from attnc.tools import work
from attnc.tools.sweep.subject import Problem as Problem
from attnc.tools.sweep.subject import Subject


class Variant(NamedTuple):
    tile: int | None  # of queries; None leaves it to the compiler
    fused: bool
    static: bool


@dataclass(frozen=True)
class Study:
    queries: tuple[int | None, ...] = (16, 32, 64, 128, None)  # None: as many as there are keys
    keys: tuple[int, ...] = (*range(1024, 8193, 1024), 16384)
    head_dims: tuple[int, ...] = (64, 128)
    tiles: tuple[int | None, ...] = (16, 32, 64, 128, None)
    heads: int = 4
    dtype: DType = F16
    causal: bool = False
    target: str = "host"
    schedule: Schedule = field(default_factory=Schedule)  # what every variant has in common
    memory_limit: int | None = None
    subject: Subject | None = None  # in place of plain attention; it has the heads, type and causal

    @property
    def problems(self) -> list[Problem]:
        """The quickest first, so that a study cut short has covered the most."""
        cells = itertools.product(self.head_dims, self.queries, self.keys)
        found = dict.fromkeys(Problem(dim, queries or keys, keys) for dim, queries, keys in cells)
        return sorted(found, key=self.operations)

    @property
    def variants(self) -> list[Variant]:
        fused = (True, False) if self.schedule.fused is None else (self.schedule.fused,)
        cells = itertools.product(dict.fromkeys(self.tiles), fused, (False, True))
        return list(itertools.starmap(Variant, cells))

    def operations(self, problem: Problem) -> float:
        """Two products, of a multiplication and an addition, for each visible score."""
        if self.subject:
            return work.operations(self.subject.at(problem).example())
        head_dim, queries, keys = problem
        rows = min(queries, keys)
        scores = rows * keys - rows * (rows - 1) // 2 if self.causal else queries * keys
        return 4 * self.heads * scores * head_dim
