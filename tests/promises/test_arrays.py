"""The kinds, types and strides of array that a call takes and gives."""

import numpy as np
import pytest
import torch
from support.accuracy import assert_accurate, check, plain
from support.arrays import (
    PLACEMENTS,
    TYPES,
    as_torch,
    assert_same_bits,
    negative,
    normal,
    qkv,
    read_only,
    spaced,
    transposed,
    unaligned,
)
from support.running import run_python

import attnc


class Foreign:
    """An array of some other library, which offers nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldForeign:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, stream=None):
        return self._array.__dlpack__()


@pytest.mark.parametrize("dtype", TYPES)
def test_every_type_in_numpy_torch_and_dlpack(rng, dtype):
    arrays = qkv(rng, 20, 30, dtype=dtype)
    out, lse = check(*arrays, return_lse=True)
    tensors = [as_torch(array) for array in arrays]
    for wrap, kind in [
        (torch.Tensor.detach, torch.Tensor),
        (Foreign, np.ndarray),
        (OldForeign, np.ndarray),
    ]:
        for ours, theirs in zip(
            attnc.attention(*map(wrap, tensors), return_lse=True), (out, lse), strict=True
        ):
            assert type(ours) is kind
            assert_same_bits(ours, theirs)


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize(
    "types",
    [
        "f32 f16 bf16",
        "f16 e4m3fn e4m3fn",
        "bf16 e5m2 e4m3fnuz",
        "f32 e4m3fnuz e5m2",
        "f64 f32 e4m3fn",
    ],
)
def test_a_quantised_cache(rng, types, queries):
    arrays = zip(qkv(rng, queries, 150, d=40), types.split(), (1, 20, 50), strict=True)
    q, k, v = ((array * factor).astype(TYPES[dtype]) for array, dtype, factor in arrays)
    check(q, k, v, kv_scale=(1 / 20, 1 / 64), oracle=plain)


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("place", PLACEMENTS)
def test_any_strides(rng, place, queries):
    check(*map(place, qkv(rng, queries, 35)))


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("axis", range(4))
def test_strides_of_zero(rng, axis, queries):
    arrays = qkv(rng, queries, 35)
    check(*(np.broadcast_to(x.take([0], axis), x.shape) for x in arrays), scale=0.05)


def test_overlapping_rows(rng):
    windows = np.lib.stride_tricks.sliding_window_view(normal(rng, (60,)), 16)
    check(windows, windows, windows)


@pytest.mark.parametrize("place", [transposed, negative, spaced, read_only])
def test_dlpack_with_strides(rng, place):
    arrays = [place(array) for array in qkv(rng, 20, 35)]
    out = attnc.attention(*map(Foreign, arrays), kv_lengths=Foreign(np.array([35, 9])))
    assert_accurate(out, *arrays, kv_lengths=[35, 9])


def test_torch_views_and_options(rng):
    fused = as_torch(normal(rng, (2, 40, 3, 2, 16)))
    q, k, v = fused[:, 5:].permute(2, 0, 3, 1, 4)
    options = {
        "mask": (torch.arange(35) % 3 > 0).expand(2, 1, 35, 35),
        "kv_lengths": torch.tensor([35, 9], dtype=torch.int32),
        "q_offset": torch.tensor(2),
        "sinks": torch.tensor([1.0, -1.0], dtype=torch.bfloat16),
    }
    out = attnc.attention(q, k, v, causal=True, scale=torch.tensor(0.25), **options)
    assert_accurate(out, q, k, v, causal=True, scale=0.25, oracle=plain, **options)


def test_a_graph_is_recorded_only_when_it_is_wanted(rng):
    q, k, v = map(as_torch, qkv(rng, 20, 30))
    q.requires_grad_()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            check(q, k, v)
            check(q, k, v, out=torch.empty_like(q))
        assert attnc.attention(q, k, v).requires_grad


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("place", [np.copy, transposed, negative, spaced, unaligned, as_torch])
def test_out(rng, place, queries):
    arrays = qkv(rng, queries, 35, dtype="f16")
    out = place(np.full_like(arrays[0], np.nan))
    assert check(*arrays, out=out, return_lse=True)[0] is out


def test_out_may_lie_between_the_inputs(rng):
    room = normal(rng, (2, 2, 20, 4, 16))
    before = room.copy()
    q, k, out, v = np.moveaxis(room, 3, 0)
    check(q, k, v, out=out)
    assert_same_bits(room[..., [0, 1, 3], :], before[..., [0, 1, 3], :])


def test_a_repeated_call_reads_its_own_arrays(rng):
    for mask_type in (bool, bool, np.float32, np.float32):
        for scale in (None, 0.5, 0.5):
            check(
                *qkv(rng, 20, 30), mask=(rng.random((20, 30)) < 0.5).astype(mask_type), scale=scale
            )


def test_a_repeated_call_sees_options_that_changed_in_place(rng):
    arrays, lengths, window = qkv(rng, 20, 20), np.array([20, 20]), [5, 0]
    for step in range(3):
        lengths[0], window[0] = step, step
        check(*arrays, kv_lengths=lengths)
        check(*arrays, window=window)


def test_any_nonzero_byte_of_a_mask_is_true(rng):
    mask = rng.choice(np.array([0, 1, 2, 255], np.uint8), (20, 30))
    q, k, v = qkv(rng, 20, 30)
    assert_accurate(attnc.attention(q, k, v, mask=mask.view(bool)), q, k, v, mask=mask > 0)


@pytest.mark.parametrize("offset", [2**31, -(2**31), 10**30, -(10**30), 10**400])
def test_offsets_and_windows_of_any_size(rng, offset):
    q, k, v = qkv(rng, 20, 30)
    out = attnc.attention(q, k, v, causal=True, q_offset=offset)
    assert_accurate(out, q, k, v, kv_lengths=30 * (offset > 0))
    window = (offset + 3, None) if offset > 0 else (None, 3 - offset)
    out = attnc.attention(q, k, v, window=window, q_offset=offset)
    assert_accurate(out, q, k, v, window=(3, None) if offset > 0 else (None, 3), q_offset=0)


def test_importing_and_calling_load_no_optional_package():
    loaded = run_python("""
        import sys, attnc, numpy as np
        q = np.ones((20, 8), np.float16)
        attnc.attention(q, q, q, score_mod=lambda score, b, h, p, key: np.tanh(score))
        print(*sys.modules)
    """)
    assert not {"torch", "ml_dtypes", "typer", "rich", "onnx"} & set(loaded.split())
