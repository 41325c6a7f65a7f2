"""Stage an operand that is a load and a decoding, such as a quantised K or V.

Its stored numbers come in wide loads, as a plain operand's do. Anything else that stays the same
along one such vector, as a scale mostly does, is loaded beside it. All are decoded on their way
from the registers into the sheet.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from attnc.backends.access import indices_of, source_load, steadiness, stored_along
from attnc.backends.gpu.lower import numbers, tensors
from attnc.backends.gpu.lower.elements import Elements, Place
from attnc.backends.gpu.lower.staging import Stage
from attnc.ir import gpu_ops, ops
from attnc.ir.dtypes import BOOL
from attnc.ir.nodes import Axis, Op, Value


def decoded_along(tile: Value) -> Axis | None:
    """If `tile` is decoded from a load that is contiguous, the axis along which it is."""
    load = source_load(tile)
    is_decoded = load and len(load.results[0].axes) == 2 and any(_steps(tile))
    return stored_along(load)[0] if load and is_decoded else None


def _steps(tile: Value) -> Iterator[Op]:
    while tile.op and tile.kind != "load":
        if "decodes" in tile.op.attrs:
            yield tile.op
        tile = tile.operands[0]


class DecodingStage(Stage):
    def _axis_in_memory(self) -> Axis | None:
        return decoded_along(self._tile)

    def _widest(self) -> int:
        load = source_load(self._tile)
        assert load is not None
        self._stored, self._sharing = load, stored_along(load)[1]
        whole = self._rooms[self._along] | self._along.size
        # Turning takes a block of vectors at once, which must fit the registers when decoded.
        most = gpu_ops.WIDEST_ACCESS_BYTES // (self._dtype.size_bytes if self._turns else 1)
        lanes = min(most * (1 if self._turns else self._sharing), whole & -whole)
        others = filter(None, (source_load(step.operands[1]) for step in _steps(self._tile)))
        self._beside = [x for x in others if self._is_steady(x, lanes)]
        return lanes if lanes > self._sharing else 1

    @property
    def _element_bytes(self) -> float:
        return 1 / self._sharing

    def _is_steady(self, load: Op, lanes: int) -> bool:
        along = (index for index in indices_of(load) if self._along in index.axes)
        return bool(load.results[0].axes) and all(steadiness(x) % lanes == 0 for x in along)

    def _is_aligned(self, here: Elements) -> Value:
        if not self.is_wide:
            return ops.const(False, BOOL)
        return tensors.is_aligned(here, self._stored, self._lanes)

    def _loads(self) -> Iterator[tuple[Op, int]]:
        """Those for one vector, with their lanes."""
        yield self._stored, self._lanes // self._sharing
        yield from ((load, 1) for load in self._beside)

    def nothing(self) -> list[Value]:
        target = self._grid.target
        zeros = [
            gpu_ops.pack([ops.const(0, numbers.in_memory(load.results[0].dtype, target))] * lanes)
            for load, lanes in self._loads()
        ]
        return zeros * (len(self._shape.rounds) * self._shape.block) if self.is_wide else []

    def begin(self, here: Elements) -> list[Value]:
        def start() -> list[Value]:
            inner, target = here.inner(), self._grid.target
            return [
                tensors.get(inner, x, place, numbers.in_memory(x.results[0].dtype, target), lanes)
                for block in self._blocks()
                for place in block
                for x, lanes in self._loads()
            ]

        return list(ops.branch(self._is_aligned(here), start, self.nothing))

    def _rows(self, here: Elements, vectors: Sequence[Value]) -> Iterator[list[Value]]:
        remaining, inner = iter(vectors), here.inner()
        for first in itertools.chain.from_iterable(self._blocks()):
            stored, *beside = (next(remaining) for _ in self._loads())
            exists, row = inner.exists(self._order, first), []
            for lane in range(self._lanes):
                place: Place = {**first, self._along: first[self._along].moved(lane)}
                known = [gpu_ops.element(stored, lane // self._sharing), *beside]
                for (load, _), x in zip(self._loads(), known, strict=True):
                    inner.assume(load.results[0], place, x)
                x = ops.where(exists, inner.at(self._tile, place), 0)
                row.append(x.bits_as(self._dtype))
            yield row
