"""Programs as text, for people."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from attnc.ir.nodes import Axis, Block, Op, Program, Tensor, Value


class Printer:
    """Gives each value a name when it first meets it. Constants are written in place."""

    def __init__(self) -> None:
        self._names: dict[Value, str] = {}
        self._uses: Counter[str] = Counter()

    def name(self, value: Value) -> str:
        if value.constant is not None:
            return repr(value.constant)
        if value not in self._names:
            label = value.label or ""
            count = self._uses[label]
            self._uses[label] += 1
            suffix = f".{count}" if label and count else "" if label else str(count)
            self._names[value] = f"%{label}{suffix}"
        return self._names[value]

    def names(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.name, values))

    def axis(self, axis: Axis) -> str:
        extent = "" if axis.extent is None else f"{self.name(axis.extent)} of "
        return f"{axis.name}: {extent}{axis.size}"

    def typed(self, values: Iterable[Value]) -> str:
        def one(value: Value) -> str:
            axes = f"[{', '.join(map(self.axis, value.axes))}]" if value.axes else ""
            return f"{self.name(value)}: {value.dtype}{axes}"

        return ", ".join(map(one, values))

    def header(self, op: Op) -> str:
        """One operation, without the blocks inside it."""
        results = f"{self.typed(op.results)} = " if op.results else ""
        attrs = " ".join(f"{key}={value}" for key, value in op.attrs.items())
        return " ".join(filter(None, [results + op.name, self.names(op.operands), attrs]))

    def block(self, block: Block, indent: str) -> Iterator[str]:
        for op in block.ops:
            if op.name == "const":
                continue
            yield indent + self.header(op)
            for position, inner in enumerate(op.blocks):
                if position and (inner.ops or inner.yields):
                    yield indent + ("else" if op.name == "if" else "beside")
                if inner.arguments:
                    yield f"{indent}with {self.names(inner.arguments)}"
                yield from self.block(inner, indent + "  ")
        if block.yields:
            yield f"{indent}yield {self.names(block.yields)}"

    def tensor(self, tensor: Tensor) -> str:
        dims = ["unit" if dim == tensor.unit_dim else "?" for dim in range(tensor.rank)]
        shape = ", ".join(dims) if tensor.shape is None else self.names(tensor.shape)
        kind = "workspace" if tensor.shape is not None else "output" if tensor.written else "input"
        return f"{kind} {tensor}: {tensor.dtype}[{shape}]"

    def program(self, program: Program) -> str:
        lines = [f"{program.level} program", *map(self.tensor, program.tensors)]
        lines += self.block(program.prelude, "")
        lines += map(self.tensor, program.workspaces)
        for kernel in program.kernels:
            item, items = self.names(kernel.body.arguments), self.name(kernel.items)
            waves = "" if kernel.wave is None else f" in waves of {self.name(kernel.wave)}"
            lines += ["", f"kernel {kernel.name} for {item} below {items}{waves}"]
            lines += self.block(kernel.body, "  ")
        return "\n".join(lines) + "\n"


def print_program(program: Program) -> str:
    return Printer().program(program)
