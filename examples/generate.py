"""Answer a question with a pretrained model whose attention runs on attnc.

python examples/generate.py "Why is the sky blue?"
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question", nargs="?", default="What is the capital of France?")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--tokens", type=int, default=64)
arguments = parser.parse_args()

attnc.transformers.register()
model = AutoModelForCausalLM.from_pretrained(
    arguments.model, attn_implementation="attnc", dtype=torch.float32
)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)

chat = [{"role": "user", "content": arguments.question}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
(tokens,) = model.generate(**prompt, max_new_tokens=arguments.tokens, do_sample=False)
print(tokenizer.decode(tokens[prompt["input_ids"].shape[1] :], skip_special_tokens=True))
