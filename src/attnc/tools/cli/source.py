"""From SOURCE and the common flags to ops, their inputs and their kernels."""

from __future__ import annotations

import contextlib
import math
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from attnc.backends.targets import find_target
from attnc.calls import devices, kernel
from attnc.calls.description import Description, stand_in
from attnc.calls.kernel import Kernel
from attnc.calls.saved.folder import files_in, folders_in, read
from attnc.errors import DeviceError, InputError
from attnc.frontends.mlir import read_bytes
from attnc.frontends.mlir.reader import entered_at, find_sites
from attnc.ir.dtypes import Array
from attnc.op.attention_op import GROUP, Operand
from attnc.op.schedule import Schedule
from attnc.tools.cli.flags import Settings, count_of, pairs_of, parse_schedule
from attnc.tools.cli.tensors import converted, parse_tensor, parse_type
from attnc.tools.cli.terminal import tell
from attnc.tools.random_inputs import on_integers, random_inputs


@dataclass(frozen=True)
class Job:
    """One op, ready to compile or already loaded."""

    settings: Settings
    description: Description
    loaded: Kernel | None = None

    def compile(self, *, emulate: bool = False) -> Kernel:
        given = self.settings
        schedule = None if given.schedule is None else parse_schedule(given.schedule)
        if self.loaded:
            return _for_emulation(self.loaded) if emulate else self.loaded
        target = given.target or "host"
        return kernel.compile(
            self.description, target, schedule, given.memory_limit, False, emulate
        )

    def check_runs_here(self) -> None:
        """Before making inputs and compiling, which may take seconds."""
        loaded, name = self.loaded, self.settings.target or "host"
        target = loaded._compiled.target if loaded else devices.resolve(name)
        try:
            devices.find(target)
        except DeviceError as error:
            if not target.can_be_emulated:
                raise
            reason = str(error).replace("compile with emulate=True", "use `attnc run --emulate`")
            raise DeviceError(f"Code for {target.name} cannot run here. {reason}") from None

    def with_inputs(self, texts: Sequence[str]) -> tuple[Job, list[Array]]:
        """The inputs that were given, or else seeded random ones; and the job tuned for them."""
        described = self.description
        try:
            return self._with_inputs(texts)
        except InputError as error:
            if described.inner:
                with contextlib.suppress(InputError):
                    inner = Job(self.settings, _adjusted(described.inner, self.settings))
                    found = inner._with_inputs(texts)
                    tell(f"warning: {described.inner.in_place_of(described)}")
                    return found
            raise described.with_signature(error) from None

    def _with_inputs(self, texts: Sequence[str]) -> tuple[Job, list[Array]]:
        described = self.description
        inputs = _parsed_inputs(described, texts) if texts else random_inputs(described)
        for place in described.wiring.overwritten if described.wiring else ():
            inputs[place] = inputs[place].copy()  # what was read from a file cannot be written
        sizes = described.bind(inputs, {}, refit=not self.loaded).call.sizes
        if described.dynamic and not texts:
            listed = ",".join(f"{name}={sizes[x]}" for name, x in _dims_names(described).items())
            tell(f"note: The dynamic sizes are {listed}; --dims sets them.")
        if not texts and (note := on_integers(described)):
            tell(f"note: {note}")
        return replace(self, description=described.with_sizes(sizes)), inputs


def _for_emulation(loaded: Kernel) -> Kernel:
    """The emulator runs lane IR, which is not saved, so that is made again."""
    described, report = loaded._description, loaded._compiled.report
    note = "A saved kernel's code cannot be emulated, so its op and schedule were compiled again."
    again = replace(described, advice=None, notes=(*described.notes, note))
    target: Any = loaded._compiled.target
    schedule = Schedule(**report["schedule"])
    return kernel.compile(again, target, schedule, report["memory_limit_bytes"], emulate=True)


def _parsed_inputs(described: Description, texts: Sequence[str]) -> list[Array]:
    arguments = described.arguments
    if len(texts) != len(arguments):
        raise InputError(
            f"{described.name} takes {len(arguments)} inputs, and --input was given "
            f"{len(texts)} times."
        )
    return [
        converted(each.name, parse_tensor("--input", text, each.dtype), each.dtype)
        for each, text in zip(arguments, texts, strict=True)
    ]


def jobs(settings: Settings) -> list[Job]:
    find_target(settings.target or "host")
    source = settings.source
    if source.endswith(".vmfb"):
        raise InputError(f"{source}: attnc neither reads nor writes .vmfb; give it the MLIR file.")
    if source != "-" and os.path.isdir(source):  # noqa: PTH112 (Path raises on a long name)
        return _from_saved(settings)
    if os.path.lexists(source) or not re.fullmatch(r"[\d?-]+x[\w\s,?-]*", source):
        found = _from_mlir(settings)
    else:
        found = [_from_shapes(settings)]
    return [Job(settings, _adjusted(each, settings)) for each in found]


def _from_mlir(settings: Settings) -> list[Description]:
    if settings.source == "-":
        sites = find_sites("<stdin>", sys.stdin.buffer.read() if sys.stdin else b"")
    else:
        sites = find_sites(settings.source, read_bytes(settings.source))
    sites = entered_at(sites, (settings.function or "").removeprefix("@"))
    chosen = _chosen(settings, [site.function for site in sites])
    return [sites[position].describe() for position in chosen]


def saved_files(source: str) -> list[str]:
    """Those of the kernels in SOURCE, if it is a folder."""
    if not os.path.isdir(source):  # noqa: PTH112
        return []
    try:
        return [str(path) for folder in folders_in(Path(source)) for path in files_in(folder)]
    except OSError:  # loading it will say why
        return []


def _from_saved(settings: Settings) -> list[Job]:
    folder, found = Path(settings.source), []
    saved = [read(each) for each in folders_in(folder)]
    for position in _chosen(settings, [described.name for described, _ in saved]):
        described, compiled = saved[position]
        asked = {
            "--target": settings.target not in (None, compiled.target.name),
            "--schedule": settings.schedule is not None,
            "--memory-limit": settings.memory_limit is not None,
            "--causal": settings.causal and not described.op.band,
        }
        adjusted = _adjusted(described, settings)
        asked["--dims of a head"] = adjusted.op.sizes != described.op.sizes
        if flags := [flag for flag, is_asked in asked.items() if is_asked]:
            raise InputError(f"{folder} is already compiled; for {flags[0]}, compile it again.")
        found.append(Job(settings, adjusted, Kernel(adjusted, compiled, None)))
    return found


def _chosen(settings: Settings, functions: Sequence[str]) -> list[int]:
    """The positions of the ops that --function and --op pick, given each op's function."""
    positions = list(range(len(functions)))
    if wanted := (settings.function or "").removeprefix("@"):
        exact = [n for n in positions if functions[n] == wanted]
        # IREE names a function's body and its dispatches after it.
        made = (f"{wanted}$async", f"{wanted}_")
        if not (positions := exact or [n for n in positions if functions[n].startswith(made)]):
            names = ", ".join(dict.fromkeys(functions))
            raise InputError(f"No function {wanted} holds an attention op; these do: {names}.")
    if settings.op is None:
        return positions
    if not 0 <= settings.op < len(positions):
        raise InputError(f"--op is {settings.op}; give a number from 0 to {len(positions) - 1}.")
    return [positions[settings.op]]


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
            f"{settings.source} is neither a file nor a shape. Write a shape as "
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
        if wiring and max(len({*op.roles.query} - {GROUP}), len(op.roles.key)) > 1:
            notes += (
                f"--causal counts queries along {op.names.query}, keys along {op.names.key}.",
            )
    return replace(described, op=op, options=options, wiring=wiring, notes=notes)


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
    for name, value in pairs_of(
        "--dims", text, [*dict.fromkeys([*roles, *described.sizes])]
    ).items():
        size, axes = count_of("--dims", name, value), roles.get(name, (name,))
        if name in names or name in described.dynamic:
            sizes[names.get(name, name)] = size
        elif several := [axis for axis in axes if axis in described.dynamic]:
            raise InputError(f"{name} has several dynamic axes; set {', '.join(several)} by name.")
        elif size != (fixed := math.prod(described.sizes[axis] for axis in axes)):
            raise InputError(f"--dims has {name}={size}, but {described.name} fixes it at {fixed}.")
    return sizes
