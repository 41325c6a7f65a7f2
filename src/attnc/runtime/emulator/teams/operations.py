"""The operations that only a squad of a team has, save those in which it waits for others."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from attnc.ir.dtypes import Array
from attnc.ir.nodes import Op, Shared
from attnc.ir.team_ops import PANEL_COLUMNS, SIGNAL_BYTES, SQUAD_ROWS, SQUAD_THREADS, STEP_DEPTH
from attnc.runtime.emulator.arithmetic import widened
from attnc.runtime.emulator.frame import Frame, Run
from attnc.runtime.emulator.lanes import WORDS, Access, Violation, spread
from attnc.runtime.emulator.teams import panels
from attnc.runtime.emulator.teams.clocks import COPIES, LANES, PRODUCTS
from attnc.runtime.emulator.teams.common import Common
from attnc.runtime.emulator.teams.signals import Signal


class Unfinished(NamedTuple):
    """What `start_product` gives in place of an array."""

    sums: Array
    number: int  # among the products of its squad, from 1


class SquadFrame(Frame):
    def __init__(self, run: Run, common: Common, item: int, first_thread: int) -> None:
        threads = range(first_thread, first_thread + SQUAD_THREADS)
        super().__init__(run, common.memory, np.array([item]), np.arange(1), threads)
        self._memory, self._clocks, self._signals = common.memory, common.clocks, common.signals
        self._subgroups = np.array(threads[::LANES]) // LANES
        self._products = 0

    def _operation(self, op: Op, *operands: Any) -> Any:
        match op.name:
            case "wait":
                self._clocks.finish(COPIES, self._subgroups)
            case "publish":
                self._clocks.publish(self._subgroups)
            case "open_signal":
                self._open_signal(op, *operands)
            case "signal":
                offset, where = operands
                for subgroup, signal, _ in self._uses(op, where, offset):
                    signal.arrive(subgroup, op.attrs["expected_bytes"])
            case "signal_copies":
                for subgroup, signal, _ in self._uses(op, np.ones((1, 1, 1), bool), *operands):
                    signal.hold_for_copies(subgroup)
            case "copy_box":
                self._copy_box(op, *operands)
            case "start_product":
                return self._start_product(op, *operands)
            case "finish_products":
                return self._finish_products(op.attrs["leaving"], *operands)
            case _:
                return super()._operation(op, *operands)
        return None

    def _scalar(self, value: Array) -> int:
        return int(self._agreed(value, SQUAD_THREADS).item())

    def _by_subgroup(self, value: Array) -> list[int]:
        leaders: list[int] = self._agreed(value, LANES)[0, ::LANES, 0].tolist()
        return leaders * (SQUAD_THREADS // LANES // len(leaders))

    def _lone_access(self, thread: int, offsets: Array, size_bytes: int) -> Access:
        groups, threads = np.zeros(offsets.size, np.intp), np.full(offsets.size, thread)
        return Access(groups, threads, offsets, size_bytes, self.item_of)

    def _address(self, buffer: Shared, thread: int, offset: int) -> int:
        access = self._lone_access(thread, np.array([offset]), SIGNAL_BYTES)
        return self._memory.address_of_signal(buffer, access)

    def _open_signal(self, op: Op, offsets: Array, where: Array) -> None:
        buffer, offsets = op.attrs["signals"], spread(offsets, *self.shape).ravel()
        for place in np.flatnonzero(spread(where, *self.shape)).tolist():
            thread, name = self.threads[place], f"the signal at byte {offsets[place]} of {buffer}"
            if (address := self._address(buffer, thread, offsets[place])) in self._signals:
                raise Violation(f"thread {thread} opens {name}, which is open")
            agent, arrivals = self._clocks.signal(len(self._signals)), op.attrs["arrivals"]
            self._signals[address] = Signal(name, self._clocks, agent, arrivals, thread // LANES)
            self._memory.reserve(address, SIGNAL_BYTES)

    def _uses(
        self, op: Op, where: Array, offset: Array, *others: Array
    ) -> Iterator[tuple[int, Signal, list[int]]]:
        """Each subgroup that takes part, with its signal and its other operands."""
        buffer, columns = op.attrs["signals"], map(self._by_subgroup, (where, offset, *others))
        for subgroup, takes_part, at, *rest in zip(self._subgroups.tolist(), *columns, strict=True):
            if takes_part:
                signal = self._signals.get(self._address(buffer, subgroup * LANES, at))
                if signal is None:
                    raise Violation(f"no signal has been opened at byte {at} of {buffer}")
                signal.check_open(subgroup)
                yield subgroup, signal, rest

    def _copy_box(self, op: Op, at: Array, to: Array, where: Array, *corner: Array) -> None:
        box, buffer = op.attrs["box"], op.attrs["memory"]
        for subgroup, signal, (start, *indices) in self._uses(op, where, at, to, *corner):
            if not self.run.box_rows(box):
                raise Violation(f"@{box.tensor} lies so that boxes cannot be copied from it")
            self._memory.check_panels(buffer, start)
            strip = panels.cut_box(self.run.memories[box.tensor].view, box, indices)
            offsets = start + panels.pieces(box.rows, PANEL_COLUMNS, box.rows)
            access = self._lone_access(subgroup * LANES, offsets, panels.PIECE_BYTES)
            data = strip.ravel().view(WORDS[panels.PIECE_BYTES])
            self._memory.write_box(buffer, access, data, signal.bring(subgroup, strip.nbytes))

    def _matrix(
        self, buffer: Shared, offset: Array, strip_rows: int, shape: tuple[int, int], parts: int
    ) -> Array:
        """Its rows are dealt out in `parts`, each to some of the subgroups."""
        if shape[0] > strip_rows or strip_rows % 8:
            raise Violation(f"it takes {shape[0]} rows from strips of {strip_rows} in {buffer}")
        self._memory.check_panels(buffer, start := self._scalar(offset))
        offsets, found = (start + panels.pieces(*shape, strip_rows)).reshape(parts, -1), []
        for part, readers in zip(offsets, self._subgroups.reshape(parts, -1), strict=True):
            access = self._lone_access(readers[0] * LANES, part, panels.PIECE_BYTES)
            found.append(self._memory.read_panels(buffer, access, readers))
        return widened(np.concatenate(found).view(np.uint16), buffer.dtype).reshape(shape)

    def _start_product(
        self, op: Op, left: Array, right: Array, where: Array, *given: Array
    ) -> Unfinished:
        attrs, depth, lanes = op.attrs, op.attrs["depth"], op.results[0].lanes
        dtype = attrs.get("left", op.operands[0]).dtype
        if depth % STEP_DEPTH or lanes % 4 or dtype is not attrs["memory"].dtype:
            raise Violation(f"no product takes {dtype} to a depth of {depth} and {lanes} sums")
        self._products += 1
        self._clocks.begin(PRODUCTS, self._subgroups)
        self._clocks.gather_lanes(self._subgroups)
        sums = given[0] if given else np.zeros((1, 1, lanes), np.float32)
        if not self._scalar(where):
            return Unfinished(sums, self._products)
        if "left" in attrs:
            shape = SQUAD_ROWS, depth
            a = self._matrix(attrs["left"], left, attrs["left_rows"], shape, self._subgroups.size)
        elif left.shape[2] == depth // 2:
            a = panels.as_matrix(widened(spread(left, *self.shape), dtype))
        else:
            raise Violation(f"it takes {depth // 2} elements from each lane, not {left.shape[2]}")
        shape = (depth, 2 * lanes) if attrs["turned"] else (2 * lanes, depth)
        b = self._matrix(attrs["memory"], right, attrs["rows"], shape, 1)
        product = panels.as_registers(a @ (b if attrs["turned"] else b.T))
        return Unfinished(sums + product[None], self._products)

    def _finish_products(self, leaving: int, started: Unfinished | Array) -> Array:
        self._clocks.finish(PRODUCTS, self._subgroups, leaving)
        self._clocks.gather_lanes(self._subgroups)
        if not isinstance(started, Unfinished):
            return started
        subgroup = self._subgroups[0]
        if started.number > self._clocks.own[subgroup, self._clocks.agent(PRODUCTS, subgroup)]:
            raise Violation(f"its sums are of one of the {leaving} products that it leaves")
        return started.sums
