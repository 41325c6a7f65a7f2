"""GPU kernels fit their chips, by what the built code itself declares."""

import itertools
import re

import numpy as np
import pytest
from support.arrays import TYPES
from support.gpus import ALL, Lowered, assert_fits
from support.marks import first

import attnc
from attnc.backends.targets.gpu import GPUS

MATRIX_INSTRUCTIONS = {"gfx1100": "v_wmma_", "gfx942": "v_mfma_", "sm_80": "mma.sync"}
HEAD_SIZES = (1, 7, 24, 40, 64, 80, 96, 128, 160, 192, 256, 320, 512, 576, 777, 1024)


def operands(d, dtype="f16", queries=4096):
    row = np.zeros(d, TYPES[dtype])
    return [np.broadcast_to(row, (2, length, d)) for length in (queries, 4096, 4096)]


@pytest.mark.parametrize("target", MATRIX_INSTRUCTIONS)
@pytest.mark.parametrize("d", first(1, [64, 512]))
def test_the_attention_of_sdxl(target, d):
    lowered = Lowered(target, *operands(d))
    assert_fits(lowered.lowering, GPUS[target].memory_limit_bytes)
    assert lowered.tiling.value_tile == d  # so each score is computed once
    assert MATRIX_INSTRUCTIONS[target] in lowered.lowering.text("assembly")


def cases():
    """Each target meets four head sizes, and each head size several targets and types."""
    for number, target in enumerate(GPUS):
        for turn in range(4):
            d = HEAD_SIZES[(number + 4 * turn) % len(HEAD_SIZES)]
            yield target, d, ("f16", "bf16", "f32")[(number + turn) % 3], (4096, 4096, 1)[turn % 3]


@pytest.mark.thorough
@pytest.mark.parametrize(("target", "d", "dtype", "queries"), list(cases()))
def test_at_the_limit_of_the_chip_nothing_spills(target, d, dtype, queries):
    lowered = Lowered(target, *operands(d, dtype, queries))
    assert_fits(lowered.lowering, GPUS[target].memory_limit_bytes)
    assert -(-d // lowered.tiling.value_tile) <= -(-d // 128)


@pytest.mark.thorough
@pytest.mark.parametrize(("target", "d"), list(zip(GPUS, itertools.cycle(HEAD_SIZES[6:]))))
def test_a_small_limit(target, d):
    assert_fits(Lowered(target, *operands(d), memory_limit=16_384).lowering, 16_384, may_spill=True)


@pytest.mark.thorough
def test_a_forced_schedule_that_cannot_fit_gets_the_nearest_that_does():
    op = attnc.describe(*operands(128))
    schedule = attnc.Schedule(query_tile=128, key_tile=256, head_tile=128, value_tile=128)
    with pytest.raises(attnc.ScheduleError) as error:
        attnc.compile(op, target="gfx1100", schedule=schedule)
    needs, table, remedy = str(error.value).splitlines()
    assert re.search(
        r"key_tile=256.* needs [\d,]+ bytes of shared memory; gfx1100 has 65,536", needs
    )
    assert re.search(r"\bk [\d,]+", table)
    nearest = {name: int(size) for name, size in re.findall(r"(\w+_tile)=(\d+)", remedy)}
    report = attnc.compile(op, target="gfx1100", schedule=attnc.Schedule(**nearest)).report
    assert report["memory_bytes"] <= 65_536
    assert report["schedule"]["query_tile"] == 128


@pytest.mark.parametrize(
    ("schedule", "limit", "words"),
    [
        ({"subgroups": 3}, None, "a power of two"),
        ({"subgroups": (8, 1, 8)}, None, "at most 32"),
        ({"query_tile": 1 << 20}, None, "registers per thread.*\n.*nearest"),
        ({}, 64, "Even the smallest schedule needs(.|\n)*Raise memory_limit"),
    ],
)
def test_impossible_requests(schedule, limit, words):
    with pytest.raises(attnc.ScheduleError, match=words):
        Lowered("sm_80", *operands(16), memory_limit=limit, schedule=attnc.Schedule(**schedule))


def test_buffers_that_live_together_do_not_overlap_and_others_do():
    table = {x.name: x._asdict() for x in Lowered(ALL["gfx942"], *operands(64)).lowering.buffers}

    def overlap(a, b):
        first, second = sorted((table[a], table[b]), key=lambda x: x["offset_bytes"])
        return second["offset_bytes"] < first["offset_bytes"] + first["size_bytes"]

    assert not overlap("k", "v")
    assert overlap("q", "k") or overlap("q", "v")
