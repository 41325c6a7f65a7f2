"""Placed kernels as text. Values have the names that printed tile IR gives them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from attnc.backends.cpu.lower.steps import Control, Nest, Sink, Step
from attnc.ir.nodes import Program
from attnc.ir.printer import Printer


def print_steps(program: Program, placed: Sequence[Sequence[Step]]) -> str:
    printer, lines = Printer(), []
    printer.program(program)
    for kernel, steps in zip(program.kernels, placed, strict=True):
        lines += [f"kernel {kernel.name}", *_steps(printer, steps, "  ")]
    return "\n".join(lines) + "\n"


def _steps(printer: Printer, steps: Sequence[Step], indent: str) -> Iterator[str]:
    for step in steps:
        if isinstance(step, Nest):
            sinks = ", ".join(_sink(printer, sink) for sink in step.sinks)
            yield f"{indent}{_loops(step)}: {sinks} from [{printer.names(step.sources)}]"
        elif isinstance(step, Control):
            for position, block in enumerate(step.blocks):
                head = f"{step.op.name} {printer.names(step.op.operands[:2])}"
                if body := list(_steps(printer, block, indent + "  ")):
                    yield from (indent + (f"unless{head[2:]}" if position else head), *body)


def _loops(nest: Nest) -> str:
    text = f"{list(nest.axes)} {nest.width} lanes of {nest.lane}"
    if product := nest.product:
        form = product.packing.unit if product.packing else "dot" if product.dot else "outer"
        text += f", {form} product over {product.over} in blocks of {product.block_rows} rows"
    return text + (f", turned to {nest.turned}" if nest.turned else "")


def _sink(printer: Printer, sink: Sink) -> str:
    value = printer.name(sink.value)
    if sink.op and sink.op.name == "store":
        return f"{sink.op.attrs['tensor']} = {value}"
    if sink.op:
        return f"{printer.names(sink.op.results)} = {sink.op.attrs['how']}({value})"
    if sink.into and sink.into.packing:
        return f"{value} packed along {sink.into.packing.over}"
    is_copy = sink.into and sink.into.tile is not sink.value
    return f"{printer.name(sink.into.tile)} = {value}" if sink.into and is_copy else value
