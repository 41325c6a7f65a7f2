"""A step of decoding is checked from the step before, and must come out as if checked in full."""

import gc
import weakref

import numpy as np
import pytest

import attnc
from attnc.calls import growth
from attnc.calls.bind import views_of
from attnc.calls.options import Options
from attnc.calls.prepare import prepare

RANDOM = np.random.default_rng(0)
Q = RANDOM.standard_normal((2, 4, 1, 8), "f4")
K, V = RANDOM.standard_normal((2, 2, 2, 40, 8), "f4")
PAGES = RANDOM.standard_normal((2, 10, 2, 4, 8), "f4")
TABLE = np.tile(np.arange(10), (2, 1))


def cut(n, **options):
    return (Q, K[:, :, :n], V[:, :, :n]), options


STEPS = {
    "views": cut,
    "copies": lambda n: ((Q, K[:, :, :n].copy(), V[:, :, :n].copy()), {}),
    "transposed": lambda n: (
        (Q, K[:, :, :n], V[:, :, :n].swapaxes(2, 3).copy().swapaxes(2, 3)),
        {},
    ),
    "mask": lambda n: cut(n, mask=np.arange(n) % 3 > 0),
    "offset": lambda n: cut(n, causal=True, window=(3, 0), q_offset=n - 1),
    "sinks": lambda n: cut(n, sinks=np.arange(4.0)),
    "lengths": lambda n: ((Q, K, V), {"kv_lengths": [n, n // 2]}),
    "paged": lambda n: ((Q, *PAGES), {"page_table": TABLE[:, : n // 2 + 1], "kv_lengths": [n, 1]}),
    "layout": lambda n: (
        tuple(x.swapaxes(1, 2) for x in cut(n)[0]),
        {"layout": "bqhd,bkhd,bkhv->bqhv"},
    ),
}


def checked(how, arrays, options):
    given = Options().updated(options)
    call = how(views_of(*arrays, given), given)
    tensors = {x: (view.strides_bytes, view.numpy().tolist()) for x, view in call.tensors.items()}
    return call.op, call.sizes, call.scalars, tensors


@pytest.fixture(autouse=True)
def full_checks(monkeypatch):
    calls = []
    monkeypatch.setattr(growth, "_patterns", {})
    monkeypatch.setattr(growth, "prepare", lambda *x: calls.append(1) or prepare(*x))
    return calls


@pytest.mark.parametrize("name", STEPS)
def test_steps_equal_full_checks(name, full_checks):
    def run(lengths):
        for step in map(STEPS[name], lengths):
            assert checked(growth.prepare_step, *step) == checked(prepare, *step)

    run([2, 3, 17, 5])
    assert len(full_checks) == 1
    run([1, 0, 2, 1, 9])


@pytest.mark.parametrize(
    "arrays",
    [
        (Q, K[:, :1], V[:, :1]),
        (Q, K[:1], V[:1]),
        (Q, K, V[..., :4]),
        (Q, K, V[..., ::-1]),
        (Q, K[0], V[0]),
        (Q, K.astype("f2"), V),
    ],
)
def test_another_op_is_not_taken_for_a_step(arrays):
    checked(growth.prepare_step, *cut(7))
    assert checked(growth.prepare_step, arrays, {}) == checked(prepare, arrays, {})


@pytest.mark.parametrize(
    ("name", "arrays", "changes", "message"),
    [
        ("views", (Q, K[:, :, :9], V[:, :, :8]), {}, "differ in keys"),
        ("mask", cut(9)[0], {}, "must broadcast"),
        ("lengths", cut(5)[0], {}, "from 0 to 5 keys"),
        ("paged", (Q, *PAGES), {"page_table": TABLE + 9}, "there are 10 pages"),
    ],
)
def test_a_wrong_step_is_refused(name, arrays, changes, message):
    first = STEPS[name](7)
    checked(growth.prepare_step, *first)
    with pytest.raises(attnc.InputError, match=message):
        checked(growth.prepare_step, arrays, first[1] | changes)


def test_no_array_is_kept_alive():
    k = K.copy()
    alive = weakref.ref(k)
    checked(growth.prepare_step, (Q, k, V), {})
    del k
    gc.collect()
    assert growth._patterns and alive() is None
