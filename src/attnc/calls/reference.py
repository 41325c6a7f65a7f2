"""The plain formula in float64 NumPy. It shares only the op itself with the compiler."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from attnc.backends.guards import on_deep_stack
from attnc.calls.call import Call
from attnc.ir.dtypes import BY_NAME, I8, U64, Array, saturated
from attnc.op.attention_op import KV_TOKEN, PAGE, SLOT, TOKEN
from attnc.op.formula import INEXACT, Formula, Term, working_type

_SCORES_AT_ONCE = 1 << 22
_TYPES = {"bool": np.bool_, "int": np.int64, "float": np.float64}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide},
    **{"floordiv": np.floor_divide, "mod": np.mod, "min": np.minimum, "max": np.maximum},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"shl": np.left_shift, "shr": np.right_shift, "neg": np.negative, "select": np.where},
    **{name: np.vectorize(getattr(math, name), [np.float64]) for name in ("erf", "erfc")},
    "atan": np.arctan,
    "pow": lambda base, exponent: _whole_power(base, exponent),
    "steer": lambda value, guide: value,
    **{"lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal},
}


@on_deep_stack  # BLAS keeps large buffers on the stack
def reference_results(call: Call, most_rows: int | None = None) -> tuple[Array, Array]:
    """The result, and the lse with the result's dimensions less value_dim.

    With `most_rows`, only about so many evenly spread rows are worked out, and the results are
    masked arrays.
    """
    op = call.op
    lse_dims = [dim for dim in op.out.dims if not set(dim) & set(op.roles.value_dim)]
    out, lse = np.zeros(call.shape("out")), np.zeros([call.count(dim) for dim in lse_dims])
    if most_rows is not None:
        out, lse = np.ma.MaskedArray(out, True), np.ma.MaskedArray(lse, True)
    entries = call.count(op.roles.batch)
    for batch in _spread(entries, most_rows):
        entry = _Entry(call, int(batch))
        rows = _spread(entry.rows, most_rows and max(2, most_rows // entries))
        step = max(1, _SCORES_AT_ONCE // max(1, entry.keys))
        for first in range(0, len(rows), step):
            at, results, sums = entry.attend(rows[first : first + step])
            at |= entry.along(op.roles.value_dim, np.arange(op.value_dim)[None, :])
            _assign(out, [entry.flat(dim, at) for dim in op.out.dims], results)
            _assign(lse, [entry.flat(dim, at) for dim in lse_dims], sums)
    return out, lse


def _spread(count: int, most: int | None) -> Array:
    if most is None or count <= most:
        return np.arange(count)
    return np.unique(np.linspace(0, count - 1, most).round().astype(np.int64))


def _assign(array: Array, indices: list[Any], values: Array) -> None:
    spread = [np.broadcast_to(index, values.shape) for index in indices]
    array[tuple(spread)] = values if spread else values.item()


class _Entry:
    """One position along the batch axes."""

    def __init__(self, call: Call, batch: int) -> None:
        op = self._op = call.op
        self._scalars = call.scalars
        self._arrays = arrays = {name: view.numpy() for name, view in call.tensors.items()}
        self._sizes = sizes = dict(call.sizes)
        self._at = self.along(op.roles.batch, batch)
        self._b = b = self.flat(op.names.batch, self._at)
        for starts, axis in (("q_starts", "q"), ("kv_starts", "k")):
            if starts in arrays:
                sizes[axis] = int(arrays[starts][b + 1] - arrays[starts][b])
        if "kv_lengths" in arrays:
            sizes[op.names.key or ""] = int(arrays["kv_lengths"][b])
        self.rows, self.keys = (
            int(np.prod([sizes[x] for x in role])) for role in (op.roles.query, op.roles.key)
        )
        self._offset = arrays["q_offsets"][b] if "q_offsets" in arrays else call.scalars["q_offset"]
        if call.scalars["from_end"]:
            self._offset = sizes.get(op.names.key or "", 1) - sizes.get(op.names.query or "", 1)
        keys = self._at | self.along(op.roles.key, np.arange(self.keys)[:, None])
        self._k = self._matrix("k", keys, self.keys, op.roles.head_dim)
        self._v = self._matrix("v", keys, self.keys, op.roles.value_dim) * call.scalars["v_scale"]

    def along(self, axes: tuple[str, ...], flat: Any) -> dict[str, Any]:
        at = {}
        for axis in reversed(axes):
            flat, at[axis] = divmod(flat, max(1, self._sizes[axis]))
        return at

    def flat(self, axes: tuple[str, ...], at: Mapping[str, Any]) -> Any:
        index = 0
        for axis in axes:
            index = index * self._sizes[axis] + self._coordinate(axis, at)
        return index

    def _coordinate(self, axis: str, at: Mapping[str, Any]) -> Any:
        if axis == PAGE:
            return self._arrays["page_table"][self._b, at["k"] // self._sizes[SLOT]]
        if axis == SLOT:
            return at["k"] % self._sizes[SLOT]
        if axis == TOKEN:
            return self._arrays["q_starts"][self._b] + at["q"]
        return self._arrays["kv_starts"][self._b] + at["k"] if axis == KV_TOKEN else at[axis]

    def _gather(self, name: str, at: Mapping[str, Any], shape: tuple[int, int]) -> Array:
        array = self._arrays[name]
        if 0 in shape:
            return np.zeros(shape, array.dtype)
        dims = zip(self._op.operands[name].dims, array.shape, strict=True)
        indices = tuple(0 if size == 1 else self.flat(dim, at) for dim, size in dims)
        return np.broadcast_to(array[indices], shape)

    def _matrix(self, name: str, at: dict[str, Any], rows: int, columns: tuple[str, ...]) -> Array:
        count = self._op.static_count(columns)
        at = at | self.along(columns, np.arange(count)[None, :])
        with np.errstate(invalid="ignore"):
            return self._gather(name, at, (rows, count)).astype(np.float64)

    @np.errstate(all="ignore")
    def attend(self, rows: Array) -> tuple[dict[str, Any], Array, Array]:
        op, scalars = self._op, self._scalars
        row_at = self._at | self.along(op.roles.query, rows[:, None])
        scores = self._matrix("q", row_at, len(rows), op.roles.head_dim) @ self._k.T
        scores = self._modified(scores * scalars["scale"], row_at)
        sink = -np.inf
        if "sinks" in self._arrays:
            sink = self._arrays["sinks"][self.flat(op.names.head, row_at)]
        peak = np.maximum(scores.max(axis=1, keepdims=True, initial=-np.inf), sink)
        shift = np.where(peak == -np.inf, 0, peak)
        weights = np.exp(scores - shift)
        total = weights.sum(axis=1, keepdims=True) + np.exp(sink - shift)
        finite = np.isfinite(self._v).all(axis=1)
        weighted = weights[:, finite] @ self._v[finite]
        for key in np.flatnonzero(~finite):  # 0 x NaN is NaN, so hidden terms must be left out
            weighted += np.where(scores[:, [key]] == -np.inf, 0, weights[:, [key]] * self._v[key])
        return row_at, np.where(total == 0, 0, weighted / total), shift + np.log(total)

    def _modified(self, scores: Array, row_at: dict[str, Any]) -> Array:
        op, scalars = self._op, self._scalars
        at = row_at | self.along(op.roles.key, np.arange(self.keys)[None, :])
        p, key = at.get(op.names.query or "", 0) + self._offset, at.get(op.names.key or "", 0)
        named = {"b": self._b, "p": p, "key": key}
        if set(op.names.head) <= set(at):
            named["h"] = self.flat(op.names.head, at)
        visible: Any = np.ones(scores.shape, bool)
        if "softcap" in op.switches:
            scores = scalars["softcap"] * np.tanh(scores / scalars["softcap"])
        if op.score_mod:
            scores = self._evaluate(op.score_mod, scores, named, at)
        if op.mask:
            mask = self._gather("mask", at, visible.shape)
            if op.mask.dtype.is_float:
                scores, mask = scores + mask.astype(np.float64), mask.astype(np.float64) != -np.inf
            visible &= (mask & 1 if op.mask.dtype is I8 else mask).astype(bool)
        if op.band:
            visible &= (p - scalars["left"] <= key) & (key <= p + scalars["right"])
        if op.mask_mod:
            visible &= self._evaluate(op.mask_mod, scores, named, at)
        return np.where(visible, scores, -np.inf)

    def _evaluate(
        self, formula: Formula, score: Array, named: Mapping[Any, Any], at: Mapping[Any, Any]
    ) -> Any:
        def leaf(term: Term, indices: Sequence[Array]) -> Any:
            match term.name:
                case "score":
                    return score
                case "coordinate" | "axis":
                    return (named if term.name == "coordinate" else at)[term.detail]
                case "number" | "wide":
                    return self._scalars[str(term.detail)]
            table = self._arrays[f"table{term.detail}"]
            spots = zip(indices, table.shape, strict=True)
            return table[tuple(np.clip(i, -size, size - 1) for i, size in spots)]

        return evaluate(formula, leaf)


def evaluate(formula: Formula, leaf: Callable[[Term, Sequence[Array]], Any]) -> Array:
    """`leaf` gives the terms that read something, from the values of their inputs."""
    values: list[Array] = []
    for term in formula:
        operands = [values[position] for position in term.inputs]
        value: Any
        if dtype := term.type:
            operands = _as_operands(formula, term, operands)
        if term.name == "const":
            value = term.detail
        elif term.name == "lookup" or not operands:
            value = leaf(term, operands)
        elif term.name == "cast":
            value = saturated(operands[0], np.dtype(_TYPES[term.kind]))
        elif term.name == "narrow":
            value = operands[0].astype(BY_NAME[str(term.detail)].numpy)
        else:
            value = (_FUNCTIONS.get(term.name) or getattr(np, term.name))(*operands)
        if dtype and term.kind == ("float" if dtype.is_float else "int"):
            value = np.asarray(value).astype(dtype.numpy)
        values.append(np.asarray(value).astype(_TYPES[term.kind]))
    return values[-1]


def _as_operands(formula: Formula, term: Term, values: list[Array]) -> list[Array]:
    """For a term that names its type."""
    if term.type is U64:
        return [x.astype(np.uint64) if x.dtype.kind == "i" else x for x in values]
    dtype = working_type(formula, term).numpy
    wide = np.float64 if term.name in INEXACT else dtype
    return [x.astype(dtype).astype(wide) if x.dtype.kind == "f" else x for x in values]


def _whole_power(base: Array, exponent: Array) -> Array:
    inverse = np.where(abs(base) == 1, np.power(base, exponent & 1), 0)
    return np.where(exponent < 0, inverse, np.power(base, np.maximum(exponent, 0)))
