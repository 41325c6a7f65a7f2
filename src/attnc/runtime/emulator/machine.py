"""Run the workgroups of a kernel in batches, every thread of a batch at once.

Where workgroups part ways, at a branch or in loops of different lengths, each way is run for just
those that take it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from attnc.backends.targets.gpu import Gpu
from attnc.ir.dtypes import Array
from attnc.ir.gpu_ops import access_bytes
from attnc.ir.nodes import Block, Kernel, Op, Program, Shared, Tensor, Value
from attnc.ir.printer import Printer
from attnc.runtime.arrays.view import view_of
from attnc.runtime.emulator import matrices
from attnc.runtime.emulator.arithmetic import Function, converted, function_of
from attnc.runtime.emulator.banks import Banks
from attnc.runtime.emulator.global_memory import GlobalMemory, Workspace
from attnc.runtime.emulator.lanes import (
    WORDS,
    Access,
    EmulationFault,
    Violation,
    first,
    held_as,
    spread,
)
from attnc.runtime.emulator.shared_memory import SharedMemory

_BATCH_THREADS = 4096  # enough to hide NumPy's cost per call, and few enough to stay in cache


def emulate(
    program: Program,
    target: Gpu,
    tensors: Mapping[str, Any],
    scalars: Mapping[str, float],
    banks: Banks | None = None,
) -> None:
    """Results are written into `tensors`, which are arrays or views; an absent one may be None.

    Conflicts in shared memory are added to `banks`.
    """
    memories = {
        name: GlobalMemory(name, view_of(name, array))
        for name, array in tensors.items()
        if array is not None
    }
    run = _Run(program, target, memories, scalars, banks)
    with np.errstate(all="ignore"):
        sizes = run.start(Kernel("prelude", program.kernels[0].items, program.prelude), range(1))
        workspaces = []
        for tensor in program.workspaces:
            shape = [sizes[size].item() for size in tensor.shape or ()]
            workspaces.append(Workspace(tensor.name, shape, tensor.dtype.numpy))
            memories[tensor.name] = workspaces[-1]
        for kernel in program.kernels:
            run.kernel(kernel, range(sizes[kernel.items].item()))
            for workspace in workspaces:
                workspace.settle()


class _Step(NamedTuple):
    op: Op
    function: Function | None
    dead: list[Value]  # what no later operation uses


_plans: dict[bool, WeakKeyDictionary[Block, list[_Step]]] = {
    is_ieee: WeakKeyDictionary() for is_ieee in (False, True)
}


def _plan(block: Block, is_ieee: bool, *, frees: bool) -> list[_Step]:
    if (steps := _plans[is_ieee].get(block)) is None:
        steps = [_Step(op, function_of(op, is_ieee), []) for op in block.ops]
        unseen = {value for op in block.ops for value in op.results} - set(block.yields)
        for step in reversed(steps if frees else []):
            step.dead.extend(unseen.intersection(step.op.uses()))
            unseen.difference_update(step.dead)
        _plans[is_ieee][block] = steps
    return steps


@dataclass(frozen=True)
class _Run:
    program: Program
    target: Gpu
    memories: Mapping[str, GlobalMemory]
    scalars: Mapping[str, float]
    banks: Banks | None

    def kernel(self, kernel: Kernel, items: range) -> None:
        if kernel.threads % self.target.lanes or kernel.threads > self.target.most_threads:
            raise EmulationFault(
                f"{self.target.name} has no workgroups of {kernel.threads} threads"
            )
        step = _BATCH_THREADS // kernel.threads
        for start in range(0, len(items), step):
            batch = self.start(kernel, items[start : start + step])
            batch.block(kernel.body, [batch.item_of[:, None, None]])

    def start(self, kernel: Kernel, items: range) -> _Frame:
        shared = SharedMemory(kernel, len(items))
        frame = _Frame(self, kernel, shared, np.array(items), np.arange(len(items)))
        frame.block(self.program.prelude, [])
        return frame


class _Frame(dict[Value, Array]):
    """The values of some workgroups of a batch, which are at the same place in the program."""

    def __init__(
        self, run: _Run, kernel: Kernel, shared: SharedMemory, items: Array, groups: Array
    ) -> None:
        self.run, self.kernel, self.shared = run, kernel, shared
        self.item_of, self.groups = items, groups
        self.shape = groups.size, kernel.threads
        self._outer: tuple[_Frame, Array] | None = None
        self._every_group = groups.repeat(kernel.threads)
        self._every_thread = np.tile(np.arange(kernel.threads, dtype=np.int32), groups.size)

    def __missing__(self, value: Value) -> Array:
        if self._outer is None:
            raise Violation("it uses a value that is not in scope")
        frame, chosen = self._outer
        self[value] = array = _rows(frame[value], chosen)
        return array

    def _only(self, chosen: Array) -> _Frame:
        frame = _Frame(self.run, self.kernel, self.shared, self.item_of, self.groups[chosen])
        frame._outer = self, chosen
        return frame

    def block(self, block: Block, arguments: Sequence[Array]) -> list[Array]:
        self.update(zip(block.arguments, arguments, strict=True))
        steps = _plan(block, self.run.target.is_ieee, frees=block is not self.run.program.prelude)
        look_up = self.__getitem__
        try:
            for op, function, dead in steps:
                if function:
                    self[op.results[0]] = function(*map(look_up, op.operands))
                elif op.blocks:
                    control = self._loop if op.name == "for" else self._branch
                    results = control(op, *map(look_up, op.operands))
                    self.update(zip(op.results, results, strict=True))
                elif (result := self._operation(op, *map(look_up, op.operands))) is not None:
                    self[op.results[0]] = result
                for value in dead:
                    del self[value]
        except Violation as violation:
            printer = Printer()
            printer.program(self.run.program)  # so that values have the names of the listing
            raise EmulationFault(
                f"In kernel {self.kernel.name}, at `{printer.header(op):.300}`: {violation}."
            ) from None
        return [self[value] for value in block.yields]

    def _agreed(self, value: Array, among: int) -> Array:
        """`value`, which each run of `among` threads must agree on."""
        if value.shape[1] > 1:
            runs = value.view(f"u{value.itemsize}").reshape(len(value), -1, among)
            if (wrong := runs != runs[..., :1]).any():
                group, run, lane = first(wrong)
                raise Violation(
                    f"it is not uniform: threads {run * among} and {run * among + lane} of item "
                    f"{self.item_of[self.groups[group]]} disagree"
                )
        return value[:, :1] if among == self.kernel.threads else value

    def _merged(self, old: Array, new: Array, chosen: Array) -> Array:
        merged = np.empty((chosen.size, max(old.shape[1], new.shape[1]), old.shape[2]), old.dtype)
        merged[...], merged[chosen] = old, new
        return merged

    def _branch(self, op: Op, condition: Array) -> list[Array]:
        taken = self._agreed(condition, self.kernel.threads).ravel()
        if taken.all() or not taken.any():
            return self.block(op.blocks[0 if taken[0] else 1], [])
        then = self._only(taken).block(op.blocks[0], [])
        otherwise = self._only(~taken).block(op.blocks[1], [])
        return [
            self._merged(self._merged(a[:1], a, taken), b, ~taken)
            for a, b in zip(then, otherwise, strict=True)
        ]

    def _loop(self, op: Op, start: Array, stop: Array, *initial: Array) -> list[Array]:
        start, stop = (self._agreed(bound, self.kernel.threads) for bound in (start, stop))
        step, carried, done = op.attrs["step"], list(initial), 0
        trips = -((start - stop) // step).ravel()
        for limit in sorted(set(trips[trips > 0].tolist())):
            chosen = trips >= limit
            frame = self if chosen.all() else self._only(chosen)
            origin, *inner = (x if frame is self else _rows(x, chosen) for x in (start, *carried))
            for trip in range(done, limit):
                inner = frame.block(op.blocks[0], [origin + trip * step, *inner])
            if frame is not self:
                inner = [self._merged(*pair, chosen) for pair in zip(carried, inner, strict=True)]
            carried, done = inner, limit
        return carried

    def _operation(self, op: Op, *operands: Array) -> Array | None:
        attrs, target = op.attrs, self.run.target
        match op.name:
            case "get":
                words = self._get(attrs["memory"], access_bytes(op), *operands)
                return words.view(held_as(op.results[0].dtype)).reshape(*self.shape, -1)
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
            case "wait":
                self.shared.wait(self.groups)
            case "barrier":
                self.shared.barrier(self.groups)
            case "uniform":
                return self._agreed(operands[0], target.lanes)
            case "thread":
                return self._every_thread[None, : self.kernel.threads, None]
            case "param" | "present" | "stride" | "address":
                return converted(np.full((1, 1, 1), self._parameter(op)), op.results[0].dtype)
            case _:
                raise Violation(f"{target.name} has no such operation")
        return None

    def _parameter(self, op: Op) -> float:
        if op.name == "param":
            return self.run.scalars[op.attrs["name"]]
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

    def _get_matrices(self, op: Op, offset: Array) -> Array:
        count, memory = op.results[0].lanes // 2, op.attrs["memory"]
        chosen = None if count == 4 else (self._every_thread % 32 < 8 * count).nonzero()[0]
        access = self._access(memory, "read", access_bytes(op), offset, chosen)
        rows = self.shared.read(memory, access, together=True).view(np.uint16)
        lanes = matrices.distribute(rows.reshape(-1, count, 8, 8), op.attrs["turned"])
        return lanes.reshape(*self.shape, -1).view(held_as(op.results[0].dtype))


def _rows(value: Array, chosen: Array) -> Array:
    return value if len(value) == 1 else value[chosen]
