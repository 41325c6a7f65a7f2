"""`attnc sweep SOURCE`, and the marking of noise. Times are made up where a test reads them."""

import csv
import itertools
import sys
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from support.command_line import cli as cli
from support.mlir import fixture, function

import attnc
from attnc.tools.sweep import plots
from attnc.tools.sweep.findings import findings
from attnc.tools.sweep.results import Row, as_text
from attnc.tools.tuning.bench import Bench

ONE = ["--tiles=4", "--schedule=fused=true", "-o", "study"]
SIZES = "--dims=query=5,key=7"


@pytest.fixture(autouse=True)
def timed(monkeypatch):
    """The descriptions of the kernels that were timed. Each takes a microsecond."""
    found = {}

    def seconds(bench, kernel):
        found[kernel] = kernel._description
        return 1e-6

    monkeypatch.setattr(Bench, "seconds", seconds)
    return found.values()


@pytest.fixture(autouse=True)
def drawn(monkeypatch, request):
    """The texts of each plot. Rendering is slow, so only a test that asks for these has it."""
    texts, save = {}, Figure.savefig

    def savefig(figure, path, **options):
        texts[path.name] = [text.get_text() for text in figure.findobj(Text)]
        save(figure, path, **options)

    monkeypatch.setattr(Figure, "savefig", savefig)
    if "drawn" not in request.function.__code__.co_varnames:
        monkeypatch.setattr(plots, "draw", lambda *_: [])
    return texts


def rows():
    with Path("study/results.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def column(*names):
    return {tuple(row[name] for name in names) for row in rows()}


def test_a_shape_is_swept_at_its_own_sizes(cli, timed):
    shape = "2x4x3x8xf32,2x2x5x8xf32,2x2x5x4xf32"
    status, out, _ = cli("sweep", shape, "--causal", "--tiles=4", "-o", "study")
    assert (status, len(rows())) == (0, 4)
    assert column("format_version", "status", "source", "causal") == {("2", "ok", shape, "true")}
    assert column("head_dim", "queries", "keys", "heads", "type") == {("8", "3", "5", "8", "f32")}
    # Each of 8 heads sees 3 + 4 + 5 keys, at 8 + 4 multiply-adds each.
    assert float(rows()[0]["gflops"]) == pytest.approx(8 * 12 * 12 * 2 / 1e3)
    assert all(x.op.band and x.shape("v") == (2, 2, 5, 4) for x in timed)
    assert "4 decomposed static 1 us 0% 2.3" in " ".join(out.split())


def test_the_lists_vary_a_shape(cli, timed):
    assert cli("sweep", "2x9x16xf32", "--head-dims=8", "--keys=6", "--queries=self", *ONE)[0] == 0
    assert {x.shape(name) for x in timed for name in ("q", "k", "v", "out")} == {(2, 6, 8)}


def test_the_lists_vary_a_files_dynamic_sizes_and_add_to_the_folder(cli, timed):
    assert cli("sweep", fixture("dynamic"), SIZES, *ONE).status == 0
    status, _, err = cli("sweep", fixture("dynamic"), "--queries=5", "--keys=7,9", *ONE)
    assert (status, "1 already in" in err, len(timed)) == (0, True, 4)
    assert column("queries", "keys", "status") == {("5", "7", "ok"), ("5", "9", "ok")}
    assert [x.op.static_sizes.get("k2") for x in timed] == [None, 7, None, 9]


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["carried", "dispatch", "region", "wrapped", "model"])
def test_every_kernel_of_a_file_matches_the_reference(cli, name):
    sizes = [SIZES] * (name == "wrapped")
    assert cli("sweep", fixture(name), "--op=0", *sizes, "--tiles=auto", "-o", "study").status == 0
    assert len(rows()) == 4 and column("status") == {("ok",)}


def test_one_op_of_several_is_chosen(cli):
    Path("two.mlir").write_text(function() + function().replace("@main", "@other"))
    assert "choose one with --op" in cli("sweep", "two.mlir", *ONE).err
    assert cli("sweep", "two.mlir", "--function=other", *ONE).status == 0
    assert column("source", "function") == {("two.mlir", "other")}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["plain.mlir", "--keys=7,9"], "main fixes keys at 7, so it cannot be 9"),
        (["plain.mlir", "--queries=self"], "main fixes queries at 5"),
        (["plain.mlir", "--heads=2"], "--heads is for the built-in study"),
        (["plain.mlir", "--type=f32"], "--type is for the built-in study"),
        (["--dims=key=4"], "--dims is for a SOURCE"),
        (["--op=0"], "--op is for a SOURCE"),
        (["2x0x8xf32"], "an axis of size 0"),
        (["2x4x8xf32", "--head-dims=5000"], "the most is 4,096"),
        (["absent.mlir"], "absent.mlir"),
        (["saved"], "the saved kernel's source"),
        (["saved", "--target=gfx942"], "the saved kernel's source"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(cli, arguments, words):
    if "saved" in arguments:
        attnc.compile(attnc.read_mlir("plain.mlir")[0]).save("saved")
    status, _, err = cli("sweep", *arguments, *ONE)
    assert (status, words in err, Path("study").exists()) == (2, True, False)


def test_a_folder_holds_one_op(cli):
    assert cli("sweep", "plain.mlir", *ONE).status == 0
    before = rows()
    Path("plain.mlir").write_text(function().replace("0.5", "0.25"))
    assert "was measured with op" in cli("sweep", "plain.mlir", *ONE).err
    assert "holds the sweep of a SOURCE" in cli("sweep", "--keys=4", "--head-dims=4", *ONE).err
    assert rows() == before


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        *((f"{start}1+1", f"'{start}1+1") for start in ("=", "+", "-", "@", " =")),
        ("a\r\n=b\t\u2028\udcff", r"a\r\n=b\t\u2028\udcff"),
        ("=" * 200_000, "'" + "=" * 499),
        ('größe,"x"', 'größe,"x"'),
    ],
    ids=range(8),
)
def test_a_name_is_one_line_of_text(name, cell):
    assert as_text(name) == as_text(cell) == cell


def test_names_stay_text_in_the_files(cli, drawn):
    name = "=a,b$^^$注意" + "\n" * (sys.platform != "win32") + ".mlir"
    Path(name).write_text(function().replace("@main", '@"=SUM(1,2)"'))
    assert cli("sweep", name, *ONE).status == 0
    assert column("source", "function") == {("'" + name.replace("\n", r"\n"), "'=SUM(1,2)")}
    assert any(r"=a,b$^^$\u6ce8\u610f" in text for text in drawn["throughput.png"])
    status, _, err = cli("sweep", name, *ONE)
    assert (status, "1 already in" in err, len(rows())) == (0, True, 2)


@pytest.mark.parametrize(
    ("speed", "is_noisy"), [(104, True), (106, False), (96, True), (94, False)]
)
def test_a_lead_is_held_against_the_spreads(speed, is_noisy):
    base = Row(8, 8, 8, 16, True, False, "ok", 1, 0.03, 100)
    rival = base._replace(spread=0.07, gflops=speed)
    changes = {"margin": {"tile": 32}, "fusing": {"fused": False}, "static": {"static": True}}
    for name, change in changes.items():
        assert findings([base, rival._replace(**change)]).noisy == ({name} if is_noisy else set())


@pytest.mark.parametrize(("jitter", "is_noisy"), [(0.01, False), (0.2, True)])
def test_a_winner_within_the_noise_is_marked(cli, drawn, monkeypatch, jitter, is_noisy):
    swings = itertools.cycle([1 - jitter, 1, 1 + jitter])  # four kernels take turns

    def seconds(bench, kernel):
        return next(swings) * (1.1e-6 if kernel.report["schedule"]["query_tile"] == 4 else 1e-6)

    monkeypatch.setattr(Bench, "seconds", seconds)
    status, out, err = cli("sweep", "plain.mlir", *ONE, "--tiles=4,2")
    assert (status, "tile 2, fused, a lead within the noise" in err) == (0, is_noisy)
    assert f"2 on 1{' (1 within the noise)' * is_noisy}." in out
    assert "2\n+10%" + " ?" * is_noisy in drawn["tiles.png"]
