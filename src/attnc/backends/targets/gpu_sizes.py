"""How much of a card there is to fill. Cards of one chip differ, so each entry names its model."""

from __future__ import annotations

from typing import NamedTuple

_MIB = 2**20


class CardSize(NamedTuple):
    units: int  # SMs or CUs; on RDNA the pairs of CUs, which share their memory
    unit_memory_bytes: int  # shared, for all the workgroups on one unit
    unit_threads: int
    cache_bytes: int  # of the second level, as one unit sees it
    reserved_bytes: int = 0  # of shared memory, which the driver adds to each workgroup's
    unit_workgroups: int = 32


MI210 = CardSize(104, 65_536, 2048, 8 * _MIB)
MI300X = CardSize(304, 65_536, 2048, 4 * _MIB)
MI355X = CardSize(256, 163_840, 2048, 4 * _MIB)
RX_7900_XTX = CardSize(48, 131_072, 2048, 6 * _MIB)
RX_7800_XT = CardSize(30, 131_072, 2048, 4 * _MIB)
RX_7600 = CardSize(16, 131_072, 2048, 2 * _MIB)
RADEON_780M = CardSize(6, 131_072, 2048, 2 * _MIB)
RADEON_890M = CardSize(8, 131_072, 2048, 2 * _MIB)
RADEON_8060S = CardSize(20, 131_072, 2048, 2 * _MIB)
RX_9060_XT = CardSize(16, 131_072, 2048, 4 * _MIB)
RX_9070_XT = CardSize(32, 131_072, 2048, 8 * _MIB)
T4 = CardSize(40, 65_536, 1024, 4 * _MIB, 0, 16)
A100 = CardSize(108, 167_936, 2048, 40 * _MIB, 1024)
RTX_3090 = CardSize(82, 102_400, 1536, 6 * _MIB, 1024, 16)
RTX_4090 = CardSize(128, 102_400, 1536, 72 * _MIB, 1024, 24)
H100 = CardSize(132, 233_472, 2048, 50 * _MIB, 1024)
