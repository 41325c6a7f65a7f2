"""Measure attnc.transformers.Cache on SmolLM2-135M, a Llama of 30 layers, in f32.

step        one whole decoding step, against sdpa with DynamicCache. The weights are random, and
            the caches are filled with random keys, so nothing is downloaded
perplexity  of the pretrained model, with each cache. It reads the text in pieces, and every key
            and value, a piece's own too, comes out of the cache

The text is by default the GNU General Public License 3, where Debian keeps it.
"""

import functools
import hashlib
import inspect
import math
import statistics
from pathlib import Path

import torch
import transformers

import attnc
from attnc.tools.timing import alternate, speedup
from benchmarks.harness import tables
from benchmarks.harness.flags import add_count, add_names
from benchmarks.harness.machine import add_threads, use_threads

MODEL = "HuggingFaceTB/SmolLM2-135M"
SIZES = {
    **{"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "head_dim": 64},
    **{"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True},
}
BITS = {"Cache": None, "Cache, 8 bits": 8, "Cache, 4 bits": 4}
THEIRS = "sdpa, DynamicCache"
PIECE_TOKENS = 512
_NAMES = inspect.signature(transformers.LlamaForCausalLM.forward).parameters
KEYWORD = "cache" if "cache" in _NAMES else "past_key_values"


def logits(model, tokens, cache):
    return model(tokens, **{KEYWORD: cache}).logits


def step(flags):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(num_hidden_layers=flags.layers, **SIZES)
    model = transformers.LlamaForCausalLM(config).eval()
    caches = {name: attnc.transformers.Cache(config, bits) for name, bits in BITS.items()}
    caches[THEIRS] = transformers.DynamicCache(config=config)
    for layer in range(flags.layers):
        k, v = torch.randn(2, 1, config.num_key_value_heads, flags.context, config.head_dim)
        for cache in caches.values():
            cache.update(k, v, layer)
    token = torch.tensor([[1000]])

    def run(name):
        # set_attn_implementation() would walk the model inside the clock.
        model.config._attn_implementation = "sdpa" if name == THEIRS else "attnc"
        return logits(model, token, caches[name])

    first = {name: run(name) for name in caches}
    torch.testing.assert_close(first["Cache"], first[THEIRS], rtol=0, atol=1e-3)
    times = alternate({name: functools.partial(run, name) for name in caches}, flags.rounds)
    rows = (
        [name, f"{statistics.median(x) * 1e3:.1f}", f"{speedup(x, times[THEIRS]):.2f}x"]
        for name, x in times.items()
    )
    tables.show([f"A step after {flags.context:,} tokens", "ms", "Speed-up"], rows)


def perplexity(flags):
    if not flags.text.is_file():
        flags.error(f"{flags.text} is no file; give --text")
    text = flags.text.read_text(encoding="utf-8")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(text, return_tensors="pt").input_ids[:, : flags.tokens + 1]
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, attn_implementation="attnc"
    )
    count, digest = tokens.shape[1] - 1, hashlib.sha256(text.encode()).hexdigest()[:12]
    print(f"{count:,} tokens of {flags.text.name}, whose SHA-256 starts with {digest}\n")
    caches = {name: attnc.transformers.Cache(model.config, bits) for name, bits in BITS.items()}
    losses, agreed = dict.fromkeys(BITS, 0.0), dict.fromkeys(BITS, 0)
    pieces = (x.split(PIECE_TOKENS, -1) for x in (tokens[:, :-1], tokens[0, 1:]))
    for piece, following in zip(*pieces, strict=True):
        likeliest = {}
        for name, cache in caches.items():
            found = logits(model, piece, cache)[0]
            losses[name] += torch.nn.functional.cross_entropy(found, following, reduction="sum")
            likeliest[name] = found.argmax(-1)
            agreed[name] += int((likeliest[name] == likeliest["Cache"]).sum())
    rows = ([x, f"{math.exp(losses[x] / count):.3f}", f"{agreed[x] / count:.1%}"] for x in BITS)
    tables.show(["Cache", "Perplexity", "Same likeliest token"], rows)


WORKLOADS = {"step": step, "perplexity": perplexity}


def add_flags(parser):
    add_names(parser, "workloads", WORKLOADS)
    add_count(parser, "--context", 12000)
    add_count(parser, "--layers", 30)
    add_count(parser, "--rounds", 15)
    add_count(parser, "--tokens", 3072)
    parser.add_argument("--text", type=Path, default=Path("/usr/share/common-licenses/GPL-3"))
    add_threads(parser)


@torch.inference_mode()
def run(flags):
    print(f"{use_threads(flags.threads)}, transformers {transformers.__version__}\n")
    attnc.transformers.register()
    transformers.logging.disable_progress_bar()
    for name in flags.workloads:
        WORKLOADS[name](flags)
