"""The operations of a GPU's lane IR.

A kernel's body is the program of one thread, and `Kernel.threads` of them, a workgroup, run it
for each item. Thread t is lane `t % lanes` of subgroup `t // lanes`. Every `for` and `if` takes
the same way in all threads of a workgroup, so what differs between threads is a `select`, or the
`where` of an access.

Arithmetic is on scalars. Short vectors exist to be moved, cast and multiplied as matrices.

Offsets are in bytes: INDEX from a tensor's address, and I32 from the start of a shared buffer.
An access covers 1, 2, 4, 8 or 16 bytes, and its address is a multiple of that.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from attnc.ir.builder import current
from attnc.ir.dtypes import BOOL, F32, I32, INDEX, DType
from attnc.ir.lane_ops import shuffle
from attnc.ir.nodes import Op, Operand, Shared, Tensor, Value, lane_axes
from attnc.ir.ops import const

WIDEST_ACCESS_BYTES = 16


def thread() -> Value:
    """This thread's number within its workgroup."""
    return current().pure("thread", (), (I32, ())).named("thread")


def address(tensor: Tensor) -> Value:
    """Its lowest bits tell how wide an access may be."""
    return current().pure("address", (), (INDEX, ()), tensor=tensor)


def uniform(x: Value) -> Value:
    """`x`, an I32 or F32 that is promised to be the same in all lanes of a subgroup."""
    return x if x.constant is not None else current().pure("uniform", (x,), (x.dtype, ()))


def pack(parts: Sequence[Value]) -> Value:
    """Scalars or vectors of one type, end to end."""
    if len(parts) == 1:
        return parts[0]
    first = parts[0]
    if all(part.kind == first.kind and not part.axes for part in parts) and first.operands:
        sources = [part.operands[0] for part in parts]
        if first.kind == "shuffle" and all(source is sources[0] for source in sources):
            picks = [part.op.attrs["picks"][0] for part in parts if part.op]
            return shuffle(sources[0], sources[0], picks)
        if first.kind == "cast" and first.dtype.is_storage_only:  # hardware narrows in pairs
            return pack(sources).to(first.dtype)
    result = (parts[0].dtype, lane_axes(sum(part.lanes for part in parts)))
    return current().pure("pack", tuple(parts), result)


def element(vector: Value, index: int) -> Value:
    if vector.kind == "pack" and len(vector.operands) == vector.lanes:
        return vector.operands[index]
    return shuffle(vector, vector, [index])


def get(
    memory: Tensor | Shared, offset: Value, dtype: DType, lanes: int = 1, where: Operand = True
) -> Value:
    """Adjacent elements. A thread whose `where` is false touches nothing, and gets zeros."""
    operands, result = (offset, const(where, BOOL)), (dtype, lane_axes(lanes))
    if memory.written:
        return current().add("get", operands, [result], {"memory": memory})[0]
    return current().shared("get", operands, result, {"memory": memory})


def put(memory: Tensor | Shared, offset: Value, value: Value, where: Operand = True) -> None:
    current().add("put", [value, offset, const(where, BOOL)], [], {"memory": memory})


def accumulate(workspace: Tensor, offset: Value, value: Value, where: Value) -> None:
    """Add an F32 atomically. The sum can be read by the next kernel."""
    current().add("put", [value, offset, where], [], {"memory": workspace, "adds": True})


def copy(
    memory: Shared, offset: Value, source: Tensor, start: Value, size_bytes: int, where: Value
) -> None:
    """Begin to copy 4, 8 or 16 bytes; zeros, if `where` is false. They arrive by `wait`."""
    attrs = {"memory": memory, "source": source, "size_bytes": size_bytes}
    current().add("copy", [offset, start, where], [], attrs)


def wait(*buffers: Shared) -> None:
    """Finish all this thread's copies. Other threads see them only after a barrier.

    `buffers` tells the planner and the barriers which they may be.
    """
    current().add("wait", [], [], {"buffers": buffers})


def fetch(
    begin: Callable[[], Sequence[Value]],
    finish: Callable[[Sequence[Value]], None],
    nothing: Sequence[Value],
    buffers: Sequence[Shared],
) -> None:
    """`finish(begin())`, with the promise that `begin` may run earlier, even in the trip before.

    `nothing` has the types that it gives, and `buffers` are those that it starts copies into.
    This operation lasts only until the loops are pipelined.
    """

    def finished(*registers: Value) -> Sequence[Value]:
        finish(registers)
        return ()

    builder, types = current(), [(x.dtype, x.axes) for x in nothing]
    blocks = [builder.block([], begin), builder.block(types, finished)]
    builder.add("fetch", nothing, [], {"buffers": tuple(buffers)}, blocks)


def barrier() -> None:
    """All threads meet here, and then see what the others have put into shared memory."""
    current().add("barrier", [], [], {})


def exchange(x: Value, mask: int) -> Value:
    """The `x` of lane `lane ^ mask` of this subgroup. It is a scalar or a vector of 4 bytes."""
    return current().shared("exchange", (x,), (x.dtype, x.axes), {"mask": mask})


def mma(matrix: str, a: Value, b: Value, c: Value) -> Value:
    """A subgroup's `a @ b + c` by the instruction so named; each lane gives its elements."""
    return current().shared("mma", (a, b, c), (c.dtype, c.axes), {"matrix": matrix})


def get_matrices(memory: Shared, offset: Value, dtype: DType, count: int, turned: bool) -> Value:
    """NVIDIA's `ldmatrix`: a subgroup reads 1, 2 or 4 matrices of 8 x 8 elements of 2 bytes.

    Lane `8 * m + r` gives the offset of row r of matrix m. Elements `2 * m` and `2 * m + 1` of lane
    l are columns `2 * (l % 4)` and the next of row `l // 4`; if `turned`, of the transposed matrix.
    """
    attrs = {"memory": memory, "turned": turned}
    return current().add("get_matrices", [offset], [(dtype, lane_axes(2 * count))], attrs)[0]


def rescale(rows: Sequence[Value], factors: Sequence[Value]) -> list[Value]:
    """Each row of F32 times its factor. A subgroup whose factors are all 1 skips the work."""
    vector = pack(rows)
    scaled = current().shared("rescale", (vector, pack(factors)), (F32, vector.axes), {})
    return [element(scaled, lane) for lane in range(scaled.lanes)]


def quick_exp2(x: Value) -> Value:
    """The hardware's 2**x in F32: good to 2 ulp, and zero where the result would be denormal."""
    return current().apply("quick_exp2", x)


def quick_reciprocal(x: Value) -> Value:
    """The hardware's 1 / x in F32: good to 1 ulp, where neither is denormal."""
    return current().apply("quick_reciprocal", x)


def fmax(a: Value, b: Value) -> Value:
    """The greater of two floats. A NaN is passed over."""
    return current().apply("fmax", a, b)


def fmin(a: Value, b: Value) -> Value:
    return current().apply("fmin", a, b)


def access_bytes(op: Op) -> int:
    """What one thread moves in an operation on memory."""
    if op.name in ("copy", "get_matrices"):
        return int(op.attrs.get("size_bytes", WIDEST_ACCESS_BYTES))
    return (op.operands[0] if op.name == "put" else op.results[0]).size_bytes
