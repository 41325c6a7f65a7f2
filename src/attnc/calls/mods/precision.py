"""Keep only those float types in a formula that make a difference.

Tracing names the type of every float operation. Most need none: a rounding error there moves a
weight no more than the score's own does, so the kernel uses the type of its sums. But an error
grows where terms cancel, and hides another key where a comparison or a rounding hangs on it.
"""

from __future__ import annotations

from attnc.ir.dtypes import F64, DType
from attnc.op.formula import INEXACT, NOT_OPERATIONS, Formula, Term

INNER = "~"  # before a type's name: a step within a function that rounds once, at its end
FREE, CANCELS, DECIDES = range(3)  # what hangs on a term
_STEPS = ("floor", "floordiv", "mod")
_CHOICES = ("cast", "select", "min", "max", "neg", "abs")
_SHRINKING = ("log", "log2", "sqrt", "tanh", "atan", "erf")


def settled(formula: Formula, sums: DType, depth_first: bool) -> Formula:
    """With `depth_first`, terms are ordered so that few values are alive at once."""
    marks = [_mark(term) for term in formula]
    scored = _from_score(formula)
    needs, noisy = _least_needs(formula, marks, scored, sums), _noisy(formula, marks, scored)
    details = [term.detail for term in formula]
    read_narrowly: set[int] = set()
    for at, term in reversed(list(enumerate(formula))):
        mark, is_inner = marks[at].lstrip(INNER), marks[at].startswith(INNER)
        decides = term.kind != "float" or term.name in _STEPS
        is_noise = mark == "f32" and scored[at] and sums is not F64
        own = passed = needs[at] if mark or term.kind == "float" else FREE
        if is_noise:
            own = passed = FREE
        elif mark and term.name in ("sin", "cos"):
            own, passed = DECIDES if mark == "f64" else own, DECIDES
        elif mark and decides and not is_inner:
            own = passed = DECIDES
        elif term.name in ("add", "sub") and mark and not is_inner:
            own = passed = own if any(noisy[x] for x in term.inputs) else max(own, CANCELS)
        for each in term.inputs:
            if formula[each].kind == "float" or marks[each].startswith(INNER) or is_inner:
                needs[each] = max(needs[each], passed)
        needs[at] = own
        if mark == "f64":
            details[at] = mark if (at in read_narrowly if sums is F64 else own) else None
        elif mark == "f32" and is_inner:
            # A test must see the same rounding as the arithmetic that it guards.
            relaxed = mark if decides and not is_noise else None
            details[at] = "f64" if own == DECIDES else relaxed
        elif mark == "f32":
            details[at] = mark if own >= (DECIDES if term.name in INEXACT else CANCELS) else None
        if details[at] == "f32" and term.name != "narrow":
            read_narrowly.update(term.inputs)
    terms = tuple(x._replace(detail=detail) for x, detail in zip(formula, details, strict=True))
    return _rebuilt(terms, needs, depth_first)


def _mark(term: Term) -> str:
    """The float type that the term names, if any."""
    name = str(term.detail)
    is_typed = term.name not in NOT_OPERATIONS and term.detail is not None
    return name if is_typed and name[0] not in "iu" else ""


def _from_score(formula: Formula) -> list[bool]:
    found: list[bool] = []
    for term in formula:
        inherits = (found[each] and formula[each].kind == "float" for each in term.inputs)
        found.append(term.name == "score" or any(inherits))
    return found


def _noisy(formula: Formula, marks: list[str], scored: list[bool]) -> list[bool]:
    """The terms that the score's own error leaves no more exact than an f32."""
    exact: list[bool] = []
    for term, mark in zip(formula, marks, strict=True):
        adds = term.name in ("add", "sub")
        exact.append(mark == "f64" and (adds or any(exact[x] and scored[x] for x in term.inputs)))
    return [a and not b for a, b in zip(scored, exact, strict=True)]


def _least_needs(formula: Formula, marks: list[str], scored: list[bool], sums: DType) -> list[int]:
    """An f64 may also lie outside the range of f32, unless it is one float times integers."""
    factors: list[int] = []
    needs = []
    for term, mark, is_scored in zip(formula, marks, scored, strict=True):
        counts = [factors[each] for each in term.inputs]
        if not mark.endswith("f64"):
            factors.append(term.kind == "float")
        elif term.name in _CHOICES and mark == "f64":
            factors.append(max(counts))
        elif term.name in _SHRINKING and counts == [0]:  # it is no larger than an integer
            factors.append(0)
        else:
            factors.append(sum(counts) if term.name in ("mul", "div", "rdiv") else 2)
        if sums is F64:
            needs.append(DECIDES if str(term.detail).endswith("f32") else FREE)
        else:
            is_wide = mark.endswith("f64") and (factors[-1] > 1 or mark != "f64")
            needs.append(CANCELS if is_wide and not is_scored else FREE)
    return needs


def _rebuilt(formula: Formula, needs: list[int], depth_first: bool) -> Formula:
    terms: list[Term] = []
    places: dict[int, int] = {}

    def place(at: int) -> int:
        if at in places:
            return places[at]
        name, kind, inputs, detail = formula[at]
        inputs = tuple(map(place, inputs))
        if (name, detail) == ("narrow", "f32") and needs[at] == FREE:
            return places.setdefault(at, inputs[0])
        if name == "rdiv":  # torch divides a number by multiplying it with a reciprocal
            name = "div"
            if detail in ("f16", "bf16") or needs[at] == DECIDES:
                terms.append(Term("const", kind, (), 1.0))
                terms.append(Term("div", kind, (len(terms) - 1, inputs[1]), detail))
                name, inputs = "mul", (len(terms) - 1, inputs[0])
        terms.append(Term(name, kind, inputs, detail))
        return places.setdefault(at, len(terms) - 1)

    for at in [len(formula) - 1] if depth_first else range(len(formula)):
        place(at)
    return tuple(terms)
