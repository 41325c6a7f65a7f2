"""Default schedules against tuned ones, on twenty shapes drawn at random.

The ratio is from a meeting of winner and default after the search, in which they take turns. So
the luck that picked the winner is not counted as its gain. Nothing is stored.
"""

import math
import statistics

import ml_dtypes
import numpy as np

import attnc
from attnc.tools.tuning.climb import Climb
from benchmarks.harness import tables
from benchmarks.harness.flags import add_names

SHAPES = 20
HEAD_DIMS = (40, 80, 96, 160, 256, 64, 128)
TYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
BAR = 1.10
MOST_OPERATIONS = 4e9  # so that a budget covers many rivals
MOST_ELEMENTS = 1 << 24  # of K


def shapes(seed):
    """Lengths are even on a log scale. A third of the shapes have few queries."""
    rng = np.random.default_rng(seed)

    def between(low, high):
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    for number in range(SHAPES):
        dim, dtype = HEAD_DIMS[number % len(HEAD_DIMS)], str(rng.choice(list(TYPES)))
        few = number % 3 == 2
        while True:
            kv_heads, group = between(1, 32), int(rng.choice([1, 1, 1, 4]))
            queries = int(rng.choice([1, between(2, 16)])) if few else between(24, 4096)
            keys = between(512, 32768) if few else between(64, 8192)
            elements = kv_heads * keys * dim
            operations = 4 * elements * group * queries
            if elements <= MOST_ELEMENTS and 2e8 <= operations + 40 * elements <= MOST_OPERATIONS:
                break
        causal = bool(1 < queries <= keys and rng.random() < 0.3)
        yield kv_heads * group, kv_heads, queries, keys, dim, dtype, causal


def described(heads, kv_heads, queries, keys, dim, dtype, causal):
    q = np.empty((heads, queries, dim), TYPES[dtype])
    k = np.empty((kv_heads, keys, dim), TYPES[dtype])
    return attnc.describe(q, k, k, **({"causal": True, "q_offset": "end"} if causal else {}))


def tiles(schedule):
    return (
        f"{schedule.query_tile}, {schedule.key_tile}, {schedule.head_tile}, {schedule.value_tile}"
    )


def add_flags(parser):
    add_names(parser, "--only", [str(number) for number in range(SHAPES)])
    parser.add_argument("--budget", type=float, default=20, help="seconds for each shape")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", default="host")


def run(flags):
    gains = []

    def measure(number, shape):
        heads, kv_heads, queries, keys, dim, dtype, causal = shape
        outcome = Climb(attnc.compile(described(*shape), flags.target)).run(flags.budget)
        assert all(trial.speedup for trial in outcome.trials), "a rival gave a wrong result"
        gains.append(outcome.speedup)
        name = f"{heads}/{kv_heads}, {queries} x {keys}, {dim}, {dtype}" + ", causal" * causal
        tuned = "the same" if outcome.schedule == outcome.default else tiles(outcome.schedule)
        return number, name, tiles(outcome.default), tuned, len(outcome.trials), f"{gains[-1]:.2f}"

    header = "", "Heads, queries x keys, head_dim", "Default tiles", "Tuned tiles", "Rivals", "Gain"
    rows = (measure(n, shape) for n, shape in enumerate(shapes(flags.seed)) if str(n) in flags.only)
    tables.show(header, rows, 4)
    print(
        f"Geometric mean {statistics.geometric_mean(gains):.3f}, most {max(gains):.2f}; "
        f"{sum(gain <= BAR for gain in gains)} of {len(gains)} are within {BAR - 1:.0%}."
    )
