"""The two passes of training, and what an array library needs to put them in its graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from attnc.calls.bind import views_of
from attnc.calls.block_lists import by_keys
from attnc.calls.broadcasts import entries_at_once, finished, in_pieces, wanted, written
from attnc.calls.call import Call
from attnc.calls.dropout import Dropout
from attnc.calls.mods.tracing import NO_MODS, Mods, trace_mods
from attnc.calls.options import flag, frozen
from attnc.calls.plan import plan_for
from attnc.calls.prepare import prepare
from attnc.calls.shapes import check_places
from attnc.errors import InputError, UnsupportedError
from attnc.op.attention_op import PAGE, Backward
from attnc.op.parameters import Options, options_from
from attnc.runtime.arrays.library import Library, is_array, library_of
from attnc.runtime.arrays.view import View, view_of
from attnc.runtime.binder import bound, effect, live

# Whether a card's backward pass takes five products and adds atomically, rather than seven.
_ADDS_ATOMICALLY = False


class Gradients(NamedTuple):
    q: Any
    k: Any = None
    v: Any = None
    mask: Any = None
    sinks: Any = None


class Request(NamedTuple):
    """What both passes must agree on.

    In a graph it is kept without its arrays. The library keeps those, and passes them as inputs:
    the five that have gradients, and then the mods' tables.
    """

    options: Options
    dropout: Dropout | None = None
    mods: Mods = NO_MODS

    def call(self, q: Any, k: Any, v: Any) -> Call:
        options = self.options._replace(return_lse=True, out=None)
        call = prepare(views_of(q, k, v, options), options, self.mods)
        return call if self.dropout is None else self.dropout.added_to(call)

    @bound
    def forward(self, *inputs: Any) -> Any:
        q, k, v = inputs[:3]
        return run_forward(q, k, v, self._completed(inputs))

    def backward(self, needed: Sequence[bool], *known: Any) -> Gradients:
        of_mask, results, inputs = needed[3], known[:4], known[4:]
        found: Gradients | None = self._if_by_rows(of_mask, results, *inputs)
        return found or self._backward(of_mask, by_rows(*results), *inputs)

    @bound
    def _if_by_rows(self, of_mask: bool, known: tuple[Any, ...], *inputs: Any) -> Gradients | None:
        """Most calls have nothing to convert, and so get by with this one binder."""
        is_ready = _is_by_rows(view_of("out", known[0])) and _is_by_rows(view_of("d_out", known[2]))
        return self._backward(of_mask, known, *inputs) if is_ready else None

    @bound
    def _backward(self, of_mask: bool, known: tuple[Any, ...], *inputs: Any) -> Gradients:
        (q, k, v), (options, dropout, mods) = inputs[:3], self._completed(inputs)
        request = Request(options._replace(schedule=None), dropout, mods)  # the forward pass's
        return run_backward(q, k, v, request, known, of_mask, False)

    def _completed(self, inputs: Sequence[Any]) -> Request:
        _, _, _, mask, sinks, *tables = inputs
        sinks = self.options.sinks if sinks is None else sinks
        mods = self.mods._replace(tables=tuple([view_of("a table", x) for x in tables]))
        return Request(self.options._replace(mask=mask, sinks=sinks), self.dropout, mods)


def differentiated(library: Library, q: Any, k: Any, v: Any, options: Options, mods: Mods) -> Any:
    """`attention`, differentiable with respect to Q, K, V, the mask and the sinks."""
    inputs = Gradients(
        q=library.tracked("q", q),
        k=library.tracked("k", k),
        v=library.tracked("v", v),
        mask=None if options.mask is None else library.tracked("mask", options.mask),
        sinks=options.sinks if library_of(options.sinks) is library else None,
    )
    check_differentiable(library, options, **inputs._asdict())
    tables = [
        library.tracked("a table", x.owner if x.library is library else x) for x in mods.tables
    ]
    # All else is read while gradients are on, so any other array that wants one is refused.
    others = options._replace(mask=None, score_mod=None, mask_mod=None)
    others = others if inputs.sinks is None else others._replace(sinks=None)
    request = Request(
        Options(*map(frozen, Options._fields, others)), None, mods._replace(tables=())
    )
    return_lse = flag("return_lse", options.return_lse)
    out, lse = library.differentiate(request, *inputs, *tables, both=return_lse)
    return (out, lse) if return_lse else out


def check_differentiable(library: Library, options: Options, **inputs: Any) -> None:
    if options.out is not None:
        raise UnsupportedError("A result that is written into `out` has no gradient; leave it out.")
    if options.page_table is not None:
        raise UnsupportedError(
            "paged_attention has no backward pass; call it under torch.no_grad(), or gather the "
            "keys and call attention or varlen_attention."
        )
    for name, array in inputs.items():
        if library_of(array) is library and library.wants_gradient(array) and array.itemsize == 1:
            raise UnsupportedError(
                f"{name} requires a gradient, which {array.dtype} is too coarse to hold; "
                "detach it, or convert it to a wider type."
            )


def forward(q: Any, k: Any, v: Any, *, dropout: Dropout | None = None, **options: Any) -> Any:
    """`(out, lse)`, with the options of `attention`. The lse is that from before dropout."""
    given = options_from(options)
    return run_forward(q, k, v, Request(given, dropout, trace_mods(given, q)))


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
    schedule: that of the backward pass, whose tiles `algorithm/backward/program.py` explains
    """
    given = options_from(options)
    request = Request(given, dropout, trace_mods(given, q))
    return run_backward(q, k, v, request, by_rows(out, lse, d_out, d_lse), of_mask, partial)


@bound
def run_forward(q: Any, k: Any, v: Any, request: Request) -> Any:
    return plan_for(request.call(q, k, v), request.options).run()


@bound
def run_backward(
    q: Any, k: Any, v: Any, request: Request, known: tuple[Any, ...], of_mask: bool, partial: bool
) -> Gradients:
    """`known` is what `by_rows` gives."""
    call, options = request.call(q, k, v), request.options
    if PAGE in call.op.indirect:
        raise UnsupportedError(
            "A paged cache has no backward pass, since sequences may share pages; "
            "gather the keys and call attention or varlen_attention."
        )
    results = zip(("out", "lse", "d_out", "d_lse"), known, strict=True)
    tensors = call.tensors | {name: _checked(call, name, x) for name, x in results if x is not None}
    check_places(tensors)
    inputs = Gradients(q, k, v, options.mask if of_mask else None, options.sinks)
    given = {name: x for name, x in inputs._asdict().items() if x is not None}
    for name in "kv":
        if name not in tensors or call.op.is_quantised(name):
            del given[name]
    gradients = {name: wanted(call, name, x, partial=partial) for name, x in given.items()}
    entries = entries_at_once(call, gradients)
    if entries is not None and (of := gradients.get("mask")):  # its pieces may be added up
        gradients["mask"] = of._replace(operand=of.operand._replace(dtype=call.op.sum_type))
    operands = {f"d_{name}": of.operand for name, of in gradients.items()}
    out, d_out = (
        call.op.operands["out"]._replace(dtype=tensors[x].dtype) for x in ("out", "d_out")
    )
    op = replace(call.op, regime="many", backward=Backward(d_out, **operands))
    op = op if op.weights else replace(op, out=out)
    may_be_on_card = tensors["q"].place is not None or options.target is not None
    if may_be_on_card and live(_may_add_atomically)(tensors["q"].library):
        op = replace(op, unordered=True)
    scalars = call.scalars | {"all_keys": not partial}
    if op.listing:
        tensors |= by_keys(tensors["key_blocks"])
        scalars["all_listed"] = tensors["sorted_blocks"].shape[2]
    call = Call(op, call.sizes, tensors, scalars)
    if entries is None:
        pairs = zip(written(call, options), gradients.values(), strict=True)
        found = [finished(call, *pair) for pair in pairs]
    else:
        totals = in_pieces(call, gradients, entries, options)
        found = [totals[at] for at in range(len(gradients))]
    return Gradients(**dict(zip(gradients, found, strict=True)))


def _may_add_atomically(library: Library) -> bool:
    return _ADDS_ATOMICALLY and not library.is_deterministic()


def by_rows(out: Any, lse: Any, d_out: Any, d_lse: Any) -> tuple[Any, ...]:
    """Kernels read a result's last dimension as adjacent. The gradient of a sum is not."""
    return _by_rows("out", out), lse, _by_rows("d_out", d_out), d_lse


def _is_by_rows(view: View) -> bool:
    return view.strides_bytes[-1:] in ((), (view.dtype.size_bytes,))


@bound
def _by_rows(name: str, array: Any) -> Any:
    if _is_by_rows(view := view_of(name, array)):
        return array
    return effect(view.library.converted)(array if is_array(array) else view.numpy(), view.dtype)


def _checked(call: Call, name: str, array: Any) -> View:
    """A result of the forward pass, or its gradient."""
    view, result = view_of(name, array), name.removeprefix("d_")
    if view.shape != call.shape(result):
        raise InputError(f"{name} has shape {view.shape}, but must have {call.shape(result)}.")
    if not view.dtype.is_float or (result == "lse" and view.dtype is not call.op.sum_type):
        wanted = call.op.operands[result].dtype
        raise InputError(f"{name} has type {view.dtype}; convert it to {wanted}.")
    return view
