"""A recorded function gives what the plain one does, for any later arguments."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attnc.runtime.binder import bound, effect, forget_calls, live, step

SMALL = st.integers(-3, 5)
LEAVES = st.sampled_from(["a", "b", "c"]) | SMALL.map(str)
SIGNS = ["+", "-", "*", "//", "%", "<", "<=", ">", ">=", "==", "!=", "and", "or"]
EXPRESSIONS = st.recursive(
    LEAVES,
    lambda parts: (
        st.builds("({} {} {})".format, parts, st.sampled_from(SIGNS), parts)
        | st.builds("({} if {} else {})".format, parts, parts, parts)
        | st.builds("{}({}, {})".format, st.sampled_from(["min", "max"]), parts, parts)
        | st.builds("{}({})".format, st.sampled_from(["abs", "-", "int"]), parts)
    ),
    max_leaves=12,
)


def outcome(function, arguments):
    try:
        return function(*arguments)
    except ZeroDivisionError:
        return "divides by zero"


@pytest.mark.thorough
@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(EXPRESSIONS, min_size=1, max_size=3), st.lists(st.tuples(*[SMALL] * 3), min_size=8))
def test_any_arithmetic_and_branches(expressions, calls):
    plain = eval(f"lambda a, b, c: ({', '.join(expressions)},)")
    recorded = bound(plain)
    for arguments in calls:
        assert outcome(recorded, arguments) == outcome(plain, arguments)


def test_equal_values_of_other_types_are_told_apart():
    kind_of = bound(lambda x: x.__class__.__name__)
    assert [kind_of(x) for x in (1, 1.0, True, "1", None)] == [
        *("int", "float", "bool", "str", "NoneType")
    ]


def test_an_effect_happens_once_and_only_after_every_check():
    done = []

    @step
    def checked(numbers):
        if not numbers:
            raise ValueError("it is empty")
        return numbers[0]

    @bound
    def note(numbers):
        effect(done.append)(checked(numbers) + 1)

    note([1])
    note([5])
    with pytest.raises(ValueError, match="empty"):
        note([])
    assert done == [2, 6]


def test_what_is_live_is_asked_at_each_call():
    state = {"limit": 3}
    is_within = bound(lambda x: x <= live(state)["limit"])
    assert is_within(3)
    state["limit"] = 2
    assert not is_within(3)


@pytest.mark.parametrize("earlier", [0, 1])
def test_a_call_that_interrupts_a_recording_is_not_part_of_it(earlier):
    done = []
    inner = bound(effect(lambda x: effect(done.append)(x)))
    for _ in range(earlier):
        inner(7)

    @bound
    def outer(x):
        inner(8)  # as a signal handler might
        assert done[-1:] == [8]
        return x

    assert [outer(1), outer(2), done] == [1, 2, [7] * earlier + [8]]


def test_calls_are_forgotten_while_another_thread_makes_kernels():
    state = {"tuned": False}
    is_tuned = bound(lambda: state["tuned"])
    assert not is_tuned()
    state["tuned"], interval = True, sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(1) as pool:
            made = pool.submit(lambda: [bound(abs) for _ in range(10_000)])
            forget_calls()
            while not made.done():
                forget_calls()
    finally:
        sys.setswitchinterval(interval)
    assert is_tuned()
