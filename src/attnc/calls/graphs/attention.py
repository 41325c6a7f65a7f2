"""Any call of attention, as the operators `attnc::call` and `attnc::call_backward`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnc.calls.bind import NO_VALUES
from attnc.calls.dropout import Dropout, drops
from attnc.calls.gradients import by_rows, check_differentiable, run_backward, run_forward
from attnc.calls.graphs import folding
from attnc.calls.graphs.keeping import kept_seed
from attnc.calls.graphs.operators import define, last_node, node
from attnc.calls.graphs.results import empty_gradients, empty_results
from attnc.calls.graphs.stored import SCHEMA, Stored, as_tensor, read, seed_in
from attnc.calls.mods.tracing import traced_with
from attnc.calls.options import checked_schedule, flag
from attnc.calls.quantized import Quantized
from attnc.errors import InputError, UnsupportedError
from attnc.op.parameters import Options
from attnc.runtime.arrays.library import differentiating
from attnc.runtime.arrays.torch_tensors import LIBRARY, refuse_derivatives, unread
from attnc.runtime.arrays.view import element_type
from attnc.runtime.binder import bound


def attend(q: Tensor, k: Any, v: Any, options: Options) -> Any:
    """`attention` and its kin, while torch traces or transforms them."""
    q = as_tensor("q", q)
    k, v, stored = stored_call(q, k, v, options)
    if differentiating(q, k, v, options.mask, options.sinks):
        check_differentiable(
            LIBRARY, options, q=q, k=k, v=v, mask=options.mask, sinks=options.sinks
        )
    return delivered(forward(q, k, v, *stored.arguments()), options)


def stored_call(
    q: Tensor, k: Any, v: Any, options: Options, *, gives_numbers: bool = False
) -> tuple[Tensor, Tensor, Stored]:
    """The operator's K and V, and all else."""
    with unread(gives_numbers=gives_numbers):
        mods = traced_with(options, element_type("q", q.dtype), LIBRARY, (q.numel() == 0) is True)
    given = options._replace(score_mod=None, mask_mod=None, out=None, return_lse=False)
    checked_schedule(given.schedule)
    for name, value in given._replace(mask=None, sinks=None)._asdict().items():
        for part in value if isinstance(value, list | tuple) else [value]:
            if isinstance(part, Tensor):
                refuse_derivatives(name, part)
    dropout = None
    if isinstance(given.dropout, torch.SymFloat) or drops(given.dropout):
        dropout = Dropout(
            given.dropout, LIBRARY.drawn_seed(q) if given.seed is None else given.seed
        )
    caches = {name: x for name, x in (("k", k), ("v", v)) if isinstance(x, Quantized)}
    for name, cache in caches.items():
        for part in (cache.values, cache.scale, cache.zero):
            if isinstance(part, Tensor):
                refuse_derivatives(f"A part of the Quantized {name}", part)
    stored = Stored(
        given._replace(dropout=None, seed=None),
        mods.formulas,
        mods.numbers,
        [x.owner for x in mods.tables],
        dropout,
        scalings={name: (x.scale, x.zero, x.bits) for name, x in caches.items()},
        weighs=isinstance(v, NO_VALUES.__class__),
        seeded=dropout is not None and given.seed is not None,
    )
    k = as_tensor("k", k.values if "k" in caches else k)
    v = q.new_empty(0) if stored.weighs else as_tensor("v", v.values if "v" in caches else v)
    return k, v, stored


def delivered(results: Sequence[Tensor], options: Options) -> Any:
    """An operator's results, as `out` and `return_lse` ask for them."""
    out, lse = results
    out = out if options.out is None else _written(options.out, out)
    return (out, lse) if flag("return_lse", options.return_lse) else out


def _written(out: Any, result: Tensor) -> Any:
    if not isinstance(out, Tensor):
        raise InputError(f"out is a {type(out).__name__}; in a graph, pass a torch tensor.")
    refuse_derivatives("out", out)
    if (out.dtype, out.device) != (result.dtype, result.device) or out.shape != result.shape:
        raise InputError(
            f"out has type {out.dtype} and shape {tuple(out.shape)} on {out.device}, but must have "
            f"{result.dtype} and {tuple(result.shape)} on {result.device}."
        )
    return out.copy_(result)


# A binder takes a list for data, so these pass each array and each integer on its own.
def _forward_kernel(
    q: Any, k: Any, v: Any, mask: Any, sinks: Any, arrays: Any, integers: Any, text: str
) -> Any:
    arrays, integers = arrays or (), integers or ()  # AOTInductor gives None for an empty list
    return _run_forward(text, len(arrays), q, k, v, mask, sinks, *arrays, *integers)


def _backward_kernel(*arguments: Any) -> tuple[Tensor, ...]:
    out, lse, d_out, d_lse, of_mask, *inputs, arrays, integers, text = arguments
    arrays, integers, known = arrays or (), integers or (), by_rows(out, lse, d_out, d_lse)
    found = _run_backward(known, of_mask, text, len(arrays), *inputs, *arrays, *integers)
    return tuple(
        out.new_empty(0) if x is None or like is None else x.to(like.dtype)
        for x, like in zip(found, inputs, strict=True)
    )


@bound
def _run_forward(text: str, count: int, q: Any, k: Any, v: Any, *others: Any) -> Any:
    stored = read_flat(text, count, *others)
    return run_forward(q, *stored.operands(k, v), stored.request(q))


@bound
def _run_backward(known: Any, of_mask: bool, text: str, count: int, *inputs: Any) -> Any:
    (q, k, v), stored = inputs[:3], read_flat(text, count, *inputs[3:])
    stored = stored._replace(options=stored.options._replace(schedule=None))  # the forward pass's
    k, v = stored.operands(k, v)
    return run_backward(q, k, v, stored.request(q), known, of_mask, stored.partial)


def read_flat(text: str, count: int, mask: Any, sinks: Any, *others: Any) -> Stored:
    return read(mask, sinks, others[:count], others[count:], text)


class _Passes:
    """Its inputs are the operator's tensors, with those of `arrays` one by one."""

    def __init__(self, below: Any, integers: Sequence[Any], text: str) -> None:
        self._below, self._plain = below, (integers, text)

    def forward(self, *inputs: Any) -> Any:
        return self._below(*inputs[:5], list(inputs[5:]), *self._plain)

    def backward(self, needed: Sequence[bool], *known: Any) -> Any:
        if any(needed[5:]):
            raise UnsupportedError(
                "A tensor that a mod captures, or that is given as an option, requires a gradient; "
                "attnc gives one only to q, k, v, mask and sinks, so detach it."
            )
        return backward(*known[:4], needed[3], *known[4:9], list(known[9:]), *self._plain)


def _differentiated(below: Any, *arguments: Any) -> Any:
    *inputs, arrays, integers, text = arguments
    return node(_Passes(below, integers, text), *inputs, *(arrays or ()))


def _with_kept_seed(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    *inputs, arrays, integers, text = arguments
    if not arrays or (seed := seed_in(arrays, text)) is None:
        return arguments
    return *inputs, [kept_seed(x) if x is seed else x for x in arrays], integers, text


def _backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    of_mask, q, k, v, mask, sinks = arguments[4:10]
    k, v = (x if isinstance(x, Tensor) else None for x in read(*arguments[8:]).operands(k, v))
    return empty_gradients(q, k, v, mask if of_mask else None, sinks)


def _mapped_forward(info: Any, dims: Any, *arguments: Any) -> Any:
    q, k, v, *others = folding.marked(arguments, dims)
    return folding.forward(info.batch_size, q, k, v, read(*others)), 0


def _mapped_backward(info: Any, dims: Any, *arguments: Any) -> Any:
    given = folding.marked(arguments, dims)
    return folding.backward(info.batch_size, given[:4], given[4], given[5:8], read(*given[8:])), 0


forward = define(
    f"call({SCHEMA}) -> (Tensor, Tensor)",
    _forward_kernel,
    lambda q, k, v, *others: empty_results(q, k, v, read(*others)),
    batched=_mapped_forward,
    differentiated=_differentiated,
    always=_with_kept_seed,
)
backward = define(
    "call_backward(Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, bool of_mask, "
    f"{SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _backward_kernel,
    _backward_shapes,
    batched=_mapped_backward,
    differentiated=last_node,
)
