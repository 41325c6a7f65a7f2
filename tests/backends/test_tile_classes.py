"""On a card, a first kernel classifies the tiles, and the sweep steers by scalars alone."""

import numpy as np
import pytest
import torch
from support.accuracy import check
from support.arrays import pack, qkv
from support.gpus import Lowered
from support.marks import first
from support.running import emulated
from support.sequences import assert_sequences

import attnc
from attnc.algorithm import tile_classes
from attnc.runtime.emulator import Banks

SMALL = attnc.Schedule(query_tile=16, key_tile=16)
DOCUMENT = torch.arange(6).repeat_interleave(torch.tensor([40, 3, 50, 17, 90, 56]))


def in_one_document(b, h, p, key):
    return DOCUMENT[p] == DOCUMENT[key]


def blocks(rng, *shape):
    """Blocks of 16 by 16 that are hidden, mixed or all visible."""
    kinds = rng.integers(0, 3, (*shape[:-2], -(-shape[-2] // 16), -(-shape[-1] // 16)))
    share = kinds.repeat(16, -1).repeat(16, -2)[..., : shape[-2], : shape[-1]] / 2
    return rng.random(shape) < share


def steering(block):
    """The kinds of all the operations that any branch or bound of `block` hangs on."""
    todo = [x for op in block.walk() if op.blocks for x in op.operands[: 1 + (op.name == "for")]]
    seen = set()
    while todo:
        if (value := todo.pop()) not in seen:
            seen.add(value)
            inner = value.op.blocks if value.op else ()
            todo += [*value.operands, *(x for each in inner for x in each.yields)]
    return {("tile" if value.axes else value.kind) for value in seen}


RULES = {
    "band": {"causal": True, "q_offset": 0},
    "mask": {"mask": np.tri(40, 70, dtype=bool)},
    "padding": {"mask": np.ones((2, 1, 1, 70), bool), "window": (9, 9), "q_offset": 0},
    "mod": {"mask_mod": in_one_document},
}


@pytest.mark.thorough
@pytest.mark.parametrize("rule", RULES)
def test_the_sweep_steers_by_scalars(rng, rule):
    arrays = qkv(rng, 40, 70, group=3, dtype="f16")
    kernels = Lowered("gfx942", *arrays, schedule=SMALL, **RULES[rule]).lowering.tile.kernels
    (attend,) = (x for x in kernels if x.name == "attend")
    assert not steering(attend.body) & {"tile", "reduce"}
    assert ("classify" in [x.name for x in kernels]) == (rule != "band")


@pytest.mark.thorough
@pytest.mark.parametrize("shared", [(), (0,), (1,), (0, 1), (1, 2), (0, 1, 2)])
@pytest.mark.parametrize("lengths", [None, [300, 77]])
def test_masks_that_entries_or_rows_share(rng, shared, lengths):
    q, k, v = qkv(rng, 40, 300, heads=2, dtype="f16")
    full = (2, 2, 40, 300)
    mask = blocks(rng, *(1 if dim in shared else size for dim, size in enumerate(full)))
    options = {"mask": np.broadcast_to(mask, full), "kv_lengths": lengths, "schedule": SMALL}
    check(q, k, v, run=emulated("sm_80"), **options)


@pytest.mark.parametrize(
    "options",
    first(
        2,
        [
            {"mask_mod": in_one_document},
            {"mask_mod": in_one_document, "window": (45, 3), "q_offset": [100, 7]},
            {"mask_mod": lambda b, h, p, key: (key // 16 + b + h) % 3 == 0, "kv_lengths": [150, 0]},
            {"mask_mod": lambda b, h, p, key: key > p + 20, "q_offset": "end"},
            {"window": (37, 2), "q_offset": [100, -9]},
        ],
    ),
)
def test_mods_and_bands_with_grouped_heads(rng, options):
    q, k, v = qkv(rng, 27, 150, heads=2, group=3, dtype="f16")
    check(q, k, v, run=emulated("gfx1100"), schedule=SMALL, **options)


def test_packed_sequences(rng):
    q_lengths, kv_lengths = [33, 0, 70, 17], [65, 3, 18, 120]
    q, k, v = qkv(rng, 70, 120, batch=(4,), group=2, dtype="f16")
    (packed_q, q_starts), (packed_k, kv_starts) = pack(q, q_lengths), pack(k, kv_lengths)
    options = {"q_starts": q_starts, "kv_starts": kv_starts, "return_lse": True}
    result = emulated("sm_80")(
        packed_q, packed_k, pack(v, kv_lengths)[0], mask_mod=in_one_document, **options
    )
    assert_sequences(result, q, k, v, q_lengths, kv_lengths, mask_mod=in_one_document)


def test_a_cell_of_a_long_sequence_has_several_tiles(rng, monkeypatch):
    monkeypatch.setattr(tile_classes, "_MOST_CELLS", 4)
    q, k, v = qkv(rng, 32, 300, heads=1, dtype="f16")
    mask = (rng.random((32, 300)) < 0.5) & (np.arange(300) >= 200)
    mask[:, 256:] = True
    options = {"mask": mask, "kv_lengths": [300, 64], "schedule": SMALL}
    lowered, banks = Lowered("sm_80", q, k, v, **options), Banks()
    check(q, k, v, run=lambda *_, **__: lowered.run(banks=banks), **options)
    whole = Banks()  # the cell of keys 128 to 255 is taken whole
    Lowered("sm_80", q, k, v, schedule=SMALL, kv_lengths=[300 - 128, 0]).run(banks=whole)
    assert banks.phases["k", "read"] == whole.phases["k", "read"]
