"""The Vulkan launcher: adapters' limits, long work, and what is said when something is missing."""

import numpy as np
import pytest
from support.accuracy import assert_accurate, check, plain
from support.arrays import PLACEMENTS, assert_same_bits, normal, pack, paginate, qkv
from support.running import run_python
from support.sequences import EVERYTHING, assert_sequences
from support.vulkan import SMALL, adapter, on_vulkan, shared_bytes, use

import attnc
from attnc.calls.cutting import pacing
from attnc.runtime.arrays.view import view_of
from attnc.runtime.devices.vulkan import shader
from attnc.runtime.devices.vulkan.transfer import Image


@pytest.fixture
def dispatched(monkeypatch):
    """The number of workgroups in each dispatch."""
    counts, submit = [], shader.submit
    monkeypatch.setattr(shader, "submit", lambda *x: (counts.append(x[-1]), submit(*x)))
    return counts


def test_arrays_of_any_strides_keep_their_values_and_grow_no_larger(rng):
    x = normal(rng, (3, 5, 7), "f16")
    sliding = np.lib.stride_tricks.sliding_window_view(normal(rng, 99), 50)
    others = [np.broadcast_to(x[:, :1], x.shape), sliding, sliding[::-1], x[:0], x[0, 0, 0, ...]]
    for array in [*(place(x) for place in PLACEMENTS), *others]:
        image = Image(view_of("x", array))
        moved = np.ndarray(
            array.shape, array.dtype, image.bytes(), image.start_bytes, image.strides_bytes
        )
        assert_same_bits(moved, array)
        assert image.size_bytes == len(image.bytes()) <= x.nbytes * 2


def test_a_strided_result_is_written_and_nothing_beside_it(monkeypatch, rng):
    use(monkeypatch)
    q, k, v = qkv(rng, 19, 40)
    room = np.full((2, 2, 19, 21), 7, np.float32)
    check(q, k, v, run=on_vulkan, out=room[:, ::-1, :, 2:18], schedule=SMALL)
    assert (room[..., :2] == 7).all()
    assert (room[..., 18:] == 7).all()


def test_empty_calls(monkeypatch, rng):
    use(monkeypatch)
    assert not on_vulkan(*qkv(rng, 19, 0), schedule=SMALL).any()
    assert on_vulkan(*qkv(rng, 19, 5, batch=(0,)), schedule=SMALL).shape == (0, 2, 19, 16)


def test_dispatches_keep_to_the_adapter_and_to_the_watchdog(monkeypatch, rng, dispatched):
    q, k, v = qkv(rng, 40, 50)
    use(monkeypatch, most_workgroups=5)
    whole = check(q, k, v, run=on_vulkan, schedule=SMALL)
    assert dispatched == [5, 5, 2]
    dispatched.clear()
    monkeypatch.setattr(pacing, "DISPATCH_WORK", 3 * 16 * 50 * 64)
    monkeypatch.setattr(pacing, "DISCRETE_DISPATCH_WORK", pacing.DISPATCH_WORK)
    assert_same_bits(on_vulkan(q, k, v, schedule=SMALL), whole)
    assert dispatched == [3] * 4


def test_a_long_row_is_shared_among_workgroups(monkeypatch, rng, dispatched):
    use(monkeypatch)
    monkeypatch.setattr(pacing, "WORKGROUP_WORK", 16 * 300 * 64)
    check(*qkv(rng, 17, 1000, batch=(), heads=1), run=on_vulkan, schedule=SMALL)
    assert dispatched == [2 * 4, 2]


@pytest.mark.thorough
def test_a_row_too_long_for_the_drivers_loops_is_right_or_refused(monkeypatch, rng):
    arrays = qkv(rng, 17, 100_000, batch=(), heads=1, d=4)
    schedule = {"query_tile": 32, "key_tile": 1}
    is_software = use(monkeypatch).is_software
    check(*arrays, run=on_vulkan, schedule=attnc.Schedule(**schedule))
    try:
        check(*arrays, run=on_vulkan, schedule=attnc.Schedule(**schedule, key_splits=1))
    except attnc.DeviceError as error:
        assert is_software
        assert "key_splits" in str(error)


@pytest.mark.parametrize("q_offset", ["end", 3, [[5, -2, 0], [9, 1, 30]]], ids=str)
def test_large_arrays_are_cut_by_batch_head_and_query(monkeypatch, rng, dispatched, q_offset):
    q, k, v = qkv(rng, 45, 40, batch=(2, 3), group=2)
    use(monkeypatch, binding_bytes=k[0, 0, 0].nbytes)
    lengths = [[40, 3, 22], [0, 39, 17]]
    options = EVERYTHING | {"q_offset": q_offset, "kv_lengths": lengths, "return_lse": True}
    check(q, k[:1], v[:1], run=on_vulkan, oracle=plain, schedule=SMALL, **options)
    assert len(dispatched) == 6 * 2 * 4


@pytest.mark.thorough
def test_a_large_mask_is_cut_by_queries_alone(monkeypatch, rng, dispatched):
    q, k, v = qkv(rng, 128, 128, d=4)
    use(monkeypatch, binding_bytes=k.nbytes)
    check(q, k, v, run=on_vulkan, mask=rng.random((128, 128)) < 0.5, schedule=SMALL)
    assert len(dispatched) == 2 * 2


def test_only_the_pages_in_use_are_moved(monkeypatch, rng):
    q_lengths, kv_lengths = [19, 21, 0, 30], [60, 90, 5, 0]
    q, k, v = qkv(rng, 30, 90, batch=(4,))
    k_pages, v_pages, table = paginate(rng, k, v, kv_lengths, 7)
    use(monkeypatch, binding_bytes=10 * k_pages[0].nbytes)
    packed, starts = pack(q, q_lengths)
    options = {"causal": True, "return_lse": True, "target": "vulkan", "schedule": SMALL}
    result = attnc.paged_attention(packed, k_pages, v_pages, table, kv_lengths, starts, **options)
    assert_sequences(result, q, k, v, q_lengths, kv_lengths, causal=True)


@pytest.mark.thorough
def test_packed_sequences_are_cut_between_them(monkeypatch, rng):
    q_lengths, kv_lengths = [33, 0, 1, 70], [65, 3, 9, 18]
    q, k, v = qkv(rng, 70, 65, batch=(4,))
    use(monkeypatch, binding_bytes=q[0, 0].nbytes)
    (packed_q, q_starts), (packed_k, kv_starts) = pack(q, q_lengths), pack(k, kv_lengths)
    arrays = packed_q, packed_k, pack(v, kv_lengths)[0], q_starts, kv_starts
    result = attnc.varlen_attention(*arrays, return_lse=True, target="vulkan", schedule=SMALL)
    assert_sequences(result, q, k, v, q_lengths, kv_lengths)


def test_keys_that_cannot_be_cut_are_refused_before_anything_is_written(monkeypatch, rng):
    use(monkeypatch, binding_bytes=2048)
    q, k, v = qkv(rng, 19, 40)
    out = np.full_like(q, 7)
    with pytest.raises(attnc.DeviceError, match=r"binding of 2,560 bytes.*allows 2,048.*merge"):
        on_vulkan(q, k, v, out=out, schedule=SMALL)
    assert (out == 7).all()


@pytest.mark.thorough
def test_the_fewest_bindings_that_vulkan_allows(monkeypatch, rng):
    use(monkeypatch, most_bindings=4)
    options = {"sinks": [1.0, 2.0], "kv_lengths": [300, 700], "mask": rng.random(700) < 0.5}
    check(*qkv(rng, 1, 700), run=on_vulkan, return_lse=True, **options)


def test_a_saved_kernel_runs_or_says_what_it_lacks(monkeypatch, rng, tmp_path):
    q, k, v = qkv(rng, 19, 40)
    use(monkeypatch)
    attnc.compile(attnc.describe(q, k, v), "vulkan", SMALL).save(tmp_path)
    use(monkeypatch, binding_bytes=k[0, 0].nbytes)
    assert_accurate(attnc.load(tmp_path)(q, k, v), q, k, v)
    (needed,) = shared_bytes((tmp_path / "kernel.wgsl").read_text())
    for limits, words in [
        ({"has_subgroups": False}, "needs subgroups"),
        ({"shared_bytes": needed - 1}, f"needs {needed:,} bytes of workgroup storage"),
        ({"most_threads": 4}, "threads in a workgroup"),
        ({"most_bindings": 4}, "storage bindings"),
    ]:
        use(monkeypatch, **limits)
        with pytest.raises(attnc.DeviceError, match=words):
            attnc.load(tmp_path)(q, k, v)


def test_an_unknown_adapter_is_refused_with_the_known_ones(monkeypatch, rng):
    name = adapter().name
    monkeypatch.setenv("WGPUPY_WGPU_ADAPTER_NAME", "no such adapter")
    with pytest.raises(attnc.DeviceError) as caught:
        on_vulkan(*qkv(rng, 3, 3))
    assert name in str(caught.value)


_TRY = """
import numpy as np, attnc
q = np.zeros((1, 20, 8), "f4")
kernel = attnc.compile(attnc.describe(q, q, q), "vulkan", memory_limit=32768)
print(kernel.report["memory_limit_bytes"])
try:
    kernel(q, q, q)
except attnc.DeviceError as error:
    print(error)
"""


def test_without_wgpu_a_kernel_compiles_and_running_says_what_to_install():
    said = run_python("import sys; sys.modules['wgpu'] = None" + _TRY)
    assert said.startswith("32768\n")
    assert "pip install 'attnc[vulkan]'" in said


def test_without_a_driver_a_kernel_compiles_and_running_says_what_to_install(tmp_path):
    adapter()
    said = run_python(_TRY, VK_ICD_FILENAMES=str(tmp_path / "absent.json"))
    assert said.startswith("32768\nNo Vulkan adapter")
    assert "mesa-vulkan-drivers" in said


@pytest.mark.thorough
def test_a_forked_process_is_told_instead_of_hanging():
    adapter()
    said = run_python(
        "import os, attnc; attnc.calls.devices.resolve('vulkan')\n"
        "if os.fork(): os.wait(); os._exit(0)"
        + _TRY
        + "import sys; sys.stdout.flush(); os._exit(0)"
    )
    assert "spawn" in said
