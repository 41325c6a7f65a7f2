"""From SOURCE and the common flags to ops, their inputs and their kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from attnc import kernel
from attnc.cli.tensors import converted, parse_tensor, parse_type
from attnc.cli.terminal import tell
from attnc.description import Description, stand_in
from attnc.errors import InputError
from attnc.ir.dtypes import BOOL
from attnc.kernel import Kernel
from attnc.op.attention_op import Operand
from attnc.op.reference import Array
from attnc.op.schedule import Schedule
from attnc.targets import find_target
from attnc.wiring import Argument, Node, in_order

_RANDOM_AT_ONCE = 1 << 20
_UNRELATED_SIZE = 2  # of an argument's dynamic dimension that is not itself an axis of the op


@dataclass(frozen=True)
class Settings:
    """The flags that every command shares."""

    source: str
    target: str | None
    schedule: str | None
    memory_limit: int | None
    scale: float | None
    causal: bool
    function: str | None
    op: int | None
    dims: str | None


@dataclass(frozen=True)
class Job:
    """One op, ready to compile or already loaded."""

    settings: Settings
    description: Description
    loaded: Kernel | None = None

    def compile(self, *, emulate: bool = False) -> Kernel:
        given = self.settings
        schedule = None if given.schedule is None else _schedule(given.schedule)
        if self.loaded and not emulate:
            return self.loaded
        target = given.target or "host"
        return kernel.compile(
            self.description, target, schedule, given.memory_limit, False, emulate
        )

    def with_inputs(self, texts: Sequence[str]) -> tuple[Job, list[Array]]:
        """The inputs that were given, or else seeded random ones."""
        described, arguments = self.description, self.description.arguments
        if not texts:
            if described.dynamic:
                names = _dims_names(described).items()
                sizes = ",".join(f"{name}={described.sizes[axis]}" for name, axis in names)
                tell(f"note: The dynamic sizes are {sizes}; --dims sets them.")
            return self, _random_inputs(described)
        if len(texts) != len(arguments):
            wanted = ", ".join(f"{each.name}: {each}" for each in arguments)
            raise InputError(
                f"{described.name} takes {len(arguments)} inputs ({wanted}), and --input was "
                f"given {len(texts)} times."
            )
        inputs = [
            converted(each.name, parse_tensor("--input", text, each.dtype), each.dtype)
            for each, text in zip(arguments, texts, strict=True)
        ]
        call = described.bind(inputs, {}, refit=not self.loaded).call
        return replace(self, description=described.with_sizes(call.sizes)), inputs


def jobs(settings: Settings) -> list[Job]:
    find_target(settings.target or "host")
    source = settings.source
    if source.endswith(".vmfb"):
        raise InputError(f"{source}: attnc neither reads nor writes .vmfb; give it the MLIR file.")
    return [Job(settings, _adjusted(_from_shapes(settings), settings))]


def only_job(settings: Settings) -> Job:
    found = jobs(settings)
    if len(found) > 1:
        names = ", ".join(f"{n} ({job.description.name})" for n, job in enumerate(found))
        raise InputError(
            f"{settings.source} holds {len(found)} attention ops; choose one with --op: {names}."
        )
    return found[0]


def _from_shapes(settings: Settings) -> Description:
    parsed = [parse_type(part.strip()) for part in settings.source.split(",")]
    types = [each for each in parsed if each]
    if len(types) != len(parsed) or len(types) > 3:
        raise InputError(
            f"{settings.source} is not a file, a folder or a shape. Write a shape as "
            "20x4096x64xf16, or as 4x32x1x128xf16,4x8x4096x128xf16 for Q, then K and V."
        )
    if settings.function or settings.op:
        raise InputError("A shape is one op; leave out --function and --op.")
    q, k, v = (stand_in(Operand(dtype, ()), shape) for shape, dtype in (types + types[-1:] * 2)[:3])
    return kernel.describe(q, k, v)


def _adjusted(described: Description, settings: Settings) -> Description:
    """With --dims, --scale and --causal applied."""
    described = described.with_sizes(_dims(described, settings.dims))
    op, options, wiring, notes = described.op, described.options, described.wiring, described.notes
    if settings.scale is not None:
        options = options._replace(scale=settings.scale)
        if wiring:
            operands = {name: x for name, x in wiring.operands.items() if name != "scale"}
            wiring = replace(wiring, operands=operands)
            notes = tuple(note for note in notes if "--scale" not in note)
            notes += (f"The scale is {settings.scale:g}, from --scale.",)
    if settings.causal and not options.causal:
        op = replace(op, band=True)
        options = options._replace(causal=True, q_offset="end")
        lengths = {described.sizes.get(axis or "", 1) for axis in (op.names.query, op.names.key)}
        if len(lengths) > 1 or described.dynamic:
            notes += ("--causal puts the last query on the last key, as FlashAttention does.",)
    return replace(described, op=op, options=options, wiring=wiring, notes=notes)


def _pairs(flag: str, text: str | None, names: Sequence[str]) -> dict[str, str]:
    pairs = {}
    for part in filter(None, "".join((text or "").split()).split(",")):
        name, _, value = part.partition("=")
        if name not in names or not value or name in pairs:
            raise InputError(
                f"{flag} has {part!r}; give NAME=VALUE, once each, for any of {', '.join(names)}."
            )
        pairs[name] = value
    return pairs


def _count(flag: str, name: str, text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise InputError(f"{flag} has {name}={text}; give a whole number under a billion.")
    return int(text)


def _schedule(text: str) -> Schedule:
    values: dict[str, Any] = {}
    for name, value in _pairs("--schedule", text, [x.name for x in fields(Schedule)]).items():
        if name == "fused":
            values[name] = {"true": True, "false": False}.get(value.lower(), value)
        else:
            counts = tuple(_count("--schedule", name, part) for part in value.split("x"))
            values[name] = counts if len(counts) > 1 else counts[0]
    return Schedule(**values)


def _dims_names(described: Description) -> dict[str, str]:
    """What --dims calls each dynamic axis: its role, unless that has several."""
    names: dict[str, str] = {}
    for role, axes in described.op.roles._asdict().items():
        dynamic = [axis for axis in axes if axis in described.dynamic]
        names |= {role if len(dynamic) == 1 else axis: axis for axis in dynamic}
    return names


def _dims(described: Description, text: str | None) -> dict[str, int]:
    roles, names = described.op.roles._asdict(), _dims_names(described)
    sizes = {}
    for name, value in _pairs("--dims", text, [*dict.fromkeys([*roles, *described.sizes])]).items():
        size, axes = _count("--dims", name, value), roles.get(name, (name,))
        if name in names or name in described.dynamic:
            sizes[names.get(name, name)] = size
        elif several := [axis for axis in axes if axis in described.dynamic]:
            raise InputError(f"{name} has several dynamic axes; set {', '.join(several)} by name.")
        elif size != (fixed := math.prod(described.sizes[axis] for axis in axes)):
            raise InputError(f"--dims has {name}={size}, but {described.name} fixes it at {fixed}.")
    return sizes


def _random_inputs(described: Description) -> list[Array]:
    sizes: dict[tuple[int, int], int] = {}
    scales: set[int] = set()
    if wiring := described.wiring:
        for name, node in wiring.operands.items():
            lengths = described.shape(name) if name in described.op.operands else ()
            for size, length in zip(node.shape[::-1], lengths[::-1], strict=False):
                if isinstance(size, Node) and size.kind == "size":
                    sizes.setdefault(size.detail, length)
            if name == "scale":
                scales = {x.detail for x in in_order([node]) if x.kind == "argument"}
    generator, inputs = np.random.default_rng(0), []
    for position, argument in enumerate(described.arguments):
        shape = [
            sizes.get((position, dim), _UNRELATED_SIZE) if size is None else size
            for dim, size in enumerate(argument.shape)
        ]
        array = _random(generator, argument, shape)
        if position in scales and not shape and argument.dtype and argument.dtype.is_float:
            array[...] = max(described.op.head_dim, 1) ** -0.5
        inputs.append(array)
    return inputs


def _random(generator: np.random.Generator, argument: Argument, shape: list[int]) -> Array:
    dtype = argument.dtype or BOOL
    if math.prod(filter(None, shape)) >= 2**56:
        raise InputError(f"{argument.name} would have shape {shape}; use smaller sizes.")
    flat = np.empty(math.prod(shape), dtype.numpy)
    for start in range(0, flat.size, _RANDOM_AT_ONCE):
        piece = flat[start : start + _RANDOM_AT_ONCE]
        normal = generator.standard_normal(piece.size, np.float32)
        piece[...] = normal if dtype.is_float else normal > -1  # a mask keeps most keys
    return flat.reshape(shape)
