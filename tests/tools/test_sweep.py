"""`attnc sweep`. Times are made up where a test reads them."""

import csv
import importlib.util
import shutil

import pytest
from support.paths import STORED

from attnc.backends.targets.cpu import host
from attnc.compiler.compile import compiled_op
from attnc.compiler.tuned_store import Slot, Stored
from attnc.errors import DeviceError
from attnc.ir.dtypes import F32
from attnc.op.schedule import Schedule
from attnc.tools.checking import Verdict
from attnc.tools.cli import main
from attnc.tools.sweep import measure
from attnc.tools.sweep.findings import by_problem, findings
from attnc.tools.sweep.grid import Problem, Study
from attnc.tools.sweep.results import Results, Setting
from attnc.tools.tuning.bench import Bench

SAMPLE = STORED / "format_1" / "results.csv"
SMALL = ["--queries=1", "--keys=24,40", "--head-dims=8", "--tiles=1", "--type=f32", "--heads=1"]
PLOTS = {"fused.png", "static.png", "tiles.png", "throughput.png", "resources.png"}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "study"


@pytest.fixture
def sweep(capsys, folder):
    def call(*flags):
        with pytest.raises(SystemExit) as stopped:
            main(["sweep", "-o", str(folder), *SMALL, *flags])
        return stopped.value.code, *capsys.readouterr()

    return call


@pytest.fixture
def timed(monkeypatch):
    """The kernels that were timed. Decomposing costs 3 times, and dynamic lengths 2."""
    kernels = set()

    def seconds(bench, kernel):
        kernels.add(kernel)
        is_static = "k" in kernel._description.op.static_sizes
        return (1 if kernel.report["schedule"]["fused"] else 3) * (1 if is_static else 2) * 1e-6

    monkeypatch.setattr(Bench, "seconds", seconds)
    return kernels


@pytest.fixture
def no_plots(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda x, *rest: None if x == "matplotlib" else find(x, *rest)
    )


def rows_in(folder):
    return list(csv.DictReader((folder / "results.csv").read_text().splitlines()))


def test_the_default_is_the_whole_study():
    keys = [1024, 2048, 3072, 4096, 5120, 6144, 7168, 8192, 16384]
    wanted = {(d, q, k) for d in (64, 128) for k in keys for q in (16, 32, 64, 128, k)}
    assert set(Study().problems) == wanted
    both = (True, False)
    tiles = (16, 32, 64, 128, None)
    assert set(Study().variants) == {(x, y, z) for x in tiles for y in both for z in both}


@pytest.mark.parametrize(("queries", "keys", "scores"), [(3, 3, 6), (2, 5, 9), (5, 2, 3)])
def test_work_counts_visible_scores(queries, keys, scores):
    assert Study(heads=2, causal=True).operations(Problem(8, queries, keys)) == 2 * 4 * 8 * scores


@pytest.mark.thorough
def test_it_writes_a_csv_and_plots(sweep, folder):
    status, out, err = sweep()
    assert (status, "[2/2] 1 x 40" in err, "fused over decomposed" in out) == (0, True, True)
    rows = rows_in(folder)
    assert len({(x["keys"], x["fused"], x["static"]) for x in rows}) == len(rows) == 8
    for row in rows:
        assert (row["format_version"], row["status"], row["query_tile"]) == ("1", "ok", "1")
        operations = float(row["gflops"]) * 1e9 * float(row["seconds"])
        assert operations == pytest.approx(4 * 8 * int(row["keys"]), 1e-4)
    assert {path.name for path in folder.glob("*.png")} == PLOTS
    assert all((folder / name).read_bytes().startswith(b"\x89PNG") for name in PLOTS)


def test_the_summary_gives_the_ratios(sweep, timed, no_plots):
    _, out, err = sweep()
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert "fused over decomposed 3.00 3.00 3.00" in lines
    assert "static over dynamic lengths 2.00 2.00 2.00" in lines
    assert "attnc[plots]" in err


def test_it_goes_on_after_an_interruption(sweep, folder, timed, no_plots, monkeypatch):
    described = measure.described

    def interrupt(study, problem):
        if problem.keys == 40:
            raise KeyboardInterrupt
        return described(study, problem)

    with monkeypatch.context() as patch:
        patch.setattr(measure, "described", interrupt)
        assert sweep()[0] == 130
    first = rows_in(folder)
    timed.clear()
    assert sweep()[0] == 0
    assert (len(first), len(timed), rows_in(folder)[:4], len(rows_in(folder))) == (4, 4, first, 8)


@pytest.mark.parametrize(("kept", "again"), [(0, 8), (30, 8), (-40, 1), (-1, 1), (None, 0)])
def test_a_line_that_was_cut_short_is_measured_again(sweep, folder, timed, no_plots, kept, again):
    sweep()
    whole = (folder / "results.csv").read_bytes()
    (folder / "results.csv").write_bytes(whole[:kept])
    timed.clear()
    assert sweep()[0] == 0
    assert (len(timed), (folder / "results.csv").read_bytes()) == (again, whole)


@pytest.mark.parametrize(
    ("change", "flags", "words"),
    [
        (lambda text: text.replace("\n1,", "\n3,"), [], "format version 3"),
        (lambda text: text.replace("\n1,", "\n2,"), [], "line 2"),
        (lambda text: "a,b\n1,2\n", [], "columns"),
        (lambda text: "my notes", [], "columns"),
        (lambda text: text.replace(",true,", ",tr,", 1), [], "line 2"),
        (lambda text: text, ["--heads=2"], "heads 1"),
        (lambda text: text, ["--target=scalar"], "target 'host'"),
    ],
)
def test_a_file_that_cannot_be_added_to_is_left_alone(
    sweep, folder, timed, no_plots, change, flags, words
):
    sweep()
    path = folder / "results.csv"
    path.write_text(text := change(path.read_text()))
    status, _, err = sweep(*flags)
    assert (status, words in err, path.read_text()) == (2, True, text)


def test_without_a_device_it_gives_resource_figures(sweep, folder, timed):
    status, _, err = sweep(
        "--target", "aarch64" if host().architecture != "aarch64" else "x86-64-v3"
    )
    assert (status, "Nothing is timed" in err, timed) == (0, True, set())
    for row in rows_in(folder):
        assert (row["status"], row["seconds"], int(row["memory_bytes"]) > 0) == (
            "not run",
            "",
            True,
        )
    assert [path.name for path in folder.glob("*.png")] == ["resources.png"]


def test_what_does_not_fit_or_is_wrong_is_recorded(sweep, folder, timed, no_plots, monkeypatch):
    def spoiled(bench, kernel):
        return Verdict(kernel.report["schedule"]["fused"], "too far")

    monkeypatch.setattr(Bench, "check", spoiled)
    assert sweep("--keys=24", "--tiles=1,1000000")[0] == 1
    statuses = {(x["tile"], x["fused"]): x["status"] for x in rows_in(folder)}
    assert list(statuses.values()) == ["ok", "wrong", "no fit", "no fit"]
    assert len(timed) == 2


def test_a_kernel_that_the_device_refuses_does_not_end_the_study(
    sweep, folder, timed, no_plots, monkeypatch
):
    def limited(bench, kernel):
        if not kernel.report["schedule"]["fused"]:
            raise DeviceError("The scores are larger than a binding.")
        return Verdict(True, "")

    monkeypatch.setattr(Bench, "check", limited)
    assert sweep()[0] == 0
    outcomes = {(x["fused"], x["status"], "binding" in x["remark"]) for x in rows_in(folder)}
    assert outcomes == {("true", "ok", False), ("false", "no fit", True)}


@pytest.mark.parametrize(
    "flag",
    [
        *("--keys=0", "--keys=self", "--queries=", "--tiles=1.5", "--tiles=2000000", "--heads=0"),
        *("--head-dims=5000", "--type=i8", "--target=z80", "--memory-limit=0"),
        *("--schedule=query_tile=4", "--schedule=subgroups=4"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(sweep, folder, flag):
    status, _, err = sweep(flag)
    assert (status, err.startswith("error: "), folder.exists()) == (2, True, False)


def test_format_1_is_still_read(folder):
    folder.mkdir()
    shutil.copy(SAMPLE, folder)
    line = rows_in(folder)[0]
    setting = Setting("0.1.0", "host", line["device"], 2, F32.name, 1, False, "", 4 << 20)
    ((problem, rows),) = by_problem(Results(folder, setting).rows.values()).items()
    speeds = {(x["tile"], x["fused"], x["static"]): float(x["gflops"]) for x in rows_in(folder)}
    fused, other = (max(speeds[x, y, "false"] for x in ("16", "")) for y in ("true", "false"))
    assert (problem, findings(rows).fusing) == ((64, 32, 256), fused / other)


def test_a_second_sweep_keeps_out_of_a_folder_in_use(sweep, folder, timed, no_plots, monkeypatch):
    add, refusals = Results.add, []

    def add_then_intrude(results, rows):
        add(results, rows)
        monkeypatch.setattr(Results, "add", add)
        refusals.append(sweep())

    monkeypatch.setattr(Results, "add", add_then_intrude)
    assert sweep()[0] == 0
    ((status, _, err),) = refusals
    assert (status, "another sweep" in err, len(rows_in(folder))) == (2, True, 8)


def test_auto_is_the_compilers_tile_whatever_was_tuned(sweep, folder, timed, no_plots, monkeypatch):
    stored = Stored(Schedule(1, 3, 8, 8, 1, fused=False), "")
    monkeypatch.setattr(
        Slot, "read", lambda slot: stored if slot._fixed["fused"] is False else None
    )
    compiled_op.cache_clear()
    status = sweep("--keys=24", "--tiles=auto")[0]
    compiled_op.cache_clear()
    assert (status, len({row["key_tile"] for row in rows_in(folder)})) == (0, 1)
