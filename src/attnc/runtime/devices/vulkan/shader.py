"""A WGSL module on an adapter: move the arrays in, dispatch its kernels, move the results out."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnc.backends import abi
from attnc.backends.gpu.wgsl import wgsl_abi
from attnc.errors import DeviceError
from attnc.runtime.arrays.view import View
from attnc.runtime.devices.vulkan.adapter import Adapter, bind, submit
from attnc.runtime.devices.vulkan.transfer import ALIGNMENT_BYTES, Image, padded

_LARGEST_F32 = float(np.finfo(np.float32).max)
_ELEMENT_BYTES = {"f16": 2, "f32": 4, "i32": 4, "u32": 4}


class Dispatch(NamedTuple):
    kernel: str
    items: range


class LoopsCutShort(DeviceError):
    """The driver ended a thread's loops early, so the results are wrong."""


class Shader:
    def __init__(self, adapter: Adapter, code: str, signature: abi.Signature) -> None:
        self.adapter, self.signature = adapter, signature
        self.bindings = wgsl_abi.bindings_of(code)
        self._pipelines: dict[str, Any] = {}
        _check_needs(adapter, code, 1 + len(self.bindings))
        kinds = ["uniform", "storage"]
        kinds += ["storage" if x.written else "read-only-storage" for x in self.bindings]
        entries = [
            {"binding": number, "visibility": "COMPUTE", "buffer": {"type": kind}}
            for number, kind in enumerate(kinds)
        ]
        with adapter.device() as device:
            self._module = device.create_shader_module(code=code)
            self.layout = device.create_bind_group_layout(entries=entries)

    def fullest_binding(self, tensors: Mapping[str, View]) -> tuple[int, list[str]]:
        """Its size in bytes, and the tensors in it."""
        groups = [[name for name in x.tensors if name in tensors] for x in self.bindings]
        sizes = [sum(padded(Image(tensors[name]).size_bytes) for name in x) for x in groups]
        return max(zip(sizes, groups, strict=True), default=(0, []))

    def pipeline(self, device: Any, kernel: str) -> Any:
        if kernel not in self._pipelines:
            self._pipelines[kernel] = device.create_compute_pipeline(
                layout=device.create_pipeline_layout(bind_group_layouts=[self.layout]),
                compute={"module": self._module, "entry_point": abi.gpu_symbol(kernel)},
            )
        return self._pipelines[kernel]


class Resident:
    """A shader's arguments, on the device."""

    def __init__(
        self, shader: Shader, tensors: Mapping[str, View], scalars: Mapping[str, float]
    ) -> None:
        """A tensor that is not given is absent. One at address 0 exists on the device alone."""
        self._shader, self._adapter = shader, shader.adapter
        self._buffers: list[Any] = []  # in the order of the bindings
        self._results: list[tuple[Image, Any, int]] = []
        images, offsets = {name: Image(view) for name, view in tensors.items()}, {}
        with self._adapter.device() as device:
            self._allocate(device, struct.calcsize(shader.signature.format), "UNIFORM")
            self._allocate(device, 4)
            for binding in shader.bindings:
                names, end = [name for name in binding.tensors if name in tensors], 0
                for name in names:
                    offsets[name], end = end, end + padded(images[name].size_bytes)
                buffer = self._allocate(device, end)
                for name in (x for x in names if tensors[x].address and not tensors[x].empty):
                    # Results too, since a program may leave some of their elements as they are.
                    _upload(device, buffer, offsets[name], images[name])
                    if binding.written:
                        self._results.append((images[name], buffer, offsets[name]))
            self._group = bind(device, shader.layout, self._buffers)
        self._words = _words(shader.signature, images, offsets, scalars)

    def run(self, dispatches: Iterable[Dispatch]) -> None:
        parameters, status, *_ = self._buffers
        for kernel, items in dispatches:
            self._words[self._shader.signature.words[abi.FIRST_ITEM]] = items.start
            with self._adapter.device() as device:
                device.queue.write_buffer(parameters, 0, self._words)
                submit(device, self._shader.pipeline(device, kernel), self._group, len(items))
                # Reading waits, which lets the desktop draw and a keyboard interrupt through.
                self._check(int.from_bytes(device.queue.read_buffer(status, 0, 4), "little"))

    def fetch(self) -> None:
        with self._adapter.device() as device:
            for image, buffer, offset in self._results:
                image.write_back(device.queue.read_buffer(buffer, offset, padded(image.size_bytes)))

    def close(self) -> None:
        with self._adapter.device():
            for buffer in self._buffers:
                buffer.destroy()

    def _allocate(self, device: Any, size_bytes: int, use: str = "STORAGE") -> Any:
        size_bytes = max(padded(size_bytes), ALIGNMENT_BYTES)
        self._buffers.append(
            device.create_buffer(size=size_bytes, usage=f"{use}|COPY_SRC|COPY_DST")
        )
        return self._buffers[-1]

    def _check(self, status: int) -> None:
        if status & wgsl_abi.OTHER_SUBGROUPS:
            raise DeviceError(
                f"{self._adapter.name} ran the kernel with other subgroups than it was compiled "
                "for; compile it on this machine."
            )
        if status & wgsl_abi.LOOPS_CUT_SHORT:
            raise LoopsCutShort(
                f"{self._adapter.name} ends a thread's loops after 65,535 turns, and this call "
                "needs more. Leave key_splits open or raise it, use shorter sequences, "
                "or use a hardware adapter."
            )


def _words(
    signature: abi.Signature,
    images: Mapping[str, Image],
    offsets: Mapping[str, int],
    scalars: Mapping[str, float],
) -> NDArray[np.int64]:
    words: list[int] = []
    for name, rank in signature.tensors:
        if image := images.get(name):
            start = offsets.get(name, 0) + image.start_bytes
            words += [wgsl_abi.PRESENT + start, *image.strides_bytes]
        else:
            words += [0] * (1 + rank)
    for name, is_float in signature.scalars:
        number = 0 if name == abi.FIRST_ITEM else scalars[name]
        words.append(_f32_bits(number) if is_float else int(number))
    return np.array(words, np.int64)


def _upload(device: Any, buffer: Any, offset: int, image: Image) -> None:
    """A transfer is whole words."""
    data = image.bytes()
    whole = len(data) - len(data) % 4
    if whole:
        device.queue.write_buffer(buffer, offset, data[:whole])
    if whole < len(data):
        device.queue.write_buffer(buffer, offset + whole, data[whole:].tobytes().ljust(4, b"\0"))


def _f32_bits(number: float) -> int:
    """A huge finite number stays finite."""
    kept = np.clip(number, -_LARGEST_F32, _LARGEST_F32) if np.isfinite(number) else number
    return int(np.float32(kept).view(np.uint32))


def _check_needs(adapter: Adapter, code: str, bindings: int) -> None:
    """A saved kernel may come from a better adapter, and not every driver checks its limits."""
    features = {
        "f16": ("enable f16;" in code, adapter.has_f16),
        "subgroups": ("subgroupShuffleXor" in code, adapter.has_subgroups),
    }
    threads = max(map(int, re.findall(r"@workgroup_size\((\d+)\)", code)), default=0)
    limits = {
        "bytes of workgroup storage": (_shared_bytes(code), adapter.shared_bytes),
        "threads in a workgroup": (threads, adapter.most_threads),
        "storage bindings": (bindings, adapter.most_bindings),
    }
    faults = [
        f"{x}, which {adapter.name} lacks" for x, (need, has) in features.items() if need > has
    ]
    faults += [
        f"{need:,} {what}, and {adapter.name} has {has:,}"
        for what, (need, has) in limits.items()
        if need > has
    ]
    if faults:
        raise DeviceError(
            f"The kernel needs {faults[0]}; compile it on this machine, with no memory_limit "
            "above the adapter's."
        )


def _shared_bytes(code: str) -> int:
    """The most that one entry point uses."""
    declared = re.findall(r"var<workgroup> (\w+): array<(?:vec(\d)<)?(\w+)>?, (\d+)>", code)
    sizes = {x: int(lanes or 1) * _ELEMENT_BYTES[type] * int(n) for x, lanes, type, n in declared}
    entries: Sequence[str] = code.split("@compute")[1:]
    return max((sum(n for x, n in sizes.items() if f"{x}[" in text) for text in entries), default=0)
