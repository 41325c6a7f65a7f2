"""Values of the lowering's own, which the program's loops and branches must pass on."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from attnc.ir import ops
from attnc.ir.nodes import Operand, Value


class Ledger(dict[Hashable, Value]):
    """A block may change entries, but leaves the same ones as it found."""

    def branch(
        self,
        condition: Value,
        then: Callable[[], Sequence[Value]],
        otherwise: Callable[[], Sequence[Value]],
    ) -> Sequence[Value]:
        before = list(self.values())

        def arm(body: Callable[[], Sequence[Value]]) -> list[Value]:
            self._take(before)
            return [*body(), *self.values()]

        return self._take(ops.branch(condition, lambda: arm(then), lambda: arm(otherwise)))

    def loop(
        self,
        start: Operand,
        stop: Operand,
        step: int,
        initial: Sequence[Value],
        body: Callable[[Value, Sequence[Value]], Sequence[Value]],
    ) -> Sequence[Value]:
        def trip(index: Value, carried: Sequence[Value]) -> list[Value]:
            return [*body(index, self._take(carried)), *self.values()]

        return self._take(ops.loop(start, stop, step, [*initial, *self.values()], trip))

    def _take(self, values: Sequence[Value]) -> Sequence[Value]:
        """The last of `values` are the entries. Gives the others."""
        count = len(values) - len(self)
        self.update(zip(list(self), values[count:], strict=True))
        return values[:count]
