"""The machine's Vulkan adapter, and lesser ones made from it."""

import os
from dataclasses import replace
from functools import cache

import pytest

from attnc.devices.vulkan.adapter import chosen_adapter
from attnc.errors import DeviceError


@cache
def adapter(**limits):
    try:
        return replace(chosen_adapter(), **limits)
    except DeviceError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
