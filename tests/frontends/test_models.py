"""Real models: pretrained ones from the Hugging Face hub, and SDXL's design in miniature."""

import pytest
import torch
from support.in_torch import assert_close, one_thread, our_kernels, tensors  # noqa: F401

import attnc

pytestmark = pytest.mark.thorough


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def load(auto, name):
    import transformers

    attnc.transformers.register()
    model = getattr(transformers, auto).from_pretrained(
        name, attn_implementation="attnc", dtype=torch.float32
    )
    return model, transformers.AutoTokenizer.from_pretrained(name)


def test_smollm2_gives_eagers_tokens():
    model, tokenizer = load("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct")
    questions = ["Name three rivers.", "In two sentences, why is the sky blue during the day?"]
    chats = [[{"role": "user", "content": question}] for question in questions]
    tokenizer.padding_side = "left"
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    assert not batch["attention_mask"].all()
    options = {**batch, "max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}
    with our_kernels() as kernels:
        found = [model.generate(**options, cache_implementation=x) for x in ("dynamic", "static")]
    assert kernels.count == 2 * 12 * model.config.num_hidden_layers
    model.set_attn_implementation("eager")
    assert [x.tolist() for x in found] == [model.generate(**options).tolist()] * 2


def test_minilm_gives_eagers_embeddings():
    model, tokenizer = load("AutoModel", "sentence-transformers/all-MiniLM-L6-v2")
    texts = ["A cat.", "The quick brown fox jumps over the lazy dog. " * 5, "Attention, compiled."]
    batch = tokenizer(texts, padding=True, return_tensors="pt")

    def embeddings():
        states = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
        return torch.nn.functional.normalize(states.sum(1))

    with our_kernels() as kernels:
        found = embeddings()
    assert kernels.count == model.config.num_hidden_layers
    model.set_attn_implementation("eager")
    assert_close(found, embeddings(), 2e-6)


def assert_same_under_patch(model, call):
    from diffusers.models.attention_processor import Attention

    with attnc.torch.patch(), our_kernels() as kernels:
        found = call()
    assert kernels.count == sum(isinstance(x, Attention) for x in model.modules())
    assert_close(found, call())


def test_a_unet_of_sdxls_design():
    from diffusers import UNet2DConditionModel

    torch.manual_seed(0)
    unet = UNet2DConditionModel(
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(32, 32, 64),
        layers_per_block=1,
        transformer_layers_per_block=(1, 1, 2),
        attention_head_dim=(2, 2, 4),
        cross_attention_dim=24,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=6 * 8 + 16,
    ).eval()
    latents, text, pooled, times = tensors((2, 4, 24, 24), (2, 77, 24), (2, 16), (2, 6))
    conditions = {"text_embeds": pooled, "time_ids": times}
    assert_same_under_patch(unet, lambda: unet(latents, 500, text, added_cond_kwargs=conditions)[0])


def test_a_vae_of_sdxls_design():
    from diffusers import AutoencoderKL

    torch.manual_seed(0)
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(32, 32, 64, 64),
    ).eval()
    (image,) = tensors((1, 3, 48, 48))
    assert_same_under_patch(vae, lambda: vae(image).sample)
