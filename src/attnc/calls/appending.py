"""`attnc.append`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from attnc.calls import devices
from attnc.calls.append_indices import index_arrays_of
from attnc.calls.plan import Plan
from attnc.calls.quantized import Quantized, parts_of
from attnc.calls.shapes import check_writable, padded, unpacked
from attnc.compiler.compile import compiled_append
from attnc.errors import DeviceError, InputError, UnsupportedError
from attnc.op.append_op import AppendOp
from attnc.op.attention_op import Scaling
from attnc.runtime.arrays.library import differentiating, is_array
from attnc.runtime.arrays.places import where
from attnc.runtime.arrays.tracers import is_dynamo_tracing, is_traced
from attnc.runtime.arrays.view import View, view_of
from attnc.runtime.binder import bound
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
        in_graph(k, "append", *given)
    else:
        append_on(None, *given)


def in_graph(traced: Any, name: str, *given: Any) -> Any:
    if is_dynamo_tracing():
        from attnc.calls.graphs import capture

        return capture.call(in_graph, traced, name, *given)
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
        plans.append(
            (parts, *planned(target, parts, new, *index_arrays_of(name, parts, new, *others)))
        )
    _check_sharing(plans[0][0], plans[1][0])
    # One may be the first columns of the other. The wider then has the last word on their scales.
    for parts, plan, written in plans[::-1] if k_new.shape[3] > v_new.shape[3] else plans:
        for name in written:
            parts[name].library.note_written(parts[name].owner)
        plan.run()


def swapped(view: View) -> View:
    (a, b, c, d), (e, f, g, h) = view.shape, view.strides_bytes
    return view._replace(shape=(a, c, b, d), strides_bytes=(e, g, f, h))


def refuse_gradient(name: str, array: Any) -> None:
    if differentiating(array):
        raise UnsupportedError(
            f"{name} requires a gradient, and none flows through a cache; use torch.no_grad(), "
            "or detach it."
        )


def floats_of(name: str, array: Any) -> View:
    refuse_gradient(name, array)
    if not (view := view_of(name, array)).dtype.is_float:
        raise InputError(f"{name} has type {view.dtype.long_name}; give floats.")
    return view


def _new(name: str, array: Any, is_packed: bool) -> View:
    view = floats_of(name, array)
    if len(view.shape) != (3 if is_packed else 4):
        wanted = "with q_starts, [tokens, kv_heads" if is_packed else "[batch, kv_heads, new"
        raise InputError(f"{name} has shape {view.shape}; it needs {wanted}, dim].")
    return swapped(padded(view, 4)) if is_packed else padded(view, 4)


def _parts(name: str, cache: Any, new: View, sources: Mapping[str, View]) -> dict[str, View]:
    label = f"{name}_cache"
    if isinstance(cache, Quantized):
        parts = parts_of(label, cache.values, cache.scale, cache.zero, cache.bits)
    else:
        parts = {"values": floats_of(label, cache)}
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
        if is_written(part, parts):
            if not is_array(view.owner):
                raise InputError(f"{called} is written to; pass a NumPy or torch array.")
            if part != "values" and view.dtype.is_float and view.dtype.size_bytes == 1:
                raise InputError(f"{called} has type {view.dtype}; give it 16 bits or more.")
            check_writable(view, sources, called)
    return {part: padded(view, 4) for part, view in parts.items()}


def is_written(part: str, parts: Mapping[str, View]) -> bool:
    """Whether each of its entries belongs to a single token."""
    return parts[part].shape[::2] == parts["values"].shape[::2]


def _check_sharing(k: Mapping[str, View], v: Mapping[str, View]) -> None:
    """What is computed for one cache's values must not be taken for the other's."""
    if k["values"].empty or v["values"].empty:
        return
    for part in [x for x in _SCALINGS if x in k and x in v]:
        is_computed = is_written(part, k) or is_written(part, v)
        same = [bool(k[x].address == v[x].address) for x in ("values", part)]
        if is_computed and same[0] != same[1]:
            shared, own = ("values", part) if same[0] else (part, "values")
            raise InputError(
                f"k_cache and v_cache share their {shared} but not their {own}, and a {part} is "
                "computed for each token; share both, from the first column, or neither."
            )


def planned(
    target: object,
    parts: Mapping[str, View],
    new: View,
    arrays: Mapping[str, View],
    sizes: Mapping[str, int],
) -> tuple[Plan, list[str]]:
    """And which of the parts it writes."""
    cache, shape = parts["values"], unpacked(parts["values"]).shape
    written, scalings = [x for x in parts if is_written(x, parts)], dict[str, Scaling]()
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
