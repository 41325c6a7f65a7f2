"""Random mask expressions. Each can be traced, or run eagerly on NumPy grids."""

import operator

import numpy as np

import attnc
from support.accuracy import assert_accurate, plain
from support.arrays import qkv
from support.random_calls import pick

_NUMBERS = (0, 1, -1, 2, 3, 7, 16, -20, 50, 2**29 - 1, -(2**31), 2**31 - 1, 2**62, -(2**63))
_ARITHMETIC = (
    *(operator.add, operator.sub, operator.mul) * 3,
    *(operator.floordiv, operator.mod, np.minimum, np.maximum) * 2,
    *(operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift),
)
_UNARY = (
    *(operator.neg, operator.abs, operator.invert),
    *(lambda x, dtype=dtype: x.astype(dtype).astype(np.int64) for dtype in (np.int8, np.int32)),
)
_COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)


def random_mask(rng, depth=3):
    """The mod, and its eager twin."""

    def applied(function, *parts):
        return lambda at, look_up: function(*(part(at, look_up) for part in parts))

    def number():
        value = np.int64(pick(rng, _NUMBERS[: pick(rng, (9, len(_NUMBERS)))]))
        return lambda at, look_up: value

    def looked_up(table, depth):
        indices = [integer(depth - 1) for _ in table.shape]
        return lambda at, look_up: look_up(table, [index(at, look_up) for index in indices])

    def integer(depth):
        kind = pick(rng, ["axis", "unary", "where", "table", "bool", *["binary", "scaled"] * 2])
        if depth <= 0 or kind == "axis":
            axis = pick(rng, (0, 1, 2, 2, 2, 3, 3, 3))
            return lambda at, look_up: at[axis]
        if kind == "table":
            shape = pick(rng, [(90,), (7, 9)])
            table = np.sort(rng.integers(-5, 60, shape)).astype(pick(rng, (np.int8, np.int64)))
            return applied(lambda x: x.astype(np.int64), looked_up(table, depth))
        if kind == "where":
            return applied(np.where, boolean(depth - 1), integer(depth - 1), operand(depth - 1))
        if kind == "bool":
            return applied(lambda x: x.astype(np.int64), boolean(depth - 1))
        if kind == "unary":
            return applied(pick(rng, _UNARY), integer(depth - 1))
        other = number() if kind == "scaled" else integer(depth - 1)
        return applied(pick(rng, _ARITHMETIC), *rng.permutation([integer(depth - 1), other]))

    def operand(depth):
        return number() if rng.random() < 0.3 else integer(depth)

    def boolean(depth):
        kind = pick(rng, ["compare", "compare", "logic", "logic", "not", "where", "table", "float"])
        if depth <= 1 or kind == "compare":
            return applied(pick(rng, _COMPARISONS), integer(depth), operand(depth))
        if kind == "logic":
            logic = pick(rng, (operator.and_, operator.or_, operator.xor, operator.eq))
            return applied(logic, boolean(depth - 1), boolean(depth - 1))
        if kind == "table":
            return looked_up(rng.random((5, 40)) < 0.5, depth)
        if kind == "float":  # small integers, so that f32 is exact; 0 / 0 gives NaN
            parts = integer(depth - 1), integer(depth - 1)
            return applied(lambda x, y: np.clip(x, -99, 99) / np.clip(y, -99, 99) <= 1, *parts)
        count = 1 if kind == "not" else 3
        function = operator.invert if kind == "not" else np.where
        return applied(function, *(boolean(depth - 1) for _ in range(count)))

    def clamped(table, indices):
        return table[
            tuple(np.clip(i, -n, n - 1) for i, n in zip(indices, table.shape, strict=True))
        ]

    expression = boolean(depth)
    return (
        lambda *at: expression(at, lambda table, indices: attnc.table(table)[tuple(indices)]),
        lambda *at: expression(at, clamped),
    )


def check_random_mask(seed, run, schedules, longest):
    rng = np.random.default_rng(seed)
    mod, eager = random_mask(rng)
    queries, schedule = pick(rng, (1, 7, longest, longest)), pick(rng, schedules)
    q, k, v = qkv(rng, queries, longest, group=pick(rng, (1, 1, 2)), d=4)
    options = {"q_offset": pick(rng, (0, "end", -9, 2**29 - 1000)), "return_lse": True}
    result = run(q, k, v, mask_mod=mod, schedule=schedule, **options)
    assert_accurate(result, q, k, v, mask_mod=eager, oracle=plain, **options)
