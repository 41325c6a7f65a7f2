"""Arrays on the command line, in the syntax of iree-run-module."""

from __future__ import annotations

import math
from pathlib import Path
from tokenize import TokenError

import numpy as np

from attnc.calls.type_names import ELEMENT_TYPES, MOST_ELEMENTS, numbers, spelled, split_shape
from attnc.errors import InputError
from attnc.ir.dtypes import BOOL, F64, Array, DType
from attnc.runtime.arrays.view import element_type
from attnc.tools.cli.terminal import emit

_MOST_PRINTED = 1024


def parse_type(text: str) -> tuple[tuple[int, ...], DType] | None:
    """`2x3xf16`. None if the text is something else."""
    if not (parts := split_shape(text)) or parts[1] not in ELEMENT_TYPES or None in parts[0]:
        return None
    shape = tuple(size or 0 for size in parts[0])
    if math.prod(filter(None, shape)) >= MOST_ELEMENTS:
        raise InputError(f"{text} has more elements than any memory holds; use smaller sizes.")
    return shape, ELEMENT_TYPES[parts[1]]


def parse_tensor(flag: str, text: str, wanted: DType | None) -> Array:
    """`wanted` is the type of a file that does not say its own, as NumPy's do not for bf16."""
    text = text.strip().strip("\"'").removeprefix("&")  # which marks storage for a result
    try:
        if text.startswith("@"):
            return _from_npy(Path(text[1:]), wanted)
        head, _, contents = text.partition("=")
        if not (typed := parse_type(head.strip())):
            if contents or (scalar := numbers(text, F64)).size != 1:
                raise ValueError("it is not a shape and type, a number or a file")
            return scalar.reshape(())
        shape, dtype = typed
        if contents.startswith("@"):
            values = np.frombuffer(Path(contents[1:]).read_bytes(), np.uint8)
            if values.size != (size_bytes := math.prod(shape) * dtype.size_bytes):
                raise ValueError(f"the file has {values.size:,} bytes, not {size_bytes:,}")
            return (values & 1 if dtype is BOOL else values).view(dtype.numpy).reshape(shape)
        values = numbers(contents or "0", dtype)
        if values.size not in (1, math.prod(shape)):
            raise ValueError(f"it lists {values.size:,} values, not 1 or {math.prod(shape):,}")
        return np.full(shape, values[0]) if values.size == 1 else values.reshape(shape)
    except (OSError, ValueError, EOFError) as error:
        shown = text if len(text) < 200 else f"{text[:200]}..."
        raise InputError(
            f"{flag}={shown} cannot be read: {str(error).rstrip('.')}. Write it as 2x3xf16, "
            "2x3xf16=0.5, '2x2xf32=1 2 3 4', 2x3xf16=@raw.bin, @array.npy or 0.7."
        ) from error


def file_of(text: str) -> str | None:
    """The file that `parse_tensor` would read."""
    return text.strip().strip("\"'").partition("@")[2] or None


def _from_npy(path: Path, wanted: DType | None) -> Array:
    with path.open("rb") as file:
        if file.read(6) != b"\x93NUMPY":
            raise ValueError("it is not a .npy file")
        file.seek(0)
        try:
            array: Array = np.load(file, allow_pickle=False)
        except (TokenError, SyntaxError, TypeError, OverflowError) as error:
            raise ValueError("its header is damaged") from error
    if wanted and wanted.numpy.isbuiltin != 1 and array.dtype == f"V{wanted.size_bytes}":
        return array.view(wanted.numpy)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"it holds {array.dtype}, not numbers")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def converted(name: str, array: Array, dtype: DType | None) -> Array:
    """An input of another type is taken if that changes none of its values."""
    if dtype is None or array.dtype == dtype.numpy or not array.ndim:
        return array
    if dtype is BOOL and array.dtype in (np.int8, np.uint8):
        return array
    with np.errstate(all="ignore"):
        wide = array.astype(np.float64)
        result = wide.astype(dtype.numpy)
    if not np.array_equal(result.astype(np.float64), wide, equal_nan=True):
        raise InputError(
            f"The input for {name} has type {array.dtype}, and its values are not exact in "
            f"{dtype}; convert it first."
        )
    return result


def type_of(array: Array) -> str:
    return spelled(array.shape, element_type("An array", array.dtype))


def formatted(array: Array) -> str:
    """Text that `parse_tensor` reads back, unless the array is large and the text is cut short."""
    digits = {8: 17, 4: 9}.get(array.itemsize, 5)
    words = [f"{float(x):.{digits}g}" for x in array.flat[:_MOST_PRINTED]]
    for size in array.shape[:0:-1] if words else ():
        glue = "" if words[0].startswith("[") else " "
        words = [f"[{glue.join(words[i : i + size])}]" for i in range(0, len(words), size)]
    text = ("" if array.ndim > 1 else " ").join(words)
    return f"{type_of(array)}={text}{'...' * (array.size > _MOST_PRINTED)}"


def write_tensor(destination: str, array: Array) -> None:
    """`-` prints, `@FILE` writes, `+FILE` appends, and the empty text discards."""
    if destination == "-":
        emit(formatted(array))
    elif destination:
        path = Path(destination[1:])
        try:
            with path.open("wb" if destination[0] == "@" else "ab") as file:
                if path.suffix != ".npy":
                    file.write(array.tobytes())
                else:  # the format has no bf16 or fp8, and f32 holds their values exactly
                    np.save(file, array if array.dtype.isbuiltin == 1 else array.astype(np.float32))
        except (OSError, ValueError) as error:
            raise InputError(f"--output={destination} cannot be written: {error}") from error
