"""The registers of one warpgroup, and what wgmma forbids to be done with them."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from support.ptx.arithmetic import TYPES
from support.ptx.faults import Fault, unknown


class Sum(NamedTuple):
    """What a register holds after a wgmma."""

    product: object
    index: int


@lru_cache(maxsize=4096)
def _constant(number, kind, threads):
    if isinstance(number, str):
        try:
            is_float = number[:2].lower() in ("0f", "0d")
            number = int(number[2:], 16) if is_float else int(number.rstrip("U"), 0)
        except ValueError:
            raise unknown(number) from None
    if kind == "pred":
        return np.full(threads, number != 0)
    return _retyped(np.full(threads, number % 2**64, np.uint64), TYPES[kind])


def _retyped(value, dtype):
    """A narrower integer is extended as its own type says."""
    if value.itemsize != dtype.itemsize:
        if value.dtype.kind not in "biu":
            value = value.view(f"u{value.itemsize}")
        value = value.astype(f"u{dtype.itemsize}")
    return value.view(dtype)


class Registers:
    def __init__(self, types, symbols, special):
        self._types, self._symbols, self._values = types, symbols, dict(special)
        self._threads = len(special["%tid.x"])
        self.mask = None  # the threads that a write reaches, unless that is all of them
        self.fences = 0  # how many times wgmma.fence has run
        self.unfenced = set()  # written since the last one
        self.in_use = set()  # named by a wgmma that has not been waited for

    def type_of(self, operand):
        return self._types.get(operand)

    def held(self, register):
        """Its content, which may be a `Sum`. Looking does not count as an access."""
        return self._values.get(register)

    def in_flight(self, register):
        value = self._values.get(register)
        return type(value) is Sum and not value.product.finished

    def get(self, operand, kind):
        value = self._values.get(operand)
        if type(value) is not np.ndarray:
            value = self._unusual(operand, kind, value)
        dtype = TYPES[kind]
        return value if value.dtype is dtype else _retyped(value, dtype)

    def _unusual(self, operand, kind, value):
        if value is not None:
            if not value.product.finished:
                raise Fault(f"{operand} is a sum of a wgmma that has not been waited for")
            value.product.fences_when_read = self.fences
            return value.product.columns[value.index]
        if operand[0] == "!":
            return ~self.get(operand[1:], kind)
        if operand in self._types:
            return _constant(-1, self._types[operand], self._threads)
        return _constant(self._symbols.get(operand, operand), kind, self._threads)

    def set(self, register, value):
        if register == "_":
            return
        if register in self.in_use:
            raise Fault(f"{register} is in use by a wgmma that has not been waited for")
        if not (kind := self._types.get(register)):
            raise unknown(register)
        if value.itemsize != TYPES[kind].itemsize:
            value = _retyped(value, TYPES[kind])
        if self.mask is not None:
            value = np.where(self.mask, _retyped(value, TYPES[kind]), self.get(register, kind))
        self._values[register] = value
        self.unfenced.add(register)

    def rename(self, register, source):
        """A move between registers, by every thread, is no access to either.

        LLVM puts such moves around tied operands and at the ends of loops, sums in flight or not.
        ptxas gives both names one register, or else says that it has serialised the products.
        """
        old, new = self._values.get(register), self._values.get(source)
        if register in self.in_use and new is not old and not self.in_flight(source):
            raise Fault(f"{register} is in use by a wgmma that has not been waited for")
        self._values[register] = new
        was_read = type(old) is Sum and old.product.fences_when_read == self.fences
        if source in self.unfenced or (was_read and type(new) is not Sum):
            self.unfenced.add(register)
        else:
            self.unfenced.discard(register)

    def hold_sums(self, registers, product):
        self._values.update({name: Sum(product, n) for n, name in enumerate(registers)})

    def gather(self, operand, kind):
        """One or several registers, as a row of bytes for each thread."""
        names = operand if isinstance(operand, list) else [operand]
        return np.array([self.get(name, kind) for name in names]).T.copy().view(np.uint8)

    def scatter(self, operand, kind, rows):
        names = operand if isinstance(operand, list) else [operand]
        columns = np.ascontiguousarray(rows).view(TYPES[kind]).T.copy()
        for name, column in zip(names, columns, strict=True):
            self.set(name, column)
