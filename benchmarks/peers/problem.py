"""What a peer is given, and what it gives back."""

from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch


class Problem(NamedTuple):
    """Arrays are [batch, heads, length, dim], and share their memory with attnc's inputs."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    mask: np.ndarray | None  # added to the scores
    causal: bool
    page_keys: int | None = None  # if set, K and V are to be read from shuffled pages of this size

    @classmethod
    def of(cls, q, k, v, mask=None, causal=False):
        return cls(*map(_numpy, (q, k, v)), None if mask is None else _numpy(mask), causal)

    @property
    def v_is_transposed(self):
        return not self.v.flags.c_contiguous

    @property
    def arrays(self):
        """The inputs by name, each as it lies in memory."""
        v = self.v.swapaxes(2, 3) if self.v_is_transposed else self.v
        return {"q": self.q, "k": self.k, "v": v} | (
            {} if self.mask is None else {"mask": self.mask}
        )


class Built(NamedTuple):
    call: Callable
    last_head: Callable  # from the call's result to [queries, value_dim] of the last head


def tensor(array):
    """The same memory, for a peer that extends torch."""
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _numpy(tensor):
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()
