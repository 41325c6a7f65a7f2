"""Define attnc's operators as soon as torch is imported, so that exported programs load.

torch has no way to ask for an operator that it does not know, and takes too long to import it here.
"""

from __future__ import annotations

import sys
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def define_with_torch() -> None:
    if sys.modules.get("torch") is not None:
        _define()
    else:
        sys.meta_path.insert(0, _Watcher())


def _define() -> None:
    # A torch that is too old must not fail an import. Any use of it will meet the same error.
    with suppress(Exception):
        import_module("attnc.frontends.torch.custom_op")


def _is_importing_attnc() -> bool:
    """Then that import asked for torch, and its modules are not ready for others to use."""
    ours = [module for name, module in list(sys.modules.items()) if name.startswith("attnc.")]
    return any(getattr(module.__spec__, "_initializing", False) for module in ours)


class _Watcher:
    """It finds nothing itself."""

    def find_spec(self, name: str, *place: Any) -> ModuleSpec | None:
        if name != "torch":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (x.find_spec(name, *place) for x in later if hasattr(x, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, own: Any) -> None:
        self._own = own

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._own
        self._own.exec_module(module)
        if not _is_importing_attnc():
            _define()
