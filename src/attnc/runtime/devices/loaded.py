"""A program whose code is on a card, and the launches of its kernels."""

from __future__ import annotations

from typing import Any, TypeAlias

from attnc.backends import abi
from attnc.backends.artifact import Artifact
from attnc.runtime.binder import effect, live
from attnc.runtime.devices.card_launch import ELSEWHERE, Function, facts_of, launcher
from attnc.runtime.devices.device import Job, Tensors, words_of
from attnc.runtime.devices.driver import Driver
from attnc.runtime.devices.tensor_maps import ENCODED_BYTES, encoder

Arguments: TypeAlias = tuple[Any, Any, Any]  # tuples of the words, the encoded boxes and the items


class Loaded:
    """The card must be current to make one."""

    def __init__(self, driver: Driver, number: int, compiled: Artifact, units: int) -> None:
        plan = compiled.plan
        assert plan is not None
        self._driver, self._number = driver, number
        self._encoders = [(box.tensor, encoder(driver, number, box)) for box in plan.boxes]
        module, functions = driver.load(compiled.code), []
        for name, threads, shared_bytes, _ in plan.kernels:
            handle = driver.get("function", module, abi.gpu_symbol(name).encode())
            dynamic_bytes, persists = driver.reserve(handle, shared_bytes), name in plan.persistent
            most = units if persists else driver.most_workgroups(threads)
            functions.append(Function(handle, threads, dynamic_bytes, most, persists))
        self._facts = facts_of(driver, number, functions, compiled.signature.letters)
        self._launcher = launcher()

    def arguments(self, job: Job, tensors: Tensors) -> Arguments:
        views = [(encoded, tensors.get(name)) for name, encoded in self._encoders]
        maps = [
            live(encoded)(x.address, x.shape, x.strides_bytes) if x else bytes(ENCODED_BYTES)
            for encoded, x in views
        ]
        return words_of(job.compiled.signature, tensors, job.scalars), tuple(maps), tuple(job.items)

    @effect
    def launch(self, words: Any, maps: Any, items: Any, stream: int, *keep_alive: object) -> None:
        if not (status := self._launcher(self._facts, words, maps, items, stream)):
            return
        driver = self._driver
        if status == ELSEWHERE:
            with driver.using(self._number):
                status = self._launcher(self._facts, words, maps, items, stream)
        if status:
            verb, status = ("launch", status) if status > 0 else ("current", ELSEWHERE - status)
            raise driver.failure(driver.functions[verb][0], status)
