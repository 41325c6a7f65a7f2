"""Make a Python function from LLVM text. Calling it takes a tenth of the time that ctypes does.

Only CPython's stable ABI is used, so the text knows nothing of how an object is laid out.
"""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable
from typing import Any

from attnc.backends.llvm.machine_code import object_code
from attnc.backends.targets.cpu import host
from attnc.runtime import jit

_FASTCALL = 0x80  # the arguments come as an array and a count
_DECLARED = re.compile(r"^declare \S+ @(\w+)\(", re.MULTILINE)
_kept: list[object] = []  # CPython holds neither a function's definition nor its code


class _Definition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def builtin(name: str, text: str, library: ctypes.CDLL = ctypes.pythonapi) -> Callable[..., Any]:
    """`text` defines `name`. What it declares is CPython's, or else the `library`'s."""
    imports = {}
    for symbol in _DECLARED.findall(text):
        function = getattr(ctypes.pythonapi if symbol.startswith("Py") else library, symbol)
        imports[symbol] = ctypes.cast(function, ctypes.c_void_p).value or 0
    code = jit.link(object_code(text, host()), [name], imports)
    _kept.append((code, definition := _Definition(name.encode(), code[name], _FASTCALL)))
    make = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    made: Callable[..., Any] = make(("PyCFunction_NewEx", ctypes.pythonapi))(
        ctypes.addressof(definition), None, None
    )
    return made
