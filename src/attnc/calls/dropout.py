"""Dropout's probability and seed, checked and added to a call."""

from __future__ import annotations

import math
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

from attnc.calls.call import Call
from attnc.calls.indexing import indices
from attnc.calls.options import real
from attnc.calls.shapes import check_places
from attnc.errors import InputError
from attnc.op.parameters import Options
from attnc.runtime.arrays.library import is_array, is_resident, library_of
from attnc.runtime.arrays.view import View, view_of
from attnc.runtime.binder import step


class Dropout(NamedTuple):
    """Each weight is dropped with probability `p`. The seed and the shapes decide which.

    The seed is an integer, or an integer array of one element. If that lies on the call's card the
    kernel loads it, so nothing waits, and a graph's replay sees what it holds by then.
    """

    p: float
    seed: Any
    repeats: tuple[int, ...] = ()  # which batch axes have the same weights dropped all along them

    def added_to(self, call: Call) -> Call:
        tensors, scalars = call.tensors, call.scalars | _rate(self.p)
        scalars["v_scale"] *= call.scalars["v_scale"]
        loads_seed = is_resident(self.seed) and is_resident(tensors["q"].owner)
        if loads_seed:
            seed = indices("The dropout seed", _one_integer(self.seed).owner)
            strides_bytes = (seed.dtype.size_bytes,)
            tensors = tensors | {"seed": seed._replace(shape=(1,), strides_bytes=strides_bytes)}
            check_places(tensors)
        elif is_array(self.seed):
            _one_integer(self.seed)
            scalars |= _halves(self.seed.item())
        else:
            scalars |= _halves(self.seed)
        repeats = tuple([call.op.names.batch[at] for at in self.repeats])
        op = call.op
        if (op.dropout, op.loads_seed, op.drops_alike) != (True, loads_seed, repeats):
            op = replace(op, dropout=True, loads_seed=loads_seed, drops_alike=repeats)
        return Call(op, call.sizes, tensors, scalars)


def drops(chance: Any) -> bool:
    return chance is not None and real("dropout", chance) != 0


def seeded(q: Any, options: dict[str, Any]) -> dict[str, Any]:
    """With a seed from the generator of q's library, if dropout needs one and that has one."""
    if options.get("seed") is not None or not drops(options.get("dropout")):
        return options
    return options | {"seed": library_of(q).drawn_seed(q)}


def with_dropout(call: Call, options: Options) -> Call:
    """As the options `dropout` and `seed` ask."""
    if not drops(options.dropout):
        return Dropout(0.0, 0).added_to(call) if call.op.dropout else call
    if options.seed is None:
        _rate(options.dropout)
        raise InputError("dropout needs a seed here; give an integer, or an array that holds one.")
    return Dropout(options.dropout, options.seed).added_to(call)


@step
def _rate(given: Any) -> dict[str, float]:
    if not 0 <= (p := real("The dropout probability", given)) <= 1:
        raise InputError(f"The dropout probability is {given}; give one from 0 to 1.")
    return {
        "first_head": 0,
        "drop_below": _signed(min(round(p * 2**32), 2**32 - 1)),
        "v_scale": 1 / (1 - p) if p < 1 else 0.0,
    }


def _one_integer(seed: Any) -> View:
    view = view_of("The dropout seed", seed)
    if not view.dtype.is_integer or math.prod(view.shape) != 1:
        raise InputError(
            f"The dropout seed has type {view.dtype.long_name} and shape {view.shape}; "
            "give an integer, or an integer array of one element."
        )
    return view


@step
def _halves(seed: Any) -> dict[str, float]:
    if not isinstance(seed, Integral):
        raise InputError(
            f"The dropout seed is {seed!r}; give an integer, or an integer array of one element."
        )
    return {"seed_low": _signed(int(seed)), "seed_high": _signed(int(seed) >> 32)}


def _signed(word: int) -> int:
    """The lowest 32 bits, since not every GPU has longer integers."""
    return (word + 2**31) % 2**32 - 2**31
