"""Measures what rounding its layers or its head costs a draft, in agreement with its target.

No published trained draft is at hand, so a small model stands in for one. Both read the same texts.
"""

import argparse
import tomllib
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from legato.checkpoint.quantized import AT_LOAD, quantize

PROMPTS = Path(__file__).with_name("acceptance_prompts.toml")
MOST_TOKENS = 160  # of each prompt
FORMATS = [("none", "none"), ("fp8", "none"), ("fp8", "fp8"), ("int4", "none"), ("none", "int4")]


def rounded(weight: Tensor, name: str) -> Tensor:
    return quantize(weight.bfloat16(), AT_LOAD[name]).dequantize() if name in AT_LOAD else weight


def probabilities(name: str, texts: list[Tensor], layers: str = "none", head: str = "none") -> Tensor:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for module in model.model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.copy_(rounded(module.weight, layers))
    hidden = torch.cat([model.model(text).last_hidden_state[0] for text in texts])
    return (hidden @ rounded(model.lm_head.weight, head).T).softmax(1)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.draft)
    prompts = (prompt for own in tomllib.loads(PROMPTS.read_text()).values() for prompt in own)
    texts = [tokenizer(prompt, return_tensors="pt").input_ids[:, :MOST_TOKENS] for prompt in prompts]
    wanted = probabilities(options.model, texts)
    print(f"{len(wanted)} tokens\n\n| Layers | Head | Same greedy token | Overlap |\n|---|---|--:|--:|")
    for layers, head in FORMATS:
        found = probabilities(options.draft, texts, layers, head)
        same = (found.argmax(1) == wanted.argmax(1)).float().mean()
        print(f"| {layers} | {head} | {same:.1%} | {found.minimum(wanted).sum(1).mean():.1%} |", flush=True)


if __name__ == "__main__":
    main()
