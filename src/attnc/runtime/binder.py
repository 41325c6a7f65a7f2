"""Generated binders: the checks of a call, compiled for all calls of the same form.

The checks are written once, as ordinary functions. `bound` records them on the first call of a
form, and later calls run the recording, which only reads, compares and packs. A call that fails a
guard is recorded anew, so the checks themselves raise every error.

Code that is recorded keeps to three rules. What is not computed from its arguments is taken to be
constant, unless it is read through `live`. Work on the contents of arrays goes in a `step`. What
must happen exactly once is an `effect`, and follows all else. Unrecorded, all three do nothing.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast
from weakref import ref

from attnc.runtime.recording import MISS, Recording, Symbol, varies

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
_MOST_FORMS = 256  # passing over one takes a microsecond or two, and recording it a few thousand


class _Thread(threading.local):
    recording: Recording | None = None
    is_unbound = False


_thread = _Thread()
_under_way: set[object] = set()  # on any thread; asking `_thread` takes 1% of a short call


def _recording() -> Recording | None:
    recording = _thread.recording
    return None if recording is None or recording.is_paused else recording


def live(value: T) -> T:
    """A module, function or object that is asked again at each call."""
    recording = _recording()
    return cast(T, Symbol(recording, recording.spell(value), value)) if recording else value


def assume(value: Any, **attributes: Any) -> None:
    """These are known by other means, so a binder need not ask for them."""
    if type(value) is Symbol and (recording := _recording()):
        recording.assume(value, attributes)


def step(function: F) -> F:
    """It is recorded as one line. Its result must follow from its arguments alone."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if (recording := _recording()) is None:
            return function(*arguments, **keywords)
        if varies((arguments, keywords)):
            return recording.call(function, arguments, keywords, trusted=False)
        return recording.evaluated(
            lambda given, named: function(*given, **named), arguments, keywords
        )

    return cast(F, call)


def effect(function: F) -> F:
    """It is recorded as one line, and not run until the binder is."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        if (recording := _recording()) is None:
            return function(*arguments, **keywords)
        return recording.call(function, arguments, keywords, effect=True)

    return cast(F, call)


# The built-in one would add a guard on which is the larger, and so a form for each order.
largest = step(max)


class _Forms:
    """One function's binders, the latest in use first. The tuple is replaced, never changed."""

    binders: tuple[Callable[..., Any], ...] = ()

    def lead_with(self, binder: Callable[..., Any]) -> None:
        self.binders = (binder, *[x for x in self.binders if x is not binder])[:_MOST_FORMS]


_every: set[ref[_Forms]] = set()  # a WeakSet cannot be listed while another thread adds to it


def bound(function: F) -> F:
    """`function`, through a binder for each form of its arguments, which are all positional."""
    _every.add(ref(forms := _Forms(), _every.discard))

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if _under_way and (_thread.recording or _thread.is_unbound):
            # Symbols make this part of the caller's binder. Real arguments come from elsewhere,
            # such as a signal handler that runs while the caller compiles.
            return _under(_thread.recording if varies(arguments) else None, function, arguments)
        binders = forms.binders
        for binder in binders:
            if (result := binder(arguments)) is not MISS:
                if binder is not binders[0]:
                    forms.lead_with(binder)
                return result
        forms.lead_with(binder := _recorded(function, arguments))
        if (result := binder(arguments)) is not MISS:
            return result
        # Another thread has just changed an argument, or memory has run out.
        return function(*arguments)

    return cast(F, call)


@contextmanager
def unbound() -> Iterator[None]:
    """Within this, the thread's functions run as they are written, and leave no binder."""
    outer, _thread.is_unbound = _thread.is_unbound, True
    _under_way.add(token := object())
    try:
        yield
    finally:
        _under_way.discard(token)
        _thread.is_unbound = outer


def _under(recording: Recording | None, function: Callable[..., T], arguments: Iterable[Any]) -> T:
    outer = _thread.recording
    try:
        _thread.recording = recording
        return function(*arguments)
    finally:
        _thread.recording = outer


def _recorded(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Callable[..., Any]:
    _under_way.add(recording := Recording())
    try:
        names = [recording.fresh() for _ in arguments]
        symbols = map(recording.received, names, arguments)
        return recording.function(names, _under(recording, function, symbols))
    finally:
        _under_way.discard(recording)
        recording.close()


def forget_calls() -> None:
    """So that the next call of each form looks for its kernel and its device again."""
    for weak in _every.copy():
        if forms := weak():
            forms.binders = ()
