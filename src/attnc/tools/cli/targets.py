"""What `attnc targets` prints: every target, and the devices of this machine."""

from __future__ import annotations

from collections.abc import Iterator

from attnc.backends.targets import CPU_NAMES
from attnc.backends.targets.cpu import Cpu
from attnc.backends.targets.gpu import GPUS, Gpu
from attnc.errors import DeviceError
from attnc.ir.dtypes import F32
from attnc.runtime import devices
from attnc.tools.cli.terminal import show, show_table

_VENDORS = {"amd": "AMD", "nvidia": "NVIDIA", "vulkan": "Vulkan"}


def show_targets() -> None:
    rows = [_row(name, devices.resolve(name)) for name in (*CPU_NAMES, *GPUS)]
    show_table(rows, ["target", "processor", "f32 lanes", "memory limit", "runs here"], [2, 3])
    show("GPUs of this machine", "bold")
    show_table([label, text] for vendor, label in _VENDORS.items() for text in _found(vendor))


def _row(name: str, target: Cpu | Gpu) -> list[object]:
    try:
        devices.check_runs_here(target)
        runs = "yes"
    except DeviceError:
        runs = "no, compile only" if isinstance(target, Cpu) else "no, compile or emulate"
    if isinstance(target, Cpu):
        processor, lanes = f"{target.architecture} {target.model}", target.lanes(F32)
    else:
        products = target.matrix.name if target.matrix else "multiply-adds"
        processor, lanes = f"{_VENDORS[target.vendor]}, {products}", target.lanes
    return [name, processor, lanes, f"{target.memory_limit_bytes:,}", runs]


def _found(vendor: str) -> Iterator[str]:
    """A line for each device, or one that says what is missing."""
    try:
        yield from _adapters() if vendor == "vulkan" else _cards(vendor)
    except DeviceError as error:
        yield f"none. {error}"


def _cards(vendor: str) -> Iterator[str]:
    from attnc.runtime.devices.cards import cards

    for card in cards(vendor):
        target = card.chip.target
        yield f"{card}: {f'runs {target.name}' if target else 'no target suits it'}"


def _adapters() -> Iterator[str]:
    from attnc.runtime.devices.vulkan.adapter import adapters

    for adapter in adapters():
        features = {"f16": adapter.has_f16, "subgroups": adapter.has_subgroups}
        facts = [
            adapter.kind,
            f"{adapter.shared_bytes:,} shared bytes",
            *(name if is_there else f"no {name}" for name, is_there in features.items()),
        ]
        yield f"{adapter.name}: {', '.join(facts)}"
