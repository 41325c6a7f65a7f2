"""`attnc.quantize`: an append to a new cache."""

from __future__ import annotations

from typing import Any

import numpy as np

from attnc.calls.appending import floats_of, in_graph, planned, swapped
from attnc.calls.indexing import indices, per_entry
from attnc.calls.quantized import Quantized, parts_of
from attnc.calls.shapes import padded
from attnc.errors import InputError
from attnc.ir.dtypes import BF16, F16, F32, I8, U8
from attnc.runtime.arrays.library import is_array, is_resident
from attnc.runtime.arrays.tracers import is_traced, symbol_kind
from attnc.runtime.arrays.view import View, view_of
from attnc.runtime.binder import bound, step


def quantize(x: Any, bits: int = 8, block: int | None = 32) -> Quantized:
    """`x` in 8 or 4 bits, with a scale for each `block` of its last axis, or for all of that.

    8 bits are int8, and need no zero. 4 bits have a zero beside each scale.
    """
    values, scale, zero = (
        in_graph(x, "quantize", x, bits, block)
        if is_traced(x)
        else quantize_on(None, x, bits, block)
    )
    return Quantized(values, scale, zero, bits)


def block_of(shape: tuple[int, ...], bits: object, block: object) -> int:
    """The run of one scale, once the arguments of `quantize` are checked."""
    if bits.__class__ is not int or bits not in (4, 8):
        raise InputError(f"bits is {bits!r}; give 8 or 4.")
    if not shape:
        raise InputError("x has no dimensions; give an array.")
    if bits == 4 and shape[-1] % 2:
        raise InputError(
            f"x has shape {shape}, but a byte holds two numbers of 4 bits; the last size must be "
            "even."
        )
    run: Any = max(shape[-1], 1) if block is None else block
    run = int(run) if symbol_kind(run) == "int" else run  # it is compiled in
    if not isinstance(run, int | np.integer) or isinstance(run, bool) or run < 1 or shape[-1] % run:
        raise InputError(
            f"block is {block!r} and x has shape {shape}; give a number that divides {shape[-1]}, "
            "or None for one scale to a row."
        )
    return int(run)


@bound
def quantize_on(target: object, x: Any, bits: int, block: int | None) -> tuple[Any, Any, Any]:
    new = floats_of("x", x)
    (*rows, columns), run = new.shape or (0,), block_of(new.shape, bits, block)
    library, place = new.library, new.place if is_resident(new.owner) else None
    scale_type = new.dtype if new.dtype in (F16, BF16) else F32
    made = {
        "values": library.allocate((*rows, columns * bits // 8), I8 if bits == 8 else U8, place),
        "scale": library.allocate((*rows, columns // run), scale_type, place),
    }
    if bits == 4:
        made["zero"] = library.allocate((*rows, columns // run), U8, place)
    owners = made["values"].owner, made["scale"].owner, made["zero"].owner if bits == 4 else None
    parts = made | {"values": parts_of("The result", *owners, bits)["values"]}
    if len(new.shape) > 4:
        new = view_of("x", step(_merged)(new.owner if is_array(new.owner) else new.numpy()))
        parts = {name: _with_rank_four(view) for name, view in parts.items()}
    # Every row has scales of its own, so the longest axis may play the heads, which come in tiles.
    new, *turned = (swapped(padded(view, 4)) for view in (new, *parts.values()))
    sizes = {"sequences": new.shape[0], "room": new.shape[2]}
    lengths = {"kv_lengths": per_entry("", indices("", 0), new.shape[:1], "")}
    planned(target, dict(zip(parts, turned, strict=True)), new, lengths, sizes)[0].run()
    return owners


def _merged(array: Any) -> Any:
    return array.reshape(np.prod(array.shape[:-3]), *array.shape[-3:])


def _with_rank_four(dense: View) -> View:
    count = dense.shape[-4]
    for size in dense.shape[:-4]:
        count *= size
    return dense._replace(shape=(count, *dense.shape[-3:]), strides_bytes=dense.strides_bytes[-4:])
