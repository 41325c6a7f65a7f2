"""Random calls from a seed. Each draws one kernel, and then several sets of lengths for it."""

import numpy as np

import attnc
from support.arrays import PLACEMENTS, TYPES, normal, qkv

# Either side of every vector width, register block and tile that a schedule is likely to have.
EDGES = (1, 2, 3, 5, 6, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 49, 64, 65, 95, 97, 129, 191, 193, 260)
_FP8 = ("e4m3fn", "e4m3fnuz", "e5m2")
_NARROWER = {"f64": ("f32", "f16"), "f32": ("f16", "bf16", *_FP8), "f16": _FP8, "bf16": _FP8}


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_schedule(rng):
    choices = {
        "query_tile": (1, 2, 3, 8, 13, 16, 17, 24, 40, 64),
        "key_tile": (1, 2, 5, 8, 12, 16, 33, 64),
        "head_tile": (1, 3, 8, 16, 20),
        "value_tile": (1, 5, 8, 16, 24),
        "key_splits": (1, 2, 3, 7),
    }
    return attnc.Schedule(**{k: pick(rng, x) for k, x in choices.items() if rng.random() < 0.5})


def random_calls(seed, count, *, longest=260, widest=80):
    """Gives (q, k, v, options), `count` times."""
    rng = np.random.default_rng(seed)

    def sometimes(chance=0.3):
        return rng.random() < chance

    dtype = pick(rng, ["f32", "f32", "f16", "bf16", "f64", pick(rng, _FP8)])
    kv = pick(rng, _NARROWER.get(dtype, _FP8)) if sometimes() else dtype
    d, dv = (pick(rng, [x for x in (1, 3, 8, 16, 17, 24, 40, 64, 80) if x <= widest]) for _ in "dv")
    group, rank = pick(rng, (1, 1, 2, 3, 8)), pick(rng, (0, 1, 1, 2))
    places = [pick(rng, PLACEMENTS) if sometimes(0.4) else np.asarray for _ in "qkvm"]
    lengths = [x for x in EDGES if x <= longest]
    many, few = [x for x in lengths if x * group > 16], [x for x in lengths if x * group <= 16]
    query_lengths = pick(rng, [many, many, few[1:], [1]])
    fixed = {
        "return_lse": sometimes(0.5),
        "schedule": random_schedule(rng) if sometimes(0.6) else None,
    }
    mask_type = pick(rng, [None, None, None, "bool", "bool", pick(rng, ("f32", "f16", "bf16"))])
    mask_varies = [sometimes(0.7) for _ in range(rank + 3)]
    band, softcap = sometimes(0.5), sometimes(0.2)
    for _ in range(count):
        batch, heads = tuple(rng.integers(1, 3, rank).tolist()), int(rng.integers(1, 3))
        queries, keys = pick(rng, query_lengths), pick(rng, lengths)
        sizes = {"batch": batch, "heads": heads, "group": group, "d": d, "dv": dv}
        arrays = qkv(rng, queries, keys, **sizes, dtype=dtype, kv=kv)
        options = dict(fixed)
        if mask_type:
            full = (*batch, heads * group, queries, keys)
            shape = np.where(mask_varies, full, 1)
            mask = _patchy(rng, shape)
            if mask_type != "bool":
                mask = np.where(mask, normal(rng, shape), -np.inf).astype(TYPES[mask_type])
            options["mask"] = places[3](mask)
        if band:
            sides = tuple(pick(rng, (None, 0, 1, 7, 40)) for _ in "lr")
            options |= pick(
                rng, [{"causal": True}, {"window": sides}, {"causal": True, "window": sides}]
            )
            options["q_offset"] = pick(rng, [0, "end", 5, -3, rng.integers(-9, keys + 9, batch)])
        extras = {
            "scale": pick(rng, (0.0, -0.2, 0.05, 0.3)),
            "kv_lengths": rng.integers(0, keys + 1, batch),
            "kv_scale": (0.75, -3.0),
            "sinks": normal(rng, (heads * group,)) * 2,
        }
        options |= {name: value for name, value in extras.items() if sometimes()}
        options |= {"softcap": pick(rng, (0.5, 30))} if softcap else {}
        yield *(place(x) for place, x in zip(places, arrays, strict=False)), options


def _patchy(rng, shape):
    """Blocks that are all hidden, all visible or speckled."""
    chances = rng.choice([0, 0.5, 1], [*shape[:-2], *(-(-size // 20) for size in shape[-2:])])
    chances = chances.repeat(20, -1).repeat(20, -2)[..., : shape[-2], : shape[-1]]
    return rng.random(shape) < chances
