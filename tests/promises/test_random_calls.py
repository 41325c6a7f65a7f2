"""Seeded random shapes, strides, types, options and schedules against the reference."""

import pytest
from support.accuracy import check
from support.marks import first
from support.random_calls import random_calls
from support.running import TARGETS, interpreted, native


@pytest.mark.parametrize("seed", first(16, range(40)))
def test_natively(seed):
    for q, k, v, options in random_calls(seed, 6):
        check(q, k, v, **options)


@pytest.mark.parametrize("target", [name for name in TARGETS if name != "host"])
@pytest.mark.parametrize("seed", first(2, range(40, 44)))
def test_on_other_vector_units(seed, target):
    for q, k, v, options in random_calls(seed, 4):
        check(q, k, v, run=native(target), **options)


@pytest.mark.parametrize("seed", range(30))
def test_tile_ir_in_the_interpreter(seed):
    for q, k, v, options in random_calls(seed, 2, longest=49, widest=24):
        check(q, k, v, run=interpreted("tile"), **options)


@pytest.mark.parametrize("seed", range(12))
def test_lane_ir_in_the_interpreter(seed):
    for q, k, v, options in random_calls(seed, 1, longest=17, widest=17):
        check(q, k, v, run=interpreted("lane"), **options)
