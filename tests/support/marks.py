"""Which cases `make test` leaves to `make test-thorough`."""

import pytest


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def first(quick, cases):
    """All of `cases`, of which only the first `quick` are in `make test`."""
    cases = list(cases)
    slow = [thorough(*x) if isinstance(x, tuple) else thorough(x) for x in cases[quick:]]
    return [*cases[:quick], *slow]
