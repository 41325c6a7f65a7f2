"""Time whole models on attnc and on transformers' sdpa back end, with attention's share of each.

prompt   SmolLM2-135M-Instruct reads 4,096 tokens
decode   it then writes 64 more, one at a time
minilm   all-MiniLM-L6-v2 embeds a padded batch of 32 texts of 16 to 256 tokens

The models are downloaded from the Hugging Face hub. With --compile each is one graph of
torch.compile, inside which attention has no clock of its own.
"""

import functools
import statistics
import time

import torch
import transformers
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import attnc
from attnc.tools.timing import speedup
from benchmarks.harness import tables
from benchmarks.harness.flags import add_count, add_names
from benchmarks.harness.machine import add_threads, use_threads

BACK_ENDS = ("attnc", "sdpa")
TYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
PROMPT_TOKENS, NEW_TOKENS = 4096, 64


class Clock:
    """Adds up the time that a back end's attention function takes."""

    def __init__(self, name):
        self.seconds, self._function = 0.0, ALL_ATTENTION_FUNCTIONS[name]
        ALL_ATTENTION_FUNCTIONS[name] = self

    def __call__(self, *arguments, **keywords):
        started = time.perf_counter()
        result = self._function(*arguments, **keywords)
        self.seconds += time.perf_counter() - started
        return result


def random_tokens(model, *shape):
    random = torch.Generator().manual_seed(0)
    return torch.randint(1000, model.config.vocab_size, shape, generator=random)


@functools.cache
def smollm2(dtype):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def prompt(dtype):
    model = smollm2(dtype)
    tokens = random_tokens(model, 1, PROMPT_TOKENS)
    return model, lambda length=None: model(tokens[:, :length], logits_to_keep=1).logits


def decode(dtype):
    model = smollm2(dtype)
    tokens = random_tokens(model, 1, PROMPT_TOKENS + NEW_TOKENS)
    cache = transformers.DynamicCache()
    model.set_attn_implementation("attnc")
    model(tokens[:, :PROMPT_TOKENS], cache=cache, logits_to_keep=1)

    def run(length=None):
        steps = tokens[:, PROMPT_TOKENS:][:, :length].split(1, dim=1)
        logits = [model(token, cache=cache).logits for token in steps]
        cache.crop(-len(steps))
        return logits[-1]

    return model, run


def minilm(dtype):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name, dtype=dtype)
    tokens = random_tokens(model, 32, 256)
    mask = torch.arange(256) < torch.linspace(16, 256, 32)[:, None]
    return model, lambda length=None: model(tokens[:, :length], mask[:, :length])[0][:, 0]


# Each with the length of a short first run, which compiles the kernels.
WORKLOADS = {"prompt": (prompt, 256), "decode": (decode, 2), "minilm": (minilm, 64)}


def measure_compiled(name, dtype, rounds):
    model, run = WORKLOADS[name][0](dtype)
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, fullgraph=True)
    times, results = {x: [] for x in BACK_ENDS}, {}
    for _ in range(1 + rounds):  # the first compiles
        for back_end in BACK_ENDS:
            model.set_attn_implementation(back_end)
            started = time.perf_counter()
            results[back_end] = run()
            times[back_end].append(time.perf_counter() - started)
    del model.forward
    check(results, dtype)
    ours, theirs = (x[1:] for x in times.values())
    seconds = [f"{statistics.median(x):.2f}" for x in (ours, theirs)]
    return [name, *seconds, f"{speedup(ours, theirs):.2f}x"]


def check(results, dtype):
    tolerance = 1e-3 if dtype == torch.float32 else 1.0
    torch.testing.assert_close(*results.values(), rtol=0, atol=tolerance)


def measure(name, dtype, rounds, clocks):
    build, warm_up = WORKLOADS[name]
    model, run = build(dtype)
    for back_end in BACK_ENDS:
        model.set_attn_implementation(back_end)
        run(warm_up)
    whole, inside, results = {x: [] for x in BACK_ENDS}, {x: [] for x in BACK_ENDS}, {}
    for _ in range(rounds):
        for back_end in BACK_ENDS:
            model.set_attn_implementation(back_end)
            clocks[back_end].seconds, started = 0.0, time.perf_counter()
            results[back_end] = run()
            whole[back_end].append(time.perf_counter() - started)
            inside[back_end].append(clocks[back_end].seconds)
    check(results, dtype)
    cells = [name]
    for back_end in BACK_ENDS:
        seconds, share = (
            statistics.median(whole[back_end]),
            speedup(whole[back_end], inside[back_end]),
        )
        cells += [f"{seconds:.2f}", f"{share:.0%}"]
    return cells + [f"{speedup(*times.values()):.2f}x" for times in (whole, inside)]


def add_flags(parser):
    add_names(parser, "workloads", WORKLOADS)
    parser.add_argument("--type", choices=TYPES, default="f32")
    parser.add_argument("--compile", action="store_true", help="with fullgraph=True")
    add_count(parser, "--rounds", 7)
    add_threads(parser)


@torch.inference_mode()
def run(flags):
    print(f"{use_threads(flags.threads)}, transformers {transformers.__version__}, {flags.type}\n")
    attnc.transformers.register()
    transformers.logging.disable_progress_bar()
    if flags.compile:
        rows = (measure_compiled(x, TYPES[flags.type], flags.rounds) for x in flags.workloads)
        tables.show(["Workload", *(f"{name}, s" for name in BACK_ENDS), "Speed-up"], rows)
        return
    clocks = {name: Clock(name) for name in BACK_ENDS}
    columns = [text for name in BACK_ENDS for text in (f"{name}, s", "In attention")]
    rows = (measure(name, TYPES[flags.type], flags.rounds, clocks) for name in flags.workloads)
    tables.show(["Workload", *columns, "Speed-up", "Of attention"], rows)
