"""The form of a card's backward pass whose items add their terms of dQ atomically."""

import numpy as np
import pytest
import torch
from support.arrays import normal, pack, qkv
from support.cards import REAL, opened
from support.differentiate import (
    assert_near,
    both_passes,
    check_gradients,
    check_packed,
    exact,
    exact_packed,
)
from support.gpus import ALL
from support.marks import thorough

import attnc
from attnc import Schedule
from attnc.calls import gradients
from attnc.calls.devices import Emulated
from attnc.runtime.emulator.global_memory import Workspace

SMALL = Schedule(query_tile=16, key_tile=16)


@pytest.fixture(autouse=True)
def five_products(monkeypatch):
    monkeypatch.setattr(gradients, "_ADDS_ATOMICALLY", True)


@pytest.fixture
def additions(monkeypatch):
    """How many terms each of the emulator's atomic instructions added."""
    counts, add = [], Workspace.add

    def counted(self, access, terms):
        counts.append(terms.size)
        add(self, access, terms)

    monkeypatch.setattr(Workspace, "add", counted)
    return counts


@pytest.fixture
def card(request):
    with opened(request) as found:
        yield found


def on(name):
    return Emulated(ALL[name])


@pytest.mark.parametrize(
    ("name", "dtype", "schedule"),
    [
        ("sm_80", "f16", Schedule(query_tile=32, key_tile=16)),
        thorough("gfx950", "bf16", Schedule(query_tile=16, key_tile=16, subgroups=1)),
        thorough("sm_90", "bf16", None),
        thorough("sm_80", "f16", Schedule(query_tile=40, key_tile=24, subgroups=(2, 1, 2))),
        thorough("sm_86", "f32", None),
        thorough("gfx942", "bf16", None),
        thorough("gfx942 with 32 rows", "bf16", None),
        thorough("gfx950 with 32 rows", "f16", Schedule(query_tile=40, key_tile=32)),
        thorough("gfx1100", "f16", Schedule(value_tile=40)),
        thorough("gfx1201", "bf16", Schedule(value_tile=40)),
    ],
)
def test_causal_grouped_heads(rng, additions, name, dtype, schedule):
    options = {"causal": True, "q_offset": "end", "kv_lengths": [150, 9], "sinks": normal(rng, 2)}
    arrays = qkv(rng, 35, 150, heads=1, group=2, d=40, dv=24, dtype=dtype)
    check_gradients(*arrays, target=on(name), schedule=schedule, **options)
    assert additions


@pytest.mark.thorough
def test_what_a_hidden_key_holds_reaches_no_gradient(rng, additions):
    q, k, v = qkv(rng, 20, 50, batch=(1,), heads=1, group=2, dtype="f16")
    hidden = np.isin(np.arange(50), [0, 17, 49])
    options = {"mask": ~hidden, "target": on("sm_80"), "schedule": SMALL}
    expected = exact(q, k, v, *both_passes(q, k, v, **options)[1:], **options)
    assert sum(additions) == 4 * q.size  # once for each tile of keys
    k[..., hidden, 3] = np.nan, np.inf, -np.inf
    assert_near(both_passes(q, k, v, **options)[0], expected, q.dtype)
    v[..., hidden, 5] = np.inf, np.nan, -np.inf
    assert_near(both_passes(q, k, v, **options)[0], expected, q.dtype)


@pytest.mark.thorough
def test_packed_sequences(rng, additions):
    check_packed(rng, (70, 1, 0, 5), (70, 40, 9, 0), "bf16", target=on("sm_80"))
    assert additions


@pytest.mark.thorough
def test_a_float_mask_and_a_softcap(rng, additions):
    arrays, mask = qkv(rng, 37, 50, dtype="f16"), normal(rng, (37, 50))
    check_gradients(*arrays, mask=mask, softcap=3.0, target=on("sm_80"), schedule=SMALL)
    assert additions


@pytest.mark.thorough
def test_columns_in_pieces_take_the_other_form(rng, additions):
    arrays = qkv(rng, 20, 30, batch=(1,), heads=1, d=64, dtype="f16")
    check_gradients(*arrays, target=on("sm_80"), schedule=Schedule(16, 16, value_tile=32))
    assert not additions


@pytest.mark.parametrize("card", [thorough("sm_80"), *REAL], indirect=True)
def test_deterministic_mode_is_heeded_at_every_call(rng, card):
    given = qkv(rng, *((333, 900) if card.is_real else (20, 37)), heads=1, d=32, dtype="f16")
    inputs, seeds = card.leaves(*given), normal(rng, given[0].shape, "f16")
    expected = exact(*given, seeds)

    def found(is_deterministic):
        out = attnc.attention(*inputs)
        torch.use_deterministic_algorithms(is_deterministic)
        try:
            d_qkv = card.fetch(*card.gradients(out, inputs, *card.send(seeds)))
        finally:
            torch.use_deterministic_algorithms(False)
        assert_near(dict(zip("qkv", d_qkv, strict=True)), expected, seeds.dtype)
        return d_qkv[0]

    _, first, _, second = map(found, [False, True, False, True])
    assert np.array_equal(first, second)
    if not card.is_real:
        names = [x.symbol.removeprefix("attnc_") for x in card.mode.driver.launches]
        assert [x for x in names if x.endswith("kv")] == ["d_qkv", "d_kv"] * 2


@pytest.mark.parametrize("card", [thorough("gfx942"), *REAL], indirect=True)
def test_starts_on_the_card(rng, card):
    lengths, d = ([3, 500, 0, 130], 128) if card.is_real else ([3, 40, 0, 9], 16)
    padded = qkv(rng, 500, 500, batch=(4,), heads=1, group=2, d=d, dtype="bf16")
    (q, starts), (k, _), (v, _) = (pack(x, lengths) for x in padded)
    seeds = normal(rng, q.shape, "bf16"), normal(rng, q.shape[:2])
    *tensors, there = card.send(q, k, v, starts)
    options = {"q_starts": there, "kv_starts": there, "causal": True}
    results = gradients.forward(*tensors, **options)
    found = gradients.backward(*tensors, *results, *card.send(*seeds), **options)[:3]
    expected = exact_packed(q, k, v, starts, starts, *seeds, causal=True)
    assert_near(dict(zip("qkv", card.fetch(*found), strict=True)), expected, q.dtype)
