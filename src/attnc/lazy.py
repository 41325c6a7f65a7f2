"""`functools.cached_property`, without the lock that it has in Python 3.11.

That lock is shared by all instances. A child forked while another thread holds it hangs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class lazy_property(Generic[T]):
    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, owner: object = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        # If two threads compute it at once, both get the first result.
        value: T = instance.__dict__.setdefault(self._compute.__name__, self._compute(instance))
        return value
