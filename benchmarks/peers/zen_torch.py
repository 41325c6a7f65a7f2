"""The attention of zentorch, AMD's extension of torch.

Importing the package would also register its lowerings with the compiler that FlexAttention uses.
"""

import functools
import importlib.metadata

import torch

from benchmarks.peers.extensions import load_operators
from benchmarks.peers.problem import Built, tensor

VERSION = importlib.metadata.version("zentorch")
load_operators("zentorch", "zentorch/libzentorch.so", VERSION.rpartition(".")[0])


def ops(problem, threads):
    yield "zentorch_sdpa", functools.partial(_attention, problem)


def _attention(problem):
    q, k, v = map(tensor, (problem.q, problem.k, problem.v))
    mask = None if problem.mask is None else tensor(problem.mask)
    attend = torch.ops.zentorch.zentorch_sdpa.default
    return Built(
        # It refuses any last stride but 1, so a transposed V costs it a copy.
        lambda: attend(q, k, v.contiguous(), is_causal=problem.causal, attn_mask=mask)[0],
        lambda out: out[-1, -1].double().numpy(),
    )
