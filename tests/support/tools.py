"""Programs that some tests need. In CI their absence is a failure."""

import os
import shutil

import pytest


def needed(name, path):
    if not path:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{name} is missing")
    return path


def tool(name):
    return needed(name, shutil.which(name))
