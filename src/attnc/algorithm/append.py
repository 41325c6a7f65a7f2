"""The program behind `attnc.append` and `attnc.quantize`.

    scales   if each belongs to one token: the least that keeps its run within range
    zeros    likewise: the one that centres its run in the range
    values   x / scale + zero, with both as they are stored

An item is one token, and a tile of heads. It checks the indices that it writes by, since those on
a card have met no other check. A sequence that does not fit is left out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from attnc.algorithm.addressing import unravel
from attnc.algorithm.encoding import encoded, range_of
from attnc.algorithm.searching import first_not
from attnc.ir import ops
from attnc.ir.builder import Builder, building
from attnc.ir.dtypes import F16, F32, INDEX, U4X2, U8
from attnc.ir.nodes import Axis, Program, Tensor, Value
from attnc.op.append_op import AppendOp
from attnc.op.attention_op import Scaling

_HEADS, _COLUMNS = 16, 128
_LARGEST_F16, _HALF_THE_LEAST_F16 = 65504, 2.0**-25


def append(op: AppendOp) -> Program:
    with building() as builder:
        _Append(builder, op)
        return builder.finish("tile")


class _Token(NamedTuple):
    source: tuple[Value, Value]  # its batch entry and its number, among what is new
    place: tuple[Value, Value]  # its batch entry and position, or its page and slot


class _Append:
    def __init__(self, builder: Builder, op: AppendOp) -> None:
        self._builder, self._op, self._size = builder, op, builder.scalar
        is_coded = op.cache.size_bytes == 1 and (op.scales or op.cache is not op.new)
        units = {name: 3 if name in op.adjacent else None for name in ("cache", "new")}
        tensors = [
            Tensor("cache", U8 if is_coded else op.cache, 4, units["cache"], written=True),
            Tensor("new", op.new, 4, units["new"]),
            Tensor("kv_lengths", op.index_type, 1, 0),
            *[Tensor("q_starts", op.index_type, 1, 0)] * op.is_packed,
            *([Tensor("page_table", op.page_type, 2)] if op.page_type else []),
            *(
                Tensor(x.name, x.dtype, 4, x.unit_dim, x.name in op.computed)
                for x in (op.scales, op.zeros)
                if x
            ),
        ]
        self._tensors = {tensor.name: builder.declare(tensor) for tensor in tensors}
        for scaling, find in ((op.scales, self._find_scales), (op.zeros, self._find_zeros)):
            if scaling and scaling.name in op.computed:
                self._add_kernel(scaling.name, self._size("heads") // self._run(scaling, 1), find)
        self._add_kernel("values", self._size("heads"), self._encode if is_coded else self._copy)

    def _add_kernel(
        self, name: str, heads: Value, work: Callable[[_Token, Axis, Value], None]
    ) -> None:
        tiles = ops.ceil_div(heads, _HEADS)

        def run(item: Value) -> None:
            number, tile = unravel(item, [tiles])
            axis = ops.span("head", _HEADS, ops.minimum(heads - tile * _HEADS, _HEADS))
            self._with_token(number, lambda x: work(x, axis, tile * _HEADS + ops.iota(axis)))

        tokens = self._size("tokens") * (1 if self._op.is_packed else self._size("sequences"))
        self._builder.kernel(name, tokens * tiles, run)

    def _index(self, name: str, *indices: Value) -> Value:
        return ops.load(self._tensors[name], indices).to(INDEX)

    def _with_token(self, number: Value, work: Callable[[_Token], None]) -> None:
        count = self._size("tokens")
        if self._op.is_packed:
            last = self._size("sequences") - 1
            b = first_not(lambda i: self._index("q_starts", i + 1) <= number, ops.const(0), last)
            start, source = self._index("q_starts", b), (ops.const(0), number)
            step, count = number - start, self._index("q_starts", b + 1) - start
        else:
            b, step = unravel(number, [count])
            source = b, step
        length, position = self._index("kv_lengths", b), self._index("kv_lengths", b) + step
        fits = (step >= 0) & (step < count) & (length >= 0) & (length <= self._size("room") - count)

        def in_its_page() -> None:
            slots = self._size("page_size")
            page = self._index("page_table", b, position // slots)
            exists = (page >= 0) & (page < self._size("pages"))
            ops.when(exists, lambda: work(_Token(source, (page, position % slots))))

        ops.when(
            fits, in_its_page if self._op.page_type else lambda: work(_Token(source, (b, position)))
        )

    def _run(self, scaling: Scaling, dim: int) -> Value:
        run = scaling.runs[dim]
        return self._size(scaling.run_name(dim)) if run is None else ops.const(run)

    def _new(self, token: _Token, head: Value, column: Value) -> Value:
        return ops.load(self._tensors["new"], [token.source[0], head, token.source[1], column])

    def _entry(self, scaling: Scaling, token: _Token, head: Value, column: Value) -> Value:
        """The one that covers this element."""
        indices = token.place[0], head, token.place[1], column
        places = [
            index // self._run(scaling, dim) if scaling.runs[dim] != 0 else ops.const(0)
            for dim, index in enumerate(indices)
        ]
        return ops.load(self._tensors[scaling.name], places).to(F32)

    def _store(self, name: str, token: _Token, head: Value, column: Value, x: Value) -> None:
        ops.store(self._tensors[name], [token.place[0], head, token.place[1], column], x)

    def _in_steps(self, token: _Token, head: Value, column: Value) -> Value:
        assert self._op.scales is not None
        scale = self._entry(self._op.scales, token, head, column)
        return ops.where(scale.eq(0), 0, self._new(token, head, column).to(F32) / scale)

    def _by_runs(
        self,
        scaling: Scaling,
        axis: Axis,
        entries: Value,
        element: Callable[[Value, Value], Value],
        use: Callable[[Value, Value, Value], None],
    ) -> None:
        """`use` gets a column of entries, and for each the least and greatest of 0 and its run.

        Both are NaN if an element is not finite.
        """
        heads, width = self._run(scaling, 1), scaling.runs[3]
        assert width

        def of_column(entry: Value) -> None:
            def of_head(step: Value, ends: Sequence[Value]) -> Sequence[Value]:
                def of_piece(start: Value, ends: Sequence[Value]) -> Sequence[Value]:
                    along = _columns(width, start)
                    x = element(entries * heads + step, entry * width + start + ops.iota(along))
                    least, greatest = (ops.reduce(how, x, along) for how in ("min", "max"))
                    flaw = ends[2] + ops.reduce("add", x * 0, along)
                    return ops.minimum(least, ends[0]), ops.maximum(greatest, ends[1]), flaw

                return ops.loop(0, width, _COLUMNS, ends, of_piece)

            zeros = [ops.full((axis,), 0, F32)] * 3
            least, greatest, flaw = ops.loop(0, heads, 1, zeros, of_head)
            use(entry, least + flaw, greatest + flaw)

        ops.repeat(0, self._op.columns // width, 1, of_column)

    def _find_scales(self, token: _Token, axis: Axis, entries: Value) -> None:
        op, (low, high) = self._op, range_of(self._op.cache)
        scales, zeros = op.scales, op.zeros
        assert scales is not None
        is_centred = zeros is not None and zeros.name in op.computed

        def element(head: Value, column: Value) -> Value:
            x = self._new(token, head, column).to(F32)
            if is_centred:
                return x / (high - low)
            zero = self._entry(zeros, token, head, column) if zeros else ops.const(0, F32)
            room = ops.where(x < 0, (-high if low == -high - 1 else low) - zero, high - zero)
            return ops.where(room.eq(0), x * 0, x / room)

        def store(column: Value, least: Value, greatest: Value) -> None:
            scale = greatest
            if is_centred:  # a zero that covers other elements may lie anywhere near the middle
                scale = greatest - least if op.are_alike else 2 * ops.maximum(-least, greatest)
            if scales.dtype is F16:
                scale = ops.minimum(_LARGEST_F16, scale + _HALF_THE_LEAST_F16)
            self._store(scales.name, token, entries, column, scale)

        self._by_runs(scales, axis, entries, element, store)

    def _find_zeros(self, token: _Token, axis: Axis, entries: Value) -> None:
        zeros, middle = self._op.zeros, sum(range_of(self._op.cache)) / 2
        assert zeros is not None

        def store(column: Value, least: Value, greatest: Value) -> None:
            zero = middle - (least + greatest) / 2
            stored = zero if zeros.dtype.is_float else encoded(zero, zeros.dtype)
            self._store(zeros.name, token, entries, column, stored)

        self._by_runs(zeros, axis, entries, lambda *at: self._in_steps(token, *at), store)

    def _copy(self, token: _Token, axis: Axis, head: Value) -> None:
        self._fill(token, head, self._op.columns, lambda column: self._new(token, head, column))

    def _encode(self, token: _Token, axis: Axis, head: Value) -> None:
        op = self._op

        def code(column: Value) -> Value:
            if not op.scales:
                return encoded(self._new(token, head, column).to(F32), op.cache)
            x = self._in_steps(token, head, column)
            x = x + self._entry(op.zeros, token, head, column) if op.zeros else x
            return encoded(x, op.cache)

        if op.cache is U4X2:
            self._fill(token, head, op.columns // 2, lambda x: code(2 * x) | code(2 * x + 1) << 4)
        else:
            self._fill(token, head, op.columns, code)

    def _fill(self, token: _Token, head: Value, count: int, of: Callable[[Value], Value]) -> None:
        def store(start: Value) -> None:
            column = start + ops.iota(_columns(count, start))
            self._store("cache", token, head, column, of(column))

        ops.repeat(0, count, _COLUMNS, store)


def _columns(count: int, start: Value) -> Axis:
    size = min(count, _COLUMNS)
    return ops.span("column", size, size if count % size == 0 else ops.minimum(count - start, size))
