"""Turn placed and planned kernels into lane IR for a CPU.

The result's prelude yields the bytes of workspace that a call needs.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from attnc.backends.cpu.lower.evaluate import Context, Evaluator
from attnc.backends.cpu.lower.microkernel import MicroKernel
from attnc.backends.cpu.lower.nests import emit_nest
from attnc.backends.cpu.lower.packing import emit_packing
from attnc.backends.cpu.lower.plan import Plan
from attnc.backends.cpu.lower.steps import Control, Nest, Sink, Step, nests_in
from attnc.backends.cpu.lower.units import unit_kernel
from attnc.backends.targets.cpu import CACHE_LINE_BYTES, Cpu
from attnc.ir import lane_ops, ops
from attnc.ir.builder import building
from attnc.ir.nodes import Axis, Block, Op, Program, Tensor, Value


def vectorize(
    program: Program, placed: Sequence[Sequence[Step]], plans: Sequence[Plan], target: Cpu
) -> Program:
    context = Context(target)
    with building() as builder:
        for tensor in program.tensors:
            builder.declare(tensor)
        for name, dtype in program.scalars.items():
            builder.scalar(name, dtype)
        _steps(context, program.prelude.ops)
        workspace_bytes = _lay_out(context, program.workspaces)
        for kernel, steps, plan in zip(program.kernels, placed, plans, strict=True):
            context.slots, context.narrowed = plan, _narrowed(steps)
            body = functools.partial(_block, context, kernel.body, steps)
            wave = None if kernel.wave is None else context.scalars[kernel.wave]
            builder.kernel(kernel.name, context.scalars[kernel.items], body, wave=wave)
        return builder.finish("lane", [workspace_bytes])


def _narrowed(steps: Sequence[Step]) -> set[Axis]:
    """What one nest leaves uncomputed, every nest that combines positions must leave out too."""
    heeded: dict[Axis, bool] = {}
    for nest in nests_in(steps):
        axes = {*nest.axes, *([nest.product.over] if nest.product else [])}
        for axis in axes:
            if axis.reach and axis.reach.other in axes and (nest.product or nest.reduced):
                by_strips = nest.lane is axis.reach.other and axis.reach.strip % nest.width == 0
                along = nest.product or nest.reduced is axis
                heeded[axis] = heeded.get(axis, True) and by_strips and bool(along)
    return {axis for axis, is_heeded in heeded.items() if is_heeded}


def _lay_out(context: Context, workspaces: Sequence[Tensor]) -> Value:
    end = ops.const(0)
    for tensor in workspaces:
        size, strides = ops.const(tensor.dtype.size_bytes), list[Value]()
        for length in reversed(tensor.shape or ()):
            strides.insert(0, size)
            size *= context.scalars[length]
        context.workspaces[tensor] = (end, strides)
        end += ops.round_up(size, CACHE_LINE_BYTES)
    return end


def _steps(context: Context, steps: Sequence[Step]) -> None:
    for step in steps:
        if isinstance(step, Control):
            _control(context, step)
        elif isinstance(step, Nest):
            _nest(context, step)
        else:
            _scalar(context, step)


def _scalar(context: Context, op: Op) -> None:
    evaluator = Evaluator(context, {})
    if op.name == "store":
        evaluator.emit(Sink(op.operands[0], None, op), {}, context.scalars[op.operands[0]])
    for result in op.results:
        context.scalars[result] = evaluator.at(result, {})
        if result.label:
            context.scalars[result].named(result.label)


def _nest(context: Context, nest: Nest) -> None:
    source, into = nest.copied, nest.sinks[0].into
    if nest.product:
        (unit_kernel if nest.product.packing else MicroKernel)(context, nest).emit()
    elif nest.packings:
        emit_packing(context, nest)
    elif not (source and into and context.slots[source] is context.slots[into]):
        emit_nest(context, nest)


def _scalars_of(values: Sequence[Value]) -> list[Value]:
    """Tiles cross the edges of blocks in their buffers, so only scalars are passed along."""
    return [value for value in values if not value.axes]


def _block(context: Context, block: Block, steps: Sequence[Step], *arguments: Value) -> list[Value]:
    context.scalars.update(zip(_scalars_of(block.arguments), arguments, strict=True))
    _steps(context, steps)
    return [context.scalars[value] for value in _scalars_of(block.yields)]


def _control(context: Context, control: Control) -> None:
    op = control.op
    operands = [context.scalars[value] for value in _scalars_of(op.operands)]
    first, *others = (
        functools.partial(_block, context, block, steps)
        for block, steps in zip(op.blocks, control.blocks, strict=True)
    )
    if op.name == "for":
        start, stop, *initial = operands

        def trip(index: Value, carried: Sequence[Value]) -> Sequence[Value]:
            context.loops.append((op.blocks[0].arguments[0].depth, index.eq(start)))
            updated = first(index, *carried)
            context.loops.pop()
            lane_ops.poll()  # at the head of a trip it cost tiny items 5%, and here 1% at most
            return updated

        results = ops.loop(start, stop, op.attrs["step"], initial, trip)
    else:
        results = ops.branch(operands[0], first, *others)
    context.scalars.update(zip(_scalars_of(op.results), results, strict=True))
