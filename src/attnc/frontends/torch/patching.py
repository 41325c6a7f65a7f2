"""`attnc.torch.patch`."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import torch

from attnc.frontends.torch.sdpa import scaled_dot_product_attention

_lock = threading.Lock()
_users = 0
_undo = contextlib.ExitStack()


@contextlib.contextmanager
def patch() -> Iterator[None]:
    """Within this block, `torch.nn.functional.scaled_dot_product_attention` is attnc's.

    That includes `nn.MultiheadAttention` and the `nn.Transformer` layers. It holds for the whole
    process, until the last open block ends. It also works as a decorator.
    """
    global _users
    with _lock:
        if not _users:
            _install()
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _undo.close()


def _install() -> None:
    functional, mha = torch.nn.functional, torch.backends.mha
    name = "scaled_dot_product_attention"
    _undo.callback(setattr, functional, name, getattr(functional, name))
    setattr(functional, name, scaled_dot_product_attention)
    # The fast path of these layers is one native op, which never calls the function above.
    _undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
    mha.set_fastpath_enabled(False)
