"""How a WGSL module is called. Everything is in bind group 0.

Binding 0 is a uniform buffer with the 8-byte words of `abi.gpu_signature`. A float is an f32 in
the lower half of its word. The lower half of an address is the tensor's offset in its binding,
and is added modulo 2**32; the upper half is 1, or the whole word is 0 if the tensor is absent.

Binding 1 is one `u32`, the status. It starts at zero, and a kernel sets a bit if it finds that
the driver has not run it as written.

Each further binding ends in a comment that names the tensors it holds.
"""

from __future__ import annotations

import re
from typing import NamedTuple

PARAMETERS_BINDING = 0
STATUS_BINDING = 1
FIRST_TENSOR_BINDING = 2
PRESENT = 1 << 32
LOOPS_CUT_SHORT = 1  # llvmpipe ends every loop once a thread has made 65,535 turns in all
OTHER_SUBGROUPS = 2  # too small, or not made of neighbouring threads


class Binding(NamedTuple):
    number: int
    written: bool
    tensors: tuple[str, ...]


def bindings_of(code: str) -> list[Binding]:
    found = re.findall(r"@binding\((\d+)\) var<storage, (\w+)>.*// holds (.*)", code)
    return [Binding(int(n), how == "read_write", tuple(names.split())) for n, how, names in found]
