"""Whole kernels for matrix units that this machine may lack: x86-64 in Bochs, and Arm in qemu.

Scratch memory starts as NaN, and each array ends at a page that faults.
"""

import re

import numpy as np
import pytest
from support.accuracy import assert_accurate, check
from support.arrays import negative, normal, padded_rows, paginate, qkv, transposed
from support.differentiate import assert_near, check_gradients, check_packed, exact
from support.marks import first, thorough
from support.processors import EmulatedProcessor
from support.processors.image import Fault

import attnc
from attnc.calls import gradients
from attnc.runtime.arrays.view import View

UNITS = {
    "sapphirerapids": ("bf16", "tdpbf16ps"),
    "graniterapids": ("f16", "tdpfp16ps"),
    "znver4": ("bf16", "vdpbf16ps"),
    "neoverse-v1": ("bf16", "bfmmla"),
}
each_unit = pytest.mark.parametrize("target", UNITS)
each_emulator = pytest.mark.parametrize("target", ["znver4", "neoverse-v1"])


@pytest.fixture
def processor(monkeypatch, target):
    return EmulatedProcessor(monkeypatch, target)


@pytest.fixture
def dtype(target):
    return UNITS[target][0]


def odd_call(rng, target, queries=37, keys=131):
    """No size fills a pair or a tile. Most tests make this call, so that they share its kernels."""
    q, k, v = qkv(rng, queries, keys, batch=(1,), group=2, d=41, dv=19, dtype=UNITS[target][0])
    mask = rng.random((queries, keys)) < 0.8
    return q, k, v, {"mask": mask, "causal": True, "q_offset": "end"}


def forward(target, q, k, v, **options):
    results = gradients.forward(q, k, v, target=target, **options)
    assert_accurate(tuple(results), q, k, v, **options)
    return results


def instructions_of(artifact):
    return set(re.findall(r"^\t(\w+)", artifact.lower().text("assembly"), re.M))


@pytest.mark.thorough
@each_unit
def test_the_unit_computes_the_forward_pass(rng, processor, target):
    q, k, v, options = odd_call(rng, target)
    forward(target, q, k, v, **options)
    [artifact] = processor.ran
    assert UNITS[target][1] in instructions_of(artifact)
    processor.remove_units()
    with pytest.raises(Fault, match="illegal instruction"):
        forward(target, q, k, v, **options)


@each_unit
def test_nan_in_hidden_keys_and_past_odd_edges_has_no_effect(rng, processor, target):
    q, k, v, options = odd_call(rng, target)
    hidden = [0, 33, 64, 129]  # of each pair, one key is seen
    options["mask"][:, hidden] = False
    k[:, :, hidden], v[:, 0, hidden], v[:, 1, hidden] = np.nan, np.nan, np.inf
    out, _ = forward(target, *map(padded_rows, (q, k, v)), **options)
    assert np.isfinite(out).all()


@each_unit
def test_a_nan_reaches_only_the_rows_that_see_it(rng, processor, target):
    q, k, v, options = odd_call(rng, target)
    v[0, 0, 111, 4] = k[0, 1, 120, 40] = np.nan
    out, _ = forward(target, q, k, v, **options)
    assert np.isnan(out).any() and np.isfinite(out[:, :, :17]).all()


@pytest.mark.thorough
@each_unit
def test_the_unit_computes_the_backward_pass(rng, processor, target, dtype):
    q, k, v, options = odd_call(rng, target)
    options["mask"][7] = options["mask"][:, 11] = False
    d_out, d_lse = normal(rng, (*q.shape[:-1], v.shape[-1]), dtype), normal(rng, q.shape[:-1])
    expected = exact(q, k, v, d_out, d_lse, **options)
    q[:, :, 7] = d_out[:, :, 7] = k[:, :, 11] = v[:, :, 11] = np.nan
    arrays = [*map(padded_rows, (q, k, v, *forward(target, q, k, v, **options), d_out)), d_lse]
    found = gradients.backward(*arrays, target=target, **options)
    assert_near(found._asdict(), expected, q.dtype)
    processor.remove_units()
    with pytest.raises(Fault, match="illegal instruction"):
        gradients.backward(*arrays, target=target, **options)


@each_unit
@pytest.mark.parametrize(("queries", "keys"), first(1, [(33, 33), (17, 2), (201, 299), (64, 1025)]))
def test_lengths(rng, processor, target, queries, keys):
    q, k, v, options = odd_call(rng, target, queries, keys)
    forward(target, q, k, v, **options)


@pytest.mark.thorough
@each_unit
@pytest.mark.parametrize("placed", [transposed, negative])
def test_strides(rng, processor, target, placed):
    q, k, v, options = odd_call(rng, target)
    forward(target, *map(placed, (q, k, v)), **options)


@pytest.mark.thorough
@each_unit
@pytest.mark.parametrize(("d", "dv"), [(1, 1), (64, 64), (161, 97)])
def test_head_sizes_with_nothing_hidden(rng, processor, target, dtype, d, dv):
    q, k, v = qkv(rng, 35, 45, batch=(1,), d=d, dv=dv, dtype=dtype)
    forward(target, q, k, v)
    check_gradients(q, k, v, target=target)


@pytest.mark.thorough
@each_unit
def test_options_with_nan_past_the_lengths(rng, processor, target, dtype):
    q, k, v = qkv(rng, 45, 150, d=24, dtype=dtype)
    k[0, :, 77:] = v[0, :, 77:] = np.nan
    options = {"kv_lengths": [77, 150], "window": (41, 2), "q_offset": "end", "softcap": 5.0}
    check(q, k, v, mask=normal(rng, (45, 150)), sinks=normal(rng, 2), target=target, **options)


@pytest.mark.thorough
@each_unit
@pytest.mark.parametrize("queries", [1, 4, 19])
def test_pages_whose_unused_slots_hold_nan(rng, processor, target, dtype, queries):
    q, k, v = qkv(rng, queries, 301, group=4, d=40, dtype=dtype)
    lengths = np.array([301, 67])
    *pools, table = paginate(rng, k, v, lengths, 16)
    out = attnc.paged_attention(q, *pools, table, lengths, causal=True, target=target)
    assert_accurate(out, q, k, v, kv_lengths=lengths, causal=True, q_offset="end")


@pytest.mark.thorough
@each_unit
def test_packed_sequences(rng, processor, target, dtype):
    check_packed(rng, [35, 1, 70], [35, 49, 71], dtype, target=target)


@pytest.mark.parametrize("dtype", ["f16", "f32"])
@pytest.mark.parametrize("target", [thorough("sapphirerapids")])
def test_wider_types_on_a_processor_with_amx(rng, processor, target, dtype):
    q, k, v = qkv(rng, 67, 131, batch=(1,), d=65, dv=33, dtype=dtype)
    forward(target, q, k, v, causal=True, q_offset="end")
    check_gradients(q, k, v, causal=True, q_offset="end", target=target)


@each_emulator
def test_the_emulator_stops_a_read_past_an_array(rng, processor, target, monkeypatch):
    q, k, v, options = odd_call(rng, target)
    whole = View.reach_bytes.fget

    def last_element_missing(view):
        start, stop = whole(view)
        return start, stop - k.itemsize * (view.owner is k)

    monkeypatch.setattr(View, "reach_bytes", property(last_element_missing))
    with pytest.raises(Fault, match="bad address"):
        forward(target, q, k, v, **options)
