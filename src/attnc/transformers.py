"""attnc as an attention back end of Hugging Face transformers."""

from transformers import AttentionInterface as _AttentionInterface
from transformers import AttentionMaskInterface as _AttentionMaskInterface

from attnc.frontends.transformers.batching import admit as _admit_to_batching
from attnc.frontends.transformers.cache import Cache
from attnc.frontends.transformers.layer import attention_forward as _attention_forward
from attnc.frontends.transformers.masks import make_mask as _make_mask

__all__ = ["Cache", "register"]


def register() -> None:
    """Let models take `attn_implementation="attnc"`. Calling it again does no harm."""
    _AttentionInterface.register("attnc", _attention_forward)
    # Without a mask function, transformers makes no mask at all, and padding would be attended to.
    _AttentionMaskInterface.register("attnc", _make_mask)
    _admit_to_batching()
