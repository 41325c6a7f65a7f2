"""transformers' continuous batching on attnc, against each prompt alone."""

from unittest import mock

import pytest
import torch
import transformers
from support.decoders import TOKENS, decoder
from support.in_torch import one_thread, our_kernels  # noqa: F401
from support.marks import thorough

from attnc.calls import api
from attnc.frontends.transformers.held import Held

pytest.importorskip("transformers", "5.27")
# They start alike, so that full layers can share pages.
PROMPTS = [TOKENS[0, :n].tolist() for n in (20, 3, 11, 1)] + [TOKENS[1, :9].tolist()]


def batched(model, **settings):
    """The budget cuts prompts into pieces, and mixes them with decoding."""
    settings |= {"page_size": 4, "num_blocks": 64, "max_batch_tokens": 8}
    greedy = transformers.GenerationConfig(max_new_tokens=10, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(**settings)
    results = model.generate_batch(PROMPTS, greedy, batching, progress_bar=False)
    assert not any(x.error for x in results.values())
    return [x.generated_tokens for x in results.values()]


def alone(model):
    found = (model.generate(torch.tensor([x]), max_new_tokens=10) for x in PROMPTS)
    return [x[0, -10:].tolist() for x in found]


@pytest.mark.parametrize(
    ("kind", "peer"), [("qwen2", "sdpa"), thorough("llama", "sdpa"), thorough("gpt_oss", "eager")]
)
def test_greedy_tokens_come_from_the_pages(kind, peer):
    paged = mock.patch.object(api, "paged_attention", wraps=api.paged_attention)
    with paged as calls, mock.patch.object(Held, "elements", side_effect=AssertionError("a copy")):
        assert batched(decoder(kind)) == alone(decoder(kind, peer))
    page_sizes = {call.args[1].shape[2] for call in calls.call_args_list}
    assert page_sizes == ({4} if kind == "llama" else {4, 1})


@pytest.mark.thorough
def test_batches_that_are_padded_for_a_compiler():
    eagerly = transformers.CompileConfig(backend="eager", mode=None, dynamic=True)
    eagerly._compile_all_devices = True
    settings = {"q_padding_interval_size": 8, "kv_padding_interval_size": 16}
    settings |= {"varlen_compile_config": eagerly, "decode_compile_config": eagerly}
    assert batched(decoder(), **settings) == alone(decoder(back_end="sdpa"))


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["deepseek_v3", "diffllama"])
def test_a_model_that_changes_what_it_reads_from_the_cache(kind):
    with our_kernels():
        assert batched(decoder(kind)) == alone(decoder(kind, "sdpa"))


def test_other_back_ends_are_as_they_were():
    model = decoder(back_end="eager")
    assert batched(model) == alone(model)
