"""`Description`: an op together with all that is known about how it will be called."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from attnc.calls.bind import Mods, bind, trace_mods, views_of
from attnc.calls.call import Call
from attnc.calls.options import Options
from attnc.calls.wrapper_graph import Argument, Values, Wiring
from attnc.errors import InputError
from attnc.ir.dtypes import UNSIGNED, Array
from attnc.op.attention_op import GROUP, INDIRECT, AttentionOp, Operand, regime_for
from attnc.op.formula import SMALL
from attnc.op.schedule import Advice
from attnc.runtime.arrays.view import (
    View,
    dense_strides,
    element_type,
    is_gpu_tensor,
    is_torch,
    view_of,
)

_COMPILED_IN = ("layout", "return_lse", "schedule", "target")


class Bound(NamedTuple):
    call: Call
    finish: Callable[[Any], Any]  # turns the op's results into the caller's


@dataclass(frozen=True, repr=False)
class Description:
    """What `describe` and `read_mlir` give."""

    op: AttentionOp
    sizes: dict[str, int]
    options: Options
    name: str = "attention"
    captured: Mods = field(default_factory=Mods)  # used when there is no Python mod to trace
    wiring: Wiring | None = None  # the function around an op from a file
    dynamic: tuple[str, ...] = ()  # axes that a file leaves open; `sizes` has a default for each
    advice: Advice | None = None
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        operands = (
            f"{name}: {dtype}[{', '.join('*'.join(dim) or '1' for dim in dims)}]"
            for name, (dtype, dims, _) in self.op.operands.items()
        )
        return f"<AttentionOp {self.name} {' '.join(operands)}>"

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(math.prod(self.sizes[x] for x in dim) for dim in self.op.operands[name].dims)

    @property
    def arguments(self) -> tuple[Argument, ...]:
        if self.wiring:
            return self.wiring.arguments
        names = [name for name in self.op.operands if name not in self.op.results]
        return tuple(Argument(x, self.op.operands[x].dtype, self.shape(x)) for x in names)

    @property
    def passed_through(self) -> dict[str, int] | None:
        """Each operand's place among the arguments, if a call does nothing else with them."""
        if not self.wiring:
            places = {x.name: n for n, x in enumerate(self.arguments)}
            return None if _may_change(self.options) else places
        operands, results = self.wiring.operands, self.wiring.results
        if any(x.kind != "argument" or not x.shape for x in operands.values()):
            return None
        if [(x.kind, x.detail) for x in results] != [("result", x) for x in self.op.results]:
            return None
        return {name: node.detail for name, node in operands.items()}

    @property
    def needs_out(self) -> bool:
        """A result that attnc makes may lack the unit stride that is compiled in."""
        out = self.op.out
        return not self.wiring and out.unit_dim not in (None, len(out.dims) - 1)

    def with_static_lengths(self) -> Description:
        # What an index array says is not known until the call.
        looked_up = {*INDIRECT, *(INDIRECT[dim][-1] for dim in self.op.indirect)}
        used = {axis for role in self.op.roles for axis in role} - looked_up - {*self.dynamic}
        sizes = {axis: size for axis, size in self.sizes.items() if axis in used}
        return replace(
            self, op=replace(self.op, sizes=tuple((dict(self.op.sizes) | sizes).items()))
        )

    def with_sizes(self, given: Mapping[str, int]) -> Description:
        """Tuned for these sizes of its open axes. Head sizes are compiled in."""
        sizes = self.sizes | {axis: given[axis] for axis in self.dynamic if axis in given}
        if sizes == self.sizes:
            return self
        queries = math.prod(sizes[axis] for axis in self.op.roles.query if axis != GROUP)
        op = replace(
            self.op,
            sizes=tuple((axis, sizes.get(axis, size)) for axis, size in self.op.sizes),
            regime=regime_for(queries, self.op.static_sizes.get(GROUP, 1)),
        )
        return replace(self, op=op, sizes=sizes)

    def example(self) -> Call:
        """A call at the described sizes, with no memory behind its operands."""
        names = [name for name in self.op.operands if name not in self.op.results]
        views = {name: stand_in(self.op.operands[name], self.shape(name)) for name in names}
        return bind(self.op, views, self.options, self.captured)

    def bind(self, arguments: Sequence[Any], run_time: Mapping[str, Any], *, refit: bool) -> Bound:
        """With `refit`, the call's op is tuned for the sizes that open axes turn out to have."""
        for name in _COMPILED_IN:
            if name in run_time and run_time[name] != getattr(self.options, name):
                raise InputError(f"{name} is compiled into the kernel; give it to describe().")
        if self.wiring:
            return self._bind_wired(self.wiring, list(arguments), dict(run_time), refit)
        named = dict(zip(("q", "k", "v", "mask"), arguments, strict=False))
        given = {**run_time, **named}
        if len(given) != len(run_time) + len(arguments) or not {*"qkv"} <= set(given):
            raise InputError("The kernel takes q, k, v and an optional mask, each once.")
        q, k, v = (given.pop(name) for name in "qkv")
        options = self.options.updated(given)
        if self.needs_out and options.out is None:
            raise InputError(
                "The kernel was described with an `out` whose last axis is not the adjacent one; "
                "pass such an array as out, or describe the op without it."
            )
        views = views_of(q, k, v, options)
        traces = options.score_mod is not None or options.mask_mod is not None
        mods, op = trace_mods(options, views["q"]) if traces else self.captured, self.op
        if (*mods[:2], mods.table_types) != (op.score_mod, op.mask_mod, op.tables):
            raise InputError(
                "The mods no longer have the structure that was compiled; compile anew."
            )
        return Bound(bind(op, views, options, mods), lambda results: results)

    def _bind_wired(
        self, wiring: Wiring, arguments: list[Any], run_time: dict[str, Any], refit: bool
    ) -> Bound:
        values = Values(_positional(wiring, arguments, run_time))
        if refused := sorted({"mask", "out", "score_mod", "mask_mod"} & set(run_time)):
            raise InputError(f"This op from MLIR takes no {refused[0]}; leave it out.")
        arrays = {name: values[node] for name, node in wiring.operands.items()}
        scale = {"scale": float(arrays["scale"])} if "scale" in arrays else {}
        if tensors := list(filter(is_gpu_tensor, arguments)):
            made_here = [x for x in self.op.operands if x in arrays and wiring.place_of(x) is None]
            arrays |= {name: _sent(arrays[name], tensors[0].device) for name in made_here}
        views = {
            name: view_of(name, laid_out(arrays[name], operand))
            for name, operand in self.op.operands.items()
            if name in arrays
        }
        op = self.with_sizes(self._sizes_in(views)).op if refit and self.dynamic else self.op
        numbers = {name: arrays[name].item() for name in self.captured.numbers}
        if wide := [x for x in numbers.values() if isinstance(x, int) and abs(x) >= SMALL]:
            raise InputError(f"The op's region is given {wide[0]:,}; it takes under {SMALL:,}.")
        tables = [view_of("table", arrays[f"table{slot}"]) for slot in range(len(op.tables))]
        if any(table.empty for table in tables):
            raise InputError("The op's region reads from an empty tensor; give it an element.")
        mods = Mods(op.score_mod, op.mask_mod, numbers, tuple(tables))
        call = bind(op, views, self.options.updated(scale | run_time), mods)

        def finish(results: Any) -> Any:
            several = results if isinstance(results, tuple) else (results,)
            values.results = dict(zip(op.results, several, strict=True))
            made = [_finished(values[x], any(map(is_torch, arguments))) for x in wiring.results]
            return made[0] if len(made) == 1 else tuple(made)

        return Bound(call, finish)

    def _sizes_in(self, views: Mapping[str, View]) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for name in "vkq":
            dims = zip(self.op.operands[name].dims[::-1], views[name].shape[::-1], strict=False)
            sizes |= {dim[0]: size for dim, size in dims if len(dim) == 1}
        return sizes


def _may_change(option: object) -> bool:
    if isinstance(option, tuple):
        return any(map(_may_change, option))
    return isinstance(option, list) or callable(option) or hasattr(option, "shape")


def _positional(wiring: Wiring, arguments: list[Any], run_time: dict[str, Any]) -> list[Array]:
    """The function's arguments. A mask or a scale that is left off the end may come by keyword."""
    if run_time.get("mask") is None:
        run_time.pop("mask", None)
    while arguments and arguments[-1] is None:
        arguments.pop()
    keywords = {wiring.place_of(name): name for name in ("mask", "scale") if name in run_time}
    while len(arguments) in keywords:
        arguments.append(run_time.pop(keywords[len(arguments)]))
    if len(arguments) != len(wiring.arguments):
        wanted = ", ".join(f"{each.name}: {each}" for each in wiring.arguments)
        raise InputError(
            f"The kernel takes {len(wiring.arguments)} arguments ({wanted}), "
            f"and was given {len(arguments)}."
        )
    return [each.checked(value) for each, value in zip(wiring.arguments, arguments, strict=True)]


def _sent(array: Any, device: Any) -> Any:
    """What the function makes by itself, such as a constant mask, joins its tensors on a GPU."""
    if is_gpu_tensor(array):
        return array
    return as_torch(np.array(array, order="C")).pin_memory().to(device, non_blocking=True)


def _finished(result: Any, torch: bool) -> Any:
    if is_gpu_tensor(result):
        return result.contiguous()
    array = np.require(result, None, ["C", "W"])
    return as_torch(array) if torch else array


def laid_out(array: Any, operand: Operand) -> Any:
    """The array itself, unless it lacks the unit stride that was compiled in."""
    if operand.unit_dim is None or (dim := operand.unit_dim - len(operand.dims)) < -array.ndim:
        return array
    if array.shape[dim] < 2 or view_of("An operand", array).strides_bytes[dim] == array.itemsize:
        return array
    if is_gpu_tensor(array):
        return array.movedim(dim, -1).contiguous().movedim(-1, dim)
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, dim, -1)), -1, dim)


def as_torch(array: Array) -> Any:
    """The same memory. torch takes bf16 and fp8 from NumPy only as bits."""
    torch, dtype = sys.modules["torch"], element_type("A result", array.dtype)
    bits = torch.from_numpy(array.view(UNSIGNED[dtype.size_bytes].numpy))
    return bits.view(getattr(torch, dtype.long_name))


def stand_in(operand: Operand, shape: tuple[int, ...]) -> View:
    """A dense array for the checks to look at. It has no memory."""
    order = sorted(range(len(shape)), key=lambda dim: dim == operand.unit_dim)
    strides = dense_strides(tuple(shape[dim] for dim in order), operand.dtype)
    placed = tuple(strides[order.index(dim)] for dim in range(len(shape)))
    return View(0, shape, placed, operand.dtype, None)
