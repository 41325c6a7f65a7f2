"""sm_90a's kernels of two teams against the reference: in the emulator, and from their PTX."""

import numpy as np
import pytest
from support.accuracy import check, plain
from support.arrays import qkv, transposed
from support.marks import first
from support.ptx.card import InterpretedCard
from support.sequences import EVERYTHING
from support.teams import EMULATOR, InTeams


@pytest.fixture(params=["emulator", "PTX"])
def device(request, monkeypatch):
    return EMULATOR if request.param == "emulator" else InterpretedCard(monkeypatch)


def check_in_teams(q, k, v, device=EMULATOR, choices=None, **options):
    run = InTeams(device, **choices or {})
    result = check(q, k, v, run=run, **options)
    assert run.kernels
    return result


def cut_off(k, v, lengths):
    for b, length in enumerate(lengths):
        k[b, :, length:] = v[b, :, length:] = np.nan
    return lengths


@pytest.mark.parametrize(("d", "dv"), first(3, [(64, 64), (128, 128), (256, 256), (192, 128)]))
def test_the_usual_heads(rng, device, d, dv):
    q, k, v = qkv(rng, 200, 300, batch=(), heads=1, d=d, dv=dv, dtype="bf16")
    check_in_teams(q, k, v, device, causal=True, q_offset="end", return_lse=True)


@pytest.mark.parametrize(("d", "dv"), first(2, [(8, 8), (72, 136), (24, 200), (64, 320)]))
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


def test_queries_that_lie_along_their_other_axis(rng):
    q, k, v = qkv(rng, 128, 40, heads=1, d=64, dtype="f16")
    check(transposed(q), k, v, run=InTeams())
