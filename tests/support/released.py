"""Calls whose kernels and tuned schedules the first release stored, and how it stored them.

Only public names are used, so this runs under any release:

    PYTHONPATH=OLD_CHECKOUT/src python tests/support/released.py FOLDER
"""

import os
import sys
from pathlib import Path

import numpy as np

import attnc

PROCESSOR = "x86_64 icelake-server, 512-bit vectors"  # on which the schedules were tuned
_DOCUMENTS, _LIMIT = attnc.table(np.arange(200) // 7), 30.0


def _normal(*shapes, dtype="f4"):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]


def every_option(keys=40):
    return _normal((2, 4, 1, 8), (2, 2, keys, 8), (2, 2, keys, 4)), {
        "mask": _normal((1, keys))[0],
        "scale": 0.3,
        "window": (30, None),
        "causal": True,
        "q_offset": [33, 20],
        "kv_lengths": [34, 21],
        "kv_scale": (0.5, 2.0),
        "softcap": 5.0,
        "sinks": [0.0, 1.0, -1.0, 2.0],
        "return_lse": True,
    }


def mods(keys=40):
    return _normal((1, 1, 2, 8), (1, keys, 2, 8), (1, keys, 2, 8), dtype="f2"), {
        "layout": "bqhd,bkhd,bkhv->bqhv",
        "q_offset": "end",
        "score_mod": lambda score, b, h, p, key: np.minimum(score - (p - key) / 8, _LIMIT),
        "mask_mod": lambda b, h, p, key: _DOCUMENTS[p] <= _DOCUMENTS[key] + 2,
    }


def paged(keys=40):
    table = np.arange(24).reshape(2, 12)[::-1]
    arrays = _normal((2, 2, 1, 8), (24, 1, 4, 8), (24, 1, 4, 8))
    return arrays, {"page_table": table, "kv_lengths": [keys, 3]}


def packed(keys=40):
    arrays = _normal((2, 1, 8), (keys, 1, 8), (keys, 1, 8))
    return arrays, {"q_starts": [0, 1, 2], "kv_starts": [0, 9, keys], "causal": True}


CALLS = {call.__name__: call for call in (every_option, mods, paged, packed)}

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    os.environ["ATTNC_CACHE_DIR"] = str(folder)
    for name, call in CALLS.items():
        arrays, options = call()
        op = attnc.describe(*arrays, **options)
        attnc.compile(op, "x86-64-v3").save(folder / name)
        attnc.tune(op, budget=2)
    for cached in folder.glob("*.kernel"):
        cached.unlink()
