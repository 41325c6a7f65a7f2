"""The flags that the commands share, and the syntax of their values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any

import typer

from attnc.errors import InputError
from attnc.op.schedule import Schedule

_SOURCE = (
    "An MLIR file, - for standard input, a saved kernel's folder, or a shape such as "
    "20x4096x64xf16 or 4x32x1x128xf16,4x8x4096x128xf16 (Q, then K and V)."
)


def flag(name: str, text: str, metavar: str | None = None) -> Any:
    return typer.Option(name, help=text, metavar=metavar)


Scale = Annotated[float | None, flag("--scale", "Replaces the op's scale.", "X")]
Function = Annotated[str | None, flag("--function", "Only this function.", "NAME")]
Op = Annotated[int | None, flag("--op", "Only this op, counting from 0.", "N")]
Dims = Annotated[str | None, flag("--dims", "Dynamic sizes, as query=1024,key=4096.", "SIZES")]


@dataclass(frozen=True)
class Settings:
    source: Annotated[str, typer.Argument(help=_SOURCE, metavar="SOURCE")]
    target: Annotated[str | None, flag("--target", "See `attnc targets`.", "NAME")] = None
    schedule: Annotated[
        str | None, flag("--schedule", "As query_tile=64,key_tile=32; never adapted.", "TILES")
    ] = None
    memory_limit: Annotated[
        int | None,
        flag("--memory-limit", "Shared memory, or a CPU thread's scratch.", "BYTES"),
    ] = None
    scale: Scale = None
    causal: Annotated[bool, flag("--causal", "Hide the keys after each query.")] = False
    function: Function = None
    op: Op = None
    dims: Dims = None


def is_count(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 10


def pairs_of(flag: str, text: str | None, names: Sequence[str]) -> dict[str, str]:
    pairs = {}
    for part in filter(None, "".join((text or "").split()).split(",")):
        name, _, value = part.partition("=")
        if name not in names or not value or name in pairs:
            raise InputError(
                f"{flag} has {part!r}; give NAME=VALUE, once each, for any of {', '.join(names)}."
            )
        pairs[name] = value
    return pairs


def count_of(flag: str, name: str, text: str) -> int:
    if not is_count(text):
        raise InputError(f"{flag} has {name}={text}; give a whole number under a billion.")
    return int(text)


def parse_schedule(text: str) -> Schedule:
    values: dict[str, Any] = {}
    for name, value in pairs_of("--schedule", text, [x.name for x in fields(Schedule)]).items():
        if name == "fused":
            values[name] = {"true": True, "false": False}.get(value.lower(), value)
        else:
            counts = tuple(count_of("--schedule", name, part) for part in value.split("x"))
            values[name] = counts if len(counts) > 1 else counts[0]
    return Schedule(**values)
