"""The values of threads that are at one place in a kernel, and the operations that they run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from attnc.backends.targets.gpu import Gpu
from attnc.ir.dtypes import Array
from attnc.ir.gpu_ops import access_bytes
from attnc.ir.nodes import Block, Box, Kernel, Op, Program, Shared, Tensor, Value
from attnc.ir.printer import Printer
from attnc.runtime.boxes import map_shape
from attnc.runtime.emulator import matrices
from attnc.runtime.emulator.arena import Arena
from attnc.runtime.emulator.arithmetic import Function, converted, function_of
from attnc.runtime.emulator.banks import Banks
from attnc.runtime.emulator.global_memory import GlobalMemory
from attnc.runtime.emulator.lanes import (
    WORDS,
    Access,
    EmulationFault,
    Violation,
    first,
    held_as,
    spread,
)


class Step(NamedTuple):
    op: Op
    function: Function | None
    dead: list[Value]  # what no later operation uses


_plans: dict[bool, WeakKeyDictionary[Block, list[Step]]] = {
    is_ieee: WeakKeyDictionary() for is_ieee in (False, True)
}


def _plan(block: Block, is_ieee: bool, *, frees: bool) -> list[Step]:
    if (steps := _plans[is_ieee].get(block)) is None:
        steps = [Step(op, function_of(op, is_ieee), []) for op in block.ops]
        unseen = {value for op in block.ops for value in op.results} - set(block.yields)
        for step in reversed(steps if frees else []):
            step.dead.extend(unseen.intersection(step.op.uses()))
            unseen.difference_update(step.dead)
        _plans[is_ieee][block] = steps
    return steps


@dataclass(frozen=True)
class Run:
    """One kernel's launch."""

    program: Program
    kernel: Kernel
    workgroups: int
    target: Gpu
    memories: Mapping[str, GlobalMemory]
    scalars: Mapping[str, float]
    banks: Banks | None

    def steps(self, block: Block) -> list[Step]:
        return _plan(block, self.target.is_ieee, frees=block is not self.program.prelude)

    def box_rows(self, box: Box) -> int:
        if (memory := self.memories.get(box.tensor)) is None:
            return 0
        view = memory.view
        shape = map_shape(box, view.address, view.shape, view.strides_bytes)
        return shape.rows if shape else 0

    def quoted(self, op: Op) -> str:
        printer = Printer()
        printer.program(self.program)  # so that values have the names of the listing
        return f"`{printer.header(op):.300}`"

    def fault(self, violation: Violation, op: Op | None = None) -> EmulationFault:
        place = f", at {self.quoted(op)}" if op else ""
        return EmulationFault(f"In kernel {self.kernel.name}{place}: {violation}.")


class Frame(dict[Value, Array]):
    """The same `threads` of some workgroups. `groups` are their places among `items`."""

    def __init__(
        self, run: Run, shared: Arena, items: Array, groups: Array, threads: range
    ) -> None:
        self.run, self.shared = run, shared
        self.item_of, self.groups, self.threads = items, groups, threads
        self.shape = groups.size, len(threads)
        self._every_group = groups.repeat(len(threads))
        self._every_thread = np.tile(np.array(threads, np.int32), groups.size)

    def __missing__(self, value: Value) -> Array:
        raise Violation("it uses a value that is not in scope")

    def _agreed(self, value: Array, among: int) -> Array:
        """`value`, which each run of `among` threads must agree on."""
        if value.shape[1] > 1:
            runs = value.view(f"u{value.itemsize}").reshape(len(value), -1, among)
            if (wrong := runs != runs[..., :1]).any():
                group, run, lane = first(wrong)
                leader = self.threads[run * among]
                raise Violation(
                    f"it is not uniform: threads {leader} and {leader + lane} of item "
                    f"{self.item_of[self.groups[group]]} disagree"
                )
        return value[:, :1] if among == len(self.threads) else value

    def _operation(self, op: Op, *operands: Array) -> Array | None:
        attrs, target = op.attrs, self.run.target
        match op.name:
            case "get":
                words = self._get(attrs["memory"], access_bytes(op), *operands)
                return words.view(held_as(op.results[0].dtype)).reshape(*self.shape, -1)
            case "put" if "adds" in attrs:
                self._add(attrs["memory"], *operands)
            case "put":
                value, offset, where = operands
                self._put(attrs["memory"], spread(value, *self.shape), offset, where)
            case "mma" if op.attrs["matrix"] in (x.name for x in target.matrices):
                full = (spread(x, *self.shape) for x in operands)
                return matrices.mma(op.attrs["matrix"], target.name, op.operands[0].dtype, *full)
            case "get_matrices" if target.gets_matrices:
                return self._get_matrices(op, operands[0])
            case "exchange" if attrs["mask"] < target.lanes:
                (x,) = operands
                return x.take(np.arange(x.shape[1]) ^ attrs["mask"], 1) if x.shape[1] > 1 else x
            case "copy" if target.copies_async:
                offset, start, where = operands
                words = self._get(attrs["source"], attrs["size_bytes"], start, where)
                access = self._access(attrs["memory"], "write", attrs["size_bytes"], offset)
                self.shared.write(attrs["memory"], access, words, later=True)
            case "uniform":
                return self._agreed(operands[0], target.lanes)
            case "thread":
                return self._every_thread[None, : len(self.threads), None]
            case "param" | "present" | "stride" | "address" | "workgroups" | "box_rows":
                return converted(np.full((1, 1, 1), self._parameter(op)), op.results[0].dtype)
            case _:
                raise Violation(f"{target.name} has no such operation")
        return None

    def _parameter(self, op: Op) -> float:
        if op.name == "param":
            return self.run.scalars[op.attrs["name"]]
        if op.name == "workgroups":
            return self.run.workgroups
        if op.name == "box_rows":
            return self.run.box_rows(op.attrs["box"])
        memory = self.run.memories.get(op.attrs["tensor"].name)
        if memory is None or op.name == "present":
            return memory is not None
        view = memory.view
        return view.address if op.name == "address" else int(view.strides_bytes[op.attrs["dim"]])

    def _access(
        self, memory: Tensor | Shared, verb: str, size: int, offset: Array, chosen: Any = None
    ) -> Access:
        if size not in WORDS:
            raise Violation(f"no access has a width of {size} bytes")
        fields = [self._every_group, self._every_thread, spread(offset, *self.shape).ravel()]
        groups, threads, offsets = fields if chosen is None else (x.take(chosen) for x in fields)
        access = Access(groups, threads, offsets, size, self.item_of)
        if isinstance(memory, Shared):
            if self.run.banks:
                self.run.banks.count(self.run.target, memory, verb, access)
        elif memory.name not in self.run.memories:
            raise access.violation(0, f"reaches for {memory}, which was not passed")
        return access

    def _chosen(self, where: Array) -> Array | None:
        """The threads that take part, or None for all."""
        return None if where.all() else spread(where, *self.shape).ravel().nonzero()[0]

    def _get(self, memory: Tensor | Shared, size: int, offset: Array, where: Array) -> Array:
        chosen = self._chosen(where)
        if chosen is not None and not chosen.size:
            return np.zeros(self._every_thread.size, WORDS[size])
        access = self._access(memory, "read", size, offset, chosen)
        if isinstance(memory, Shared):
            found = self.shared.read(memory, access)
        else:
            found = self.run.memories[memory.name].read(access)
        if chosen is None:
            return found
        words = np.zeros(self._every_thread.size, found.dtype)
        words[chosen] = found
        return words

    def _put(self, memory: Tensor | Shared, value: Array, offset: Array, where: Array) -> None:
        chosen, size = self._chosen(where), value.shape[2] * value.itemsize
        if chosen is not None and not chosen.size:
            return
        access = self._access(memory, "write", size, offset, chosen)
        words = value.ravel().view(WORDS[size])
        words = words if chosen is None else words.take(chosen)
        if isinstance(memory, Shared):
            self.shared.write(memory, access, words)
        else:
            self.run.memories[memory.name].write(access, words)

    def _add(self, memory: Tensor, value: Array, offset: Array, where: Array) -> None:
        chosen = self._chosen(where)
        if memory.shape is None or value.dtype != np.float32:
            raise Violation("only an f32 can be added, and only to a workspace")
        if chosen is None or chosen.size:
            access = self._access(memory, "write", value.itemsize, offset, chosen)
            terms = spread(value, *self.shape).ravel()
            self.run.memories[memory.name].add(
                access, terms if chosen is None else terms.take(chosen)
            )

    def _get_matrices(self, op: Op, offset: Array) -> Array:
        count, memory = op.results[0].lanes // 2, op.attrs["memory"]
        chosen = None if count == 4 else (self._every_thread % 32 < 8 * count).nonzero()[0]
        access = self._access(memory, "read", access_bytes(op), offset, chosen)
        rows = self.shared.read(memory, access, together=True).view(np.uint16)
        lanes = matrices.distribute(rows.reshape(-1, count, 8, 8), op.attrs["turned"])
        return lanes.reshape(*self.shape, -1).view(held_as(op.results[0].dtype))
