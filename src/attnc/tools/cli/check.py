"""Compare a result with what the user expects."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from attnc.ir.dtypes import Array, DType
from attnc.runtime.arrays.view import element_type
from attnc.tools.checking import Verdict, differences
from attnc.tools.cli.tensors import type_of

_IREE_TOLERANCES = {"f16": 1e-3, "bf16": 1e-2}


def against_expected(got: Array, wanted: Array, tolerances: Mapping[str, float | None]) -> Verdict:
    if got.shape != wanted.shape:
        return Verdict(False, f"it is {type_of(got)}, but {type_of(wanted)} was expected")
    allowed = _tolerance(element_type("A result", got.dtype), tolerances)
    errors = differences(got, wanted)
    text = f"largest error {errors.max(initial=0):.2g}, allowed {allowed:.2g}"
    if not (wrong := int((errors > allowed).sum())):
        return Verdict(True, text)
    worst = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
    return Verdict(
        False,
        f"{text}; {wrong:,} of {errors.size:,} elements differ, and {list(worst)} is "
        f"{float(got[worst]):.6g} where {float(wanted[worst]):.6g} was expected",
    )


def _tolerance(dtype: DType, given: Mapping[str, float | None]) -> float:
    chosen = given.get(dtype.name)
    return _IREE_TOLERANCES.get(dtype.name, 1e-4) if chosen is None else chosen
