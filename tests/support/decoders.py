"""Tiny random language models. They have one shape, so that they share kernels."""

import inspect

import torch
import transformers

import attnc

SIZES = {
    **{"vocab_size": 100, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16},
    **{"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None},
}
KINDS = {
    "qwen2": {
        **{"use_sliding_window": True, "sliding_window": 6},
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gpt_oss": {"sliding_window": 6, "num_local_experts": 2, "num_experts_per_tok": 1},
    "llama4_text": {
        **{"attention_chunk_size": 6, "no_rope_layers": [1, 0], "moe_layers": []},
        "intermediate_size_mlp": 32,
    },
    "deepseek_v3": {
        **{"kv_lora_rank": 16, "q_lora_rank": 16, "num_key_value_heads": 4, "head_dim": 8},
        **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16},
    },
}
TOKENS = torch.randint(1, 100, (2, 20), generator=torch.Generator().manual_seed(0))
LEFT_PADDED = (torch.arange(20) >= torch.tensor([[0], [7]])).long()
_NAMES = inspect.signature(transformers.LlamaForCausalLM.forward).parameters


def decoder(kind="qwen2", back_end="attnc", seed=0, **settings):
    attnc.transformers.register()
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **SIZES | KINDS.get(kind, {}) | settings)
    auto = transformers.AutoModelForCausalLM
    return auto.from_config(config, attn_implementation=back_end).eval()


def using(cache):
    """The keyword, which transformers has renamed."""
    return {"cache" if "cache" in _NAMES else "past_key_values": cache}
