"""The addresses of a tile that a loop loads on each trip, and whose rows lie a stride apart.

Before the loop, each thread works out where its first access would lie if the loop's index were
zero, and whether the tensor is aligned. A trip adds its own start, and then steps from row to row.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from attnc.backends.access import indices_of
from attnc.backends.gpu.lower import tensors
from attnc.backends.gpu.lower.elements import Elements, Place
from attnc.ir import gpu_ops
from attnc.ir.dtypes import INDEX
from attnc.ir.nodes import Axis, Op, Value


def is_strided(load: Op, loop: Op, along: Axis) -> bool:
    """Not pages, rows that count through several dimensions, or pieces of rows."""
    indices, depth = indices_of(load), loop.blocks[0].arguments[0].depth
    kinds = [x.kind for index in indices for x in tensors.terms(index) if x.axes]
    columns = [x for x in tensors.terms(indices[load.attrs["tensor"].unit_dim]) if not x.axes]
    is_steady = all(x.depth < depth for x in (*columns, *along.scalars))
    return is_steady and kinds == ["iota"] * 2 and len(load.results[0].axes) == 2


class Strided:
    def __init__(self, outside: Elements, load: Op, loop: Op, first: Place, lanes: int) -> None:
        self.is_aligned = tensors.is_aligned(outside, load, lanes)
        # Counted from the start of memory, or the tensor's address would be added to each row's.
        self._base = self._origin = gpu_ops.address(outside.tensor(load))
        self._first, self._moving, self._strides = first, [], {}
        for stride, term in tensors.scaled_terms(outside, load):
            if term.axes:
                self._strides[term.axes[0]] = stride
            elif term.depth < loop.blocks[0].arguments[0].depth:
                self._origin += stride * outside.scalar(term)
            else:
                self._moving.append((stride, term))
        for axis, stride in self._strides.items():
            self._origin += stride * first[axis].base.to(INDEX)

    def _start(self, here: Elements) -> Value:
        return sum((stride * here.scalar(term) for stride, term in self._moving), self._origin)

    def address(self, here: Elements, place: Place) -> Value:
        address = self._start(here)
        for axis, stride in self._strides.items():
            steps = place[axis].base - self._first[axis].base + place[axis].offset
            address += stride * steps.to(INDEX)
        return address - self._base

    def addresses(self, here: Elements, places: Iterable[Place]) -> Iterator[Value]:
        """Of places with the bases of the first.

        Each row is found from the one before. Multiples of the stride would each hold registers.
        """
        (along, size_bytes), (across, stride) = sorted(
            self._strides.items(), key=lambda x: x[1].constant is None
        )
        rows = {0: self._start(here)}
        for place in places:
            row, last = place[across].offset, max(rows)
            if row not in rows:
                rows[row] = rows[last] + stride * (row - last)
            yield rows[row] - self._base + size_bytes * place[along].offset
