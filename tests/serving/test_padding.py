"""What a server leaves in its arrays: pages that it has freed, and tokens of no sequence."""

from dataclasses import replace

import numpy as np
import pytest
from support.accuracy import assert_accurate
from support.arrays import assert_same_bits, guarded, normal
from support.differentiate import both_passes
from support.marks import first
from support.running import _prepared

import attnc
from attnc.backends.targets.gpu import GPUS
from attnc.calls.devices import Emulated
from attnc.calls.plan import plan_for
from attnc.op.parameters import Options


def as_on_a_card(q, k, v, **options):
    """The kernel is given index arrays that nothing has checked."""
    raw = {x: np.array(options[x]) for x in options.keys() & {"page_table", "q_starts"}}
    call, _ = _prepared(q, k, v, options)
    tensors = call.tensors | {name: attnc.calls.bind.view_of(name, x) for name, x in raw.items()}
    call = call._replace(op=replace(call.op, unchecked=True), tensors=tensors)
    return plan_for(call, Options(target=Emulated(GPUS["sm_80"])))._replace(padding=()).run()


RULES = {
    "window": ([-1, -1, 2, 1], {"window": (5, 0)}),
    "early rows": ([2, 1, 2**40, -5], {"causal": True, "q_offset": 6}),
    "sinks and a window": (
        [2, -1, -1, 1],
        {"mask_mod": lambda b, h, p, key: (key < 2) | (key > p - 2)},
    ),
    "mask": ([2, -1, 1, -1], {"mask": np.arange(16) // 4 % 2 == 0}),
    "lists": ([-1, 2, -1, 1], {"key_blocks": [[[2, 3, 6]]], "block_size": (2, 2)}),
}


@pytest.mark.parametrize("dtype", first(1, ["f32", "bf16"]))
@pytest.mark.parametrize("name", RULES)
def test_pages_that_no_row_sees_may_hold_anything(rng, name, dtype):
    (table, rules), q = RULES[name], normal(rng, (1, 2, 2, 16), dtype)
    k, v = normal(rng, (2, 3, 2, 4, 16), dtype)
    k[0] = v[0] = np.nan
    k, v = guarded(k, "start"), guarded(v, "start")
    out = attnc.paged_attention(q, k, v, [table], [15], **rules)
    real = [[x if x in (1, 2) else 1 for x in table]]
    assert_same_bits(out, attnc.paged_attention(q, k, v, real, [15], **rules))
    assert_accurate(out, q, k, v, page_table=[table], kv_lengths=[15], **rules)
    with pytest.raises(attnc.InputError, match=r"page_table\[0, \d\] is -1 and is in use"):
        attnc.paged_attention(q, k, v, [[-1 if x == 2 else x for x in table]], [15], **rules)


def test_a_card_minds_only_the_pages_within_the_window(rng):
    q, (k, v) = normal(rng, (1, 2, 2, 16)), normal(rng, (2, 3, 2, 4, 16))
    options = {"page_table": [[-1, -1, 2, 1]], "kv_lengths": [15], "window": (5, 0)}
    assert_accurate(as_on_a_card(q, k, v, **options), q, k, v, **options)


@pytest.mark.parametrize("run", [attnc.varlen_attention, as_on_a_card])
def test_tokens_after_the_last_sequence_give_zeros(rng, run):
    q, k, v = normal(rng, (3, 150, 2, 16))
    q[9:] = k[11:] = v[11:] = np.nan
    options = {"q_starts": [0, 4, 9], "kv_starts": [0, 4, 11], "return_lse": True}
    out, lse = (
        run(q, k, v, out=np.full_like(q, 7), **options)
        if run is not as_on_a_card
        else run(q, k, v, **options)
    )
    assert_accurate((out[:9], lse[:9]), q[:9], k[:11], v[:11], **options)
    assert not out[9:].any()
    assert (lse[9:] == -np.inf).all()
    assert_accurate((out, lse), q, k, v, **options)


def test_and_zero_gradients(rng):
    q, k, v = normal(rng, (3, 12, 2, 16))
    options = {"q_starts": [0, 4, 9], "kv_starts": [0, 4, 9], "sinks": normal(rng, 2)}
    found, d_out, d_lse = both_passes(q, k, v, **options)
    cut = [x[:9] for x in (q, k, v)]
    results = attnc.calls.gradients.forward(*cut, **options)
    expected = attnc.calls.gradients.backward(*cut, *results, d_out[:9], d_lse[:9], **options)
    assert_same_bits(found["sinks"], expected.sinks)
    for name in "qkv":
        assert_same_bits(found[name][:9], getattr(expected, name))
        assert not found[name][9:].any()
