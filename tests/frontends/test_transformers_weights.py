"""`output_attentions=True`, against eager attention."""

import pytest
import torch
from support.decoders import LEFT_PADDED, TOKENS, decoder
from support.in_torch import assert_close, one_thread, our_kernels, tensors  # noqa: F401
from support.marks import thorough

from attnc.frontends.transformers.layer import attention_forward


@pytest.mark.parametrize("kind", ["qwen2", *map(thorough, ["gemma2", "gpt_oss", "gpt2"])])
@torch.no_grad()
def test_weights_equal_eagers(kind):
    if kind == "gpt2":  # which does not pass the keyword on
        pytest.importorskip("transformers.utils.output_capturing")
    with our_kernels():
        found = decoder(kind)(TOKENS, attention_mask=LEFT_PADDED, output_attentions=True)
    expected = decoder(kind, "eager")(TOKENS, attention_mask=LEFT_PADDED, output_attentions=True)
    real = LEFT_PADDED.bool()
    assert len(found.attentions) == 2
    assert_close(found.attentions, [x * real[:, None, :, None] for x in expected.attentions], 1e-4)
    assert_close(found.logits[real], expected.logits[real], 1e-4)


@pytest.mark.thorough
def test_weights_are_those_that_made_the_result():
    q, k, v, sinks = tensors(*[(2, 4, 20, 16)] * 3, (2, 4, 20, 1))
    options = {"dropout": 0.5, "sinks": sinks, "output_attentions": True}
    out, weights = attention_forward(torch.nn.Module(), q, k, v, **options)
    assert 0.4 < (weights == 0).float().mean() < 0.6
    assert_close(out.transpose(1, 2), weights @ v)


def test_weights_of_meta_tensors():
    q, k = (torch.empty(2, *shape, 16, device="meta") for shape in [(4, 3), (2, 20)])
    out, weights = attention_forward(torch.nn.Module(), q, k, k, output_attentions=True)
    assert (out.shape, weights.shape) == ((2, 3, 4, 16), (2, 4, 3, 20))
