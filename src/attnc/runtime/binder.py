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
from collections.abc import Callable
from typing import Any, TypeVar, cast
from weakref import WeakSet

from attnc.runtime.recording import MISS, Recording, Symbol, varies

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
_MOST_FORMS = 256  # passing over one takes a microsecond or two, and recording it a few thousand


class _Thread(threading.local):
    recording: Recording | None = None


_thread = _Thread()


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


_every: WeakSet[_Forms] = WeakSet()


def bound(function: F) -> F:
    """`function`, through a binder for each form of its arguments, which are all positional."""
    _every.add(forms := _Forms())

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        binders = forms.binders
        for binder in binders:
            if (result := binder(arguments)) is not MISS:
                if binder is not binders[0]:
                    forms.lead_with(binder)
                return result
        if _recording():  # symbols pass no binder's guards, and become part of the caller's
            return function(*arguments)
        forms.lead_with(binder := _recorded(function, arguments))
        if (result := binder(arguments)) is not MISS:
            return result
        # Another thread has just changed an argument, or memory has run out.
        return function(*arguments)

    return cast(F, call)


def _recorded(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Callable[..., Any]:
    outer, recording = _thread.recording, Recording()
    _thread.recording = recording
    try:
        names = [recording.fresh() for _ in arguments]
        return recording.function(names, function(*map(recording.received, names, arguments)))
    finally:
        _thread.recording = outer
        recording.close()


def forget_calls() -> None:
    """So that the next call of each form looks for its kernel and its device again."""
    for forms in list(_every):
        forms.binders = ()
