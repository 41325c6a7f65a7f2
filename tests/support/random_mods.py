"""Random expressions over mixed types and wide ranges, with the values that their library gives.

Each step is tried on whole arrays first, and is dropped if the library refuses it or leaves its
result open. So the library alone says what an expression means.
"""

import itertools
import operator
import warnings
from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch

import attnc
from support.arrays import as_numpy, as_torch

COUNT, FIRST_POSITION = 48, 250_000
_INTEGERS = ("int8", "uint8", "int16", "int32", "int64")
TYPES = {
    torch: ("bool", *_INTEGERS, "float16", "bfloat16", "float32", "float64"),
    np: ("bool", *_INTEGERS, "uint16", "uint32", "uint64", "float16", "float32", "float64"),
}
_OPERATORS = "add sub mul truediv floordiv mod and_ or_ xor lshift rshift lt le gt ge eq ne"
_IN_PLACE = "iadd isub imul itruediv ifloordiv imod iand ixor"
_UNARY = "abs negative sign floor ceil trunc round square logical_not isfinite"
_BINARY = "minimum maximum fmod remainder logical_and fmin copysign"
_NUMBERS = (0, 1, 2, 3, -1, -7, 100, 300, 70_000, 2**31, 2**40 + 1, 0.1, 0.7, -2.5, 3.0, 1e-3, 1e9)


class Expression(NamedTuple):
    text: str
    function: object  # of a dict of the leaves
    values: object


def draw(rng, name, count=COUNT):
    """Half are small, and the others are of any size that the type has."""
    is_small = rng.random(count) < 0.5
    if name == "bool":
        return is_small
    if "int" in name:
        limits = np.iinfo(name)
        wide = rng.integers(limits.min, limits.max, count, name, True)
        return np.where(is_small, rng.integers(-9, 10, count).astype(name), wide)
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    digits = 4 if name == "float16" else 15
    wide = rng.uniform(-1, 1, count) * 10 ** rng.uniform(-digits / 2, digits, count)
    return np.where(is_small, rng.integers(-40, 40, count) / 4, wide).astype(dtype)


def _name_of(dtype):
    return str(dtype).removeprefix("torch.")


class Expressions:
    def __init__(self, rng, library):
        self._rng, self._library = rng, library
        self._wrap = as_torch if library is torch else np.asarray
        self.arrays = {name: self._wrap(draw(rng, name)) for name in TYPES[library]}
        self._leaves = self.arrays | {"p": self._wrap(np.arange(COUNT) + FIRST_POSITION)}

    def _pick(self, choices):
        choices = choices.split() if isinstance(choices, str) else list(choices)
        return choices[self._rng.integers(len(choices))]

    def _scalar(self):
        number = self._pick(_NUMBERS)
        if self._rng.random() < 0.4:
            number = self._wrap(draw(self._rng, self._pick(TYPES[self._library]), 1))[0]
        return Expression(repr(number), lambda leaves: number, number)

    def _step(self):
        """A name, a function, and how many operands it takes."""
        library, kind = self._library, self._rng.integers(12)
        if kind < 5:
            return (name := self._pick(_OPERATORS)), getattr(operator, name), 2
        if kind < 9:
            name = self._pick(_UNARY if kind < 7 else _BINARY)
            return name, getattr(library, name), 1 if kind < 7 else 2
        if kind == 9:
            name, method = self._pick(TYPES[library]), "to" if library is torch else "astype"
            return name, lambda x: getattr(x, method)(getattr(library, name)), 1
        if kind == 10:
            name = self._pick(_IN_PLACE)
            copy = torch.clone if library is torch else np.copy
            return name, lambda x, y: getattr(operator, name)(copy(x), y), 2
        choices = {
            "where": (lambda x, y, z: library.where(x > 0, y, z), 3),
            "clip": (library.clip, 3),
            "cube": (lambda x: (x | 0) ** 3, 1),
            "power": (lambda x, y: (x | 0) ** (y & 0x7F), 2),
        }
        return (name := self._pick(choices)), *choices[name]

    def expression(self, depth):
        if not depth:
            name = self._pick(self._leaves)
            return Expression(name, lambda leaves: leaves[name], self._leaves[name])
        while True:
            name, step, count = self._step()
            parts = [self.expression(depth - 1)]
            for _ in range(count - 1):
                is_scalar = self._rng.random() < 0.4
                parts.append(
                    self._scalar() if is_scalar else self.expression(self._rng.integers(depth))
                )
            if count == 2 and name not in _IN_PLACE.split() and self._rng.random() < 0.4:
                parts.reverse()
            if (values := self._defined(name, step, [x.values for x in parts])) is not None:
                return Expression(
                    f"{name}({', '.join(x.text for x in parts)})",
                    lambda leaves, step=step, parts=parts: step(
                        *(x.function(leaves) for x in parts)
                    ),
                    values,
                )

    def _defined(self, name, step, operands):
        divides = self._library is torch and ("div" in name or name.endswith(("mod", "remainder")))
        if divides and (as_numpy(operands[1]) == -1).any():  # the least integer would trap
            return None
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                values = step(*operands)
        except (TypeError, RuntimeError, OverflowError, ValueError):
            return None
        if (
            _name_of(values.dtype) not in TYPES[self._library]
            or values.shape != self._leaves["p"].shape
        ):
            return None
        source, result = as_numpy(operands[0]), as_numpy(values)
        if "int" in name and source.dtype.kind not in "biu":  # C leaves the others open
            limits, source = np.iinfo(name), source.astype(float)
            if not ((source >= limits.min) & (source < limits.max)).all():
                return None
        if "div" in name or name == "copysign":  # the sign of a zero or a NaN is left open
            other = as_numpy(operands[1])
            if other.dtype.kind not in "biu" and not (abs(other.astype(float)) > 0).all():
                return None
        if result.dtype.kind not in "biu":
            if name == "power":  # no library rounds it correctly
                return None
            sizes = abs(result.astype(float))
            if ((sizes > 0) & (sizes < 1e-37)).any():  # kernels run without denormals
                return None
            # torch's own vector and scalar loops disagree on these.
            if divides and "true" not in name and not _is_tame(operands, result):
                return None
        return values

    def misses(self, expressions, run, sums):
        """The expressions whose type, or whose value anywhere, is not exactly the library's."""
        library, wrong = self._library, set()
        table = (lambda x: x) if library is torch else attnc.table

        def score_mod(score, b, h, p, key):
            at = p - FIRST_POSITION
            leaves = {name: table(x)[at] for name, x in self.arrays.items()} | {"p": p}
            for index, (text, function, values) in enumerate(expressions):
                found, expected = function(leaves), table(values)[at]
                if found.dtype != values.dtype:
                    wrong.add(f"{text} is {found.dtype}, not {values.dtype}")
                same = (found == expected) | (found != found) & (expected != expected)
                score = library.where((h == index) & same, 1, score)
            return score

        q, k = (self._wrap(np.zeros(x, sums)) for x in ((len(expressions), COUNT, 1), (1, 1, 1)))
        lse = run(q, k, k, score_mod=score_mod, q_offset=FIRST_POSITION, return_lse=True)[1]
        for expression, row in zip(expressions, as_numpy(lse), strict=True):
            if (places := np.flatnonzero(row < 0.5)).size:
                wrong.add(f"{expression.text} is not {expression.values[places[0]]!r} at {places}")
        return sorted(wrong)


class Masks(Expressions):
    """Over both positions and sorted tables, so that whole tiles are hidden or shown."""

    def __init__(self, rng, library, length):
        super().__init__(rng, library)
        self.first = int(self._pick((0, 100, 32_700, 2**24 - 99)))
        self.arrays = {
            name: self._wrap(np.sort(draw(rng, name, length)))
            for name in ("int8", "uint8", "int32", "float32")
        }
        p, key = (self._wrap(x.ravel()) for x in np.indices((length, length)))
        self._leaves = self._leaves_at(p + self.first, key, lambda x: x)

    def _leaves_at(self, p, key, table):
        row = p - self.first
        leaves = {"p": p, "key": key, "row": row, "gap": row - key, "far": p - key, "sum": p + key}
        for name, x in self.arrays.items():
            leaves |= {f"{name}[row]": table(x)[row], f"{name}[key]": table(x)[key]}
        return leaves

    def mask(self):
        """A comparison with one of an expression's own values. Its function is a mask_mod."""
        table = (lambda x: x) if self._library is torch else attnc.table
        while True:
            text, function, values = self.expression(int(self._rng.integers(1, 4)))
            name, bound = self._pick("lt le gt ge eq ne"), values[self._rng.integers(len(values))]
            compare = getattr(operator, name)
            if 0.05 < as_numpy(kept := compare(values, bound)).mean() < 0.95:
                break

        def mask_mod(b, h, p, key):
            return compare(function(self._leaves_at(p, key, table)), bound)

        return Expression(f"{name}({text}, {bound!r})", mask_mod, as_numpy(kept))


def function_misses(library, functions, count):
    """Each of the functions and types of operands for which `reference` is not the library."""
    wrap, table = (as_torch, lambda x: x) if library is torch else (np.asarray, attnc.table)
    numbers = np.array([0, 1, 2, 3, 5, -1, -2, -7, 0.5, -0.25, 1.5, 2.5, 100, 11, -100, 127])
    q, wrong = wrap(np.zeros((len(numbers), 1))), []

    def array(name, turn):
        values = np.roll(numbers, turn).astype(int if "int" in name else float)
        return wrap(values.astype(getattr(ml_dtypes, name, name)))

    for function, *types in itertools.product(functions, *[TYPES[library]] * count):
        operands = [array(name, 3 * at) for at, name in enumerate(types)]
        try:
            with np.errstate(all="ignore"):
                expected = function(*operands)
        except (TypeError, RuntimeError):
            continue

        def score_mod(score, b, h, p, key, function=function, operands=operands, wanted=expected):
            found = function(*(table(x)[p] for x in operands))
            assert found.dtype == wanted.dtype, (function, [x.dtype for x in operands])
            return found.double() if library is torch else found.astype(float)

        found = as_numpy(attnc.reference(q, q[:1], q[:1], score_mod=score_mod, return_lse=True)[1])
        exact = as_numpy(expected)
        eps = 1e-16 if exact.dtype.kind in "biu" else float(ml_dtypes.finfo(exact.dtype).eps)
        exact = exact.astype(float)
        is_near = np.isclose(found, exact, 16 * eps, 2 * eps, equal_nan=True)
        if not (is_near | (exact == np.inf) & ~(found < 6e4)).all():  # an lse keeps no infinity
            wrong.append((function.__name__, *types))
    return wrong


def _is_tame(operands, result):
    a, b = (as_numpy(x).astype(float) for x in operands)
    with np.errstate(all="ignore"):
        largest = 1e30 if result.itemsize > 2 else 100
        return bool((abs(a / b) < largest).all())
