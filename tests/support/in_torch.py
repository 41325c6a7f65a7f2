"""For the tests of the PyTorch front ends: tensors, the plain formula, and proof that we ran."""

import contextlib
import math
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import attnc
from attnc.runtime.devices import processor


@pytest.fixture(autouse=True)
def one_thread():
    """For modules that import it. On a busy machine, torch's threads mostly wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    attnc.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def tensors(*shapes, dtype=torch.float32, grad=False, seed=0):
    random = torch.Generator().manual_seed(seed)
    made = [torch.randn(shape, generator=random).to(dtype) for shape in shapes]
    return [x.requires_grad_(grad) for x in made]


def formula(q, k, v, visible=None, change=None, sinks=None):
    """(out, lse) in float64, differentiable. `change` is applied to the scaled scores."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).double() for x in (k, v))
    scores = q.double() @ k.mT / math.sqrt(q.shape[-1])
    scores = change(scores) if change else scores
    scores = scores if visible is None else scores.masked_fill(~visible, -math.inf)
    extra = torch.tensor(-1e300, dtype=torch.float64) if sinks is None else sinks[:, None, None]
    logits = torch.cat([scores, extra.expand(*scores.shape[:-1], 1)], -1)
    lse = logits.logsumexp(-1)
    return logits.softmax(-1)[..., :-1] @ v, lse.masked_fill(lse < -1e299, -math.inf)


def gradients_of(results, inputs):
    """Of a fixed random mixture of the results, so that every element counts."""
    results = results if isinstance(results, tuple) else (results,)
    weights = tensors(*(x.shape for x in results), seed=1)
    loss = sum((x.nan_to_num(neginf=0) * w).sum() for x, w in zip(results, weights, strict=True))
    return torch.autograd.grad(loss, inputs)


def assert_close(got, expected, tolerance=2e-5):
    """Of tensors, or collections of them. A tensor of small numbers is allowed smaller errors."""
    if isinstance(expected, dict):
        assert got.keys() == expected.keys()
        got, expected = [got[name] for name in expected], list(expected.values())
    if isinstance(expected, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_close(*pair, tolerance)
    elif expected is None:
        assert got is None
    else:
        largest = (
            expected.detach().nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
        )
        allowed = {"rtol": tolerance, "atol": tolerance * min(1, largest)}
        torch.testing.assert_close(got, expected, **allowed, check_dtype=False)


@contextlib.contextmanager
def our_kernels():
    """Counts the kernels that attnc launches in the block, and fails if there were none."""
    seen, run = SimpleNamespace(count=0), processor._take  # each launch takes its scratch

    def counting(size_bytes):
        # A short launch asks for none, and asks again if what it got was too small.
        seen.count += not size_bytes or sys._getframe(1).f_code.co_name != "_run_short"
        return run(size_bytes)

    with mock.patch.object(processor, "_take", counting):
        yield seen
    assert seen.count, "no kernel of attnc ran"
