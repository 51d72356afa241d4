"""One stream through the whole cluster, beside transformers' `generate` in bf16 on the same cores.

python benchmarks/against_transformers.py [MODEL]
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from served import served
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvbaton.config.schema import DEFAULT_MODEL
from kvbaton.model.hub import fetch_model

TOKENS = 128
PROMPTS = ["Explain how tides work.", "Write a story about a lighthouse.", "How do I bake bread?"]


def tokens_per_second(generate: Callable[[], object]) -> float:
    began = time.perf_counter()
    generate()
    return TOKENS / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    folder = fetch_model(parser.parse_args().model)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    model.generate(**tokenizer("Warm up.", return_tensors="pt"), max_new_tokens=4)

    ours, theirs = [], []
    with served(str(folder)) as client:
        for prompt in PROMPTS:
            messages = [{"role": "user", "content": prompt}]
            inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            options = {"tokens": inputs["input_ids"][0].tolist(), "max_tokens": TOKENS, "ignore_eos": True}
            ours.append(tokens_per_second(partial(client.generate, temperature=0, **options)))
            lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
            theirs.append(tokens_per_second(partial(model.generate, do_sample=False, **inputs, **lengths)))
    print(f"kvbaton       {median(ours):6.1f} tokens/s")
    print(f"transformers  {median(theirs):6.1f} tokens/s")
    print(f"ratio         {median(ours) / median(theirs):6.2f}")


if __name__ == "__main__":
    main()
