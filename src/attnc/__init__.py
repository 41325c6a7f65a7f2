"""attnc: a compiler for attention kernels.

The names in `__all__` are public. Every submodule is private, and may change in any release.
"""

from attnc.api import attention, paged_attention, reference, varlen_attention
from attnc.errors import DeviceError, Error, InputError, ScheduleError, UnsupportedError
from attnc.kernel import compile, describe, load, read_mlir
from attnc.merging import merge
from attnc.op.schedule import Schedule
from attnc.op.tracing import table
from attnc.runtime.cores import set_num_threads

__version__ = "0.1.0"

__all__ = [
    "DeviceError",
    "Error",
    "InputError",
    "Schedule",
    "ScheduleError",
    "UnsupportedError",
    "attention",
    "compile",
    "describe",
    "load",
    "merge",
    "paged_attention",
    "read_mlir",
    "reference",
    "set_num_threads",
    "table",
    "varlen_attention",
]
