"""Which operations each level has, and a check that a program uses them rightly."""

from __future__ import annotations

from attnc.ir.builder import COMPARISONS
from attnc.ir.dtypes import BF16, BOOL, F16, F64, INDEX
from attnc.ir.lane_ops import ON_TILES
from attnc.ir.nodes import Block, Op, Program, Value, union
from attnc.ir.prune import TEAM_EFFECTS

# Elementwise operations, with their operand counts.
# Integers wrap. A shift count lies below the width. `max(a, b)` is `a if a > b else b`.
# `cast` from float to integer truncates and saturates, and gives 0 for NaN.
_BASIC = {
    **dict.fromkeys(["neg", "abs", "not", "sqrt", "floor", "cast", "bitcast"], 1),
    **dict.fromkeys(["add", "sub", "mul", "div", "min", "max"], 2),
    **dict.fromkeys(["and", "or", "xor", "shl", "shr", *COMPARISONS], 2),
    **dict.fromkeys(["fma", "select"], 3),
}
# These have no instruction, so lowering spells them out. `floordiv` and `mod` round as Python
# does, and give 0 for a divisor of 0. `fmod` is C's, and exact. `nibble(byte, position)` is its
# low half at an even position, and its high half at an odd one.
_ELEMENTARY = ("exp", "exp2", "exp_nonpositive", "log", "log2", "tanh", "sin", "cos", "coarsen")
COMPOSITE = {**dict.fromkeys(_ELEMENTARY, 1), "floordiv": 2, "mod": 2, "fmod": 2, "nibble": 2}
# `quotient` truncates; its divisor is neither 0 nor -1.
_QUICK = {"quick_exp2": 1, "quick_reciprocal": 1}
ELEMENTWISE = {**_BASIC, **COMPOSITE, **_QUICK, "quotient": 2, "fmax": 2, "fmin": 2}
# `fraction(x)` is x - floor(x), or 0 for an infinity. `scale(a, x)` is a * 2**floor(x).
ELEMENTWISE |= {"fraction": 1, "scale": 2}

_COMMON = {*_BASIC, "const", "param", "present", "stride", "iota", "broadcast", "for", "if"}
LEGAL = {
    "tile": _COMMON
    | {*COMPOSITE, "load", "store", "keep", "rename", "reduce", "contract", "worker"},
    "lane": _COMMON
    | {"quotient", "shuffle", "read", "write", "gather", "scatter", "prefetch", "poll"}
    | {"regroup", "fraction", "scale", "look_up", "nibbles_of", "multiply", "worker", *ON_TILES},
    "gpu lane": _COMMON - {"iota", "broadcast"}
    | {"quotient", *_QUICK, "fmax", "fmin", "thread", "address", "uniform", "shuffle", "pack"}
    | {"get", "put", "copy", "wait", "barrier", "exchange", "mma", "get_matrices", "rescale"}
    | {"teams", "workgroups", "box_rows", *TEAM_EFFECTS},
}
_FLOAT_ONLY = {"div", "fma", "sqrt", "floor", *_QUICK, "fmax", "fmin", "fmod", *_ELEMENTARY}
_NEVER_FLOAT = {"not", "and", "or", "xor", "shl", "shr", "floordiv", "mod", "quotient"}


class MalformedProgram(Exception):
    """A fault in the compiler, never in its input."""


def verify(program: Program) -> Program:
    visible = _check_block(program.prelude, set(), program.level)
    for kernel in program.kernels:
        if not {kernel.items, kernel.wave} - {None} <= visible:
            raise MalformedProgram(f"the item count of {kernel.name} is not in the prelude")
        _check_block(kernel.body, visible, program.level)
    return program


def _check_block(block: Block, outer: set[Value], level: str) -> set[Value]:
    visible = outer | set(block.arguments)
    for op in block.ops:
        extents = [each for x in op.results for axis in x.axes for each in axis.scalars]
        if op.name not in LEGAL[level]:
            raise MalformedProgram(f"{op.name} is not an operation of {level} IR")
        if not visible.issuperset([*op.operands, *extents]):
            raise MalformedProgram(f"{op.name} uses a value outside the block that defines it")
        if level != "tile" and any(len(value.axes) > 1 for value in op.results):
            raise MalformedProgram(f"{op.name} mixes vectors of different widths")
        if fault := _fault(op):
            raise MalformedProgram(f"{op.name} {fault}")
        for inner in op.blocks:
            _check_block(inner, visible, level)
        visible.update(op.results)
    if not visible.issuperset(block.yields):
        raise MalformedProgram("a block yields a value that is not in scope")
    return visible


def _types(values: tuple[Value, ...]) -> list[object]:
    return [(value.dtype, value.axes) for value in values]


def _fault(op: Op) -> str | None:
    if op.name in ELEMENTWISE:
        return _arithmetic_fault(op)
    if op.name == "contract":
        return _contract_fault(op)
    if op.name in ("for", "if"):
        return _control_fault(op)
    if op.name in ("load", "store"):
        return _access_fault(op)
    if op.name in ("write", "scatter") and not op.attrs["tensor"].written:
        return "writes to an input"
    if op.name == "put" and not op.attrs["memory"].written:
        return "writes to an input"
    if op.name == "reduce" and op.attrs["over"] not in op.operands[0].axes:
        return "runs over an axis that its operand lacks"
    if op.name == "shuffle" and _types(op.operands[:1]) != _types(op.operands[1:]):
        return "takes two vectors of one type"
    return None


def _contract_fault(op: Op) -> str | None:
    a, b, *only = (value.dtype for value in op.operands)
    narrow = {a, b} - {op.results[0].dtype}
    if len(narrow) > 1 or not narrow <= {BF16, F16} or (narrow and F64 in (a, b)):
        return f"is not defined for {a} and {b}"
    return "needs a boolean condition" if only not in ([], [BOOL]) else None


def _arithmetic_fault(op: Op) -> str | None:
    if len(op.operands) != ELEMENTWISE[op.name]:
        return "has the wrong number of operands"
    data = op.operands[1:] if op.name == "select" else op.operands
    dtype = data[0].dtype
    if any(value.dtype is not dtype for value in data):
        return f"mixes the types {[value.dtype for value in data]}"
    if any(value.dtype is not BOOL for value in op.operands if value not in data):
        return "needs a boolean condition"
    if op.name == "bitcast" and dtype.size_bytes != op.results[0].dtype.size_bytes:
        return "changes the size of an element"
    if dtype.is_storage_only and op.name not in ("cast", "bitcast", "select"):
        return f"computes in {dtype}, which is only for storage"
    if op.name in (_NEVER_FLOAT if dtype.is_float else _FLOAT_ONLY):
        return f"is not defined for {dtype}"
    return None


def _control_fault(op: Op) -> str | None:
    head, dtype = (op.operands[:2], INDEX) if op.name == "for" else (op.operands, BOOL)
    if any(value.axes or value.dtype is not dtype for value in head):
        return f"is steered by scalars of type {dtype}"
    if any(_types(block.yields) != _types(op.results) for block in op.blocks):
        return "yields types unlike its results"
    return None


def _access_fault(op: Op) -> str | None:
    tensor = op.attrs["tensor"]
    indices = op.operands if op.name == "load" else op.operands[1:]
    if len(indices) != tensor.rank and (op.name, len(indices)) != ("load", 2 * tensor.rank):
        return f"gives {len(indices)} indices to {tensor} of rank {tensor.rank}"
    if any(index.dtype is not INDEX for index in indices):
        return f"takes indices of type {INDEX}"
    if op.name == "store" and not tensor.written:
        return "writes to an input"
    if op.name == "store" and op.operands[0].axes != union(index.axes for index in indices):
        return "sends several elements to one place"
    return None
