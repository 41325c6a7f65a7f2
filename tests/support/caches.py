"""Quantised caches and lists of blocks, and the plain arrays that they stand for."""

import numpy as np

import attnc
from support.accuracy import assert_accurate
from support.arrays import TYPES, as_numpy

CODES = ("int8", "uint8", "int4", "e4m3fn", "e5m2")


def cache(rng, shape, code="int8", runs=(1, 1, 1, 32), *, zero=None, scale_type="f32"):
    """A run of 0 is the whole dimension. The values are near 1 in size."""
    entries = [size // run if run else 1 for size, run in zip(shape, runs, strict=True)]
    if code in TYPES:
        values, spread, middle = (rng.standard_normal(shape) * 8).astype(TYPES[code]), 8, 0
    elif code == "int4":
        values, spread, middle = rng.integers(0, 256, (*shape[:-1], shape[-1] // 2), "u1"), 5, 8
    else:
        values, spread, middle = (
            rng.integers(0, 256, shape, "u1").view(code),
            70,
            128 * (code == "uint8"),
        )
    scale = (rng.uniform(0.5, 1.5, entries) / spread).astype(TYPES[scale_type])
    zero = zero or ("u1" if middle else None)
    zeros = None if zero is None else (middle + rng.uniform(0, 3, entries)).astype(zero)
    return attnc.Quantized(values, scale, zeros, 4 if code == "int4" else 8)


def stands_for(x):
    """In float64, and without attnc."""
    if not isinstance(x, attnc.Quantized):
        return as_numpy(x).astype(np.float64)
    values = as_numpy(x.values)
    if x.bits == 4:
        values = np.stack([values % 16, values // 16], -1).reshape(*values.shape[:-1], -1)

    def spread(entries):
        entries = as_numpy(entries).astype(np.float64)
        for dim, size in enumerate(values.shape):
            entries = entries.repeat(size // entries.shape[dim], dim)
        return entries

    return (values.astype(np.float64) - (0 if x.zero is None else spread(x.zero))) * spread(x.scale)


def changed(x, change):
    """The same cache, with each of its arrays changed."""
    zero = None if x.zero is None else change(x.zero)
    return attnc.Quantized(change(x.values), change(x.scale), zero, x.bits)


def _in_float64(q, k, v, **options):
    return attnc.reference(as_numpy(q).astype(np.float64), k, v, **options)


def check_cache(q, k, v, run=attnc.attention, **options):
    result = run(q, k, v, **options)
    assert_accurate(result, q, stands_for(k), stands_for(v), oracle=_in_float64, **options)
    return result


def some_blocks(rng, shape, blocks):
    """In any order, with repeats and with entries that name no block."""
    lists = rng.integers(0, blocks, shape)
    return np.where(rng.random(shape) < 0.2, rng.choice([-1, -7, blocks, 2**40], shape), lists)


def as_mask(key_blocks, block_size, heads, queries, keys):
    lists = as_numpy(key_blocks)[..., np.arange(queries) // block_size[0], :]
    mask = (lists[..., None] == np.arange(keys) // block_size[1]).any(-2)
    return mask.repeat(heads // mask.shape[-3], -3)


def masked(options, heads, queries, keys):
    """The same options, with a mask in place of the lists."""
    rest = dict(options)
    listed = as_mask(rest.pop("key_blocks"), rest.pop("block_size"), heads, queries, keys)
    mask = rest.get("mask", np.True_)
    joined = listed & mask if mask.dtype == bool else np.where(listed, mask, -np.inf)
    return rest | {"mask": joined.astype(mask.dtype)}


def check_listed(q, k, v, run=attnc.attention, **options):
    result = run(q, k, v, **options)
    assert_accurate(result, q, k, v, **masked(options, *q.shape[-3:-1], k.shape[-2]))
    return result
