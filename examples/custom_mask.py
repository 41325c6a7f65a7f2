"""FlexAttention on a CPU, with gradients and the lse: packed documents, each causal, with ALiBi.

python examples/custom_mask.py
"""

import torch
from torch.nn.attention.flex_attention import create_block_mask

import attnc

HEADS, LENGTH = 4, 512
document = torch.repeat_interleave(torch.tensor([100, 290, 122]))
slopes = 2.0 ** -torch.arange(1, HEADS + 1)


def same_document(b, h, query, key):
    return (document[query] == document[key]) & (key <= query)


def alibi(score, b, h, query, key):
    return score - slopes[h] * (query - key)


torch.manual_seed(0)
q, k, v = (torch.randn(1, HEADS, LENGTH, 64, requires_grad=True) for _ in range(3))
block_mask = create_block_mask(same_document, None, None, LENGTH, LENGTH, device="cpu")
out, lse = attnc.torch.flex_attention(q, k, v, alibi, block_mask, return_lse=True)
(d_q,) = torch.autograd.grad(out.sum(), q)

# The same two functions on whole grids of positions, with every score in memory.
grid = 0, torch.arange(HEADS)[:, None, None], torch.arange(LENGTH)[:, None], torch.arange(LENGTH)
scores = alibi(q @ k.mT / 8, *grid).masked_fill(~same_document(*grid), -torch.inf)
plain = scores.softmax(-1) @ v
differences = {
    "result": out - plain,
    "lse": lse - scores.logsumexp(-1),
    "gradient": d_q - torch.autograd.grad(plain.sum(), q)[0],
}
for name, difference in differences.items():
    print(f"{name} differs from the plain formula by at most {difference.abs().max():.1e}")
