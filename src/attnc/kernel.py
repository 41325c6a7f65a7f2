"""The compiler's own face: describe an op, compile it, and call the kernel."""

from __future__ import annotations

import copy
import operator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from attnc.calls.bind import bind, trace_mods, views_of
from attnc.calls.options import Options, flag
from attnc.calls.prepare import prepare
from attnc.compiled import Compiled, compiled_op
from attnc.errors import InputError, UnsupportedError
from attnc.execute import Ready
from attnc.op.attention_op import INDIRECT, AttentionOp
from attnc.op.schedule import Schedule
from attnc.targets import find_target

_COMPILED_IN = ("layout", "return_lse", "schedule", "target")


@dataclass(frozen=True, repr=False)
class Description:
    """What `describe` gives: an op, with the sizes and options that it was described with."""

    op: AttentionOp
    sizes: dict[str, int]
    options: Options
    name: str = "attention"

    def __repr__(self) -> str:
        operands = (
            f"{name}: {dtype}[{', '.join('*'.join(dim) or '1' for dim in dims)}]"
            for name, (dtype, dims, _) in self.op.operands.items()
        )
        return f"<AttentionOp {self.name} {' '.join(operands)}>"

    def with_static_lengths(self) -> Description:
        # What an index array says is not known until the call.
        looked_up = {*INDIRECT, *(INDIRECT[dim][-1] for dim in self.op.indirect)}
        used = {axis for role in self.op.roles for axis in role} - looked_up
        sizes = {axis: size for axis, size in self.sizes.items() if axis in used}
        return replace(
            self, op=replace(self.op, sizes=tuple((dict(self.op.sizes) | sizes).items()))
        )


def describe(q: Any, k: Any, v: Any, **options: Any) -> Description:
    """The op that `attention` would compile for these arguments. Pass it to `compile`."""
    given = Options().updated(options)
    call = prepare(views_of(q, k, v, given), given)
    return Description(call.op, call.sizes, given._replace(mask=None, out=None))


def checked_schedule(schedule: object) -> Schedule:
    if schedule is not None and not isinstance(schedule, Schedule):
        raise InputError(f"schedule is {schedule!r}; pass an attnc.Schedule, or None.")
    return schedule or _NO_SCHEDULE


_NO_SCHEDULE = Schedule()


def compile(
    op: Description,
    target: str = "host",
    schedule: Schedule | None = None,
    memory_limit: int | None = None,
    static: bool = False,
    emulate: bool = False,
) -> Kernel:
    """Compile `op`. `memory_limit` is the scratch memory of one thread, in bytes."""
    if not isinstance(op, Description):
        raise InputError(f"op is a {type(op).__name__}; pass what attnc.describe() returns.")
    machine = find_target(target)
    if flag("emulate", emulate):
        raise UnsupportedError(
            f"emulate=True is for GPU targets, and {target} is a CPU; leave it out."
        )
    limit = machine.memory_limit_bytes if memory_limit is None else memory_limit
    if isinstance(limit, bool) or not isinstance(limit, int | np.integer) or not 0 < limit < 2**40:
        raise InputError(f"memory_limit is {limit!r}; give a positive number of bytes.")
    op = op.with_static_lengths() if flag("static", static) else op
    tiles = checked_schedule(op.options.schedule if schedule is None else schedule)
    return Kernel(op, compiled_op(op.op, tiles, machine, operator.index(limit)))


class Kernel:
    """Compiled attention. It serves any lengths, batch size and head count."""

    def __init__(self, description: Description, compiled: Compiled) -> None:
        self._description = description
        self._compiled = compiled

    def __repr__(self) -> str:
        return f"<Kernel {self._description.name} for {self._compiled.target.name}>"

    @property
    def report(self) -> dict[str, Any]:
        """The schedule, the buffers and the notes, as `attnc explain --json` prints them."""
        op = self._description.op
        roles = {role: list(axes) for role, axes in op.roles._asdict().items()}
        return {
            "name": self._description.name,
            "axes": roles,
            **copy.deepcopy(self._compiled.report),
        }

    def __call__(self, q: Any, k: Any, v: Any, mask: Any = None, **run_time: Any) -> Any:
        """Options that are left out keep the values that `describe` was given."""
        op, described = self._description.op, self._description.options
        options = described.updated({**run_time, "mask": mask})
        for name in _COMPILED_IN:
            if name in run_time and run_time[name] != getattr(described, name):
                raise InputError(f"{name} is compiled into the kernel; give it to describe().")
        views = views_of(q, k, v, options)
        mods = trace_mods(options, views["q"])
        if (mods.score_mod, mods.mask_mod, mods.table_types) != (
            op.score_mod,
            op.mask_mod,
            op.tables,
        ):
            raise InputError(
                "The mods no longer have the structure that was compiled; compile anew."
            )
        call = bind(op, views, options, mods)
        return Ready(call, [(call, self._compiled)]).run_once(call.tensors)
