"""Dumps GPT-2's next-token logits at several temperatures, for `kernelfuzz import`.

python examples/gpt2_logits.py FOLDER
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "openai-community/gpt2"
# From all but certain to wide open, each with a top-k and a top-p. A k of 50257 is no filter.
REQUESTS = [
    ("The United States of", 50, 0.9),
    ("1, 2, 3, 4, 5, 6,", 50257, 0.95),
    ("import numpy as", 40, 1.0),
    ("The capital of France is", 50257, 0.5),
    ("Once upon a time, there was a", 1000, 0.99),
    ("She opened the door and", 1, 0.9),
    ("My favourite word is", 50257, 0.999),
    ("The", 200, 0.8),
]


def main(folder):
    tokenizer, model = (
        AutoTokenizer.from_pretrained(MODEL),
        AutoModelForCausalLM.from_pretrained(MODEL),
    )
    prompts, k, p = zip(*REQUESTS, strict=True)
    with torch.no_grad():
        rows = [model(**tokenizer(text, return_tensors="pt")).logits[0, -1] for text in prompts]
    filters = {"k": torch.tensor(k, dtype=torch.int32), "p": torch.tensor(p)}
    folder.mkdir(parents=True, exist_ok=True)
    for temperature in (0.1, 0.7, 1.0, 1.5):
        logits = torch.stack(rows) / temperature
        save_file({"logits": logits, **filters}, folder / f"gpt2-t{temperature}.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
