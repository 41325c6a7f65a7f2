"""Masks that hide whole tiles of 64 queries and 64 keys."""

import numpy as np

import attnc

SMALL_TILES = attnc.Schedule(query_tile=8, key_tile=8)
_P, _KEY = np.ogrid[:64, :64]
_BLOCKS = _P // 8 == _KEY // 8
_DOCUMENT = attnc.table(np.arange(64) // 8)
_LAYOUT = attnc.table(np.eye(8, dtype=bool))
# The options, and how many of the 64 tiles hold a visible key.
SPARSE = {
    "causal": ({"causal": True}, 36),
    "window": ({"window": (8, 0)}, 15),
    "kv_lengths": ({"kv_lengths": 16}, 16),
    "causal mod": ({"mask_mod": lambda b, h, p, key: p >= key}, 36),
    "blocks": ({"mask_mod": lambda b, h, p, key: p // 8 == key // 8}, 8),
    "documents": ({"mask_mod": lambda b, h, p, key: _DOCUMENT[p] == _DOCUMENT[key]}, 8),
    "block table": ({"mask_mod": lambda b, h, p, key: _LAYOUT[p // 8, key // 8]}, 8),
    "bits": ({"mask_mod": lambda b, h, p, key: (p ^ key) < 8}, 8),
    "floats": ({"mask_mod": lambda b, h, p, key: np.floor(p / 8) == np.floor(key / 8)}, 8),
    "prefix": ({"mask_mod": lambda b, h, p, key: (key < 8) | (abs(p - key) < 1)}, 15),
    "bool mask": ({"mask": _BLOCKS}, 8),
    "float mask": ({"mask": np.where(_BLOCKS, 0, -np.inf).astype(np.float16)}, 8),
    "padding mask": ({"mask": _KEY >= 48}, 16),
    "mask and causal": ({"mask": _KEY >= 48, "causal": True}, 3),
}
