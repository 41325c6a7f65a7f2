"""Find the Vulkan adapters, and turn what one reports into a target."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from attnc.backends.targets.gpu import GPUS, Gpu
from attnc.errors import DeviceError
from attnc.lazy import lazy_property

CHOICE = "WGPUPY_WGPU_ADAPTER_NAME"  # wgpu's own variable
_KINDS = {
    "DiscreteGPU": "discrete",
    "IntegratedGPU": "integrated",
    "VirtualGPU": "virtual",
    "Unknown": "unknown",
    "CPU": "software",
}  # best first
_NVIDIA, _AMD, _INTEL, _LLVMPIPE = 0x10DE, 0x1002, 0x8086, 0x10005
# Vulkan does not tell. On a CPU this only bounds the code, which takes long to compile.
_REGISTERS = {_NVIDIA: 255, _AMD: 256, _LLVMPIPE: 320}
# A driver may choose a subgroup size for each shader. These never go below so many lanes.
_FEWEST_LANES = {_NVIDIA: 32, _AMD: 32, _INTEL: 8, _LLVMPIPE: 16}
_FEWEST_LANES_ELSEWHERE = 4  # what WebGPU promises
_ASK_LANES = """
@group(0) @binding(0) var<storage, read_write> answer: u32;
@compute @workgroup_size(128)
fn main(@builtin(subgroup_size) lanes: u32, @builtin(local_invocation_index) thread: u32) {
  if thread == 0u { answer = lanes; }
}
"""
_lock = threading.RLock()


@dataclass(frozen=True, eq=False)
class Adapter:
    """A copy with lower limits or fewer features behaves as such a device would."""

    name: str
    driver: str
    kind: str  # one of the values of `_KINDS`
    vendor_id: int
    has_f16: bool
    has_subgroups: bool
    shared_bytes: int
    most_threads: int
    most_bindings: int
    binding_bytes: int
    most_workgroups: int  # in one dispatch
    handle: Any = field(repr=False)
    process: int = field(default_factory=os.getpid)

    @property
    def is_software(self) -> bool:
        return self.kind == "software"

    @lazy_property
    def target(self) -> Gpu:
        floor = GPUS["vulkan"]
        registers = _REGISTERS.get(self.vendor_id, floor.registers)
        return replace(
            floor,
            registers=registers,
            workgroup_registers=registers * floor.most_threads,
            is_software=self.is_software,
            lanes=self._lanes() if self.has_subgroups else 1,
            memory_limit_bytes=self.shared_bytes,
            most_threads=self.most_threads,
            converts_f16=self.has_f16,
            most_bindings=self.most_bindings,
        )

    @contextmanager
    def device(self) -> Iterator[Any]:
        """wgpu's device, for one thread at a time. Its errors come out as `DeviceError`."""
        if self.process != os.getpid():  # the driver's threads are gone, and a call would hang
            raise DeviceError(
                "Vulkan was opened before this process was forked, and cannot be used in it; "
                'start processes with the "spawn" method.'
            )
        wgpu = _wgpu()
        with _lock:
            try:
                yield _open(self.handle)
            except (wgpu.GPUError, wgpu.GPUPipelineError, RuntimeError) as error:
                short = isinstance(error, wgpu.GPUOutOfMemoryError) or "memory" in str(error)
                remedy = "Use smaller arrays." if short else "A newer driver may help."
                raise DeviceError(f"{self.name} failed: {str(error).strip()}\n{remedy}") from error

    def _lanes(self) -> int:
        """A kernel only exchanges within aligned runs of lanes, so larger subgroups do no harm."""
        with self.device() as device:
            module = device.create_shader_module(code=_ASK_LANES)
            pipeline = device.create_compute_pipeline(layout="auto", compute={"module": module})
            answer = device.create_buffer(size=4, usage="STORAGE|COPY_SRC")
            submit(device, pipeline, bind(device, pipeline.get_bind_group_layout(0), [answer]), 1)
            lanes = int.from_bytes(device.queue.read_buffer(answer), "little")
        return max(min(lanes, _FEWEST_LANES.get(self.vendor_id, _FEWEST_LANES_ELSEWHERE)), 1)


def bind(device: Any, layout: Any, buffers: list[Any]) -> Any:
    entries = [{"binding": n, "resource": {"buffer": x}} for n, x in enumerate(buffers)]
    return device.create_bind_group(layout=layout, entries=entries)


def submit(device: Any, pipeline: Any, group: Any, workgroups: int) -> None:
    """One dispatch, as a submission of its own: that is what a watchdog times."""
    encoder = device.create_command_encoder()
    commands = encoder.begin_compute_pass()
    commands.set_pipeline(pipeline)
    commands.set_bind_group(0, group)
    commands.dispatch_workgroups(workgroups)
    commands.end()
    device.queue.submit([encoder.finish()])


def adapters() -> tuple[Adapter, ...]:
    """Best first. Raises `DeviceError` if there are none."""
    with _lock:
        found = _found()
    if not found:
        raise DeviceError(
            "No Vulkan adapter was found. Install your GPU's Vulkan driver and the Vulkan loader "
            "(on Debian or Ubuntu: apt install libvulkan1 mesa-vulkan-drivers)."
        )
    return found


def chosen_adapter() -> Adapter:
    found, wanted = adapters(), os.environ.get(CHOICE, "")
    for adapter in found:
        if wanted in adapter.name:
            return adapter
    names = ", ".join(adapter.name for adapter in found)
    raise DeviceError(f"{CHOICE} is {wanted!r}, but the Vulkan adapters are: {names}. Name one.")


def _wgpu() -> Any:
    try:
        import wgpu
        import wgpu.backends.wgpu_native
    except (ImportError, OSError, RuntimeError) as error:
        raise DeviceError(
            f"Running on Vulkan needs the wgpu package ({error}); "
            "install it with: pip install 'attnc[vulkan]'"
        ) from error
    return wgpu


@cache
def _found() -> tuple[Adapter, ...]:
    handles = _wgpu().gpu.enumerate_adapters_sync()
    found = [_describe(x) for x in handles if x.info["backend_type"] == "Vulkan"]
    return tuple(sorted(found, key=lambda adapter: list(_KINDS.values()).index(adapter.kind)))


def _describe(handle: Any) -> Adapter:
    info, limits = handle.info, handle.limits
    return Adapter(
        name=info["device"],
        driver=info["description"],
        kind=_KINDS.get(info["adapter_type"], "unknown"),
        vendor_id=info["vendor_id"],
        has_f16="shader-f16" in handle.features,
        has_subgroups=not {"subgroup", "subgroups"}.isdisjoint(handle.features),
        shared_bytes=limits["max-compute-workgroup-storage-size"],
        most_threads=min(
            limits["max-compute-invocations-per-workgroup"],
            limits["max-compute-workgroup-size-x"],
            1024,
        ),
        most_bindings=min(limits["max-storage-buffers-per-shader-stage"], 32),
        binding_bytes=min(
            limits["max-storage-buffer-binding-size"],
            limits["max-buffer-size"],
            2**32 - 1,  # a kernel's offsets have 32 bits
        ),
        most_workgroups=limits["max-compute-workgroups-per-dimension"],
        handle=handle,
    )


@cache
def _open(handle: Any) -> Any:
    features = sorted({"shader-f16", "subgroup", "subgroups"}.intersection(handle.features))
    return handle.request_device_sync(required_features=features, required_limits=handle.limits)
