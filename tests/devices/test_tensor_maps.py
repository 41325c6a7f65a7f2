"""Tensor maps and persistent launches, on the stand-in driver."""

import struct
from dataclasses import replace

import pytest
import torch
from support import stand_in
from support.ptx import tensor_maps
from support.stand_in.tensors import on_cards

import attnc
from attnc.ir.nodes import Box
from attnc.runtime.boxes import map_shape
from attnc.runtime.devices import cards
from attnc.runtime.devices.loaded import Loaded

BOX = Box("k", 2, 3, 32)


@pytest.mark.parametrize(
    ("shape", "strides", "sizes", "steps"),
    [
        ((2, 3, 5, 64), (1920, 640, 128, 2), (64, 5, 3, 2), (128, 640, 1920)),
        ((2, 3, 5, 64), (1920, 128, 384, 2), (64, 5, 3, 2), (384, 128, 1920)),
        ((2, 3, 5, 20), (0, 240, 48, 2), (20, 5, 3, 1), (48, 240, 16)),
        ((1, 3, 1, 64), (-6, 128, 0, 2), (64, 1, 3, 1), (16, 128, 16)),
    ],
)
def test_the_shape_of_a_map(shape, strides, sizes, steps):
    assert map_shape(BOX, 4096, shape, strides) == (sizes, steps, (64, 32, 1, 1))


@pytest.mark.parametrize(
    ("address", "shape", "strides"),
    [
        (0, (2, 3, 5, 64), (1920, 640, 128, 2)),
        (4104, (2, 3, 5, 64), (1920, 640, 128, 2)),
        (4096, (2, 3, 5, 60), (1920, 640, 120, 2)),
        (4096, (2, 3, 5, 64), (1928, 640, 128, 2)),
        (4096, (2, 3, 5, 64), (1920, -640, 128, 2)),
        (4096, (2, 3, 5, 64), (1920, 640, 0, 2)),
        (4096, (2, 3, 5, 32), (1920, 640, 128, 4)),
        (4096, (2, 3, 0, 64), (1920, 640, 128, 2)),
        (4096, (2, 3, 5, 64), (2**40, 640, 128, 2)),
        (4096, (1, 1, 2**31, 64), (0, 0, 128, 2)),
        (4096, (1, 1, 5, 64, 1, 1), (0, 0, 128, 2, 0, 0)),
    ],
)
def test_a_tensor_that_can_have_no_map(address, shape, strides):
    assert map_shape(BOX, address, shape, strides) is None


@pytest.fixture
def driver(stand_in_library, monkeypatch):
    """Any program is launched as if it were persistent and copied boxes of K and V. None runs."""

    def loaded(library, number, compiled, units):
        words = len(compiled.signature.letters)
        plan = replace(compiled.plan, boxes=(BOX, BOX._replace(tensor="v")), persistent=("attend",))

        def note(function, parameter, *shape):
            numbers = [struct.unpack("q", parameter(words + x, 8))[0] for x in (-1, 0, 1)]
            driver.seen = numbers, [parameter(words + x, 128) for x in (2, 3)]

        driver._run = note
        return Loaded(library, number, replace(compiled, plan=plan), units)

    monkeypatch.setattr(cards, "Loaded", loaded)
    with stand_in.installed(stand_in_library, "sm_90") as driver, on_cards(driver):
        yield driver


def attend(q, k, v):
    attnc.attention(q, k, v, schedule=attnc.Schedule(query_tile=16, key_tile=16, key_splits=1))


def encoded(tensor):
    sizes, strides = tensor.shape[::-1], [2 * x for x in tensor.stride()[-2::-1]]
    return tensor_maps.encode(
        1, 4, tensor.data_ptr(), sizes, strides, (64, 32, 1, 1), [1] * 4, 0, 3, 2, 0
    )


def test_maps_follow_the_addresses_and_lengths_of_repeated_calls(driver):
    q, *caches = (torch.zeros(2, 2, 40, 16, dtype=torch.half, device="cuda:0") for _ in range(3))
    for keys in (20, 21, 21, 20, 33):
        for k, v in (caches, caches[::-1]):
            k, v = k[:, :, :keys], v[:, :, :keys]
            attend(q, k, v)
            assert driver.seen == ([0, keys, keys], [encoded(k), encoded(v)])
    assert driver.calls.count("cuTensorMapEncodeTiled") == 3 * 4
    assert [x.workgroups for x in driver.launches] == [driver.units] * 10


def test_a_tensor_without_a_map_is_marked_by_its_word(driver):
    q, k = (torch.zeros(2, 2, 20, 16, dtype=torch.half, device="cuda:0") for _ in range(2))
    v = torch.zeros(2, 2, 20, 20, dtype=torch.half, device="cuda:0")[..., :16]
    attend(q, k, v)
    assert driver.seen == ([0, 20, 0], [encoded(k), bytes(128)])


def test_a_persistent_kernel_gets_no_more_workgroups_than_items(driver):
    attend(*(torch.zeros(1, 1, 20, 16, dtype=torch.half, device="cuda:0") for _ in range(3)))
    assert [x.workgroups for x in driver.launches] == [2]
