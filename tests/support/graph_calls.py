"""Calls of every kind, with inputs of any size, for torch's tracers and transforms."""

import functools
import math
from collections import namedtuple

import numpy as np
import torch
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, and_masks, create_block_mask

import attnc
from support.in_torch import tensors

Case = namedtuple("Case", "function inputs")  # `inputs(size)` differs in values and in lengths
CASES = {}
SLOPES = torch.tensor([0.5, 0.1, 0.02, 0.0])
STEPS = attnc.table(np.array([0.0, 1.0, -1.0], "f4"))


def case(inputs):
    def add(function):
        CASES[function.__name__] = Case(function, inputs)
        return function

    return add


def qkv(n, grad=True):
    return tensors((n - 3, 4, 4 * n, 16), *[(n - 3, 2, 5 * n + 1, 16)] * 2, grad=grad, seed=n)


def integers(n, most, *shape):
    return torch.randint(most, shape, generator=torch.Generator().manual_seed(n))


@case(
    lambda n: (
        *qkv(n),
        *tensors((4 * n, 5 * n + 1), (4,), grad=True, seed=n),
        integers(n, 4 * n, n - 3) + n,
        integers(n, n, n - 3),
    )
)
def options(q, k, v, mask, sinks, lengths, offsets):
    return attnc.attention(
        q, k, v, scale=q.shape[2] ** 0.5 / 16, mask=mask, window=(k.shape[2] // 2, None),
        causal=True, q_offset=offsets, kv_lengths=lengths, kv_scale=(0.5, 2.0), softcap=3.0,
        sinks=sinks, return_lse=True, schedule=attnc.Schedule(key_tile=16), target="host",
    )  # fmt: skip


@case(lambda n: (*(x.transpose(1, 2) for x in qkv(n)), integers(n, n, n - 3) + 1))
def layout(q, k, v, lengths):
    return attnc.attention(
        q, k, v, layout="bqhd,bkhd,bkhv->qbvh", causal=True, q_offset=k.shape[1] - q.shape[1],
        kv_lengths=lengths, sinks=[0.0, 1.0, 2.0, -math.inf], return_lse=True,
    )  # fmt: skip


@case(lambda n: (*qkv(n, grad=False), torch.empty(n - 3, 4, 4 * n, 16)))
def into_out(q, k, v, out):
    attnc.attention(q, k[:1], v[:1], causal=True, q_offset="end", out=out)
    return out * 2


@case(lambda n: (*qkv(n), integers(n, 2, n - 3, 5 * n + 1), torch.tensor(n / 4)))
def mods(q, k, v, documents, gain):
    reach, doubled, share = k.shape[2] - 3, SLOPES * 2, 1 / q.shape[2]

    def biased(score, b, h, p, key):
        return score * gain - doubled[h] * (p - key).abs() * share

    def together(b, h, p, key):
        return (documents[b][p] == documents[b, key]) & (key < reach)

    return attnc.attention(q, k, v, score_mod=biased, mask_mod=together, return_lse=True)


def _stepped(score, b, h, p, key, steps, cap=4.0):
    return np.where(key % 2 == 0, np.tanh(score / cap), score) + STEPS[key % 3] + steps[h]


@case(lambda n: (*qkv(n), *tensors((4,), seed=n)))
def numpy_mods(q, k, v, steps):
    score_mod = functools.partial(_stepped, steps=attnc.table(steps))
    return attnc.attention(q, k, v, score_mod=score_mod)


(BIASES,) = tensors((6, 4))
THIRDS = attnc.table(np.arange(4) + 2**24)


@case(lambda n: (*qkv(n), *tensors((5 * n + 1, 3), seed=n), torch.arange(n + 2) * 3))
def rows(q, k, v, places, edges):
    def score_mod(score, b, h, p, key):
        bucket = torch.bucketize((p - key).abs(), edges) % 6
        return score + BIASES[bucket][h] - (places[p] - places[key]).norm()

    def mask_mod(b, h, p, key):  # in NumPy's types, this keeps the keys up to `h`
        return THIRDS[h] * 1.0 >= key + 2**24

    return attnc.attention(q, k, v, score_mod=score_mod), attnc.attention(
        q, k, v, mask_mod=mask_mod
    )


_Settings = namedtuple("_Settings", "sizes extra")


class _Window:
    least = 2

    def __init__(self, settings):
        self.settings = settings

    @property
    def reach(self):
        return self.settings.sizes["left"] + self.least

    def __call__(self, b, h, p, key):
        return self.distance(p, key) <= self.reach + self.settings.extra[0][b]

    def distance(self, p, key):
        return abs(p - key)


@case(lambda n: (*qkv(n), integers(n, 9, n - 3)))
def objects(q, k, v, extra):
    window = _Window(_Settings(sizes={"left": q.shape[0]}, extra=[extra]))
    return attnc.attention(q, k, v, mask_mod=and_masks(window, lambda b, h, p, key: key != 3))


def _starts(n, tokens):
    inner = integers(n, tokens, n - 3).sort().values
    return torch.cat([torch.tensor([0]), inner, torch.tensor([tokens])])


@case(
    lambda n: (
        *tensors((9 * n, 4, 16), *[(11 * n, 2, 16)] * 2, grad=True, seed=n),
        _starts(n, 9 * n),
        _starts(n + 1, 11 * n)[1:].index_fill(0, torch.tensor(0), 0),
        *tensors((n - 2,), seed=n),
    )
)
def varlen(q, k, v, q_starts, kv_starts, gains):
    def score_mod(score, b, h, p, key):
        return score * gains[b]

    return attnc.varlen_attention(
        q, k, v, q_starts, kv_starts, causal=True, score_mod=score_mod, return_lse=True
    )


def _pages(n, sequences):
    pages = tensors(*[(3 * n, 2, 4, 16)] * 2, seed=n)
    return *pages, integers(n, 3 * n, sequences, n + 2).int(), integers(n, 4 * n, sequences) + 1


@case(lambda n: (*tensors((n - 3, 4, 1, 16), seed=n), *_pages(n, n - 3)))
def paged(q, k, v, table, lengths):
    return attnc.paged_attention(
        q, k, v, table, lengths, mask_mod=lambda b, h, p, key: key != b + 1
    )


@case(lambda n: (*tensors((9 * n, 4, 16), seed=n), *_pages(n, n - 2), _starts(n, 9 * n)))
def paged_and_packed(q, k, v, table, lengths, starts):
    return attnc.paged_attention(q, k, v, table, lengths, starts, causal=True)


@case(lambda n: tensors(*[(4, n, 16)] * 2, *[(4, n)] * 2, grad=True, seed=n))
def merged(first, second, *lses):
    return attnc.merge([first, second], lses)


@case(lambda n: tensors((n - 3, n, 16), (n - 3, n), grad=True, seed=n))
def merged_stack(outs, lses):
    return attnc.merge(outs, lses)


@case(lambda n: (*qkv(n), integers(n, 7, n - 3, 2, n, 3), integers(n, 99, 1)))
def listed(q, k, v, lists, seed):
    return attnc.attention(q, k, v, key_blocks=lists, block_size=(4, 4), dropout=0.2, seed=seed)


@case(lambda n: qkv(n)[:2])
def weights(q, k):
    return attnc.weights(q, k, causal=True, q_offset="end", score_mod=lambda s, b, h, p, key: s * h)


@case(lambda n: (qkv(n)[0], *qkv(n, grad=False)[1:], integers(n, 3, n - 3)))
def quantised(q, k, v, lengths):
    caches = attnc.quantize(k, 4, 8), attnc.quantize(v, 8, None)
    attnc.append(*caches, v[:, :, :2], k[:, :, :2], lengths)
    return attnc.attention(q, *caches)


def _lists(n):
    rows, columns = (4 * n + 7) // 8, (5 * n + 8) // 8
    order = tensors((1, 1, rows, columns), seed=n)[0].argsort().int()
    return integers(n, columns + 1, 1, 1, rows).int(), order


@case(lambda n: (*qkv(n), *_lists(n), *tensors((4,), seed=n)))
def flex(q, k, v, counts, indices, slopes):
    mask = BlockMask(
        (q.shape[2], k.shape[2]), counts, indices, *[None] * 6, (8, 8), lambda b, h, i, j: i != j
    )
    out, aux = attnc.torch.flex_attention(
        q, k, v, lambda score, b, h, i, j: score + slopes[h] * j, mask, enable_gqa=True,
        return_aux=AuxRequest(lse=True),
    )  # fmt: skip
    return out, aux.lse


def flex_with_a_new_mask(q, k, v, documents):
    def together(b, h, i, j):
        return documents[i] == documents[j]

    mask = create_block_mask(together, None, None, q.shape[2], k.shape[2], "cpu", BLOCK_SIZE=8)
    return attnc.torch.flex_attention(q, k, v, block_mask=mask, enable_gqa=True)


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(*inputs)


def exported(name, strict):
    """Every size is left open, but for the heads and their dimensions."""
    function, inputs = CASES[name]
    small, large = inputs(5), inputs(9)
    shapes = [
        {at: torch.export.Dim.DYNAMIC for at in range(a.ndim) if a.shape[at] != b.shape[at]}
        for a, b in zip(small, large, strict=True)
    ]
    example = [x.detach().requires_grad_(x.requires_grad) for x in small]
    return torch.export.export(
        Program(function), (example,), dynamic_shapes=[shapes], strict=strict
    )
