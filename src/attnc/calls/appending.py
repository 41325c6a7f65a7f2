"""`attnc.append` and `attnc.quantize`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from attnc.calls import devices
from attnc.calls.indexing import checked_starts, extremes, indices, longest, per_entry
from attnc.calls.plan import Plan
from attnc.calls.quantized import Quantized, parts_of
from attnc.calls.shapes import check_writable, padded, unpacked
from attnc.compiler.compile import compiled_append
from attnc.errors import DeviceError, InputError, UnsupportedError
from attnc.ir.dtypes import BF16, F16, F32, I8, I32, I64, U8, Array
from attnc.op.append_op import AppendOp
from attnc.op.attention_op import Scaling
from attnc.runtime.arrays.library import differentiating, is_array, is_resident, library_of
from attnc.runtime.arrays.places import where
from attnc.runtime.arrays.tracers import is_dynamo_tracing, is_traced, symbol_kind
from attnc.runtime.arrays.view import View, view_of
from attnc.runtime.binder import bound, step
from attnc.runtime.devices.device import Job
from attnc.runtime.recording import pinned

_SCALINGS = ("scale", "zero")


def append(
    k_cache: Any,
    v_cache: Any,
    k: Any,
    v: Any,
    kv_lengths: Any,
    page_table: Any = None,
    q_starts: Any = None,
) -> None:
    """Write `k` and `v` in place, after the `kv_lengths` keys that each sequence has.

    They are [batch, kv_heads, new, dim], or with `q_starts` [tokens, kv_heads, dim]. A cache is an
    array or a `Quantized`, [batch, kv_heads, room, dim], or with `page_table` in pages.
    `kv_lengths` is left as it is. If anything is refused, nothing is written.
    """
    given = k_cache, v_cache, k, v, kv_lengths, page_table, q_starts
    if is_traced(k):
        _in_graph(k, "append", *given)
    else:
        append_on(None, *given)


def quantize(x: Any, bits: int = 8, block: int | None = 32) -> Quantized:
    """`x` in 8 or 4 bits, with a scale for each `block` of its last axis, or for all of that.

    8 bits are int8, and need no zero. 4 bits have a zero beside each scale.
    """
    values, scale, zero = (
        _in_graph(x, "quantize", x, bits, block)
        if is_traced(x)
        else quantize_on(None, x, bits, block)
    )
    return Quantized(values, scale, zero, bits)


def _in_graph(traced: Any, name: str, *given: Any) -> Any:
    if is_dynamo_tracing():
        from attnc.calls.graphs import capture

        return capture.call(_in_graph, traced, name, *given)
    from attnc.calls.graphs import appending

    return getattr(appending, name)(*given)


@bound
def append_on(target: object, k_cache: Any, v_cache: Any, k: Any, v: Any, *others: Any) -> None:
    """`target` is a name, or None for the processor where the arrays lie."""
    k_new, v_new = _new("k", k, others[2] is not None), _new("v", v, others[2] is not None)
    if k_new.shape[::2] != v_new.shape[::2]:
        raise InputError(f"k has shape {tuple(k.shape)} and v {tuple(v.shape)}; give as many.")
    plans = []
    for name, cache, new in (("k", k_cache, k_new), ("v", v_cache, v_new)):
        parts = _parts(name, cache, new, {"k": k_new, "v": v_new})
        plans.append((parts, *_planned(target, parts, new, *_indexed(name, parts, new, *others))))
    _check_sharing(plans[0][0], plans[1][0])
    # One may be the first columns of the other. The wider then has the last word on their scales.
    for parts, plan, written in plans[::-1] if k_new.shape[3] > v_new.shape[3] else plans:
        for name in written:
            parts[name].library.note_written(parts[name].owner)
        plan.run()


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
    new = _floats("x", x)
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
    new, *turned = (_swapped(padded(view, 4)) for view in (new, *parts.values()))
    sizes = {"sequences": new.shape[0], "room": new.shape[2]}
    lengths = {"kv_lengths": per_entry("", indices("", 0), new.shape[:1], "")}
    _planned(target, dict(zip(parts, turned, strict=True)), new, lengths, sizes)[0].run()
    return owners


def _merged(array: Any) -> Any:
    return array.reshape(np.prod(array.shape[:-3]), *array.shape[-3:])


def _with_rank_four(dense: View) -> View:
    count = dense.shape[-4]
    for size in dense.shape[:-4]:
        count *= size
    return dense._replace(shape=(count, *dense.shape[-3:]), strides_bytes=dense.strides_bytes[-4:])


def _swapped(view: View) -> View:
    (a, b, c, d), (e, f, g, h) = view.shape, view.strides_bytes
    return view._replace(shape=(a, c, b, d), strides_bytes=(e, g, f, h))


def refuse_gradient(name: str, array: Any) -> None:
    if differentiating(array):
        raise UnsupportedError(
            f"{name} requires a gradient, and none flows through a cache; use torch.no_grad(), "
            "or detach it."
        )


def _floats(name: str, array: Any) -> View:
    refuse_gradient(name, array)
    if not (view := view_of(name, array)).dtype.is_float:
        raise InputError(f"{name} has type {view.dtype.long_name}; give floats.")
    return view


def _new(name: str, array: Any, is_packed: bool) -> View:
    view = _floats(name, array)
    if len(view.shape) != (3 if is_packed else 4):
        wanted = "with q_starts, [tokens, kv_heads" if is_packed else "[batch, kv_heads, new"
        raise InputError(f"{name} has shape {view.shape}; it needs {wanted}, dim].")
    return _swapped(padded(view, 4)) if is_packed else padded(view, 4)


def _parts(name: str, cache: Any, new: View, sources: Mapping[str, View]) -> dict[str, View]:
    label = f"{name}_cache"
    if isinstance(cache, Quantized):
        parts = parts_of(label, cache.values, cache.scale, cache.zero, cache.bits)
    else:
        parts = {"values": _floats(label, cache)}
    shape = unpacked(parts["values"]).shape
    if len(shape) != 4 or shape[1::2] != new.shape[1::2]:
        raise InputError(
            f"{label} has shape {shape}, but {name} has {new.shape[1]} heads of {new.shape[3]}; "
            f"it needs [batch or pages, {new.shape[1]}, room or page_size, {new.shape[3]}]."
        )
    for part, view in parts.items():
        called = label if len(parts) == 1 else f"{label}'s {part}"
        if view.place != new.place:
            raise DeviceError(
                f"{called} is {where(view.place)} but {name} is {where(new.place)}; move one."
            )
        if _is_written(part, parts):
            if not is_array(view.owner):
                raise InputError(f"{called} is written to; pass a NumPy or torch array.")
            if part != "values" and view.dtype.is_float and view.dtype.size_bytes == 1:
                raise InputError(f"{called} has type {view.dtype}; give it 16 bits or more.")
            check_writable(view, sources, called)
    return {part: padded(view, 4) for part, view in parts.items()}


def _is_written(part: str, parts: Mapping[str, View]) -> bool:
    """Whether each of its entries belongs to a single token."""
    return parts[part].shape[::2] == parts["values"].shape[::2]


def _check_sharing(k: Mapping[str, View], v: Mapping[str, View]) -> None:
    """What is computed for one cache's values must not be taken for the other's."""
    if k["values"].empty or v["values"].empty:
        return
    for part in [x for x in _SCALINGS if x in k and x in v]:
        is_computed = _is_written(part, k) or _is_written(part, v)
        same = [bool(k[x].address == v[x].address) for x in ("values", part)]
        if is_computed and same[0] != same[1]:
            shared, own = ("values", part) if same[0] else (part, "values")
            raise InputError(
                f"k_cache and v_cache share their {shared} but not their {own}, and a {part} is "
                "computed for each token; share both, from the first column, or neither."
            )


def _indexed(
    name: str, parts: Mapping[str, View], new: View, kv_lengths: Any, page_table: Any, q_starts: Any
) -> tuple[dict[str, View], dict[str, int]]:
    """The index arrays, and the sizes that go with them. Those on the host are checked."""
    (outer, _, inner, _), (sequences, _, tokens, _) = parts["values"].shape, new.shape
    given = [x for x in (kv_lengths, q_starts) if x is not None]
    is_narrow = all(is_resident(x) and x.dtype == library_of(x).element(I32) for x in given)
    on_card, arrays = I32 if is_narrow else I64, {}
    if q_starts is not None:
        starts = arrays["q_starts"] = checked_starts("q_starts", q_starts, tokens, on_card)
        sequences = starts.shape[0] - 1
        if not starts.place:
            longest("q_starts", starts.owner, tokens)
    if kv_lengths is None:
        raise InputError("kv_lengths is None; give the number of keys that each sequence has.")
    lengths = indices("kv_lengths", kv_lengths, on_card)
    arrays["kv_lengths"] = per_entry("kv_lengths", lengths, (sequences,), "sequence")
    sizes, held = {"sequences": sequences, "room": inner}, f"{name}_cache"
    if page_table is not None:
        table = arrays["page_table"] = _table(page_table)
        sizes |= {"room": table.shape[1] * inner, "pages": outer, "page_size": inner}
        outer, held = table.shape[0], "page_table"
    if outer != sequences:
        raise InputError(f"{held} is for {outer} sequences, but {name} has {sequences}.")
    if strays := [x for x, view in arrays.items() if view.place not in (None, new.place)]:
        there = where(arrays[strays[0]].place)
        raise DeviceError(f"{strays[0]} is {there} but {name} is {where(new.place)}; move one.")
    _check_fit(held, arrays, sizes, tokens)
    return arrays, sizes


def _table(page_table: Any) -> View:
    """It is read where it lies: a copy would take time in proportion to the cache's length."""
    table = view_of("page_table", page_table) if is_array(page_table) else None
    if table is None or table.dtype not in (I32, I64):
        table = indices("page_table", page_table)
    if len(table.shape) != 2:
        raise InputError(f"page_table has shape {table.shape}; it needs [batch, max_pages].")
    return table


def _check_fit(held: str, arrays: Mapping[str, View], sizes: Mapping[str, int], new: int) -> None:
    lengths, starts, table = (arrays.get(x) for x in ("kv_lengths", "q_starts", "page_table"))
    assert lengths is not None
    if lengths.place or (starts and starts.place):
        return
    counts = step(np.diff)(starts.owner) if starts else new
    lowest, highest = extremes(lengths)
    if lowest < 0 or highest + new > sizes["room"]:
        _check_room(held, lengths.owner, counts, sizes["room"])
    if table and not table.place:
        _check_pages(table, lengths.owner, counts, sizes["page_size"], sizes["pages"])


@step
def _check_room(held: str, given: Array, counts: Array | int, room: int) -> None:
    lengths = given.ravel()
    if (wrong := (lengths < 0) | (lengths > room - counts)).any():
        at = int(wrong.argmax())
        raise InputError(
            f"Sequence {at} has {lengths[at]} keys and {np.broadcast_to(counts, len(lengths))[at]} "
            f"new ones, but {held} has room for 0 to {room}; nothing was written."
        )


@step
def _check_pages(table: View, given: Array, counts: Array | int, slots: int, pages: int) -> None:
    if table.empty or not slots:
        return
    lengths = given.ravel()
    first, last = lengths // slots, np.where(counts, (lengths + counts - 1) // slots, -1)
    places = first[:, None] + np.arange((last - first).max() + 1)
    rows, columns = np.nonzero(places <= last[:, None])
    found = table.numpy()[rows, places[rows, columns]]
    if (wrong := (found < 0) | (found >= pages)).any():
        at = int(wrong.argmax())
        raise InputError(
            f"page_table[{rows[at]}, {places[rows[at], columns[at]]}] is {found[at]} and is to "
            f"take new keys, but there are {pages} pages; nothing was written."
        )


def _planned(
    target: object,
    parts: Mapping[str, View],
    new: View,
    arrays: Mapping[str, View],
    sizes: Mapping[str, int],
) -> tuple[Plan, list[str]]:
    """And which of the parts it writes."""
    cache, shape = parts["values"], unpacked(parts["values"]).shape
    written, scalings = [x for x in parts if _is_written(x, parts)], dict[str, Scaling]()
    scalars = {**sizes, "heads": shape[1], "tokens": new.shape[2]}
    tensors = {"cache": cache, "new": new, **arrays}
    for name in [x for x in _SCALINGS if x in parts and not cache.empty]:
        runs = [size // count for size, count in zip(shape, parts[name].shape, strict=True)]
        scaling = Scaling(name, parts[name].dtype, (None, None, None, pinned(runs[3])))
        scalings[name], tensors[name] = scaling, parts[name]
        scalars |= {scaling.run_name(dim): runs[dim] for dim in range(3)}
    if 0 in (*new.shape, *shape, sizes["sequences"]):
        return Plan(devices.find(devices.resolve(None)), [], tensors, ()), []
    op = AppendOp(
        cache.dtype,
        new.dtype,
        pinned(shape[3]),
        tuple([x for x in ("cache", "new") if _has_adjacent_columns(tensors[x])]),
        arrays["kv_lengths"].dtype,
        scalings.get("scale"),
        scalings.get("zero"),
        tuple(written[1:]),
        "zero" in parts and parts["zero"].shape == parts["scale"].shape,
        arrays["page_table"].dtype if "page_table" in arrays else None,
        "q_starts" in arrays,
    )
    compiled = compiled_append(op, devices.resolve(target, new.place))
    device = devices.find(compiled.target, new.place, emulate=isinstance(target, devices.Emulated))
    elements = new.shape[0] * new.shape[1] * new.shape[2] * new.shape[3]
    job = Job(compiled, scalars, elements * (1 if scalings else 0.2)).sized(tensors)
    return Plan(device, [job], tensors, ()), written


def _has_adjacent_columns(view: View) -> bool:
    return view.strides_bytes[3] == view.dtype.size_bytes
