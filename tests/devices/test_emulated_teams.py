"""sm_90a's kernels of two teams against the reference: in the emulator, and from their PTX."""

import numpy as np
import pytest
from support.accuracy import assert_accurate, check, plain
from support.arrays import pack, padded_rows, paginate, qkv, transposed, unaligned
from support.cards import REAL, opened
from support.differentiate import assert_near, double, formula
from support.dropout import check_dropout, mask_of
from support.marks import first
from support.ptx.card import InterpretedCard
from support.random_calls import pick
from support.random_masks import random_mask
from support.sequences import EVERYTHING, assert_sequences
from support.teams import EMULATOR, HOPPER, InTeams

import attnc
from attnc.calls import gradients
from attnc.calls.devices import Emulated
from attnc.calls.dropout import Dropout


@pytest.fixture
def card(request):
    with opened(request) as card:
        yield card


@pytest.fixture(params=first(1, ["emulator", "PTX"]))
def device(request, monkeypatch):
    return EMULATOR if request.param == "emulator" else InterpretedCard(monkeypatch)


def check_in_teams(q, k, v, device=EMULATOR, **options):
    run = InTeams(device)
    check(q, k, v, run=run, **options)
    assert run.kernels


def reversed_rows(array):
    return array[..., ::-1, :].copy()[..., ::-1, :]


def heads_within_rows(array):
    return np.ascontiguousarray(array.swapaxes(1, 2)).swapaxes(1, 2)


def cut_off(k, v, lengths):
    for b, length in enumerate(lengths):
        k[b, :, length:] = v[b, :, length:] = np.nan
    return lengths


@pytest.mark.parametrize(("d", "dv"), first(2, [(64, 64), (128, 128), (256, 256), (192, 128)]))
def test_the_usual_heads(rng, device, d, dv):
    q, k, v = qkv(rng, 200, 300, batch=(), heads=1, d=d, dv=dv, dtype="bf16")
    check_in_teams(q, k, v, device, causal=True, q_offset="end", return_lse=True)


@pytest.mark.parametrize(("d", "dv"), first(1, [(72, 136), (8, 8), (24, 200), (64, 320)]))
def test_odd_heads(rng, d, dv):
    check_in_teams(*qkv(rng, 70, 150, batch=(), heads=1, d=d, dv=dv, dtype="f16"))


def test_ragged_sizes_with_every_option(rng, device):
    q, k, v = qkv(rng, 37, 250, group=2, d=40, dv=72, dtype="f16")
    options = EVERYTHING | {"q_offset": "end", "kv_lengths": cut_off(k, v, [250, 61])}
    check_in_teams(q, k, v, device, oracle=plain, return_lse=True, **options)


@pytest.mark.parametrize("names", ["k", "v"])
@pytest.mark.parametrize(("keys", "dv"), [(136, 64), (141, 24)])
def test_keys_and_values_that_lie_along_their_other_axis(rng, device, names, keys, dv):
    q, k, v = qkv(rng, 70, keys, heads=1, d=40, dv=dv, dtype="f16")
    lengths = cut_off(k, v, [keys, 72])
    k, v = (transposed(x) if name in names else x for name, x in (("k", k), ("v", v)))
    check_in_teams(q, k, v, device, kv_lengths=lengths)


@pytest.mark.parametrize("d", first(1, [264, 256]))
def test_keys_that_lie_in_more_rows_than_a_box_can_have(rng, monkeypatch, d):
    q, k, v = qkv(rng, 20, 72, batch=(), heads=1, d=d, dv=16, dtype="f16")
    check_in_teams(q, transposed(k), v, InterpretedCard(monkeypatch))


def test_queries_that_lie_along_their_other_axis(rng):
    q, k, v = qkv(rng, 128, 40, heads=1, d=64, dtype="f16")
    check(transposed(q), k, v, run=InTeams())


@pytest.mark.parametrize("place", [reversed_rows, padded_rows, unaligned, heads_within_rows])
def test_operands_with_other_strides(rng, place):
    check_in_teams(*map(place, qkv(rng, 70, 150, d=64, dtype="f16")), causal=True, q_offset=9)


def test_keys_and_values_that_the_batch_shares(rng, device):
    q, k, v = qkv(rng, 70, 150, d=64, dtype="f16")
    check_in_teams(q, k[:1], np.broadcast_to(v[:1], v.shape), device)


def test_a_mask_with_skipped_tiles_and_hidden_nan(rng, device):
    q, k, v = qkv(rng, 70, 300, batch=(), dtype="f16")
    mask = rng.random((70, 300)) < 0.5
    mask[:, :40] = mask[:, 100:230] = mask[3] = False
    k[:, 100:230] = np.nan
    check_in_teams(q, k, v, device, mask=mask, schedule=attnc.Schedule(key_tile=32))


@pytest.mark.parametrize("seed", first(1, range(12)))
def test_random_masks(seed):
    rng, run = np.random.default_rng(seed), InTeams(persists=bool(seed % 2))
    (mod, eager), arrays = random_mask(rng), qkv(rng, 130, 130, heads=1, dtype="f16")
    out = run(*arrays, mask_mod=mod, schedule=attnc.Schedule(64, 16))
    assert_accurate(out, *arrays, mask_mod=eager, oracle=plain)
    assert run.kernels


@pytest.mark.parametrize("batch", first(1, [[2, 1, 2], [2, 2]]))
def test_as_many_axes_as_a_box_can_have_and_more(rng, device, batch):
    check_in_teams(*qkv(rng, 40, 90, batch=batch, dtype="f16"), device)


@pytest.mark.parametrize("splits", [2, 7])
def test_split_keys(rng, device, splits):
    q, k, v = qkv(rng, 20, 700, heads=1, group=4, dtype="f16")
    options = {"kv_lengths": cut_off(k, v, [700, 9]), "return_lse": True}
    check_in_teams(q, k, v, device, schedule=attnc.Schedule(key_splits=splits), **options)


@pytest.mark.parametrize("page_size", [7, 128])
def test_pages(rng, device, page_size):
    q_lengths, kv_lengths = [1, 70, 0, 21], [300, 190, 5, 0]
    q, k, v = qkv(rng, 70, 300, batch=(4,), heads=1, group=2, d=64, dtype="f16")
    *pages, table = paginate(rng, k, v, kv_lengths, page_size)
    (packed, starts), run = pack(q, q_lengths), InTeams(device)
    indices = {"page_table": table, "kv_lengths": kv_lengths, "q_starts": starts}
    result = run(packed, *pages, causal=True, return_lse=True, **indices)
    assert_sequences(result, q, k, v, q_lengths, kv_lengths, causal=True)
    assert run.kernels


def packed_call(run, q, k, v, q_lengths, kv_lengths, **options):
    (packed_q, q_starts), (packed_k, kv_starts) = pack(q, q_lengths), pack(k, kv_lengths)
    starts = {"q_starts": q_starts, "kv_starts": kv_starts, "return_lse": True}
    return run(packed_q, packed_k, pack(v, kv_lengths)[0], **starts, **options)


def test_a_packed_sequence_takes_no_nan_from_the_next(rng, device):
    """A box reaches past the end of a sequence."""
    q_lengths, kv_lengths, run = [70, 0, 33], [141, 3, 18], InTeams(device)
    q, k, v = qkv(rng, 70, 141, batch=(3,), d=64, dtype="bf16")
    k[1] = v[1] = np.nan
    result = packed_call(run, q, k, v, q_lengths, kv_lengths)
    k[1] = v[1] = 0
    assert_sequences(result, q, k, v, q_lengths, kv_lengths)
    assert run.kernels


@pytest.mark.parametrize(("dtype", "kv"), first(1, [("f16", "e4m3fn"), ("e5m2", "e5m2")]))
def test_fp8(rng, dtype, kv):
    check(*qkv(rng, 70, 100, batch=(), d=64, dtype=dtype, kv=kv), run=InTeams())


@pytest.mark.thorough
def test_dropout_and_its_gradients(rng):
    check_dropout(rng, "bf16", target=Emulated(HOPPER))


def test_dropout(rng):
    (q, k, v), dropout = qkv(rng, 70, 100, dtype="f16"), Dropout(0.3, 9)
    keep = double(mask_of(dropout, 2, 70, 100)) / 0.7
    out, _ = gradients.forward(q, k, v, dropout=dropout, target=Emulated(HOPPER))
    expected = formula(*map(double, (q, k, v)), keep=keep)[0].numpy()
    assert_near({"out": out}, {"out": expected}, q.dtype)


CHOICES = {
    "slots": (2, 3, 4),
    "late_slots": (2, 3),
    "held_slots": (1, 2),
    "overlaps": (True, False),
    "takes_turns": (True, False),
    "persists": (True, False),
}
HIDING = [
    {"causal": True},
    {"window": (20, 5)},
    {"mask_mod": lambda b, h, p, key: (key // 40 + p // 64 + b) % 2 == 0},
    {"mask_mod": lambda b, h, p, key: key >= 70 * b, "causal": True},
]
EDGES = 0, 0, 1, 15, 16, 17, 32, 33, 64, 65, 100, 129, 193


@pytest.mark.parametrize("seed", first(3, range(32)))
def test_no_wait_hangs_on_any_lengths(monkeypatch, seed):
    """The teams count their trips apart, so they must agree on every empty range and edge."""
    rng, card = np.random.default_rng(seed), InterpretedCard(monkeypatch)
    run = InTeams(**{name: pick(rng, values) for name, values in CHOICES.items()})
    sizes = pick(rng, (64, 128, 192)), pick(rng, (16, 32, 48))
    schedule = attnc.Schedule(*sizes, key_splits=pick(rng, (1, 1, 3)))
    options, is_packed = HIDING[seed % len(HIDING)], seed % 3 == 0
    for run.device in (EMULATOR, EMULATOR, EMULATOR, card):
        card.producers_first = pick(rng, (True, False))
        q_lengths, kv_lengths = (rng.choice(EDGES, 3) for _ in "qk")
        q_lengths[0] += 17  # fewer rows are for another kernel
        q, k, v = qkv(rng, max(q_lengths), max(kv_lengths), batch=(3,), heads=1, dtype="f16")
        if is_packed:
            result = packed_call(run, q, k, v, q_lengths, kv_lengths, schedule=schedule, **options)
            assert_sequences(result, q, k, v, q_lengths, kv_lengths, **options)
        else:
            offsets = rng.choice([0, 7, -40, -300, 100, 2**28, -(2**28)], 3)
            indices = {"kv_lengths": cut_off(k, v, kv_lengths), "q_offset": offsets}
            check(q, k, v, run=run, oracle=plain, schedule=schedule, **indices, **options)
    assert run.kernels


@pytest.mark.parametrize("card", ["sm_90", REAL[1]], indirect=True)
@pytest.mark.parametrize("kind", first(1, ["kv_lengths", "starts", "page_table"]))
def test_no_wait_hangs_on_bad_lengths_that_lie_on_the_card(rng, card, kind):
    """The host cannot check them. Only the second sequence has any, and the first is right."""
    q, k, v = qkv(rng, 40, 100, batch=(2,), heads=1, dtype="f16")
    options = {"causal": True, "target": "sm_90a", "schedule": attnc.Schedule(64, 32)}
    for bad in (-1, 201, 2**31 - 1, -(2**31)):
        if kind == "kv_lengths":
            *tensors, lengths = card.send(q, k, v, np.int32([100, bad]))
            out = attnc.attention(*tensors, kv_lengths=lengths, q_offset="end", **options)
        elif kind == "starts":
            (packed_q, rows), keys = pack(q, [40, 40]), np.int32([0, 100, bad])
            tensors = card.send(packed_q, *(pack(x, [100, 100])[0] for x in (k, v)), rows, keys)
            out = attnc.varlen_attention(*tensors, **options)
        else:
            *pages, table = paginate(rng, k, v, [100, 100], 16)
            table[1, 3] = bad
            out = attnc.paged_attention(*card.send(q, *pages, table, [100, 100]), **options)
        good, lost = card.fetch(out)[0].reshape(q.shape)
        assert_accurate(good, q[0], k[0], v[0], causal=True, q_offset="end")
        assert np.isnan(lost).all()
