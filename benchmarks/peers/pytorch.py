"""PyTorch's attention. Each function gives a call with no arguments."""

import torch
from torch.nn.attention import sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa


def sdpa_by(back_end, q, k, v, causal):
    def call():
        with sdpa_kernel(back_end):
            return sdpa(q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])

    return call


def flex_call(q, k, v, mask_mod, score_mod=None):
    """The block mask is made once, outside the timed call."""
    torch._dynamo.config.recompile_limit = 256  # one for each workload; past it, torch runs eagerly
    blocks = mask_mod and create_block_mask(mask_mod, None, None, q.shape[2], k.shape[2], q.device)
    compiled, grouped = torch.compile(flex_attention, dynamic=False), q.shape[1] != k.shape[1]
    return lambda: compiled(q, k, v, score_mod=score_mod, block_mask=blocks, enable_gqa=grouped)
