"""Give each shared buffer of a kernel its place, by lifetime."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from attnc.backends.arena import pack
from attnc.backends.targets.gpu import Gpu
from attnc.ir.nodes import Block, Kernel, Op, Shared


def plan(kernel: Kernel, target: Gpu, overlays: bool) -> Kernel:
    """Unless it `overlays`, a buffer lives as long as its loop."""
    lives = _lifetimes(kernel.body, overlays)

    def clash(a: Shared, b: Shared) -> bool:
        return lives[a][0] <= lives[b][1] and lives[b][0] <= lives[a][1]

    if target.has_arena:
        return replace(kernel, offsets_bytes=pack({x: x.size_bytes for x in lives}, clash))
    offsets: dict[Shared, int] = {}
    for buffer in sorted(lives, key=lambda x: -x.size_bytes):
        # A variable can only pass whole to a buffer of its type.
        taken = {at for x, at in offsets.items() if clash(x, buffer)}
        free = (at for x, at in offsets.items() if x.dtype is buffer.dtype and at not in taken)
        end = max((at + x.size_bytes for x, at in offsets.items()), default=0)
        offsets[buffer] = next(free, end)
    return replace(kernel, offsets_bytes=offsets)


def as_variables(kernel: Kernel) -> Kernel:
    """Buffers that were given one place become one buffer, the largest of them."""
    owners: dict[int, Shared] = {}
    names = {x: owners.setdefault(at, x) for x, at in kernel.offsets_bytes.items()}
    offsets = {owner: at for at, owner in owners.items()}
    return replace(kernel, body=_renamed(kernel.body, names), offsets_bytes=offsets)


def buffers_of(op: Op) -> tuple[Shared, ...]:
    memory = op.attrs.get("memory")
    return (memory,) if isinstance(memory, Shared) else op.attrs.get("buffers", ())


def _lifetimes(body: Block, overlays: bool) -> dict[Shared, tuple[int, int]]:
    order = list(body.walk())
    lives: dict[Shared, tuple[int, int]] = {}
    for time, op in enumerate(order):
        for buffer in buffers_of(op):
            lives[buffer] = (lives.get(buffer, (time,))[0], time)
    loops = [
        (time, time + sum(1 for _ in op.inside()))
        for time, op in enumerate(order)
        if op.name == "for"
    ]
    for buffer, (first, last) in lives.items():
        around = [(start, end) for start, end in loops if start < first and last <= end]
        # A loop that the buffer enters or leaves alive may use it on any trip.
        spans = [x for x in loops if x not in around and x[0] <= last and first <= x[1]]
        spans += [(first, last), *(() if overlays else around[-1:])]
        lives[buffer] = (min(start for start, _ in spans), max(end for _, end in spans))
    return lives


def _renamed(block: Block, names: Mapping[Shared, Shared]) -> Block:
    def rename(op: Op) -> Op:
        if op.blocks:
            return op.changed(blocks=tuple(_renamed(x, names) for x in op.blocks))
        if buffers := buffers_of(op):
            return op.changed(attrs={**op.attrs, "memory": names[buffers[0]]})
        return op

    return replace(block, ops=tuple(map(rename, block.ops)))
