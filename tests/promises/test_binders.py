"""A call that an earlier one's binder serves must come out as if it were checked in full."""

import gc
import weakref

import numpy as np
import pytest
import torch
from support.arrays import assert_same_bits

import attnc
from attnc.calls import api
from attnc.calls.mods.tracing import trace_mods
from attnc.op.parameters import Options
from attnc.runtime import binder

RANDOM = np.random.default_rng(0)
Q = RANDOM.standard_normal((2, 4, 1, 8), "f4")
K, V = RANDOM.standard_normal((2, 2, 2, 40, 8), "f4")
PAGES = RANDOM.standard_normal((2, 10, 2, 4, 8), "f4")
TABLE = np.tile(np.arange(10), (2, 1))


def cut(n, **options):
    return (Q, K[:, :, :n], V[:, :, :n]), options


def packed(n):
    starts = {"q_starts": [0, 1, 2], "kv_starts": np.array([0, n // 2, n], "i4")}
    return (Q[:, :, 0], *(x[0, :, :n].swapaxes(0, 1) for x in (K, V))), starts


STEPS = {
    "views": cut,
    "copies": lambda n: ((Q, K[:, :, :n].copy(), V[:, :, :n].copy()), {}),
    "tensors": lambda n: (tuple(map(torch.from_numpy, cut(n)[0])), {}),
    "transposed": lambda n: (
        (Q, K[:, :, :n], V[:, :, :n].swapaxes(2, 3).copy().swapaxes(2, 3)),
        {},
    ),
    "batch": lambda n: (tuple(np.repeat(x[:1], n, 0) for x in (Q, K, V)), {}),
    "mask": lambda n: cut(n, mask=np.arange(n) % 3 > 0),
    "offset": lambda n: cut(n, causal=True, window=(n // 2, 0), q_offset=n - 1),
    "numbers": lambda n: cut(n, scale=n / 10, softcap=n + 1, kv_scale=(2.0, n / 4)),
    "sinks": lambda n: cut(n, sinks=np.arange(4.0) * n),
    "out": lambda n: cut(n, out=np.empty_like(Q)),
    "mod": lambda n: cut(n, score_mod=lambda s, b, h, p, key: s * n + attnc.table([n, 1.0])[b]),
    "lengths": lambda n: ((Q, K, V), {"kv_lengths": [n, n // 2]}),
    "paged": lambda n: (
        (Q, *PAGES),
        {"page_table": TABLE[:, : n // 2 + 1].copy(), "kv_lengths": [n, 1]},
    ),
    "packed": packed,
    "layout": lambda n: (
        tuple(x.swapaxes(1, 2) for x in cut(n)[0]),
        {"layout": "bqhd,bkhd,bkhv->bqhv"},
    ),
}


def run(how, arrays, options):
    given = Options(**options)
    return np.array(np.asarray(how(*arrays, given, trace_mods(given, arrays[0]))))


def assert_as_if_checked(arrays, options):
    assert_same_bits(*(run(how, arrays, options) for how in (api.attend, api.attend.__wrapped__)))


@pytest.fixture
def recorded(monkeypatch):
    """The names of the functions that have been recorded."""
    names, record = [], binder._recorded
    monkeypatch.setattr(binder, "_recorded", lambda f, x: names.append(f.__name__) or record(f, x))
    return names


@pytest.mark.parametrize("name", STEPS)
def test_one_binder_serves_every_step(name, recorded):
    for length in (6, 7, 17, 5, 19):
        assert_as_if_checked(*STEPS[name](length))
    assert recorded.count("attend") == 1
    for length in (1, 0, 2, 1, 9):
        assert_as_if_checked(*STEPS[name](length))


@pytest.mark.parametrize(
    "arrays",
    [
        (Q, K[:, :1], V[:, :1]),
        (Q, K[:1], V[:1]),
        (Q, K, V[..., :4]),
        (Q, K, V[..., ::-1]),
        (Q, K[0], V[0]),
        (Q, K.astype("f2"), V),
        (Q[:, :2], K, V),
    ],
)
def test_another_op_is_not_taken_for_a_step(arrays):
    assert_as_if_checked(*cut(7))
    assert_as_if_checked(arrays, {})


@pytest.mark.parametrize(
    ("name", "arrays", "changes", "message"),
    [
        ("views", (Q, K[:, :, :9], V[:, :, :8]), {}, "differ in keys"),
        ("mask", cut(9)[0], {}, "must broadcast"),
        ("lengths", cut(5)[0], {}, "from 0 to 5 keys"),
        ("paged", (Q, *PAGES), {"page_table": TABLE[:, :4] + 9}, "there are 10 pages"),
        ("numbers", cut(7)[0], {"scale": np.inf}, "finite"),
        ("numbers", cut(7)[0], {"softcap": -1}, "positive"),
        ("offset", cut(7)[0], {"window": (-1, 0)}, "from 0"),
        ("out", cut(7)[0], {"out": Q}, "overlaps q"),
        ("packed", packed(7)[0], {"q_starts": [0, 3, 2]}, "decreases"),
    ],
)
def test_a_wrong_step_is_refused(name, arrays, changes, message):
    first = STEPS[name](7)
    run(api.attend, *first)
    with pytest.raises(attnc.InputError, match=message):
        run(api.attend, arrays, first[1] | changes)


def test_a_kernel_and_training_need_no_new_binder_for_a_new_length(recorded):
    kernel = attnc.compile(attnc.describe(Q, K, V))

    def step(length):
        np.testing.assert_allclose(
            kernel(*cut(length)[0]), attnc.reference(*cut(length)[0]), atol=1e-5
        )
        leaves = [torch.tensor(x, requires_grad=True) for x in cut(length)[0]]
        attnc.attention(*leaves).sum().backward()
        attnc.torch.scaled_dot_product_attention(*leaves, enable_gqa=True).sum().backward()

    step(5)
    recorded.clear()
    step(11)
    assert not recorded


def test_no_array_is_kept_alive():
    k = K.copy()
    gc.disable()
    try:
        alive = weakref.ref(k), weakref.ref(attnc.attention(Q, k, V))
        del k
        assert [x() for x in alive] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", [list, np.stack], ids=["list", "stack"])
def test_merge_needs_no_new_binder_for_more_parts(kind, recorded):
    for parts in (2, 3, 20):
        recorded.clear()
        out, _ = attnc.merge(kind([Q] * parts), kind([Q[..., 0]] * parts))
        np.testing.assert_allclose(out, Q, atol=1e-5)
        assert parts == 2 or not recorded


def test_a_kernel_lets_go_of_its_arrays_at_once():
    lengths = np.array([3, 4])
    kernel = attnc.compile(attnc.describe(Q, K, V, kv_lengths=lengths))
    gc.disable()
    try:
        kernel(Q, K, V)
        alive = weakref.ref(lengths)
        del kernel, lengths
        assert alive() is None
    finally:
        gc.enable()
