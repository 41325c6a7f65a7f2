"""Find an op's best schedule by measuring, and store it for later calls."""

from __future__ import annotations

from attnc.calls.description import Description
from attnc.calls.kernel import HOST, compile
from attnc.op.schedule import Schedule

BUDGET_SECONDS = 20.0


def tune(
    op: Description,
    target: str = HOST,
    *,
    budget: float = BUDGET_SECONDS,
    memory_limit: int | None = None,
    static: bool = False,
) -> Schedule:
    """The fastest schedule that about `budget` seconds of measuring find, at the described sizes.

    It is stored for this machine, and later calls with the same kind of op use it, at any lengths.
    Fields of a schedule that `describe` was given stay fixed.
    """
    from attnc.tools.tuning.remember import tune_like

    kernel = compile(op, target, memory_limit=memory_limit, static=static)
    return tune_like(kernel, budget)[0].schedule
