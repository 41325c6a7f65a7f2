"""An interpreter for the PTX that attnc ships, written from NVIDIA's description of the ISA.

It shares nothing with the compiler or the emulator. It runs all threads of a warpgroup at once,
on this process's memory, and refuses any instruction that it does not know. Asynchronous work
finishes as late as it may, so a kernel that lacks a wait or a fence faults, or reads rubbish.

It does not model clusters, TMA stores, local memory, the error of `.approx` instructions, or the
rounding inside a matrix product. A race between ordinary loads and stores shows only if it is
between warpgroups, and one of the two orders in which they can be run gives a wrong result.
"""

import numpy as np

from support.ptx.faults import Fault
from support.ptx.machine import Workgroup
from support.ptx.memory import Memory, Parameters
from support.ptx.text import entries

__all__ = ["Fault", "Module"]


class Module:
    def __init__(self, text, producers_first=True):
        """Warpgroups that issue no wgmma run as far ahead as they can, or as far behind."""
        self.entries = entries(text.decode() if isinstance(text, bytes) else text)
        self.producers_first = producers_first
        self.shared_end = 0  # one past the highest byte of shared memory that any launch touched

    @np.errstate(all="ignore")
    def launch(self, symbol, parameters, workgroups, shared_bytes, regions):
        """`parameters` are packed bytes. Only `regions`, as (address, size), may be touched."""
        entry = self.entries[symbol]
        spaces = {"global": Memory.of_process(regions), "param": Parameters(entry, parameters)}
        for number in range(workgroups):
            workgroup = Workgroup(entry, spaces, shared_bytes, number, workgroups)
            workgroup.run(self.producers_first)
            self.shared_end = max(self.shared_end, workgroup.shared.end)
