"""One op with seeded random inputs, on which any of its kernels can be checked and timed."""

from __future__ import annotations

import time
from typing import Any

import numpy as np

from attnc.calls.description import Description
from attnc.calls.kernel import Kernel
from attnc.calls.wrapped import laid_out
from attnc.tools.checking import Verdict, against_reference, sampled_reference
from attnc.tools.random_inputs import random_inputs

SHORTEST_SAMPLE_SECONDS = 0.008  # many short turns cancel drift better than a few long ones


class Bench:
    def __init__(self, described: Description) -> None:
        self._inputs = random_inputs(described)
        if not described.wiring:
            op, pairs = described.op, zip(self._inputs, described.arguments, strict=True)
            self._inputs = [
                x if op.is_quantised(each.name) else laid_out(x, op.operands[each.name])
                for x, each in pairs
            ]
        self._described = described
        self._call = described.bind(self._inputs, self._options(), refit=False).call
        self.sizes = self._call.sizes
        self._reference = sampled_reference(self._call)

    def check(self, kernel: Kernel) -> Verdict:
        call = kernel._description.bind(self._inputs, self._options(), refit=False).call
        results: Any = kernel._plan(call).run()
        several = results if isinstance(results, tuple) else (results,)
        named = dict(zip(call.op.results, several, strict=True))
        return against_reference(self._call, named, kernel._compiled.target, self._reference)

    def seconds(self, kernel: Kernel) -> float:
        """One sample of a call's time. Operands stay on a device only while it is taken."""
        with kernel._timed(*self._inputs, **self._options()) as run:
            if kernel._compiled.plan:
                run()  # a driver may put off its copying and compiling until now
            started = time.perf_counter()
            run()
            if (elapsed := time.perf_counter() - started) >= SHORTEST_SAMPLE_SECONDS:
                return elapsed
            # A short call has mostly timed the waking of idle cores and the filling of caches.
            started, calls = time.perf_counter(), 0
            while not calls or elapsed < SHORTEST_SAMPLE_SECONDS:
                run()
                calls, elapsed = calls + 1, time.perf_counter() - started
            return elapsed / calls

    def _options(self) -> dict[str, Any]:
        if not self._described.needs_out:
            return {}
        out = self._described.op.out
        return {"out": laid_out(np.zeros(self._described.shape("out"), out.dtype.numpy), out)}
