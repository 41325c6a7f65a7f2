"""transformers' text architectures in miniature, on attnc against their eager attention.

The tests take a few. To survey all: `PYTHONPATH=tests python -m support.architectures [way ...]`.
"""

import copy
import importlib
import sys
import warnings

import pytest
import torch
import transformers
from transformers import masking_utils
from transformers.models.auto import modeling_auto

import attnc
from support.in_torch import our_kernels

_SIZES = {
    64: "hidden_size d_model n_embd dim embedding_size emb_dim lru_width word_embed_proj_dim",
    32: "intermediate_size d_ff ffn_dim n_inner hidden_dim encoder_ffn_dim decoder_ffn_dim "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "intermediate_size_mlp ffn_hidden_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size",
    16: "head_dim d_kv v_head_dim kv_lora_rank q_lora_rank kv_channels global_head_dim "
    "hidden_size_per_layer_input mamba_d_head mamba_d_state mamba_chunk_size "
    "linear_key_head_dim linear_value_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads",
    6: "sliding_window attention_window_size attention_chunk_size local_attention",
    4: "num_attention_heads num_heads n_head n_heads encoder_attention_heads num_experts "
    "decoder_attention_heads num_local_experts n_routed_experts moe_num_experts "
    "linear_num_key_heads linear_num_value_heads",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers "
    "num_decoder_layers num_key_value_heads num_experts_per_tok moe_k",
    1: "n_group topk_group first_k_dense_replace",
    100: "vocab_size vocab_size_per_layer_input",
}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
_OWN = {  # so that two layers hold both kinds
    "recurrent_gemma": {"block_types": ["attention", "recurrent"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 0, "use_mamba_kernels": False},
    "bamba": {"attn_layer_indices": [0]},
}
_MOST_PARAMETERS = 20e6


def kinds():
    tables = "CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM"
    return sorted(
        {x for y in tables for x in getattr(modeling_auto, f"MODEL_FOR_{y}_MAPPING_NAMES")}
    )


class States(torch.nn.Module):
    """The last hidden states of the tokens that are not padding."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, mask):
        more = {"use_cache": False} if hasattr(self.model.config, "use_cache") else {}
        if self.model.config.is_encoder_decoder:
            more |= {"decoder_input_ids": tokens, "decoder_attention_mask": mask}
        return self.model(input_ids=tokens, attention_mask=mask, **more)[0] * mask[..., None]


def tiny(kind, *back_ends):
    """The same random model on each back end."""
    attnc.transformers.register()
    default = transformers.AutoConfig.for_model(kind)
    assert default.get_text_config() is default or default.is_encoder_decoder, "it has other parts"
    known = default.to_dict()
    settings = {name: size for size, names in _SIZES.items() for name in names.split()} | _TOKENS
    settings = {name: size for name, size in settings.items() if name in known}
    if "kv_lora_rank" in known:
        settings |= {"num_key_value_heads": 4, "head_dim": 8}
    if isinstance(types := known.get("layer_types"), list):
        settings["layer_types"] = (list(dict.fromkeys(types)) * 2)[:2]
    if "initializer_range" in known:
        settings["initializer_range"] = 0.1
    config = transformers.AutoConfig.for_model(kind, **settings | _OWN.get(kind, {}))

    def made(back_end):
        torch.manual_seed(0)
        return transformers.AutoModel.from_config(
            copy.deepcopy(config), attn_implementation=back_end, dtype=torch.float32
        )

    with torch.device("meta"):
        assert made("eager").num_parameters() < _MOST_PARAMETERS, "it did not shrink"
    return [States(made(back_end)).eval() for back_end in back_ends]


def skip_unless_it_calls(kind, name="ALL_ATTENTION_FUNCTIONS"):
    """Models have moved to transformers' interfaces one by one."""
    if name not in vars(importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")):
        pytest.skip(f"{kind} has no {name} in transformers {transformers.__version__}")


def batch(lengths, left=False):
    width = max(lengths)
    mask = (torch.arange(width) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if left else mask
    random = torch.Generator().manual_seed(0)
    return torch.randint(3, 100, mask.shape, generator=random) * mask, mask


def mask_arguments(queries, keys, q_offset=0, kv_offset=0, **others):
    """For a mask function, as this release of transformers names them."""
    places = {"q_length": queries, "q_offset": q_offset}
    if "cache_position" in masking_utils.sdpa_mask.__code__.co_varnames[:2]:
        places = {"cache_position": torch.arange(queries) + q_offset}
    return {"batch_size": 2, **places, "kv_length": keys, "kv_offset": kv_offset, **others}


def _compiled(model, example):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend="aot_eager")


def _exported(model, example):
    lengths = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    return torch.export.export(model, example, dynamic_shapes=(lengths, lengths)).module()


WAYS = {
    "eager": lambda model, example: model,
    "compiled": _compiled,
    "exported": _exported,
    "traced": lambda model, example: torch.jit.trace(model, example, check_trace=False),
}


@torch.no_grad()
def error_of(model, eager, way, left=False):
    """The example has no padding and fits every window. The inputs have other lengths."""
    graph, inputs = WAYS[way](model, batch([5, 5])), batch([20, 13, 17], left)
    expected = eager(*inputs)
    return ((graph(*inputs) - expected).abs().max() / expected.abs().max()).item()


def _outcome(ours, eager, way):
    try:
        with our_kernels():
            errors = [error_of(ours, eager, way, x) for x in (False, True)[: 1 + (way == "eager")]]
        if errors[0] > 1e-4 and way != "eager" and error_of(eager, eager, way) > 1e-4:
            return "differs with eager attention too"
        return " ".join(f"{x:.0e}" if x < 1e-4 else f"DIFFERS {x:.0e}" for x in errors)
    except Exception as error:
        if "no kernel of attnc" in str(error):
            return "never calls the back end"
        try:
            error_of(eager, eager, way)
        except Exception:
            return "fails with eager attention too"
        return f"FAILS {error!r:.300}"


def survey(ways, chosen):
    for kind in chosen:
        try:
            ours, eager = tiny(kind, "attnc", "eager")
        except Exception as error:
            print(f"{kind}: not built, {error!r:.80}", flush=True)
            continue
        outcomes = {}
        for way in ways:
            outcomes[way] = _outcome(ours, eager, way)
            if way == "eager" and outcomes[way][0].isalpha() and outcomes[way][0].islower():
                break
        print(f"{kind}: {'; '.join(f'{way} {x}' for way, x in outcomes.items())}", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    named = sys.argv[1:]
    survey([x for x in WAYS if x in named] or WAYS, [x for x in named if x not in WAYS] or kinds())
