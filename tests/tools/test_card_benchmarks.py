"""`python -m benchmarks nvidia` on a stand-in card, at small sizes. Its times are not read."""

import importlib
import os
import sys
import time
from functools import partial

import pytest
import torch
from support.cards import opened
from support.marks import thorough
from support.paths import ROOT

import attnc


class Event:
    def __init__(self, enable_timing=False):
        self.time = None

    def record(self):
        self.time = time.perf_counter()

    def query(self):
        return True

    synchronize = query

    def elapsed_time(self, end):
        return (end.time - self.time) * 1e3


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: importlib.import_module(f"benchmarks.{name}")


@pytest.fixture(params=["sm_90"])
def run(request, module, monkeypatch, capsys):
    """Gives the exit status and the output."""
    workloads, measure = module("harness.card_workloads"), module("harness.card_measure")
    for each in workloads.SETS.values():
        for name, build in each.items():
            *rule, shape = build.args
            small = shape._replace(batch=1, heads=2, kv_heads=2 - ("grouped" in name), keys=24)
            small = small._replace(queries=min(shape.queries, 24))
            monkeypatch.setitem(each, name, partial(build.func, *rule, small))
    monkeypatch.setattr(measure, "_MATMUL_SIZE", 8)
    monkeypatch.setattr(measure, "_READ_BYTES", 64)
    monkeypatch.setattr(measure, "_CHECKED_STEPS", 2)
    monkeypatch.setattr(module("harness.call_workloads"), "_CALLS_A_ROUND", 1)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    for name in ("is_available", "synchronize", "empty_cache", "_sleep"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: True)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch, "manual_seed", torch.default_generator.manual_seed)

    def command(flags):
        flags = ["benchmarks", "nvidia", *flags.split(), "--here", "--rounds=1", "--types=f16"]
        monkeypatch.setattr(sys, "argv", flags)
        try:
            return module("__main__").main(), capsys.readouterr().out
        except SystemExit as end:
            return end.code, capsys.readouterr().out

    with opened(request) as card:
        monkeypatch.setattr(torch.autograd, "grad", card.gradients)
        yield command


def test_a_failure_stays_in_its_row_and_fails_the_run(run, monkeypatch):
    def attention(q, k, v, causal, target):
        if target == "sm_90a" and q.shape[1] != k.shape[1]:
            raise attnc.DeviceError("a planted failure")
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        return out * (1.01 if target == "sm_90a" else 1)

    monkeypatch.setattr(attnc, "attention", attention)
    status, text = run("decode --peers flash,cudnn")
    assert status == "attnc failed in 2 of 2 rows."
    assert "| decode, GB/s | Type | sm_90 | sm_90a | flash | cudnn |" in text
    assert text.count("| FAILED |") == 2 and "sm_90 against flash: geometric mean" in text
    assert "sm_90a failed in decode decode f16: wrong by 0.01" in text
    assert "sm_90a failed in decode decode-grouped f16: DeviceError: a planted failure" in text


@pytest.mark.parametrize(
    ("flags", "rows"),
    [
        thorough("dense decode --only 1024x64-causal,decode-grouped --peers flash", 2),
        thorough("variants --only documents,alibi,dense-mask --peers torch --targets sm_90", 3),
        thorough("training --only 1024x64-causal --peers flash --targets sm_90", 1),
        thorough("calls --targets sm_90", 10),
    ],
)
def test_each_set_runs(run, flags, rows):
    status, text = run(flags)
    assert status is None and "failed" not in text, text
    assert text.count("| f16 |") == rows


def test_a_worker_outlives_errors_crashes_and_hangs(module):
    workers = module("harness.workers")
    worker = workers.Worker(patience_seconds=60)
    try:
        assert worker.ask(os.getpid) == worker.ask(os.getpid) != os.getpid()
        with pytest.raises(workers.Failure, match="ValueError: invalid literal"):
            worker.ask(int, "x")
        with pytest.raises(workers.Failure, match="ended with status 3"):
            worker.ask(os._exit, 3)
        assert worker.ask(abs, -2) == 2
        worker._patience_seconds = 0.05
        with pytest.raises(workers.Failure, match="no answer"):
            worker.ask(time.sleep, 60)
    finally:
        worker.stop()
