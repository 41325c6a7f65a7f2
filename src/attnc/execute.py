"""Run a checked call on compiled code, and make its results."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from attnc.compiled import Compiled
from attnc.op.arrays import View, allocator, dense_strides, is_torch
from attnc.op.call import Call
from attnc.runtime.launch import Launch


def scalars_of(call: Call) -> dict[str, float]:
    return call.scalars | {f"size_{axis}": size for axis, size in call.sizes.items()}


def _nanoseconds(call: Call) -> float:
    """On one thread, to within a small factor: arithmetic or reading, whichever is slower."""
    op = call.op
    entries, rows, keys = map(call.count, (op.roles.batch, op.roles.query, op.roles.key))
    elements = entries * (keys + 8) * (op.head_dim + op.value_dim + 16)
    return elements * max(rows / 40, op.k.dtype.size_bytes / 20)


class Ready:
    """A call that can be made again on other arrays of the same shapes, strides and types."""

    def __init__(self, call: Call, parts: Iterable[tuple[Call, Compiled]]) -> None:
        """The `parts` between them write all of the call's results."""
        torch, operands = is_torch(call.tensors["q"].owner), call.op.operands
        # Lengths, starts and the like are checked copies, which nobody else keeps alive.
        self._copies = [view for name, view in call.tensors.items() if name not in operands]
        self._makers, unplaced = [], {}
        for name in call.op.results:
            if name not in call.tensors:
                shape, dtype = call.shape(name), operands[name].dtype
                self._makers.append((name, allocator(shape, dtype, torch=torch)))
                unplaced[name] = View(0, shape, dense_strides(shape, dtype), dtype, None)
        self._launches = [
            Launch(code.executable, part.tensors | unplaced, scalars_of(part), _nanoseconds(part))
            for part, code in parts
        ]

    def run(self, addresses: list[tuple[str, int]], keep_alive: object, out: Any = None) -> Any:
        results = [] if out is None else [out]
        for name, make in self._makers:
            array, address = make()
            results.append(array)
            addresses.append((name, address))
        for launch in self._launches:
            launch.run(addresses, (keep_alive, results, self))
        return tuple(results) if len(results) > 1 else results[0]

    def run_once(self, tensors: Mapping[str, View]) -> Any:
        """On the very arrays that it was made from."""
        out = tensors["out"].owner if "out" in tensors else None
        if is_torch(out):  # so that autograd notices, as for any operation in place
            sys.modules["torch"].autograd.graph.increment_version(out)
        return self.run([], tensors, out)
