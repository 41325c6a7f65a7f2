"""What `attnc targets` prints: every target, and the devices of this machine."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import cast

from attnc.backends.targets import CPU_NAMES, Target
from attnc.backends.targets.cpu import Cpu
from attnc.backends.targets.gpu import GPUS, Gpu
from attnc.calls import devices
from attnc.errors import DeviceError
from attnc.ir.dtypes import F32
from attnc.runtime.devices import cards
from attnc.runtime.devices.vulkan.adapter import APIS, Adapter, adapters
from attnc.tools.cli.terminal import show, show_table, tell

_VENDORS = {"amd": "AMD", "nvidia": "NVIDIA", "vulkan": "Vulkan"}
_PROCESSORS = {"wgpu": "Vulkan, Metal or DirectX 12"}


def show_targets() -> None:
    rows = []
    for name in CPU_NAMES:
        cpu = cast(Cpu, devices.resolve(name))
        processor = cpu.architecture + f" {cpu.model}" * (cpu.model != name)
        rows.append(_row(name, cpu, processor, cpu.lanes(F32)))
    for name in GPUS:
        try:
            gpu = cast(Gpu, devices.resolve(name))
        except DeviceError as error:  # an adapter that was asked for may suit only another target
            gpu = GPUS[name]
            tell(f"note: For {name}, {error}")
        rows.append(_row(name, gpu, _PROCESSORS.get(name, _VENDORS[gpu.vendor]), gpu.lanes))
    show_table(rows, ["target", "processor", "f32 lanes", "memory limit", "runs here"], [2, 3])
    show("GPUs of this machine", "bold")
    found = [[label, text] for vendor, label in _VENDORS.items() for text in _found(vendor)]
    with contextlib.suppress(DeviceError):  # Vulkan's line says what is missing
        found += [[APIS[x.api], _facts(x)] for x in adapters("wgpu") if x.api != "Vulkan"]
    show_table(found)


def _row(name: str, target: Target, processor: str, lanes: int) -> list[object]:
    try:
        devices.find(target)
        runs = "yes"
    except DeviceError:
        runs = "no, compile or emulate" if target.can_be_emulated else "no, compile only"
    own = target.squad_matrix if isinstance(target, Gpu) else None
    described = ", ".join([processor, *(x.name for x in (own, *target.matrices) if x)])
    return [name, described, lanes, f"{target.memory_limit_bytes:,}", runs]


def _found(vendor: str) -> Iterator[str]:
    """A line for each device, or one that says what is missing."""
    try:
        yield from _cards(vendor) if vendor in cards.DRIVERS else map(_facts, adapters(vendor))
    except DeviceError as error:
        yield f"none. {error}"


def _cards(vendor: str) -> Iterator[str]:
    for card in cards.cards(vendor):
        target = card.chip.target
        yield f"{card}: {f'runs {target.name}' if target else 'no target suits it'}"


def _facts(adapter: Adapter) -> str:
    features = {"f16": adapter.has_f16, "subgroups": adapter.has_subgroups}
    facts = [
        adapter.kind,
        f"{adapter.shared_bytes:,} shared bytes",
        *(name if is_there else f"no {name}" for name, is_there in features.items()),
    ]
    return f"{adapter.name}: {', '.join(facts)}"
