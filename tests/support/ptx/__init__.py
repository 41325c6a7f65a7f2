"""An interpreter for the PTX that attnc ships, written from NVIDIA's description of the ISA.

It shares nothing with the compiler or the emulator. It runs all threads of a workgroup at once,
on this process's memory, and refuses any instruction that it does not know.
"""

import struct

import numpy as np

from support.ptx.machine import Fault, Memory, Workgroup
from support.ptx.text import entries

__all__ = ["Fault", "Module"]


class Module:
    def __init__(self, text):
        self.entries = entries(text.decode() if isinstance(text, bytes) else text)
        self.shared_end = 0  # one past the highest byte of shared memory that any launch touched

    @np.errstate(all="ignore")
    def launch(self, symbol, parameters, workgroups, shared_bytes, regions):
        """`parameters` are packed bytes. Only `regions`, as (address, size), may be touched."""
        entry, memory = self.entries[symbol], Memory(regions)
        words = struct.unpack(f"={len(entry.parameters)}Q", parameters)
        arguments = dict(zip(entry.parameters, words, strict=True))
        for number in range(workgroups):
            workgroup = Workgroup(entry, arguments, number, memory, shared_bytes)
            workgroup.run()
            self.shared_end = max(self.shared_end, workgroup.shared.end)
