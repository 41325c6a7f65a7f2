"""A program whose code is on a card, and the launches of its kernels."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

from attnc.backends import abi
from attnc.backends.artifact import Artifact
from attnc.runtime.devices.device import Tensors
from attnc.runtime.devices.driver import Driver
from attnc.runtime.devices.tensor_maps import ENCODED_BYTES, encoder


class _Function(NamedTuple):
    handle: int
    threads: int
    dynamic_shared_bytes: int
    most_workgroups: int
    is_persistent: bool


class _Block(NamedTuple):
    """Room for the parameters. The driver copies them as it launches, so it serves again."""

    data: memoryview
    words: memoryview
    pointers: Any  # to each parameter


class Loaded:
    """The card's context must be current, both to make one and to launch."""

    def __init__(self, driver: Driver, compiled: Artifact, units: int) -> None:
        plan = compiled.plan
        assert plan is not None
        self._driver, self._boxes = driver, plan.boxes
        self._words = len(compiled.signature.letters)
        self._blocks: list[_Block] = []  # that no thread is using
        if plan.boxes:
            self._encoded = encoder(driver)
        module = driver.get("load", compiled.code)  # bytes end in the NUL that PTX needs
        self._functions = []
        for name, threads, shared_bytes, _ in plan.kernels:
            handle = driver.get("function", module, abi.gpu_symbol(name).encode())
            dynamic_bytes, persists = driver.reserve(handle, shared_bytes), name in plan.persistent
            most = units if persists else driver.most_workgroups(threads)
            self._functions.append(_Function(handle, threads, dynamic_bytes, most, persists))

    def mapped(self, tensors: Tensors) -> tuple[Any, ...]:
        """What each box's map is made from. An absent tensor has the address 0."""
        views = [(box, tensors.get(box.tensor)) for box in self._boxes]
        return tuple(
            [
                (box, x.address, x.shape, x.strides_bytes) if x else (box, 0, (), ())
                for box, x in views
            ]
        )

    def launch(
        self, counts: Sequence[int], packed: bytes, mapped: tuple[Any, ...], stream: int
    ) -> None:
        for each in mapped:
            packed += self._encoded(*each)
        try:
            block = self._blocks.pop()
        except IndexError:
            block = self._new_block()
        data, words, pointers = block
        data[:] = packed
        for (handle, threads, shared_bytes, most, persists), items in zip(
            self._functions, counts, strict=True
        ):
            for first in range(0, min(items, most) if persists else items, most):
                words[self._words - 1] = first
                shape = min(items - first, most), 1, 1, threads, 1, 1
                self._driver.call("launch", handle, *shape, shared_bytes, stream, pointers, None)
        self._blocks.append(block)

    def _new_block(self) -> _Block:
        """Here each box's word lies just before its map. Only the pointers' order counts."""
        plain_bytes = 8 * self._words
        room = (ctypes.c_char * (plain_bytes + ENCODED_BYTES * len(self._boxes)))()
        start, data = ctypes.addressof(room), memoryview(room).cast("B")
        boxes = range(start + plain_bytes, start + len(data), ENCODED_BYTES)
        each = [*range(start, start + plain_bytes, 8), *boxes, *[x + 8 for x in boxes]]
        return _Block(data, data.cast("q"), (ctypes.c_void_p * len(each))(*each))
