"""`Schedule(fused=False)` keeps every promise of the fused kernel but the one about memory."""

from dataclasses import replace

import pytest
from support.accuracy import check
from support.random_calls import random_calls

import attnc


def unfused(options):
    return options | {"schedule": replace(options.get("schedule") or attnc.Schedule(), fused=False)}


@pytest.mark.parametrize("seed", range(8))
def test_random_calls(seed):
    for q, k, v, options in random_calls(seed, 6):
        check(q, k, v, **unfused(options))
