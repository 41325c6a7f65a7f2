"""The operations of GPU lane IR for a workgroup whose threads divide the work between teams.

Within a team, every `for` and `if` takes the same way in all threads. But neither teams nor the
subgroups of one keep in step, and no barriers are placed for them. They pass signals instead.

A *signal* is 8 bytes of shared memory. It counts arrivals, and bytes that copies have yet to bring.
When it has all of both, its phase ends and the next begins. Phases count from 0. A thread that sees
a phase end also sees what was put into shared memory before the arrivals in it.

*Panels* hold a matrix of 2-byte elements, cut into strips of 64 columns that lie one after another.
A strip has rows of 128 bytes, and piece p of 16 bytes in row r lies in the place of `p ^ r % 8`.
They start at a multiple of 1,024 bytes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from attnc.ir.builder import current
from attnc.ir.dtypes import BOOL, F32, I32, INDEX
from attnc.ir.nodes import Box, Operand, Shared, Value, lane_axes
from attnc.ir.ops import const

SQUAD_THREADS = 128  # four subgroups that multiply together: NVIDIA's warpgroup
SQUAD_ROWS, STEP_DEPTH = 64, 16  # of one instruction
PANEL_COLUMNS, PANEL_ROW_BYTES, PANEL_ALIGNMENT_BYTES = 64, 128, 1024
SIGNAL_BYTES = 8


class Team(NamedTuple):
    threads: int  # whole squads
    registers: int  # for each of them


class Signal(NamedTuple):
    memory: Shared
    offset: Value


class Panels(NamedTuple):
    memory: Shared
    offset: Value
    rows: int  # of each strip


def teams(work: Sequence[tuple[Team, Callable[[], Sequence[Value]]]]) -> None:
    """The kernel's last operation. The first threads are the first team, and so on."""
    blocks = [current().block([], body) for _, body in work]
    current().add("teams", [], [], {"teams": tuple(team for team, _ in work)}, blocks)


def workgroups() -> Value:
    """How many were launched. A kernel that asks shares all its items out among them itself, so
    any number is right: it takes its own item as its number among them.
    """
    return current().pure("workgroups", (), (INDEX, ()))


def team_barrier() -> None:
    """`barrier`, for the threads of this team."""
    current().add("team_barrier", [], [], {})


def _on_signal(name: str, at: Signal, *operands: Value, **attrs: object) -> None:
    current().add(name, [at.offset, *operands], [], {"signals": at.memory, **attrs})


def open_signal(at: Signal, arrivals: int, where: Value) -> None:
    """By one thread. The others may use it after a `publish` and a `barrier`."""
    _on_signal("open_signal", at, where, arrivals=arrivals)


def signal(at: Signal, where: Operand = True, expected_bytes: int = 0) -> None:
    """One arrival for each subgroup, once all its lanes are here. They agree on `where`."""
    _on_signal("signal", at, const(where, BOOL), expected_bytes=expected_bytes)


def signal_copies(at: Signal) -> None:
    """The open phase is not to end before this thread's `copy`s have arrived."""
    _on_signal("signal_copies", at)


def await_signal(
    at: Signal, parity: Value, where: Operand = True, after: Sequence[Value] = ()
) -> None:
    """Wait while the open phase's number, modulo 2, is `parity`. Lanes agree on `where`.

    The values `after` are computed first.
    """
    _on_signal("await_signal", at, parity, const(where, BOOL), *after)


def box_rows(box: Box) -> Value:
    """The tensor's size along the box's rows, or 0 if it lies so that boxes cannot be copied."""
    return current().pure("box_rows", (), (I32, ()), box=box)


def copy_box(to: Panels, box: Box, corner: Sequence[Value], at: Signal, where: Value) -> None:
    """Each subgroup with `where` begins to copy a strip. Its bytes count towards a signal.

    `corner` holds an I32 for each of the tensor's dimensions, and 0 for one whose stride is 0. Its
    column is a multiple of 8. What lies outside the tensor arrives as zeros.
    """
    _on_signal("copy_box", at, to.offset, where, *corner, memory=to.memory, box=box)


def publish() -> None:
    """Products read shared memory by a way of their own. What a `put` or a `copy` brought reaches
    them only through a thread that sees it, and then does this.
    """
    current().add("publish", [], [], {})


def start_product(
    sums: Value | int,
    left: Value | Panels,
    right: Panels,
    depth: int,
    turned: bool,
    where: Operand = True,
) -> Value:
    """Each squad begins `sums + left @ right`, of 64 rows. An integer gives the columns of zeros.

    `right` has the summed axis along its columns, or if `turned` along its rows. `left` is 64 rows
    of panels, or lies in registers as the sums do. Element i of a squad's thread t is at

        row = 16 * (t // 32) + t % 32 // 4 + 8 * (i // 2 % 2)
        column = 2 * (t % 4) + i % 2 + 8 * (i // 4)

    Only `finish_products` may take the result, and until then the panels must not change. Without
    `where`, on which a squad agrees, nothing is read or added, but it still counts as a product.
    """
    given = [sums] if isinstance(sums, Value) else []
    lanes = sums.lanes if isinstance(sums, Value) else sums // 2
    attrs = {"memory": right.memory, "rows": right.rows, "depth": depth, "turned": turned}
    if isinstance(left, Panels):
        attrs, left = attrs | {"left": left.memory, "left_rows": left.rows}, left.offset
    operands = [left, right.offset, const(where, BOOL), *given]
    return current().add("start_product", operands, [(F32, lane_axes(lanes))], attrs)[0]


def finish_products(sums: Value, leaving: int = 0) -> Value:
    """Wait for all but the newest `leaving` of this subgroup's products. `sums` is of one."""
    result = (sums.dtype, sums.axes)
    return current().add("finish_products", [sums], [result], {"leaving": leaving})[0]
