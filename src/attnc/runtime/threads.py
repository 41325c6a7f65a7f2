"""Call a compiled entry point from several threads at once.

When torch is loaded its pool does the work, because a second pool would fight torch's workers,
which spin for a while after each operation. Otherwise a pool of our own does.
"""

from __future__ import annotations

import ctypes
import os
import queue
import sys
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from attnc.runtime.jit import Executable

_FORKED_WITHOUT_EXEC = 0x40  # in the flags field of /proc/self/stat


class _Pool:
    """Workers only help: the caller does all that they have not claimed, and waits for none."""

    def __init__(self, *, forked: bool) -> None:
        self.forked = forked
        self._jobs: queue.SimpleQueue[tuple[Executable, int, Any, object]] = queue.SimpleQueue()
        self._workers = 0
        self._growing = threading.Lock()

    def run(self, executable: Executable, block: Any, threads: int, keep_alive: object) -> None:
        if self._workers < threads - 1:
            self._grow(threads - 1)
        for thread in range(1, min(threads, self._workers + 1)):
            self._jobs.put((executable, thread, block, keep_alive))
        executable.entry(0, 0, block)

    def _grow(self, workers: int) -> None:
        with self._growing:
            while self._workers < workers:
                try:
                    threading.Thread(target=self._work, name="attnc", daemon=True).start()
                except RuntimeError:  # the system allows no more, or Python is shutting down
                    return
                self._workers += 1

    def _work(self) -> None:
        while True:
            executable, thread, block, keep_alive = self._jobs.get()
            executable.entry(thread, 0, block)
            del executable, block, keep_alive


def _is_forked_child() -> bool:
    """The fork may have come before attnc was imported."""
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        return bool(int(flags) & _FORKED_WITHOUT_EXEC)
    except (OSError, ValueError, IndexError):
        multiprocessing = sys.modules.get("multiprocessing")
        return multiprocessing is not None and multiprocessing.parent_process() is not None


def _after_fork() -> None:
    global _pool
    _pool = _Pool(forked=True)


_pool = _Pool(forked=_is_forked_child())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@cache
def _torch_parallel_for() -> Callable[..., int] | None:
    folder = Path(sys.modules["torch"].__file__ or "").parent / "lib"
    for name in ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll"):
        try:
            function = ctypes.CDLL(str(folder / name)).torch_parallel_for
        except (OSError, AttributeError):
            continue
        function.argtypes = [*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_void_p]
        return function
    return None


@cache
def relax_address() -> int:
    """A function with which a waiting thread gives up its core, or 0."""
    try:
        if sys.platform == "win32":
            function = ctypes.windll.kernel32.SwitchToThread
        else:
            function = ctypes.CDLL(None).sched_yield
    except (OSError, AttributeError):
        return 0
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def run_parallel(executable: Executable, block: Any, threads: int, keep_alive: object) -> None:
    """`keep_alive` owns the memory in use, in case the caller is interrupted."""
    torch = sys.modules.get("torch")
    # In a forked child torch's workers are gone, and it would wait for them for ever.
    borrow = torch is not None and not _pool.forked and threads <= torch.get_num_threads()
    parallel_for = _torch_parallel_for() if borrow else None
    if parallel_for is None or parallel_for(0, threads, 1, executable.address, block) != 0:
        _pool.run(executable, block, threads, keep_alive)
