"""Whatever state the disk cache is in, results are right."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from support.accuracy import check
from support.arrays import qkv
from support.running import output_of, run_python, start_python

import attnc
from attnc.backends.targets.cpu import host
from attnc.compiler import disk_cache

CALL = """
    import logging, sys, attnc, numpy as np
    logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(message)s")
    q = np.random.default_rng(0).standard_normal((2, 20, 8), np.float32)
    out = attnc.attention(q, q, q, mask_mod=lambda b, h, p, key: p >= key)
    assert abs(out - attnc.reference(q, q, q, causal=True)).max() < 1e-5
"""


def test_a_later_process_compiles_nothing(tmp_path):
    first, second = (
        run_python(CALL, ATTNC_CACHE_DIR=str(tmp_path), PYTHONHASHSEED=seed) for seed in "12"
    )
    assert (first.count("compiled"), second) == (1, "")


@pytest.mark.thorough
def test_processes_that_fill_it_at_once(tmp_path):
    folder = tmp_path / "new" / "folder"
    for process in [start_python(CALL, ATTNC_CACHE_DIR=str(folder)) for _ in range(3)]:
        output_of(process)
    assert len(list(folder.iterdir())) == 1
    assert run_python(CALL, ATTNC_CACHE_DIR=str(folder)) == ""


DAMAGE = {
    "empty": lambda data: b"",
    "half written": lambda data: data[: len(data) // 2],
    "one bit of code": lambda data: data[:-999] + bytes([data[-999] ^ 1]) + data[-998:],
    "the header": lambda data: data.replace(b"memory_bytes", b"memory_bites"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_compiled_again_and_repaired(rng, compiles, damage):
    arrays = qkv(rng, 1, 9, d=4)
    check(*arrays)
    (entry,) = compiles.folder.iterdir()
    entry.write_bytes(DAMAGE[damage](entry.read_bytes()))
    for _ in range(2):
        compiles.forget()
        check(*arrays)
        assert compiles.count == 2


def test_an_entry_under_another_name_is_not_used(rng, compiles):
    calls = qkv(rng, 1, 9, d=4), qkv(rng, 1, 9, d=8)
    for arrays in calls:
        check(*arrays)
    shutil.copy(*compiles.folder.iterdir())
    compiles.forget()
    for arrays in calls:
        check(*arrays)
    assert compiles.count == 3


def test_a_read_only_cache_is_read_and_not_needed(rng, compiles, monkeypatch):
    def refuse(*_):
        raise PermissionError

    old, new = qkv(rng, 1, 9, d=4), qkv(rng, 1, 9, d=8)
    check(*old)
    compiles.forget()
    monkeypatch.setattr(Path, "replace", refuse)  # permissions would not stop root
    check(*old)
    check(*new)
    assert (compiles.count, len(list(compiles.folder.iterdir()))) == (2, 1)


def test_a_file_in_place_of_the_folder(rng, compiles):
    compiles.folder.write_text("mine")
    check(*qkv(rng, 1, 9, d=4))
    assert compiles.folder.read_text() == "mine"


def test_a_folder_in_place_of_an_entry(rng, compiles):
    check(*qkv(rng, 1, 9, d=4))
    (entry,) = compiles.folder.iterdir()
    entry.unlink()
    entry.mkdir()
    compiles.forget()
    check(*qkv(rng, 1, 9, d=4))
    assert list(compiles.folder.iterdir()) == [entry]


def test_the_schedule_the_limit_and_the_target_are_in_the_key(rng, compiles):
    op = attnc.describe(*qkv(rng, 1, 9, d=4))
    variants = [
        {},
        {"schedule": attnc.Schedule(key_tile=3)},
        {"memory_limit": 9999},
        {"target": "scalar"},
    ]
    for _ in range(2):
        compiles.forget()
        for variant in variants:
            attnc.compile(op, **variant)
        assert compiles.count == len(variants)


def test_the_processors_features_are_in_the_key():
    assert disk_cache.cache_key(host()) != disk_cache.cache_key(
        replace(host(), features=frozenset({"x"}))
    )


def test_the_compilers_source_and_llvms_version_are_in_the_key(tmp_path):
    copy = shutil.copytree(Path(attnc.__file__).parent, tmp_path / "attnc")

    def key(before=""):
        source = "from attnc.compiler.disk_cache import *; from attnc.backends.targets import *"
        return run_python(f"{before}\n{source}\nprint(cache_key(host()))", PYTHONPATH=str(tmp_path))

    original = key()
    assert original.strip() == disk_cache.cache_key(host())
    assert key("import llvmlite.binding as llvm; llvm.llvm_version_info = (1, 0, 0)") != original
    with (copy / "backends" / "convert.py").open("a") as file:
        file.write("\n")
    assert key() != original


def test_the_least_recently_used_kernels_go_first(rng, compiles, monkeypatch):
    calls, entries = [qkv(rng, 1, 9, d=d) for d in (4, 5, 6, 7)], []
    for age, arrays in enumerate(calls):
        check(*arrays)
        (entry,) = set(compiles.folder.iterdir()) - set(entries)
        os.utime(entry, (age, age))
        entries.append(entry)
    monkeypatch.setenv("ATTNC_CACHE_BYTES", str(sum(x.stat().st_size for x in entries) - 1))
    entries[3].unlink()
    compiles.forget()
    check(*calls[0])
    check(*calls[3])
    assert [entry.exists() for entry in entries] == [True, False, True, True]
    assert compiles.count == 5


def test_eviction_takes_only_kernels_and_their_drafts(rng, compiles, monkeypatch):
    op = attnc.describe(*qkv(rng, 1, 9, d=4))
    attnc.tune(op, budget=0.01)
    (compiles.folder / f"{'a' * 64}.{'b' * 16}.draft").write_text("left by a crash")
    mine = [compiles.folder / name for name in ("notes.txt", "mine.kernel")]
    for path in mine:
        path.write_text("mine")
    monkeypatch.setenv("ATTNC_CACHE_BYTES", "0")
    check(*qkv(rng, 1, 9, d=8))
    assert set(compiles.folder.iterdir()) == {*mine, compiles.folder / "tuned"}
    compiles.forget()
    assert attnc.compile(op).report["tuned"]


def test_processes_that_evict_each_others_entries(tmp_path):
    source = """
        import hashlib, random
        from attnc.compiler import disk_cache

        for _ in range(500):
            key = hashlib.sha256(bytes([random.randrange(30)])).hexdigest()
            assert disk_cache.fetch(key) in (None, ({}, key.encode() * 15))
            disk_cache.keep(key, {}, key.encode() * 15)
    """
    setting = {"ATTNC_CACHE_DIR": str(tmp_path), "ATTNC_CACHE_BYTES": "10000"}
    for process in [start_python(source, **setting) for _ in range(3)]:
        output_of(process)
    assert 5000 < sum(entry.stat().st_size for entry in tmp_path.iterdir()) <= 10000


@pytest.mark.parametrize("text", ["-1", "1 GB", "1e9"])
def test_a_bound_that_is_no_number_is_refused(rng, compiles, monkeypatch, text):
    monkeypatch.setenv("ATTNC_CACHE_BYTES", text)
    with pytest.raises(attnc.InputError, match="ATTNC_CACHE_BYTES"):
        attnc.attention(*qkv(rng, 1, 9, d=4))
