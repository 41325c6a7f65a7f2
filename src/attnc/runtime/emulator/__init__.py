"""Run a GPU's lane IR on the CPU, and fail on whatever a GPU would leave undefined."""

from attnc.runtime.emulator.banks import Banks
from attnc.runtime.emulator.lanes import EmulationFault
from attnc.runtime.emulator.machine import emulate

__all__ = ["Banks", "EmulationFault", "emulate"]
