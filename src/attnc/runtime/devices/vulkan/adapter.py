"""Find the adapters that a target may use, and turn what one reports into that target."""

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

CHOICE, API_CHOICE = "WGPUPY_WGPU_ADAPTER_NAME", "WGPU_BACKEND_TYPE"  # wgpu's own variables
# By wgpu's names, best first. Beside Metal, Vulkan is only a layer over it. For DirectX 12, wgpu
# comes with the older of two shader compilers. OpenGL is left out.
APIS = {"Metal": "Metal", "Vulkan": "Vulkan", "D3D12": "DirectX 12"}
_KINDS = {
    "DiscreteGPU": "discrete",
    "IntegratedGPU": "integrated",
    "VirtualGPU": "virtual",
    "Unknown": "unknown",
    "CPU": "software",
}  # best first
_NVIDIA, _AMD, _INTEL, _APPLE, _LLVMPIPE = 0x10DE, 0x1002, 0x8086, 0x106B, 0x10005
_VENDOR_WORDS = {"Apple": _APPLE, "AMD": _AMD, "Intel": _INTEL}  # Metal gives no vendor's number
# Metal has 31 buffers of all kinds. The parameters take one, and wgpu another for arrays' lengths.
_MOST_BINDINGS = {"Metal": 29}
# An adapter does not tell. On a CPU this only bounds the code, which takes long to compile.
_REGISTERS = {_NVIDIA: 255, _AMD: 256, _LLVMPIPE: 320}
# A driver may choose a subgroup size for each shader. These never go below so many lanes.
_FEWEST_LANES = {_NVIDIA: 32, _AMD: 32, _INTEL: 8, _APPLE: 32, _LLVMPIPE: 16}
_FEWEST_LANES_ELSEWHERE = 4  # what WebGPU promises
_ASK_LANES = """
@group(0) @binding(0) var<storage, read_write> answer: u32;
@compute @workgroup_size(128)
fn main(@builtin(subgroup_size) lanes: u32, @builtin(local_invocation_index) thread: u32) {
  if thread == 0u { answer = lanes; }
}
"""
_ASK_F16 = """
enable f16;
@group(0) @binding(0) var<storage, read_write> answer: u32;
var<workgroup> half: f16;
@compute @workgroup_size(1)
fn main() { half = f16(answer) + 1.0h; answer = u32(half); }
"""
_lock = threading.RLock()


@dataclass(frozen=True, eq=False)
class Adapter:
    """A copy with lower limits or fewer features behaves as such a device would."""

    name: str
    api: str  # one of the keys of `APIS`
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

    def target(self, name: str) -> Gpu:
        return self._targets[name]

    @lazy_property
    def _targets(self) -> dict[str, Gpu]:
        floor = GPUS["vulkan"]
        registers = _REGISTERS.get(self.vendor_id, floor.registers)
        fitted = replace(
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
        return {name: replace(fitted, name=name) for name in ("vulkan", "wgpu")}

    @contextmanager
    def device(self) -> Iterator[Any]:
        """wgpu's device, for one thread at a time. Its errors come out as `DeviceError`."""
        if self.process != os.getpid():  # the driver's threads are gone, and a call would hang
            raise DeviceError(
                f"{APIS[self.api]} was opened before this process was forked, and cannot be used "
                'in it; start processes with the "spawn" method.'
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
        fewest = _FEWEST_LANES.get(self.vendor_id, _FEWEST_LANES_ELSEWHERE)
        return max(min(self._answer(_ASK_LANES), fewest), 1)

    def _answer(self, code: str) -> int:
        with self.device() as device:
            module = device.create_shader_module(code=code)
            pipeline = device.create_compute_pipeline(layout="auto", compute={"module": module})
            answer = device.create_buffer(size=4, usage="STORAGE|COPY_SRC")
            submit(device, pipeline, bind(device, pipeline.get_bind_group_layout(0), [answer]), 1)
            return int.from_bytes(device.queue.read_buffer(answer), "little")

    def runs(self, code: str) -> bool:
        try:
            return self._answer(code) > 0
        except DeviceError:
            return False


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


def adapters(target: str) -> tuple[Adapter, ...]:
    """Those that the target of this name may use, best first. With none, a `DeviceError`."""
    with _lock:
        every = _found()
    if found := tuple(x for x in every if target == "wgpu" or x.api == "Vulkan"):
        return found
    kinds = "Vulkan" if target == "vulkan" else "Vulkan, Metal or DirectX 12"
    other = f' Or use target "wgpu", which runs on {every[0].name}.' if every else ""
    raise DeviceError(
        f"No {kinds} adapter was found. Install your GPU's Vulkan driver and the Vulkan loader "
        f"(on Debian or Ubuntu: apt install libvulkan1 mesa-vulkan-drivers).{other}"
    )


def chosen_adapter(target: str) -> Adapter:
    found = adapters(target)
    if target == "wgpu" and (api := os.environ.get(API_CHOICE, "").strip()):
        there = ", ".join(dict.fromkeys(x.api for x in found))
        if not (found := tuple(x for x in found if x.api == api)):
            raise DeviceError(f"{API_CHOICE} is {api!r}, but the adapters use {there}. Name one.")
    wanted = os.environ.get(CHOICE, "")
    for adapter in found:
        if wanted in adapter.name:
            with _lock:
                return _proven(adapter)
    kind, names = "Vulkan " * (target == "vulkan"), ", ".join(x.name for x in found)
    raise DeviceError(f"{CHOICE} is {wanted!r}, but the {kind}adapters are: {names}. Name one.")


def _wgpu() -> Any:
    try:
        import wgpu
        import wgpu.backends.wgpu_native
    except (ImportError, OSError, RuntimeError) as error:
        raise DeviceError(
            f"Running on Vulkan, Metal or DirectX 12 needs the wgpu package ({error}); "
            "install it with: pip install 'attnc[vulkan]'"
        ) from error
    return wgpu


@cache
def _found() -> tuple[Adapter, ...]:
    handles = _wgpu().gpu.enumerate_adapters_sync()
    found = [_describe(x) for x in handles if x.info["backend_type"] in APIS]
    kinds, apis = list(_KINDS.values()), list(APIS)
    return tuple(sorted(found, key=lambda x: (kinds.index(x.kind), apis.index(x.api))))


@cache
def _proven(adapter: Adapter) -> Adapter:
    """DirectX 12 may report what the chip has, though only one of its compilers can use that."""
    if adapter.api != "D3D12":
        return adapter
    return replace(
        adapter,
        has_f16=adapter.has_f16 and adapter.runs(_ASK_F16),
        has_subgroups=adapter.has_subgroups and adapter.runs(_ASK_LANES),
    )


def _describe(handle: Any) -> Adapter:
    info, limits = handle.info, handle.limits
    api, name = info["backend_type"], info["device"]
    named = next((number for word, number in _VENDOR_WORDS.items() if word in name), 0)
    return Adapter(
        # One card may be there twice, and what was tuned or swept on one says little of the other.
        name=name if api == "Vulkan" else f"{name} via {api}",
        api=api,
        driver=info["description"],
        kind=_KINDS.get(info["adapter_type"], "unknown"),
        vendor_id=info["vendor_id"] or named,
        has_f16="shader-f16" in handle.features,
        has_subgroups=not {"subgroup", "subgroups"}.isdisjoint(handle.features),
        shared_bytes=limits["max-compute-workgroup-storage-size"],
        most_threads=min(
            limits["max-compute-invocations-per-workgroup"],
            limits["max-compute-workgroup-size-x"],
            1024,
        ),
        most_bindings=min(
            limits["max-storage-buffers-per-shader-stage"], _MOST_BINDINGS.get(api, 32)
        ),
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
