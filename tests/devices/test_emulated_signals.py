"""The emulator runs small hand-built programs of two teams, and names each planted fault."""

from dataclasses import replace

import numpy as np
import pytest

from attnc.backends.targets.gpu import GPUS
from attnc.ir import gpu_ops as gpu
from attnc.ir import ops, team_ops
from attnc.ir.builder import building
from attnc.ir.dtypes import F16, F32, I32, INDEX, U64
from attnc.ir.nodes import Box, Shared, Tensor
from attnc.ir.team_ops import Panels, Signal, Team
from attnc.ir.verify import verify
from attnc.runtime.emulator import EmulationFault, emulate

X, Y = Tensor("x", F16, 2, 1), Tensor("y", F32, 2, 1, written=True)
TILE, SIGNALS = Shared("tile", F16, {}, 8192), Shared("signals", U64, {}, 16)
ROWS = 100  # so the second tile of 64 ends in zeros

OPEN = "open, publish, barrier"
BOXES = "one awaits empty, expect, box"
PUTS = "await empty, put, publish, team barrier, signal full"
COPIES = "await empty, copy, signal copies, team barrier, signal full"
COMPUTE = "await full, start, finish, signal empty, store"
PUBLISHING = COMPUTE.replace("start", "publish, start")


def do(steps, trip):
    """A trip brings a tile of x, and stores its product with its own transpose."""
    thread, zero = gpu.thread() & 127, ops.const(0, I32)
    full, empty = (Signal(SIGNALS, zero + at) for at in (0, 8))
    panels, lap, leads = Panels(TILE, zero, 64), trip.to(I32) & 1, thread < 32
    for step in steps.split(", "):
        match step:
            case "open":
                team_ops.open_signal(full, 1, gpu.thread().eq(0))
                team_ops.open_signal(empty, 4, gpu.thread().eq(0))
            case "await empty" | "one awaits empty":
                team_ops.await_signal(empty, lap ^ 1, True if step == "await empty" else leads)
            case "await full" | "await full with the other parity":
                team_ops.await_signal(full, lap ^ int(step != "await full"))
            case "expect" | "expect less" | "expect more":
                extra = {"expect less": -16, "expect more": 16}.get(step, 0)
                team_ops.signal(full, leads, TILE.size_bytes + extra)
            case "signal full" | "all signal full":
                team_ops.signal(full, leads if step == "signal full" else True)
            case "signal empty":
                team_ops.signal(empty)
            case "signal copies":
                team_ops.signal_copies(full)
            case "box":
                team_ops.copy_box(
                    panels, Box("x", 0, 1, 64), [trip.to(I32) * 64, zero], full, leads
                )
            case "put" | "copy":
                for row in ((thread >> 3) + first for first in range(0, 64, 16)):
                    to, row = row * 128 + ((thread ^ row) & 7) * 16, trip * 64 + row.to(INDEX)
                    source = row * 128 + (thread & 7).to(INDEX) * 16
                    if step == "put":
                        gpu.put(TILE, to, gpu.get(X, source, F16, 8, row < ROWS))
                    else:
                        gpu.copy(TILE, to, X, source, 16, row < ROWS)
            case "start":
                sums = team_ops.start_product(64, panels, panels, 64, turned=False)
            case "finish" | "leave one":
                sums = team_ops.finish_products(sums, leaving=int(step != "finish"))
            case "store":
                for i in range(32):
                    row = 16 * (thread >> 5) + ((thread & 31) >> 2) + 8 * (i // 2 % 2)
                    column = 2 * (thread & 3) + i % 2 + 8 * (i // 4)
                    at = trip * 4096 + (row * 64 + column).to(INDEX)
                    gpu.put(Y, at * 4, gpu.element(sums, i))
            case _:
                bare = {"barrier": gpu.barrier, "team barrier": team_ops.team_barrier}
                (bare | {"publish": team_ops.publish})[step]()


def run(fetch, compute, opening=OPEN, registers=255, target="sm_90a", x=None):
    def team(steps):
        return Team(128, registers), lambda: ops.loop(0, 2, 1, [], lambda n, _: do(steps, n) or [])

    def body(item):
        do(opening, item)
        team_ops.teams([team(compute), team(fetch)])

    with building(hoists=False) as builder:
        builder.declare(X), builder.declare(Y)
        builder.kernel("pair", 1, body, 256)
        program = verify(builder.finish("gpu lane"))
    kernel = replace(program.kernels[0], offsets_bytes={TILE: 0, SIGNALS: TILE.size_bytes})
    y = np.zeros((128, 64), np.float32)
    tensors = {"x": np.ones((ROWS, 64), np.float16) if x is None else x, "y": y}
    emulate(replace(program, kernels=(kernel,)), GPUS[target], tensors, {})
    return y


def without(steps, unwanted):
    return ", ".join(step for step in steps.split(", ") if step != unwanted)


@pytest.mark.parametrize(
    ("fetch", "compute"), [(BOXES, COMPUTE), (PUTS, COMPUTE), (COPIES, PUBLISHING)]
)
def test_a_product_reads_what_the_other_team_brought(rng, fetch, compute):
    x = rng.integers(-4, 5, (ROWS, 64)).astype(np.float16)
    tiles = np.pad(x, ((0, 128 - ROWS), (0, 0))).astype(np.float32).reshape(2, 64, 64)
    np.testing.assert_array_equal(run(fetch, compute, x=x), np.vstack(tiles @ tiles.swapaxes(1, 2)))


@pytest.mark.parametrize(
    ("fetch", "compute", "message"),
    [
        (BOXES, without(COMPUTE, "await full"), "while a box is in flight"),
        (BOXES, COMPUTE.replace("full", "full with the other parity"), "deadlock.* phase 1 lacks"),
        ("await empty, expect, box", COMPUTE, "may end before subgroup 5 has passed"),
        (without(BOXES, "one awaits empty"), COMPUTE, "phase 1 .* an await is missing"),
        (BOXES, without(COMPUTE, "signal empty"), r"deadlock.* byte 8 of \$signals.* 4 arrivals"),
        (without(BOXES, "box"), COMPUTE, r"deadlock.* byte 0 of \$signals.* 8192 bytes"),
        (BOXES.replace("expect", "expect more"), COMPUTE, "deadlock.* 0 arrivals and 16 bytes"),
        (BOXES.replace("expect", "expect less"), COMPUTE, "16 bytes too many"),
        (BOXES, without(COMPUTE, "finish"), "sums of a product before `finish_products`"),
        (BOXES, COMPUTE.replace("finish", "leave one"), "products that it leaves"),
        (BOXES, "await full, start, signal empty, finish, store", "an unfinished product"),
        (BOXES, "await full, signal empty, start, finish, store", "an unfinished product"),
        (without(PUTS, "publish"), COMPUTE, "with no publish between"),
        (without(PUTS, "team barrier"), COMPUTE, "thread 160 wrote.* a race"),
        (PUTS.replace("signal", "all signal"), COMPUTE, "too many arrivals"),
        (without(COPIES, "team barrier"), PUBLISHING, "before subgroup 5 has added its copies"),
        (COPIES, COMPUTE, "with no publish between"),
        (without(COPIES, "signal copies"), PUBLISHING, "copy is in flight"),
        (BOXES + ", barrier", COMPUTE, "deadlock.* the rest of the workgroup"),
    ],
)
def test_a_fault_in_the_order_is_named(fetch, compute, message):
    with pytest.raises(EmulationFault, match=message):
        run(fetch, compute)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opening": "barrier"}, "no signal has been opened"),
        ({"opening": "open, barrier"}, "no publish since it was opened"),
        ({"opening": "open, publish"}, "no barrier since it was opened"),
        ({"opening": "open, " + OPEN}, "which is open"),
        ({"registers": 264}, r"cannot have \[264, 264\] registers"),
        ({"target": "sm_90"}, "sm_90 has no teams"),
        ({"x": np.ones((ROWS, 65), np.float16)[:, :64]}, "boxes cannot be copied"),
    ],
)
def test_a_fault_in_the_setting_up_is_named(options, message):
    with pytest.raises(EmulationFault, match=message):
        run(BOXES, COMPUTE, **options)
