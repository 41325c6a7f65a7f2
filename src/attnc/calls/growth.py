"""Check one step of decoding from the step before: only the keys, and where they end, are new.

The op is then the same, and so is all that was found of Q, the types and the other options.
Anything else, a mistake included, is left to the full check.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace

from attnc.calls.bind import positions
from attnc.calls.call import Call
from attnc.calls.identity import steady_settings
from attnc.calls.indexing import index_arrays
from attnc.calls.options import Options
from attnc.calls.prepare import prepare
from attnc.calls.shapes import padded
from attnc.op.attention_op import PAGE, TOKEN
from attnc.runtime.arrays.view import View, view_of

_MOST_PATTERNS = 128
_patterns: dict[Hashable, Call] = {}


def prepare_step(views: Mapping[str, View], options: Options) -> Call:
    """Gives what `prepare` does."""
    if (settings := steady_settings(options)) is None:
        return prepare(views, options)
    key = settings, views["q"].shape, *[(x.dtype, len(x.shape)) for x in views.values()]
    if (pattern := _patterns.get(key)) and (call := _next_step(pattern, views, options)):
        return call
    call = prepare(views, options)
    if pattern := _as_pattern(call):
        if len(_patterns) >= _MOST_PATTERNS:
            _patterns.clear()
        _patterns[key] = pattern
    return call


def _as_pattern(call: Call) -> Call | None:
    """What later steps need of `call`, without its hold on the caller's arrays."""
    op = call.op
    if TOKEN in op.indirect or (op.indirect and op.mask) or op.names.key is None:
        return None
    if call.sizes.get(op.names.key, 0) < 2 or any(
        x.place or x.empty for x in call.tensors.values()
    ):
        return None  # which dimensions are contiguous, or broadcast, is not yet settled
    bare = {name: x._replace(owner=None) for name, x in call.tensors.items() if name in op.operands}
    return replace(call, tensors=call.tensors | bare)


def _next_step(pattern: Call, views: Mapping[str, View], options: Options) -> Call | None:
    op, tensors, sizes = pattern.op, dict(pattern.tensors), dict(pattern.sizes)
    key, operands = op.names.key or "", op.operands
    tensors |= {name: padded(view, len(operands[name].dims)) for name, view in views.items()}
    if PAGE not in op.indirect:
        sizes[key] = tensors["k"].shape[op.k.dims.index((key,))]
    for name in views:
        old, new = pattern.tensors[name], tensors[name]
        pairs = zip(operands[name].dims, old.shape, strict=True)
        shape = tuple([sizes[key] if dim == (key,) else size for dim, size in pairs])
        if new.shape != shape or new.place or sizes[key] < 2:
            return None
        if new.strides_bytes != old.strides_bytes and _unit_steps(new) != _unit_steps(old):
            return None
    arrays = index_arrays(op, options, sizes, None)
    scalars = pattern.scalars | positions(op, options, sizes, arrays)
    tensors |= {name: view_of(name, array) for name, array in arrays.items()}
    if arrays and any(view.place for view in tensors.values()):
        return None
    return Call(op, sizes, tensors, scalars)


def _unit_steps(view: View) -> list[bool]:
    return [step == view.dtype.size_bytes for step in view.strides_bytes]
