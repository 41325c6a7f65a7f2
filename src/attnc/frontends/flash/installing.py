"""Stand in for the package `flash_attn`, in this process.

Programs ask `importlib.metadata` for the version of a package that they find, and fail if it has
none. So the finder answers for the distribution as well as for the modules.
"""

from __future__ import annotations

import importlib.util
import re
import sys
from collections.abc import Iterator
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from attnc.frontends.flash import interface, kvcache, padding, passes

_PACKAGE = "flash_attn"
_VERSION = "2.8.3"  # with no suffix, since programs split it into integers


def _functions(module: ModuleType) -> dict[str, Any]:
    public = {name: x for name, x in vars(module).items() if not name.startswith("_")}
    return {
        name: x for name, x in public.items() if getattr(x, "__module__", "") == module.__name__
    }


_ATTENTION = _functions(interface) | _functions(kvcache)
_MODULES = {
    _PACKAGE: _ATTENTION | {"__version__": _VERSION},
    f"{_PACKAGE}.bert_padding": _functions(padding),
    f"{_PACKAGE}.flash_attn_interface": {
        **_ATTENTION,
        "_wrapped_flash_attn_forward": passes.forward,
        "_wrapped_flash_attn_backward": passes.backward,
    },
}
_METADATA = {
    "METADATA": f"Metadata-Version: 2.1\nName: {_PACKAGE}\nVersion: {_VERSION}\n"
    "Summary: attnc, standing in for FlashAttention\n",
    "top_level.txt": f"{_PACKAGE}\n",
}


class _Distribution(Distribution):
    def read_text(self, filename: str) -> str | None:
        return _METADATA.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent / str(path)


class _Finder(DistributionFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _MODULES:
            return None
        return ModuleSpec(name, self, origin=__file__, is_package=name == _PACKAGE)

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(_MODULES[module.__name__], __file__=__file__)
        if module.__name__ == _PACKAGE:
            for name in _MODULES:
                importlib.import_module(name)

    def find_distributions(self, context: Any = None) -> Iterator[Distribution]:
        context = context or DistributionFinder.Context()
        is_named = re.sub(r"[-_.]+", "_", context.name or _PACKAGE).lower() == _PACKAGE
        if is_named and list(context.path) == sys.path:  # it lies in no particular folder
            yield _Distribution()


_FINDER = _Finder()


def install() -> bool:
    """Make `import flash_attn` give attnc's functions, unless there is such a package already.

    Returns whether it now does. Call it before importing a library that looks for FlashAttention.
    """
    if _PACKAGE in sys.modules:
        return getattr(sys.modules[_PACKAGE], "__loader__", None) is _FINDER
    if (spec := importlib.util.find_spec(_PACKAGE)) is not None:
        return spec.loader is _FINDER
    sys.meta_path.append(_FINDER)
    return True
