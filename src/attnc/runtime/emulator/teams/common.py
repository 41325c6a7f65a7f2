"""What the squads of one workgroup have in common."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from attnc.ir.nodes import Kernel, Op
from attnc.ir.team_ops import SIGNAL_BYTES, SQUAD_THREADS
from attnc.runtime.emulator.teams.clocks import LANES, Clocks
from attnc.runtime.emulator.teams.memory import TeamMemory
from attnc.runtime.emulator.teams.signals import Signal


class Wait(NamedTuple):
    op: Op
    cause: Signal | str
    is_over: Callable[[], bool]


_Result = TypeVar("_Result")
Running: TypeAlias = Generator[Wait, None, _Result]


class Common:
    def __init__(self, kernel: Kernel) -> None:
        buffers = {op.attrs["signals"] for op in kernel.body.walk() if op.name == "open_signal"}
        most_signals = sum(buffer.size_bytes for buffer in buffers) // SIGNAL_BYTES
        self.clocks = Clocks(kernel.threads // LANES, most_signals)
        self.memory = TeamMemory(kernel, self.clocks)
        self.signals: dict[int, Signal] = {}  # by address


class Party:
    """Squads that meet at barriers, and take the same way: a team, or the whole workgroup."""

    def __init__(self, name: str, threads: range, clocks: Clocks) -> None:
        self.name, self.threads, self._clocks = name, threads, clocks
        self._present = self._meetings = 0
        self.ways: list[object] = []  # how the foremost squad went at each `for` and `if`

    def meet(self, op: Op) -> Running[None]:
        self._present, meeting = self._present + SQUAD_THREADS, self._meetings
        if self._present == len(self.threads):
            self._clocks.meet(np.array(self.threads[::LANES]) // LANES)
            self._present, self._meetings = 0, meeting + 1
        else:
            yield Wait(op, f"the rest of {self.name}", lambda: self._meetings > meeting)
