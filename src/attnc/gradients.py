"""The two passes of training, on arrays. Nothing here records a graph; `autograd.py` does."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from attnc.calls.bind import views_of
from attnc.calls.options import Options, real, small_array
from attnc.calls.prepare import prepare
from attnc.errors import InputError, UnsupportedError
from attnc.execute import ready_for
from attnc.ir.dtypes import DType
from attnc.op.arrays import View, allocator, is_torch, view_of
from attnc.op.attention_op import PAGE, Backward, Operand
from attnc.op.call import Call
from attnc.runtime.cores import thread_limit

_changed = lru_cache(maxsize=1024)(replace)


@dataclass(frozen=True)
class Dropout:
    """Each weight is dropped with probability `p`. The seed and the shapes decide which."""

    p: float
    seed: int

    def __post_init__(self) -> None:
        if not 0 <= real("The dropout probability", self.p) <= 1:
            raise InputError(f"The dropout probability is {self.p}; give one from 0 to 1.")
        if not isinstance(self.seed, Integral):
            raise InputError(f"The dropout seed is {self.seed!r}; give an integer.")


class Gradients(NamedTuple):
    q: Any
    k: Any
    v: Any
    mask: Any = None
    sinks: Any = None


def forward(q: Any, k: Any, v: Any, *, dropout: Dropout | None = None, **options: Any) -> Any:
    """`(out, lse)`, with the options of `attention`. The lse is that from before dropout."""
    given = Options().updated(options)._replace(return_lse=True)
    return run_forward(prepare(views_of(q, k, v, given), given), given, dropout)


def backward(
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    d_out: Any,
    d_lse: Any = None,
    *,
    dropout: Dropout | None = None,
    of_mask: bool = False,
    partial: bool = False,
    **options: Any,
) -> Gradients:
    """The gradients of the inputs of `forward`, from its results and their gradients.

    of_mask: also find the gradient of a float mask, which takes two more products
    partial: `k` and `v` are only some of the keys behind `out` and `lse`. The gradients then
        have the type of sums, to be added to those from the other keys.
    schedule: that of the backward pass, whose tiles `algorithm/backward.py` explains
    """
    given = Options().updated(options)._replace(return_lse=True, out=None)
    call = prepare(views_of(q, k, v, given), given)
    known = {"out": out, "lse": lse, "d_out": d_out, "d_lse": d_lse}
    inputs = Gradients(q, k, v, given.mask if of_mask else None, given.sinks)
    return run_backward(call, given, dropout, inputs, known, partial=partial)


def run_forward(call: Call, options: Options, dropout: Dropout | None) -> Any:
    call = _with_dropout(call, dropout)
    return ready_for(call, options).run_once(call.tensors)


def run_backward(
    call: Call,
    options: Options,
    dropout: Dropout | None,
    inputs: Gradients,
    known: Mapping[str, Any],
    *,
    partial: bool = False,
) -> Gradients:
    """`inputs` are the arrays to find gradients of; `known` has out, lse, d_out and d_lse."""
    call = _with_dropout(call, dropout)
    op = call.op
    if PAGE in op.indirect:
        raise UnsupportedError(
            "A paged cache has no backward pass, since sequences may share pages; "
            "gather the keys and call attention or varlen_attention."
        )
    tensors = {name: _checked(call, name, x) for name, x in known.items() if x is not None}
    wanted = {name: x for name, x in inputs._asdict().items() if x is not None}
    operands = {f"d_{name}": _operand(call, name, partial=partial) for name in wanted}
    out, d_out = (op.out._replace(dtype=tensors[name].dtype) for name in ("out", "d_out"))
    op = _changed(op, out=out, regime="many", backward=Backward(d_out, **operands))
    scalars = call.scalars | {"all_keys": not partial, "cores": thread_limit()}
    call = Call(op, call.sizes, call.tensors | tensors, scalars)
    q, results = call.tensors["q"], {}
    for name, operand in operands.items():
        make = allocator(call.shape(name), operand.dtype, torch=is_torch(q.owner), place=q.place)
        results[name], _ = make()
        if name in ("d_k", "d_v") and (options.kv_lengths is not None or op.unchecked):
            results[name][...] = 0  # no item owns the keys that belong to no sequence
        call.tensors[name] = view_of(name, results[name])
    ready_for(call, options).run_once(call.tensors)
    shaped = {x: _shaped(call, x, results[f"d_{x}"], wanted[x], partial=partial) for x in wanted}
    return Gradients(**shaped)


def _with_dropout(call: Call, dropout: Dropout | None) -> Call:
    if dropout is None or dropout.p == 0:
        return call

    def signed(word: int) -> int:
        """Not every GPU has integers of more than 32 bits."""
        return (word + 2**31) % 2**32 - 2**31

    p, seed = float(dropout.p), int(dropout.seed)
    scalars = {
        "seed_low": signed(seed),
        "seed_high": signed(seed >> 32),
        "drop_below": signed(min(round(p * 2**32), 2**32 - 1)),
        "v_scale": call.scalars["v_scale"] / (1 - p) if p < 1 else 0.0,
    }
    return Call(_changed(call.op, dropout=True), call.sizes, call.tensors, call.scalars | scalars)


def _checked(call: Call, name: str, array: Any) -> View:
    """A result of the forward pass, or its gradient."""
    view, result = view_of(name, array), name.removeprefix("d_")
    if view.shape != call.shape(result):
        raise InputError(f"{name} has shape {view.shape}, but must have {call.shape(result)}.")
    if not view.dtype.is_float or (result == "lse" and view.dtype is not call.op.sum_type):
        wanted = call.op.operands[result].dtype
        raise InputError(f"{name} has type {view.dtype}; convert it to {wanted}.")
    scattered = view.shape[-1:] > (1,) and view.strides_bytes[-1] != view.dtype.size_bytes
    if result == "out" and scattered:  # as the gradient of a sum is, whose strides are all zero
        return view_of(name, array.contiguous() if is_torch(array) else view.numpy().copy())
    return view


def _operand(call: Call, name: str, *, partial: bool) -> Operand:
    """How the kernel writes the gradient of input `name`."""
    op = call.op
    if name == "sinks":
        return op.operands["lse"]
    operand, view = op.operands[name], call.tensors[name]
    if name == "mask":
        if not view.dtype.is_float:
            raise InputError(f"mask has type {view.dtype}; only a float mask has a gradient.")
        sizes = zip(operand.dims, view.shape, strict=True)
        dims = tuple(dim if call.count(dim) == size else () for dim, size in sizes)
    else:
        dims = (*((axis,) for axis in op.roles.batch if axis not in operand.axes), *operand.dims)
    is_final = tuple(map(call.count, dims)) == view.shape
    dtype = _result_type(call, view.dtype, partial=partial) if is_final else op.sum_type
    return Operand(dtype, dims, len(dims) - 1 if dims else None)


def _result_type(call: Call, dtype: DType, *, partial: bool) -> DType:
    return call.op.sum_type if partial or not dtype.is_float or dtype.size_bytes == 1 else dtype


def _shaped(call: Call, name: str, gradient: Any, source: Any, *, partial: bool) -> Any:
    """`gradient`, summed wherever `source` was broadcast, and in its shape and type."""
    if name == "sinks":
        like = view_of(name, source if is_torch(source) else small_array(name, source))
        dims = call.op.operands["lse"].dims
        own = [call.count(dim) if dim == call.op.names.head else 1 for dim in dims]
        own = own if like.shape > (1,) or 0 in like.shape else []
    else:
        like = view_of(name, source)
        own = list(call.tensors[name].shape)
    own = [1] * (gradient.ndim - len(own)) + own
    if over := tuple(dim for dim, size in enumerate(own) if size != gradient.shape[dim]):
        gradient = _summed(gradient, over)
    gradient, dtype = gradient.reshape(like.shape), _result_type(call, like.dtype, partial=partial)
    if is_torch(gradient):
        return gradient.to(getattr(sys.modules["torch"], dtype.long_name))
    return gradient.astype(dtype.numpy, copy=False)


def _summed(array: Any, over: tuple[int, ...]) -> Any:
    """On the host NumPy adds, because torch's order depends on its number of threads."""
    if not is_torch(array):
        return array.sum(over, np.float64, keepdims=True)
    if array.is_cpu:
        return sys.modules["torch"].from_numpy(_summed(array.numpy(), over))
    return array.sum(over, keepdim=True)
