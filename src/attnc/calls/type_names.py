"""Element types and numbers as MLIR and IREE write them."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from attnc.ir import dtypes
from attnc.ir.dtypes import Array, DType

_MLIR_NAMES = {
    **{dtypes.E4M3FN: "f8E4M3FN", dtypes.E4M3FNUZ: "f8E4M3FNUZ", dtypes.E5M2: "f8E5M2"},
    dtypes.BOOL: "i1",
}
ELEMENT_TYPES: dict[str, DType] = {
    **dtypes.BY_NAME,
    **{name: dtype for dtype, name in _MLIR_NAMES.items()},
    "index": dtypes.I64,
    **{f"si{bits}": dtypes.BY_NAME[f"i{bits}"] for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": dtypes.BY_NAME[f"u{bits}"] for bits in (8, 16, 32, 64)},
}
MOST_DIMENSIONS = 24
MOST_ELEMENTS = 2**48
_SHAPED = re.compile(rf"((?:(?:[0-9]{{1,15}}|\?)x){{0,{MOST_DIMENSIONS}}})([a-z]\w*)")


def spelled(shape: Sequence[int | None], dtype: DType) -> str:
    sizes = ("?" if size is None else str(size) for size in shape)
    return "x".join([*sizes, _MLIR_NAMES.get(dtype, dtype.name)])


def split_shape(text: str) -> tuple[tuple[int | None, ...], str] | None:
    """`2x?x64xf16` gives ((2, None, 64), "f16")."""
    if not (match := _SHAPED.fullmatch(text)):
        return None
    return tuple(None if x == "?" else int(x) for x in match[1].split("x")[:-1]), match[2]


def number(text: str, dtype: DType) -> int | float:
    """Raises ValueError. A float may be written as its bits in hexadecimal."""
    if text in ("true", "false"):
        return int(text == "true")
    is_hex = text.lstrip("-")[:2] == "0x"
    if dtype.is_float and not is_hex:
        return float(text)
    value, bits = int(text, 16 if is_hex else 10), 8 * dtype.size_bytes
    if not -(2 ** (bits - 1)) <= value < 2**bits:
        raise ValueError(f"{text} does not fit in {dtype}")
    if dtype is dtypes.BOOL:
        return value & 1
    pattern = np.array(value % 2**bits, dtypes.UNSIGNED[dtype.size_bytes].numpy)
    return float(pattern.view(dtype.numpy)) if dtype.is_float else int(pattern.view(dtype.numpy))


def numbers(text: str, dtype: DType) -> Array:
    """All that `text` lists, flat. Brackets and commas are optional. Raises ValueError."""
    values = [number(word, dtype) for word in re.findall(r"[^\s\[\],]+", text)]
    with np.errstate(all="ignore"):
        return np.array(values, np.float64 if dtype.is_float else dtype.numpy).astype(dtype.numpy)
