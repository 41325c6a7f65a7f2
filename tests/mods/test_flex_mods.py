"""Mods as people write them for FlexAttention, against the same functions run eagerly in torch."""

import functools
import math

import pytest
import torch
from support.accuracy import check, plain
from support.arrays import as_torch, qkv
from support.marks import first
from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks

import attnc

LENGTH, HEADS = 288, 4
_random = torch.Generator().manual_seed(0)
LENGTHS = torch.tensor([3, 100, 1, 57, 127])
OFFSETS = torch.cat([torch.zeros(1, dtype=torch.int32), LENGTHS.cumsum(0).int()])
DOCUMENT = torch.repeat_interleave(torch.arange(5, dtype=torch.int32), LENGTHS)
SEGMENTS = torch.randint(0, 3, (2, LENGTH // 32), generator=_random).repeat_interleave(32, 1)
PREFIX = torch.tensor([40, 170])
BLOCKS = torch.rand(2, HEADS, 9, 9, generator=_random) < 0.4
PADDING = torch.rand(2, LENGTH, generator=_random) < 0.8
ORDER = torch.randperm(LENGTH, generator=_random)
RELATIVE = torch.randn(HEADS, 2 * LENGTH, generator=_random)
BUCKETS = torch.randn(32, HEADS, generator=_random).bfloat16()
SLOPES = torch.nn.Parameter(torch.rand(HEADS, generator=_random) / 8)
SHIFT = torch.tensor(7)


def causal(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def sliding_window(b, h, q_idx, kv_idx):
    return q_idx - kv_idx <= 50


def prefix(b, h, q_idx, kv_idx):
    return kv_idx < PREFIX[b]


def documents(b, h, q_idx, kv_idx):
    same_document = DOCUMENT[q_idx] == DOCUMENT[kv_idx]
    q_logical = q_idx - OFFSETS[DOCUMENT[q_idx]]
    kv_logical = kv_idx - OFFSETS[DOCUMENT[kv_idx]]
    return same_document & causal(b, h, q_logical, kv_logical)


def dilated_window(b, h, q_idx, kv_idx):
    distance = torch.abs(q_idx - kv_idx)
    return (distance <= 60) & ((distance % 3) == 0)


def natten(b, h, q_idx, kv_idx):
    width, height, kernel = 16, 18, 5
    q_x, q_y, kv_x, kv_y = q_idx // width, q_idx % width, kv_idx // width, kv_idx % width
    centre_x = q_x.clamp(kernel // 2, (height - 1) - kernel // 2)
    centre_y = q_y.clamp(kernel // 2, (width - 1) - kernel // 2)
    return ((centre_x - kv_x).abs() <= kernel // 2) & ((centre_y - kv_y).abs() <= kernel // 2)


def morton(b, h, q_idx, kv_idx):
    def even_bits(code):
        code = code & 0x55555555
        for shift, keep in [(1, 0x33333333), (2, 0x0F0F0F0F), (4, 0x00FF00FF)]:
            code = (code | (code >> shift)) & keep
        return code

    near = [(even_bits(q_idx >> n) - even_bits(kv_idx >> n)).abs() <= 2 for n in (0, 1)]
    return near[0] & near[1]


def block_diffusion(b, h, q_idx, kv_idx):
    half = LENGTH // 2
    q_clean, kv_clean = q_idx >= half, kv_idx >= half
    q_block = torch.where(q_clean == 1, (q_idx - half) // 16, q_idx // 16)
    kv_block = torch.where(kv_clean == 1, (kv_idx - half) // 16, kv_idx // 16)
    diagonal = (q_block == kv_block) & (q_clean == kv_clean)
    return diagonal | ((q_block > kv_block) & (kv_clean == 1) & (q_clean == 0))


def padded_segments(b, h, q_idx, kv_idx):
    mask = SEGMENTS[b, q_idx] == SEGMENTS[b, kv_idx]
    mask &= PADDING[b, kv_idx].to(q_idx.device)
    return mask


def shifted(mask_mod, offset):
    return lambda b, h, q_idx, kv_idx: mask_mod(b, h, q_idx + offset, kv_idx)


def chunked(b, h, q_idx, kv_idx, *, size):
    return torch.div(q_idx, size, rounding_mode="floor") == kv_idx // size


MASKS = {
    "noop": noop_mask,
    "sliding window": and_masks(causal, sliding_window),
    "prefix LM": or_masks(prefix, causal),
    "documents": documents,
    "dilated window": dilated_window,
    "natten": natten,
    "morton": morton,
    "block diffusion": block_diffusion,
    "padded segments": padded_segments,
    "tensor offset": shifted(causal, SHIFT),
    "chunked": functools.partial(chunked, size=48),
    "block sparse": lambda b, h, q, kv: BLOCKS[b, h, q // 32, kv // 32],
    "permuted": lambda b, h, q, kv: ORDER[q] >= ORDER[kv],
    "negative index": lambda b, h, q, kv: PADDING[-1, q - kv],
    "per head": lambda b, h, q, kv: h % 2 == 0,
}


def alibi(score, b, h, q_idx, kv_idx):
    scale = torch.exp2(-((h + 1) * 8.0 / HEADS))
    return score + (kv_idx - q_idx) * scale


def softcap(score, b, h, q_idx, kv_idx):
    return 2 * torch.tanh(score / 2)


def t5_bias(score, b, h, q_idx, kv_idx):
    distance = torch.abs(kv_idx - q_idx)
    far = 8 + (torch.log(distance.float().clamp(min=1) / 8) / math.log(129 / 8) * 8).to(torch.long)
    far = torch.min(far, torch.full_like(far, 15))
    bucket = (kv_idx > q_idx).to(torch.long) * 16 + torch.where(distance < 8, distance, far)
    return score + BUCKETS[bucket, h]


SCORES = {
    "identity": lambda score, b, h, q, kv: score,
    "alibi": alibi,
    "learned slopes": lambda score, b, h, q, kv: score - SLOPES[h] * (q - kv).abs(),
    "softcap": softcap,
    "relative bias": lambda score, b, h, q, kv: score + RELATIVE[h, q - kv + LENGTH],
    "t5": t5_bias,
    "hiding": lambda score, b, h, q, kv: torch.where(q > kv, score, -float("inf")),
    "lowest": lambda score, b, h, q, kv: torch.where(q > kv, score, torch.finfo(score.dtype).min),
    "made inside": lambda score, b, h, q, kv: score * torch.tensor(0.5, device=score.device),
    "no score": lambda score, b, h, q, kv: (q - kv) % 3,
    "thresholded": lambda score, b, h, q, kv: score.masked_fill(score < 0.123, -1e4),
}


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def tensors(rng, queries, **sizes):
    return map(as_torch, qkv(rng, queries, LENGTH, heads=2, group=2, **sizes))


@pytest.mark.parametrize("name", first(6, MASKS))
def test_mask_mod(rng, name):
    check(*tensors(rng, LENGTH), mask_mod=MASKS[name], oracle=plain)


@pytest.mark.parametrize("name", first(5, SCORES))
def test_score_mod(rng, name):
    check(*tensors(rng, LENGTH), score_mod=SCORES[name], oracle=plain)


@pytest.mark.thorough
@pytest.mark.parametrize(("queries", "dtype"), [(1, "f32"), (5, "bf16"), (100, "f16")])
@pytest.mark.parametrize(("mask", "score"), [("documents", "t5"), ("block sparse", "alibi")])
def test_both_at_an_offset(rng, mask, score, queries, dtype):
    mods = {"mask_mod": MASKS[mask], "score_mod": SCORES[score]}
    check(*tensors(rng, queries, dtype=dtype), q_offset=[17, 188], oracle=plain, **mods)


@pytest.mark.parametrize("name", MASKS | SCORES)
def test_the_reference_agrees_too(rng, name):
    q, k, v = tensors(rng, LENGTH, dtype="f64")
    mod = {"mask_mod": MASKS[name]} if name in MASKS else {"score_mod": SCORES[name]}
    # Run eagerly, whatever is worked out from positions alone is in f32.
    assert abs(attnc.reference(q, k, v, **mod) - plain(q, k, v, **mod)[0]).max() < 2e-5
