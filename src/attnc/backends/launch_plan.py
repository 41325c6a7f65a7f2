"""What must be known to launch a GPU program, in a form that JSON can keep.

Item counts and workspace shapes hang on the call, so they are formulas. A formula is an integer,
the name of a scalar parameter, or a list of an operation and its operands:

    ["mul", "size_b", ["floordiv", ["add", "size_q", 63], 64]]

`["stride", tensor, dim]` and `["present", tensor]` ask about a tensor. Truth values are 0 and 1.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, cast

from attnc.backends.abi import boxes_of, gpu_symbol
from attnc.ir.dtypes import BY_NAME, DType
from attnc.ir.nodes import Box, Kernel, Program, Value

Formula: TypeAlias = int | str | list[Any]
_OPERATIONS: dict[str, Callable[..., int]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{name: getattr(operator, name) for name in ("lt", "le", "eq", "ne")},
    **{"and": operator.and_, "or": operator.or_, "not": operator.not_, "min": min, "max": max},
    **{"shl": operator.lshift, "shr": operator.rshift},
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "select": lambda condition, a, b: a if condition else b,
}


class KernelPlan(NamedTuple):
    name: str
    threads: int
    shared_bytes: int
    items: Formula


class WorkspacePlan(NamedTuple):
    name: str
    dtype: DType
    shape: list[Formula]


@dataclass(frozen=True, eq=False)
class LaunchPlan:
    kernels: tuple[KernelPlan, ...]
    workspaces: tuple[WorkspacePlan, ...]
    written: tuple[str, ...]  # the tensors that hold results
    boxes: tuple[Box, ...] = ()  # each has a tensor map among the parameters
    persistent: tuple[str, ...] = ()  # kernels that want no more workgroups than a card has units

    @classmethod
    def of(cls, tile: Program, lane: Program) -> LaunchPlan:
        """The formulas come from tile IR, where a division is still one operation."""
        return cls(
            tuple(
                KernelPlan(low.name, low.threads, low.shared_bytes, _formula(high.items))
                for high, low in zip(tile.kernels, lane.kernels, strict=True)
            ),
            tuple(
                WorkspacePlan(low.name, low.dtype, [_formula(size) for size in high.shape or ()])
                for high, low in zip(tile.workspaces, lane.workspaces, strict=True)
            ),
            tuple(tensor.name for tensor in lane.tensors if tensor.written),
            boxes_of(lane),
            tuple(x.name for x in lane.kernels if asks_for_workgroups(lane, x)),
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "kernels": [{**x._asdict(), "symbol": gpu_symbol(x.name)} for x in self.kernels],
            "workspaces": [
                {"name": name, "type": dtype.name, "shape": shape}
                for name, dtype, shape in self.workspaces
            ],
            "written": list(self.written),
            **({"boxes": [x._asdict() for x in self.boxes]} if self.boxes else {}),
            **({"persistent": list(self.persistent)} if self.persistent else {}),
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> LaunchPlan:
        kernels, workspaces = saved["kernels"], saved["workspaces"]
        return cls(
            tuple(
                KernelPlan(x["name"], x["threads"], x["shared_bytes"], x["items"]) for x in kernels
            ),
            tuple(WorkspacePlan(x["name"], BY_NAME[x["type"]], x["shape"]) for x in workspaces),
            tuple(saved["written"]),
            tuple(Box(**x) for x in saved.get("boxes", ())),
            tuple(saved.get("persistent", ())),
        )


def asks_for_workgroups(program: Program, kernel: Kernel) -> bool:
    asked = {x for op in program.prelude.ops if op.name == "workgroups" for x in op.results}
    return bool(asked) and any(not asked.isdisjoint(op.operands) for op in kernel.body.walk())


def _formula(value: Value) -> Formula:
    assert value.op is not None, "the prelude has no arguments"
    attrs = value.op.attrs
    match value.kind:
        case "const":
            return int(value.constant)
        case "param":
            return str(attrs["name"])
        case "present":
            return ["present", attrs["tensor"].name]
        case "stride":
            return ["stride", attrs["tensor"].name, attrs["dim"]]
        case "cast":
            return _formula(value.operands[0])
    assert value.kind in _OPERATIONS, f"a launch cannot depend on {value.kind}"
    return [value.kind, *map(_formula, value.operands)]


def evaluate(
    formula: Formula, scalars: Mapping[str, float], strides_bytes: Mapping[str, Sequence[int]]
) -> int:
    """`strides_bytes` has an entry for each tensor that is present."""
    if not isinstance(formula, list):
        return formula if isinstance(formula, int) else cast(int, scalars[formula])
    name, *operands = formula
    if name == "present":
        return int(operands[0] in strides_bytes)
    if name == "stride":
        return strides_bytes[operands[0]][operands[1]] if operands[0] in strides_bytes else 0
    return _OPERATIONS[name](*[evaluate(x, scalars, strides_bytes) for x in operands]) + 0
