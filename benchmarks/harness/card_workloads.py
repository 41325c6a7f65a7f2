"""The workloads for a card. Each makes seeded inputs there, and the calls of every contender."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnc
from benchmarks.harness import workloads
from benchmarks.harness.workloads import Shape
from benchmarks.peers.pytorch import flex_call, sdpa_by

DEVICE = "cuda:0"
_BACK_ENDS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
_CHECKED_ROWS = 32
_FORWARDS = 3.5  # the work of both passes


class Case(NamedTuple):
    ours: Callable  # from a target's name to a call
    peer: Callable  # from a peer's name to a call, or to None if it cannot express this
    error: Callable  # of a call's result, relative to the largest exact value
    flops: float
    kv_bytes: int = 0


def normal(dtype, *shapes):
    torch.manual_seed(0)
    return [torch.randn(x, device=DEVICE, dtype=dtype) for x in shapes]


def _shapes(shape):
    keys = shape.batch, shape.kv_heads, shape.keys, shape.dim
    return (shape.batch, shape.heads, shape.queries, shape.dim), keys, keys


def _count(length):
    return torch.arange(length, device=DEVICE)


def _formula(q, k, v, rows, mask_mod, score_mod=None):
    """For one batch entry, of which `q` holds only these rows."""
    scores = (q.reshape(len(k), -1, q.shape[-1]) @ k.mT).view(*q.shape[:2], -1) / q.shape[-1] ** 0.5
    places = 0, _count(len(q))[:, None, None], rows[:, None], _count(k.shape[1])
    scores = score_mod(scores, *places) if score_mod else scores
    scores = scores.masked_fill(~mask_mod(*places), -torch.inf) if mask_mod else scores
    return (scores.softmax(-1).view(len(k), -1, k.shape[1]) @ v).view(q.shape)


def _error_of_rows(q, k, v, mask_mod, score_mod=None):
    """Of evenly spread rows of every head, each against its own largest value."""
    rows = _count(_CHECKED_ROWS) * (q.shape[2] - 1) // (_CHECKED_ROWS - 1)

    @functools.cache
    def expected():
        entries = ([x.double() for x in (q[b][:, rows], k[b], v[b])] for b in range(len(q)))
        return torch.stack([_formula(*x, rows, mask_mod, score_mod) for x in entries])

    def error(result):
        errors = (result[:, :, rows] - expected()).abs().amax(-1) / expected().abs().amax(-1)
        return errors.max().item() if result.isfinite().all() else torch.nan

    return error


def plain(shape, dtype):
    q, k, v = normal(dtype, *_shapes(shape))
    mask_mod = workloads.causal if shape.causal else None

    def ours(target):
        return lambda: attnc.attention(q, k, v, causal=shape.causal, target=target)

    def peer(name):
        if name == "flex":
            return flex_call(q, k, v, mask_mod)
        return sdpa_by(_BACK_ENDS[name], q, k, v, shape.causal)

    return Case(ours, peer, _error_of_rows(q, k, v, mask_mod), shape.flops, 2 * k.nbytes)


def _mods(rule, heads):
    """Those of the CPU's variants, with what they capture on the card."""
    document = workloads.DOCUMENT_OF_TOKEN.to(DEVICE)
    slopes = 2.0 ** (-8 * (_count(heads) + 1) / heads)

    def documents(b, h, p, key):
        return (p >= key) & (document[p] == document[key])

    def alibi(score, b, h, p, key):
        return score + slopes[h] * (key - p)

    own = {"documents": (documents, None), "alibi": (workloads.causal, alibi)}
    return (workloads.MODS | own)["documents" if rule == "dense-mask" else rule]


def variant(rule, shape, dtype):
    q, k, v = normal(dtype, *_shapes(shape))
    mask_mod, score_mod = _mods(rule, shape.heads)
    mask = mask_mod(0, 0, _count(shape.queries)[:, None], _count(shape.keys))
    is_dense = rule == "dense-mask"
    options = {"mask": mask} if is_dense else {"mask_mod": mask_mod, "score_mod": score_mod}

    def ours(target):
        return lambda: attnc.attention(q, k, v, target=target, **options)

    def peer(name):
        if is_dense != (name == "torch"):
            return None
        return (lambda: sdpa(q, k, v, mask)) if is_dense else flex_call(q, k, v, **options)

    flops = shape.flops // shape.visible * mask.sum().item()
    return Case(ours, peer, _error_of_rows(q, k, v, mask_mod, score_mod), flops)


def training(shape, dtype):
    *leaves, d_out = normal(dtype, *_shapes(shape), _shapes(shape)[0])
    leaves, group = [x.requires_grad_() for x in leaves], shape.heads // shape.kv_heads

    def both_passes(forward):
        return lambda: torch.autograd.grad(forward(), leaves, d_out)

    def ours(target):
        return both_passes(lambda: attnc.attention(*leaves, causal=shape.causal, target=target))

    def peer(name):
        return both_passes(sdpa_by(_BACK_ENDS[name], *leaves, shape.causal))

    def last(q, k, v):
        return [x.detach().double() for x in (q[-1, -group:], k[-1, -1:], v[-1, -1:])]

    @functools.cache
    def expected():
        wide = [x.requires_grad_() for x in last(*leaves)]
        out = _formula(*wide, _count(shape.queries), workloads.causal if shape.causal else None)
        return torch.autograd.grad(out, wide, d_out[-1, -group:].double())

    def error(gradients):
        """Of the last KV head, each gradient against its largest element."""
        pairs = zip(last(*gradients), expected(), strict=True)
        errors = [
            ((found - exact).abs().max() / exact.abs().max()).item() for found, exact in pairs
        ]
        return max(errors) if all(x.isfinite().all() for x in gradients) else torch.nan

    return Case(ours, peer, error, _FORWARDS * shape.flops)


def _squares(*lengths):
    return {
        f"{length}x{dim}{'-causal' * causal}": Shape(4, 16, 16, length, length, dim, causal)
        for dim in (64, 128)
        for causal in (False, True)
        for length in lengths
    }


def _each(build, shapes):
    return {name: functools.partial(build, shape) for name, shape in shapes.items()}


_SDXL = {"unet": Shape(1, 20, 20, 4096, 4096, 64), "vae": Shape(1, 1, 1, 16384, 16384, 512)}
_DECODE = {
    "decode": Shape(16, 32, 32, 1, 4096, 128),
    "decode-grouped": Shape(16, 32, 8, 1, 16384, 128),
}
# The CPU's shape has too few tiles to fill a large card twice.
_VARIANTS = {"": Shape(1, 8, 8, 4096, 4096, 64), "-large": Shape(4, 16, 16, 4096, 4096, 128)}
SETS = {
    "dense": _each(plain, _SDXL | _squares(1024, 4096, 16384)),
    "decode": _each(plain, _DECODE),
    "variants": {
        rule + size: functools.partial(variant, rule, shape)
        for size, shape in _VARIANTS.items()
        for rule in (*workloads.MODS, "dense-mask")
    },
    "training": _each(
        training, _squares(1024, 4096) | {"grouped": Shape(4, 32, 8, 2048, 2048, 128, causal=True)}
    ),
}
