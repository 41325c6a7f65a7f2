"""The benchmarks still fit the source. Their times are not read."""

import importlib
import subprocess
import sys

import pytest
from support.paths import ROOT

SUITES = sorted(path.stem for path in (ROOT / "benchmarks" / "suites").glob("[a-z]*.py"))


@pytest.mark.parametrize("suite", SUITES)
def test_each_suite_loads_and_gives_its_help(monkeypatch, capsys, suite):
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setattr(sys, "argv", ["benchmarks", suite, "--help"])
    with pytest.raises(SystemExit, match="0"):
        importlib.import_module("benchmarks.__main__").main()
    assert capsys.readouterr().out.startswith(f"usage: python -m benchmarks {suite} ")


@pytest.mark.thorough
def test_every_timed_call_gives_the_right_result():
    command = [sys.executable, "-m", "benchmarks", "calls", "--rounds=1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "| Forward and backward |" in done.stdout
