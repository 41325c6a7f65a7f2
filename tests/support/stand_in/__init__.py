"""GPUs for a machine that has none: a driver library, and tensors that claim to be on them."""

import ctypes
import importlib.util
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from attnc.runtime.binder import forget_calls
from attnc.runtime.devices import cards
from support.stand_in.driver import Cuda, Hip
from support.tools import tool

_Hook = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64), ctypes.c_size_t
)


def build(folder):
    library, source = folder / "libstand_in.so", Path(__file__).with_name("driver.c")
    command = [tool("cc"), "-shared", "-fPIC", "-o", library, source]
    nvidia = importlib.util.find_spec("nvidia")
    for root in nvidia.submodule_search_locations if nvidia else ():
        command += [f"-I{x.parent}" for x in Path(root).glob("cu13/include/cuda.h")]
    command += ["-DWITH_CUDA_H"] * any(str(x).startswith("-I") for x in command)
    subprocess.run(command, check=True)
    return library


@contextmanager
def installed(library, *architectures, vendor=None):
    """While this lasts, attnc finds these cards and no others. Gives their driver."""
    vendor = vendor or ("nvidia" if architectures[0].startswith("sm_") else "amd")
    driver, load = (Cuda if vendor == "nvidia" else Hip)(architectures), cards.Card._load
    hook = _Hook(lambda name, words, count: driver.handle(name.decode(), words[:count]))
    ctypes.c_void_p.in_dll(ctypes.CDLL(library), "hook").value = ctypes.cast(
        hook, ctypes.c_void_p
    ).value

    def noted_load(card, job):
        driver.sources.setdefault(job.compiled.code, job.compiled)
        return load(card, job)

    with pytest.MonkeyPatch.context() as patch:
        for name, kind in cards.DRIVERS.items():
            file = library if name == vendor else library.with_name("absent.so")
            patch.setattr(kind, "files", lambda self, file=file: [str(file)])
        patch.setattr(cards.Card, "_load", noted_load)
        forget_calls()
        cards.cards.cache_clear()
        try:
            yield driver
        finally:
            forget_calls()
            cards.cards.cache_clear()
            if driver.faults:
                raise driver.faults[0]
    assert driver.is_as_found()
