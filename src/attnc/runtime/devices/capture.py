"""What a card's driver may be asked while a CUDA or HIP graph is being captured."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from attnc.errors import DeviceError
from attnc.runtime.arrays.library import libraries_in_use
from attnc.runtime.devices.driver import Driver

_RELAXED = 2  # a capture mode, in both libraries


@contextmanager
def beside_any_graph(driver: Driver) -> Iterator[None]:
    """For work that no replay need repeat, such as loading code.

    During a capture, on any thread, a driver refuses calls that it cannot record, and gives up the
    capture. A thread may exempt itself.
    """
    mode = ctypes.byref(ctypes.c_int(_RELAXED))
    driver.call("capture_mode", mode)
    try:
        yield
    finally:
        driver.call("capture_mode", mode)  # which now holds the earlier one


def refuse_capture() -> None:
    """Before a call that waits for its results, which a capture would never compute."""
    if any(library.is_capturing() for library in libraries_in_use()):
        raise DeviceError(
            "A CUDA graph is being captured, but this call returns its results in host memory, "
            "and would have to wait for them; pass torch tensors that lie on the card."
        )
