"""`append` and `quantize`, as the operators `attnc::append` and `attnc::quantize`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from attnc.calls.appending import append_on, refuse_gradient
from attnc.calls.graphs.operators import define, define_in_place
from attnc.calls.graphs.stored import as_tensor
from attnc.calls.quantized import Quantized, unchecked
from attnc.calls.quantizing import block_of, quantize_on
from attnc.errors import InputError


def append(k_cache: Any, v_cache: Any, k: Any, v: Any, *indices: Any) -> None:
    refuse_gradient("k", k)
    refuse_gradient("v", v)
    caches = _parts("k_cache", k_cache), _parts("v_cache", v_cache)
    given = [None if x is None else _integers(x) for x in indices]
    _append(*caches[0], *caches[1], k, as_tensor("v", v), *given)


def _parts(name: str, cache: Any) -> tuple[Any, ...]:
    is_plain = not isinstance(cache, Quantized)
    parts = (
        (cache, None, None, 0) if is_plain else (cache.values, cache.scale, cache.zero, cache.bits)
    )
    if any(x is not None and not isinstance(x, Tensor) for x in parts[:3]):
        raise InputError(f"{name} is written to; in a graph, it must be made of torch tensors.")
    return parts


def _integers(value: Any) -> Tensor:
    if isinstance(value, list | tuple):
        return torch.stack([_integers(x) for x in value])
    if isinstance(value, int | torch.SymInt):
        return torch.full((), value, dtype=torch.int64, device="cpu")
    return as_tensor("An index array", value)


def _append_kernel(*given: Any) -> None:
    caches = (x[0] if x[1] is None else unchecked(*x) for x in (given[:4], given[4:8]))
    append_on(None, *caches, *given[8:])


def _append_mapped(info: Any, dims: Any, *given: Any) -> tuple[None, None]:
    """The samples are written in turn."""
    for name, at in (("k_cache", 0), ("v_cache", 4)):
        parts = [(given[i], dims[i]) for i in range(at, at + 3) if given[i] is not None]
        shapes = [[n for i, n in enumerate(x.shape) if i != dim] for x, dim in parts]
        for (_, dim), shape in zip(parts, shapes, strict=True):
            if dim is None and shape[::2] == shapes[0][::2]:  # each entry is one token's
                raise InputError(
                    f"Under vmap all samples would write to one {name}; map it too, with any "
                    "scales and zeros that belong to single tokens."
                )
    for sample in range(info.batch_size):
        pairs = zip(given, dims, strict=False)
        _append(*(x if dim is None else x.select(dim, sample) for x, dim in pairs))
    return None, None


def quantize(x: Tensor, bits: int, block: int | None) -> tuple[Any, ...]:
    refuse_gradient("x", x)
    values, scale, zero = _quantize(x, bits, block_of(tuple(x.shape), bits, block))
    return values, scale, zero if bits == 4 else None


def _quantize_kernel(x: Tensor, bits: int, block: int) -> tuple[Tensor, ...]:
    values, scale, zero = quantize_on(None, x, bits, block)
    return values, scale, values.new_empty(0) if zero is None else zero


def _quantize_shapes(x: Tensor, bits: int, block: int) -> tuple[Tensor, ...]:
    (*rows, columns), is_half = x.shape, x.dtype in (torch.float16, torch.bfloat16)
    values = x.new_empty(*rows, columns * bits // 8, dtype=torch.int8 if bits == 8 else torch.uint8)
    scale = x.new_empty(*rows, columns // block, dtype=x.dtype if is_half else torch.float32)
    return values, scale, values.new_empty(scale.shape if bits == 4 else 0)


def _quantize_mapped(info: Any, dims: Any, x: Tensor, bits: int, block: int) -> Any:
    return _quantize(x.movedim(dims[0], 0), bits, block), (0, 0, 0 if bits == 4 else None)


_append = define_in_place(
    "append(Tensor(a!) k_values, Tensor(b!)? k_scale, Tensor(c!)? k_zero, int k_bits, "
    "Tensor(d!) v_values, Tensor(e!)? v_scale, Tensor(f!)? v_zero, int v_bits, "
    "Tensor k, Tensor v, Tensor kv_lengths, Tensor? page_table, Tensor? q_starts) -> ()",
    _append_kernel,
    _append_mapped,
)
_quantize = define(
    "quantize(Tensor x, int bits, int block) -> (Tensor, Tensor, Tensor)",
    _quantize_kernel,
    _quantize_shapes,
    batched=_quantize_mapped,
)
