"""A tuned GPU schedule belongs to the card's model. The cards are stand-ins."""

import pickle
import shutil
from contextlib import contextmanager

import pytest
from support import stand_in
from support.accuracy import assert_accurate
from support.arrays import as_numpy, as_torch, qkv, transposed
from support.paths import STORED
from support.stand_in.tensors import on_cards

import attnc
from attnc.compiler import tuned_store
from attnc.compiler.compile import compiled_op
from attnc.runtime.devices.driver import Driver
from attnc.tools.tuning.bench import Bench

TARGET = "gfx942"
FIXED = {"query_tile": 16, "head_tile": 16, "value_tile": 16, "subgroups": 1}


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(tuned_store, "folder", lambda: tmp_path / "tuned")
    compiled_op.cache_clear()
    yield tmp_path / "tuned"
    compiled_op.cache_clear()


@pytest.fixture
def machine(stand_in_library):
    """Gives a function that installs cards of these models, all of one target."""

    @contextmanager
    def install(*models):
        with (
            pytest.MonkeyPatch.context() as patch,
            stand_in.installed(stand_in_library, *[TARGET] * len(models)) as driver,
        ):
            patch.setattr(Driver, "product", lambda self, number: models[number])
            yield driver

    return install


def tune(op, key_tile, **how):
    """With times by which this tile wins."""

    def seconds(bench, kernel):
        return 1e-3 * (1 + abs(kernel.report["schedule"]["key_tile"] - key_tile))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Bench, "seconds", seconds)
        assert attnc.tune(op, TARGET, budget=1000, **how).key_tile == key_tile


def tuned_tile(op, **how):
    report = attnc.compile(op, TARGET, **how).report
    return report["schedule"]["key_tile"] if report.get("tuned") else None


@pytest.fixture
def arrays(rng):
    return qkv(rng, 20, 40, batch=(1,), heads=1, dtype="f16")


@pytest.fixture
def op(arrays):
    return attnc.describe(*arrays, schedule=attnc.Schedule(**FIXED))


@pytest.mark.thorough
def test_each_model_has_its_own_winner_on_any_host(op, machine, monkeypatch):
    with machine("MI300X"):
        tune(op, 16)
    with machine("MI325X"):
        assert tuned_tile(op) is None
        tune(op, 32)
    monkeypatch.setattr(tuned_store, "processor", lambda: "another")
    for model, tile in (("MI300X", 16), ("MI325X", 32)):
        with machine(model):
            assert tuned_tile(op) == tile
            assert tuned_tile(op, emulate=True) is None
    with machine("MI300X") as driver:
        driver.failing["hipInit"] = 100
        assert tuned_tile(op) is None


@pytest.mark.thorough
def test_a_call_gets_the_winner_of_the_card_that_its_tensors_lie_on(arrays, op, machine):
    with machine("MI325X"):
        tune(op, 16)
    with machine("MI300X", "MI325X") as driver, on_cards(driver):
        for device in ("cuda:0", "cuda:1"):
            tensors = [as_torch(x).to(device) for x in arrays]
            out = attnc.attention(*tensors, schedule=attnc.Schedule(**FIXED))
            assert_accurate(as_numpy(out.cpu()), *arrays)
        assert [bool(x.report.get("tuned")) for x in driver.sources.values()] == [False, True]


@pytest.mark.thorough
def test_a_pickled_kernel_is_saved_with_its_cards_winner(op, machine, tmp_path):
    with machine("MI300X"):
        tune(op, 16)
        pickle.loads(pickle.dumps(attnc.compile(op, TARGET))).save(tmp_path / "kernel")
    assert attnc.load(tmp_path / "kernel").report["schedule"]["key_tile"] == 16


def test_compiling_starts_no_driver_while_no_card_is_tuned(op, machine):
    with machine("MI300X") as driver:
        assert tuned_tile(op) is None
        assert not driver.calls


@pytest.mark.thorough
def test_a_released_winner_serves_each_card_until_that_is_tuned(rng, store, machine, monkeypatch):
    monkeypatch.setattr(tuned_store, "processor", lambda: "x86_64 znver3, 256-bit vectors")
    shutil.copytree(STORED / "format_1" / "tuned", store)
    written, limit = {x: x.read_bytes() for x in store.iterdir()}, {"memory_limit": 32768}
    (q, k, v), fixed = qkv(rng, 40, 90, d=8, group=2), {"query_tile": 32, "subgroups": (2, 1, 1)}
    op = attnc.describe(q, k, transposed(v), schedule=attnc.Schedule(**fixed))
    assert tuned_tile(op, **limit) == 32
    with machine("MI300X"):
        assert tuned_tile(op, **limit) == 32
        tune(op, 16, **limit)
        assert tuned_tile(op, **limit) == 16
    with machine("MI325X"):
        assert tuned_tile(op, **limit) == 32
    assert all(path.read_bytes() == data for path, data in written.items())
