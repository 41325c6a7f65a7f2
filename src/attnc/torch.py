"""attnc under PyTorch's own signatures. `docs/pytorch.md` is the manual."""

from attnc.frontends.torch.flex import flex_attention
from attnc.frontends.torch.patching import patch
from attnc.frontends.torch.ring import context_parallel_attention
from attnc.frontends.torch.sdpa import scaled_dot_product_attention

__all__ = [
    "context_parallel_attention",
    "flex_attention",
    "patch",
    "scaled_dot_product_attention",
]
