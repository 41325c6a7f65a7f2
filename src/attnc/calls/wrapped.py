"""Call an op that a file wraps in a function: from the function's arguments, and to its results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from attnc.calls.mods.tracing import Mods
from attnc.calls.type_names import spelled
from attnc.calls.wrapper_graph import Argument, Node, Values, Wiring
from attnc.errors import InputError
from attnc.ir.dtypes import Array
from attnc.op.attention_op import AttentionOp, Operand
from attnc.op.formula import SMALL
from attnc.runtime.arrays.library import Library, is_array, is_resident, library_of
from attnc.runtime.arrays.view import View, view_of


def passed_through(
    wiring: Wiring, op: AttentionOp, arguments: Sequence[Any]
) -> dict[str, View] | None:
    """The operands, if the function does nothing but hand these very arrays to the op."""
    nodes, returned = wiring.operands, [(x.kind, x.detail) for x in wiring.results]
    if (
        any(x.kind != "argument" or name not in op.operands for name, x in nodes.items())
        or wiring.overwritten
        or returned != [("result", name) for name in op.results]
        or len(arguments) != len(wiring.arguments)
        or not all(is_array(x) and library_of(x) is library_of(arguments[0]) for x in arguments)
    ):
        return None
    views = []
    for wanted, array in zip(wiring.arguments, arguments, strict=True):
        views.append(view := view_of(wanted.name, array))
        if not (wanted.shape and view.dtype is wanted.dtype and wanted.fits(view.shape)):
            return None
    operands = {name: views[nodes[name].detail] for name in op.operands if name in nodes}
    is_ready = all(_has_unit_stride(view, op.operands[name]) for name, view in operands.items())
    return operands if is_ready else None


def evaluated(
    wiring: Wiring, op: AttentionOp, captured: Mods, arguments: list[Any], options: dict[str, Any]
) -> tuple[dict[str, View], dict[str, Any], Mods, Callable[[Any], Any]]:
    """The op's operands, options and mods, and what turns its results into the function's."""
    values = Values(_positional(wiring, arguments, options))
    for position, node in wiring.overwritten.items():
        _check_writable(wiring.arguments[position], arguments[position], values.shape(node))
    if refused := sorted({"mask", "out", "score_mod", "mask_mod"} & set(options)):
        raise InputError(f"This op from MLIR takes no {refused[0]}; leave it out.")
    arrays = {name: values[node] for name, node in wiring.operands.items()}
    scale = {"scale": float(arrays["scale"])} if "scale" in arrays else {}
    foreign = [x for x in arguments if is_array(x) and not isinstance(x, np.ndarray)]
    library = library_of(foreign[0] if foreign else np.empty(0))
    # What the function makes by itself, such as a constant mask, joins its tensors on a GPU.
    if resident := list(filter(is_resident, arguments)):
        place = view_of("An argument", resident[0]).place
        for name in op.operands.keys() & arrays.keys():
            if wiring.place_of(name) is None and not is_resident(arrays[name]):
                arrays[name] = library.adopt(np.array(arrays[name], order="C"), place)
    views = {
        name: view_of(name, laid_out(arrays[name], operand))
        for name, operand in op.operands.items()
        if name in arrays
    }
    numbers = {name: arrays[name].item() for name in captured.numbers}
    if wide := [x for x in numbers.values() if isinstance(x, int) and abs(x) >= SMALL]:
        raise InputError(f"The op's region is given {wide[0]:,}; it takes under {SMALL:,}.")
    tables = tuple(view_of("table", arrays[f"table{slot}"]) for slot in range(len(op.tables)))
    if any(table.empty for table in tables):
        raise InputError("The op's region reads from an empty tensor; give it an element.")

    def finish(results: Any) -> Any:
        several = results if isinstance(results, tuple) else (results,)
        values.results = dict(zip(op.results, several, strict=True))
        # A view of an argument is copied, since the argument may be about to change.
        made = [_finished(values[x], library, _reads_arguments(x)) for x in wiring.results]
        written = {
            place: _finished(values[x], library_of(arguments[place]), _reads_arguments(x))
            for place, x in wiring.overwritten.items()
        }
        for place, value in written.items():
            arguments[place][...] = value
        made = made or [arguments[place] for place in written]
        return made[0] if len(made) == 1 else tuple(made)

    return views, scale | options, Mods(captured.formulas, numbers, tables), finish


def _positional(wiring: Wiring, arguments: list[Any], options: dict[str, Any]) -> list[Array]:
    """The function's arguments. A mask or a scale that is left off the end may come by keyword."""
    if options.get("mask") is None:
        options.pop("mask", None)
    while arguments and arguments[-1] is None:
        arguments.pop()
    keywords = {wiring.place_of(name): name for name in ("mask", "scale") if name in options}
    while len(arguments) in keywords:
        arguments.append(options.pop(keywords[len(arguments)]))
    if len(arguments) != len(wiring.arguments):
        raise InputError(
            f"The kernel takes {len(wiring.arguments)} arguments, and was given {len(arguments)}."
        )
    return [each.checked(value) for each, value in zip(wiring.arguments, arguments, strict=True)]


def _check_writable(wanted: Argument, array: Any, shape: tuple[int, ...]) -> None:
    view = view_of(wanted.name, array) if is_array(array) else None
    if not view or not view.library.is_writable(array) or _repeats(view):
        raise InputError(f"The function overwrites {wanted.name}; pass a writable, dense array.")
    if view.shape != shape or view.dtype is not wanted.dtype:
        raise InputError(
            f"{wanted.name} is {spelled(view.shape, view.dtype)}, but for these arguments the "
            f"function overwrites it with {spelled(shape, wanted.dtype or view.dtype)}."
        )


def _repeats(view: View) -> bool:
    steps = zip(view.strides_bytes, view.shape, strict=True)
    return not view.empty and any(step == 0 and size > 1 for step, size in steps)


def _reads_arguments(node: Node) -> bool:
    while node.kind in ("reshape", "spread", "slice"):
        node = node.inputs[0]
    return node.kind == "argument"


def _finished(result: Any, library: Library, copies: bool) -> Any:
    if is_resident(result):
        return (result.clone() if copies else result).contiguous()
    return library.adopt(np.require(result.copy() if copies else result, None, ["C", "W"]))


def _has_unit_stride(view: View, operand: Operand) -> bool:
    if operand.unit_dim is None or (dim := operand.unit_dim - len(operand.dims)) < -len(view.shape):
        return True
    return view.shape[dim] < 2 or view.strides_bytes[dim] == view.dtype.size_bytes


def laid_out(array: Any, operand: Operand) -> Any:
    """The array itself, unless it lacks the unit stride that was compiled in."""
    if operand.unit_dim is None or _has_unit_stride(view_of("An operand", array), operand):
        return array
    dim = operand.unit_dim - len(operand.dims)
    if is_resident(array):
        return array.movedim(dim, -1).contiguous().movedim(-1, dim)
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, dim, -1)), -1, dim)
