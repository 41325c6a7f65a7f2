"""`attnc explain`: a GPU's launches, and the backward pass."""

import json
from dataclasses import replace

import numpy as np
import pytest
from support.command_line import cli as cli
from support.mlir import fixture

import attnc
from attnc.backends.artifact import Artifact
from attnc.backends.launch_plan import KernelPlan, LaunchPlan
from attnc.backends.targets.gpu import GPUS
from attnc.calls import gradients, plan
from attnc.calls.launches import residency
from attnc.tools.cli.backward import backward_of
from attnc.tools.cli.explain import _launch
from attnc.tools.cli.flags import Settings
from attnc.tools.cli.source import only_job

SMALL = ["3x100x16xf16", "--schedule=query_tile=32,key_tile=16"]


def lines_of(outcome):
    assert outcome.status == 0
    return [" ".join(line.split()) for line in outcome.out.splitlines()]


def test_a_launch_shows_its_grid_and_what_each_resource_allows(cli):
    (report,) = json.loads(cli("explain", *SMALL, "--target=gfx942", "--json").out)
    ((launch,), (found,)) = report["launches"], report["residency"]
    assert list(launch) == ["name", "workgroups", "threads", "resident"]
    threads, registers, shared = launch["threads"], found["registers"], found["shared_bytes"]
    # A CU has four SIMDs of 512 registers for each lane, 64 KiB and 32 waves.
    allowed = {
        "registers": 4 * (512 // (-(-registers // 8) * 8)) // (threads // 64),
        "shared memory": 65_536 // shared,
        "threads": 2048 // threads,
        "slots": 32,
    }
    least = min(allowed.values())
    limits = [name for name, count in allowed.items() if count == least]
    assert (launch["workgroups"], launch["resident"]) == (3 * 4, least)
    assert (found["allowed"], found["limited_by"]) == (allowed, limits)
    assert found["waves"] == 12 / (304 * least)
    lines = lines_of(cli("explain", *SMALL, "--target=gfx942"))
    figures = f"12 {threads} {shared:,} {registers} {least} {found['waves']:.2f}"
    assert f"attend {figures} {', '.join(limits)}" in lines
    assert " ".join(map(str, ["attend", *allowed.values()])) in lines
    assert "Not launched at these sizes: combine, gather." in lines


@pytest.mark.parametrize(
    ("threads", "shared_bytes", "resident", "shown"),
    [
        (128, 100_000, 2, [2, "1.00", "shared memory"]),
        (128, 50_000, 2, [2, "1.00", "registers"]),
        (1024, 0, 2, [2, "1.00", "threads"]),
        (32, 0, 32, [32, "0.06", "slots"]),
        (128, 50_000, None, ["up to 4", "", "shared memory, or else registers"]),
    ],
)
def test_without_the_registers_it_says_what_is_known(threads, shared_bytes, resident, shown):
    """As for a saved kernel, or with no assembler. An H100 has 132 SMs of 228 KiB."""
    launch = {"name": "attend", "workgroups": 264, "threads": threads, "resident": resident}
    launches = LaunchPlan((KernelPlan("attend", threads, shared_bytes, 264),), (), ())
    (found,) = residency(Artifact(GPUS["sm_90"], b"", None, {}, plan=launches), [launch])
    assert _launch(launch | found)[-3:] == shown


def test_an_adapter_has_grids_alone(cli):
    lines = lines_of(cli("explain", *SMALL, "--target=vulkan"))
    assert any(line.startswith("attend 12 ") for line in lines)
    assert any("does not tell how many workgroups are resident" in line for line in lines)


@pytest.mark.parametrize(
    ("q", "k", "causal"),
    [((2, 4, 20, 8), (2, 2, 30, 8), True), ((3, 2, 1, 8), (1, 2, 30, 8), False)],
    ids=["grouped", "broadcast"],
)
def test_the_backward_op_is_the_one_that_training_compiles(monkeypatch, q, k, causal):
    source = ",".join("x".join(map(str, [*shape, "f32"])) for shape in (q, k))
    explained = backward_of(only_job(Settings(source, causal=causal))).description.op

    def stop(op, *_):
        raise LookupError(op)

    monkeypatch.setattr(plan, "compiled_op", stop)
    q, k = np.zeros(q, "f4"), np.zeros(k, "f4")
    options = {"causal": True, "q_offset": "end"} if causal else {}
    with pytest.raises(LookupError) as caught:
        gradients.backward(q, k, k, q, q[..., 0], q, **options)
    assert explained == replace(caught.value.args[0], index_type=explained.index_type)


def test_the_backward_pass_of_a_file_on_a_cpu(cli):
    lines = lines_of(cli("explain", "plain.mlir", "--backward"))
    assert lines[0].startswith("The backward pass of main on host: q 2x5x4xf32")
    assert any(line.startswith("d_k 2x7x4xf32") for line in lines)
    stage = cli("explain", "plain.mlir", "--backward", "--stage=tile").out
    (report,) = json.loads(cli("explain", "plain.mlir", "--backward", "--stage=tile", "--json").out)
    assert "d_qkv" in stage and report["ir"] == stage
    assert "d_qkv" in {buffer["kernel"] for buffer in report["buffers"]}


def test_the_backward_pass_on_a_gpu(cli):
    flags = ["3x100x16xf16,3x200x16xf16", SMALL[1], "--target=gfx942", "--backward"]
    (report,) = json.loads(cli("explain", *flags, "--json").out)
    grids = {launch["name"]: launch["workgroups"] for launch in report["launches"]}
    assert grids == {"prepare": 3 * 4, "d_q": 3 * 4, "d_kv": 3 * 7}
    assert all(found["limited_by"] for found in report["residency"])
    assert any(line.startswith("d_kv 21 ") for line in lines_of(cli("explain", *flags)))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (fixture("carried"), "no backward pass, since it leaves its softmax unfinished"),
        ("2x8x8xf8E4M3FN", "no backward pass, since e4m3fn is too coarse"),
        ("saved", "holds only the forward pass"),
    ],
)
def test_an_op_with_no_backward_pass_says_why(cli, source, words):
    attnc.compile(attnc.read_mlir("plain.mlir")[0]).save("saved")
    status, _, err = cli("explain", source, "--backward")
    assert (status, words in err) == (2, True)
