"""From the softmax state over all of a row's keys to the op's results."""

from __future__ import annotations

import math

from attnc.algorithm import softmax
from attnc.algorithm.addressing import Coordinates, Entry
from attnc.algorithm.scores import Run
from attnc.algorithm.softmax import Softmax
from attnc.ir import ops


def finish(entry: Entry, rows: Coordinates, columns: Run, state: Softmax) -> None:
    problem = entry.problem
    op, sinks = problem.op, problem.tensors["sinks"]

    def with_sink() -> Softmax:
        logit = ops.load(sinks, [problem.flat(op.names.head, {**entry.at, **rows})])
        return softmax.merge(state, softmax.single(logit, ops.const(0, op.sum_type)))

    final = Softmax(*ops.branch(ops.present(sinks), with_sink, lambda: state))
    if op.running:
        _hand_on(entry, rows, columns, final)
        return
    result, lse = softmax.finish(final, problem.factor("v_scale"))
    entry.store("out", {**rows, **columns.at}, result)
    if op.lse:
        ops.when(columns.start.eq(0), lambda: entry.store("lse", rows, lse))


def _hand_on(entry: Entry, rows: Coordinates, columns: Run, state: Softmax) -> None:
    """Merge with the caller's state, whose peak is in units of log 2, and store all of it."""
    at, dtype = {**rows, **columns.at}, entry.problem.op.sum_type
    old_max, total, weighted = (
        entry.load(name, at).to(dtype) for name in ("old_max", "old_sum", "old_out")
    )
    old = Softmax(old_max * math.log(2), total, weighted)
    new = softmax.merge(state, old)
    entry.store("out", at, new.weighted)

    def store_rows() -> None:
        entry.store("max", at, ops.where(new.peak.eq(old.peak), old_max, new.peak / math.log(2)))
        entry.store("sum", at, new.total)

    ops.when(columns.start.eq(0), store_rows)
