"""What the compiler knows about each machine. Data only."""

from __future__ import annotations

from attnc.errors import InputError, UnsupportedError
from attnc.targets.cpu import PORTABLE, Cpu, host, scalar

CPU_NAMES = ("host", "scalar", *PORTABLE)
_GPU_NAMES = (
    *("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"),
    *("sm_80", "sm_86", "sm_89", "sm_90", "vulkan"),
)


def find_target(name: object) -> Cpu:
    name = name if isinstance(name, str) else repr(name)
    if name == "host":
        return host()
    if name == "scalar":
        return scalar()
    if name in PORTABLE:
        return PORTABLE[name]
    choices = ", ".join(CPU_NAMES)
    if name in _GPU_NAMES:
        raise UnsupportedError(f"attnc has no back end for {name}; choose one of {choices}.")
    raise InputError(f"There is no target {name!r}; choose one of {choices}.")
