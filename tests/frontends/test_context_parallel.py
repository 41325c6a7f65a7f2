"""Ring attention on gloo ranks over loopback. The checks are in `support/ring_rank.py`."""

import socket

import pytest
import torch
from support.running import output_of, start_python

import attnc


@pytest.mark.thorough
@pytest.mark.parametrize("size", [2, 3])
def test_ranks_agree_with_one_process(size, tmp_path):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    store = str(tmp_path / "store")
    ranks = [
        start_python(
            f"from support.ring_rank import main; main({rank}, {size}, {store!r})",
            GLOO_SOCKET_IFNAME=loopback,
        )
        for rank in range(size)
    ]
    try:
        for process in ranks:
            output_of(process)
    finally:
        for process in ranks:
            process.kill()


def test_a_process_group_is_needed():
    q = torch.zeros(1, 1, 4, 16)
    with pytest.raises(attnc.InputError, match="init_process_group"):
        attnc.torch.context_parallel_attention(q, q, q)
