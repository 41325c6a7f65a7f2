"""The two passes of training, on arrays. Nothing here records a graph; `autograd.py` does."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from numbers import Integral
from typing import Any, NamedTuple, TypeVar

import numpy as np

from attnc.calls.bind import Mods, views_of
from attnc.calls.call import Call
from attnc.calls.identity import identify
from attnc.calls.options import Options, real, small_array
from attnc.calls.plan import ready_for
from attnc.calls.prepare import prepare
from attnc.errors import InputError, UnsupportedError
from attnc.ir.dtypes import DType
from attnc.op.attention_op import PAGE, Backward, Operand
from attnc.runtime.arrays.view import (
    View,
    allocator,
    dense_strides,
    fingerprint,
    is_gpu_tensor,
    is_torch,
    view_of,
)
from attnc.runtime.cores import thread_limit

_MOST_REMEMBERED = 128
_Kind = TypeVar("_Kind")
_recent: dict[Hashable, Any] = {}  # checking a call costs more than a small attention does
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

    @property
    def seed_words(self) -> dict[str, int]:
        return {"seed_low": _signed(int(self.seed)), "seed_high": _signed(int(self.seed) >> 32)}


def _signed(word: int) -> int:
    """The lowest 32 bits, since not every GPU has longer integers."""
    return (word + 2**31) % 2**32 - 2**31


class Gradients(NamedTuple):
    q: Any
    k: Any
    v: Any
    mask: Any = None
    sinks: Any = None


def forward(q: Any, k: Any, v: Any, *, dropout: Dropout | None = None, **options: Any) -> Any:
    """`(out, lse)`, with the options of `attention`. The lse is that from before dropout."""
    return run_forward(q, k, v, Request(Options().updated(options), dropout))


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
    request = Request(Options().updated(options), dropout)
    known = {"out": out, "lse": lse, "d_out": d_out, "d_lse": d_lse}
    return run_backward(q, k, v, request, known, of_mask=of_mask, partial=partial)


class Request(NamedTuple):
    """What both passes must agree on."""

    options: Options
    dropout: Dropout | None = None
    mods: Mods | None = None  # if they are traced already

    def identify(self, q: Any, k: Any, v: Any) -> tuple[Hashable, list[tuple[str, int]]]:
        """As `calls.identity` does. Dropout's seed changes from call to call, like an address."""
        key, words = identify(q, k, v, self.options)
        if key is None or self.mods:
            return None, words
        if self.dropout is None:
            return (key, None), words
        if self.options.target or is_gpu_tensor(q):  # only a CPU's launch takes new scalars
            return None, words
        return (key, float(self.dropout.p)), [*words, *self.dropout.seed_words.items()]

    def call(self, q: Any, k: Any, v: Any) -> Call:
        options, dropout = self.options._replace(return_lse=True, out=None), self.dropout
        call = prepare(views_of(q, k, v, options), options, self.mods)
        if dropout is None:
            return call
        p = float(dropout.p)
        scalars = call.scalars | dropout.seed_words
        scalars["drop_below"] = _signed(min(round(p * 2**32), 2**32 - 1))
        scalars["v_scale"] *= 1 / (1 - p) if p < 1 else 0
        return Call(_changed(call.op, dropout=True), call.sizes, call.tensors, scalars)


def run_forward(q: Any, k: Any, v: Any, request: Request) -> Any:
    key, words = request.identify(q, k, v)
    if ready := _recent.get(key):
        return ready.run(words, (q, k, v, request))
    call = request.call(q, k, v)
    return _remembered(key, ready_for(call, request.options)).run_once(call.tensors)


def run_backward(
    q: Any,
    k: Any,
    v: Any,
    request: Request,
    known: Mapping[str, Any],
    *,
    of_mask: bool = False,
    partial: bool = False,
) -> Gradients:
    """`known` has out, lse, d_out and d_lse."""
    known = {name: _by_rows(name, x) for name, x in known.items() if x is not None}
    key, words = request.identify(q, k, v)
    prints = {name: found for name, x in known.items() if (found := fingerprint(x))}
    kinds = tuple((name, kind) for name, (kind, _) in prints.items())
    is_known = key is not None and len(prints) == len(known)
    key = (key, kinds, of_mask, partial, thread_limit()) if is_known else None
    if (ready := _recent.get(key)) is None:
        options = request.options
        inputs = Gradients(q, k, v, options.mask if of_mask else None, options.sinks)
        ready = _ReadyBackward(request.call(q, k, v), options, inputs, known, partial=partial)
        _remembered(key, ready)
    words += [(name, address) for name, (_, address) in prints.items()]
    return Gradients(**ready.run(words, (q, k, v, request, known)))


def forget_passes() -> None:
    _recent.clear()


def _remembered(key: Hashable, ready: _Kind) -> _Kind:
    if key is not None:
        if len(_recent) >= _MOST_REMEMBERED:
            _recent.clear()
        _recent[key] = ready
    return ready


class _ReadyBackward:
    """A backward pass that can be run again on other arrays of the same kinds."""

    def __init__(
        self,
        call: Call,
        options: Options,
        inputs: Gradients,
        known: Mapping[str, Any],
        *,
        partial: bool,
    ) -> None:
        op, q = call.op, call.tensors["q"]
        if PAGE in op.indirect:
            raise UnsupportedError(
                "A paged cache has no backward pass, since sequences may share pages; "
                "gather the keys and call attention or varlen_attention."
            )
        tensors = call.tensors | {name: _checked(call, name, x) for name, x in known.items()}
        wanted = {name: x for name, x in inputs._asdict().items() if x is not None}
        operands = {f"d_{name}": _operand(call, name, partial=partial) for name in wanted}
        out, d_out = (op.out._replace(dtype=tensors[name].dtype) for name in ("out", "d_out"))
        op = _changed(op, out=out, regime="many", backward=Backward(d_out, **operands))
        scalars = call.scalars | {"all_keys": not partial, "cores": thread_limit()}
        call = Call(op, call.sizes, tensors, scalars)
        place = q.place if (torch := is_torch(q.owner)) else None
        self._makers, self._finishes = {}, {}
        for name, source in wanted.items():
            shape, dtype = call.shape(f"d_{name}"), operands[f"d_{name}"].dtype
            tensors[f"d_{name}"] = View(0, shape, dense_strides(shape, dtype), dtype, None, place)
            self._makers[name] = allocator(shape, dtype, torch=torch, place=place)
            self._finishes[name] = _finish(call, name, source, partial=partial)
        # No item owns the keys that belong to no sequence.
        self._cleared = ("k", "v") if options.kv_lengths is not None or op.unchecked else ()
        self._ready = ready_for(call, options)

    def run(self, words: list[tuple[str, int]], keep_alive: object) -> dict[str, Any]:
        results = {}
        for name, make in self._makers.items():
            results[name], address = make()
            words.append((f"d_{name}", address))
        for name in self._cleared:
            results[name][...] = 0
        self._ready.run(words, keep_alive, results)
        return {name: self._finishes[name](x) for name, x in results.items()}


def _by_rows(name: str, array: Any) -> Any:
    """Kernels read a result's last dimension as adjacent. The gradient of a sum is not."""
    if name.endswith("lse"):
        return array
    if is_torch(array):
        return array.contiguous() if array.ndim and array.stride(-1) != 1 else array
    view = view_of(name, array)
    return array if view.strides_bytes[-1:] == (view.dtype.size_bytes,) else view.numpy().copy()


def _checked(call: Call, name: str, array: Any) -> View:
    """A result of the forward pass, or its gradient."""
    view, result = view_of(name, array), name.removeprefix("d_")
    if view.shape != call.shape(result):
        raise InputError(f"{name} has shape {view.shape}, but must have {call.shape(result)}.")
    if not view.dtype.is_float or (result == "lse" and view.dtype is not call.op.sum_type):
        wanted = call.op.operands[result].dtype
        raise InputError(f"{name} has type {view.dtype}; convert it to {wanted}.")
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


def _finish(call: Call, name: str, source: Any, *, partial: bool) -> Callable[[Any], Any]:
    """What sums a gradient wherever `source` was broadcast, and gives it that shape and type."""
    written = call.tensors[f"d_{name}"]
    if name == "sinks":
        like = view_of(name, source if is_torch(source) else small_array(name, source))
        dims = call.op.operands["lse"].dims
        own = [call.count(dim) if dim == call.op.names.head else 1 for dim in dims]
        own = [] if math.prod(like.shape) == 1 else own
    else:
        like, own = view_of(name, source), list(call.tensors[name].shape)
    own = [1] * (len(written.shape) - len(own)) + own
    over = tuple(dim for dim, size in enumerate(own) if size != written.shape[dim])
    shape, dtype = like.shape, _result_type(call, like.dtype, partial=partial)
    if (shape, dtype) == (written.shape, written.dtype):
        return lambda gradient: gradient

    def finish(gradient: Any) -> Any:
        gradient = (_summed(gradient, over) if over else gradient).reshape(shape)
        if is_torch(gradient):
            return gradient.to(getattr(sys.modules["torch"], dtype.long_name))
        return gradient.astype(dtype.numpy, copy=False)

    return finish


def _summed(array: Any, over: tuple[int, ...]) -> Any:
    """On the host NumPy adds, because torch's order depends on its number of threads."""
    if not is_torch(array):
        return array.sum(over, np.float64, keepdims=True)
    if array.is_cpu:
        return sys.modules["torch"].from_numpy(_summed(array.numpy(), over))
    return array.sum(over, keepdim=True)
