"""The machine's Vulkan adapter, and lesser ones made from it."""

import os
import re
from dataclasses import replace
from functools import cache

import pytest

import attnc
from attnc.errors import DeviceError
from attnc.runtime.binder import forget_calls
from attnc.runtime.devices.vulkan.adapter import chosen_adapter

# A driver's time to compile grows with what one thread holds.
SMALL = attnc.Schedule(query_tile=16, key_tile=16)


@cache
def adapter(**limits):
    try:
        return replace(chosen_adapter("vulkan"), **limits)
    except DeviceError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


def use(monkeypatch, **limits):
    """Until the test ends, `target="vulkan"` means an adapter with these limits."""
    chosen = adapter(**limits)
    monkeypatch.setattr("attnc.runtime.devices.vulkan.adapter.chosen_adapter", lambda _: chosen)
    forget_calls()
    return chosen


def shared_bytes(code):
    """The workgroup storage that each entry point of a WGSL module declares."""
    sizes = {}
    for name, element, count in re.findall(r"var<workgroup> (\w+): array<(.+), (\d+)>;", code):
        lanes = int(element[3]) if element.startswith("vec") else 1
        sizes[name] = lanes * (2 if "f16" in element else 4) * int(count)
    assert len(sizes) == code.count("var<workgroup>")
    used = [set(re.findall(r"\w+", entry)) for entry in code.split("@compute")[1:]]
    return [sum(sizes[name] for name in words.intersection(sizes)) for words in used]


def on_vulkan(*arrays, **options):
    return attnc.attention(*arrays, target="vulkan", **options)
