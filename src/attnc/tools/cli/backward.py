"""The backward pass of an op from SOURCE, as training would compile it."""

from __future__ import annotations

from dataclasses import replace

from attnc.calls.broadcasts import entries_at_once, wanted
from attnc.errors import InputError, UnsupportedError
from attnc.op.attention_op import Backward
from attnc.tools.cli.source import Job


def backward_of(job: Job) -> Job:
    """It can be compiled and explained, but not called."""
    _check(job)
    described = job.description
    call = described.example()
    q, k, v = (wanted(call, name, call.tensors[name], partial=False) for name in "qkv")
    op = described.op
    out = op.out._replace(unit_dim=len(op.out.dims) - 1 if op.out.dims else None)
    gradients = Backward(out, q.operand, k.operand, v.operand)
    op = replace(op, out=out, lse=True, regime="many", backward=gradients)
    notes = ["It gives the gradients of the op's own Q, K and V. d_lse may be absent."]
    if op.mask and op.mask.dtype.is_float:
        notes.append("A gradient of the mask would take one more kernel.")
    if described.advice:
        notes.append("The file's schedule is the forward pass's, so it is not used.")
    if (entries := entries_at_once(call, {"k": k, "v": v})) is not None:
        notes.append(
            f"K or V is broadcast, so to save memory a call runs this on up to {max(entries, 1):,} "
            "batch entries at a time. The figures are for all of them together."
        )
    changed = replace(described, op=op, wiring=None, advice=None, notes=(*described.notes, *notes))
    return replace(job, description=changed)


def _check(job: Job) -> None:
    name, op = job.description.name, job.description.op
    if job.loaded:
        raise InputError("A saved kernel holds only the forward pass; give --backward its source.")
    if op.running:
        raise UnsupportedError(
            f"{name} has no backward pass, since it leaves its softmax unfinished in a running "
            "maximum and sum; explain the attention op that it was made from."
        )
    if all(x.dtype.size_bytes == 1 for x in (op.q, op.k, op.v)):
        raise UnsupportedError(
            f"{name} has no backward pass, since {op.q.dtype} is too coarse to hold a gradient; "
            "give Q a wider type."
        )
