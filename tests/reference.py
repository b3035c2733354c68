"""The judge of all logits: plain transformers, with none of Legato's code."""

from functools import lru_cache

import torch
from transformers import AutoModelForCausalLM

# How many times the error of transformers' own bf16 run is allowed.
MEDIAN_ALLOWANCE = 2
MAXIMUM_ALLOWANCE = 3


def reference_logits(folder, token_ids, dtype, device="cpu") -> torch.Tensor:
    """Teacher-forced logits, computed in `dtype` on `device`: float32 [len, vocab] on the CPU."""
    return _run(str(folder), tuple(map(int, token_ids)), dtype, str(device)).clone()


@lru_cache(maxsize=32)
def _run(folder, token_ids, dtype, device):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    with torch.no_grad():
        return model(torch.tensor([token_ids], device=device), use_cache=False).logits[0].float().cpu()


def relative_errors(logits, exact) -> torch.Tensor:
    """Each position's distance from the exact logits, as a share of their length."""
    return (logits.float().cpu() - exact).norm(dim=-1) / exact.norm(dim=-1)


def assert_within_tolerance(logits, folder, token_ids, start=0):
    """`logits` are those of positions `start` and on, to the end of `token_ids`."""
    exact = reference_logits(folder, token_ids, torch.float32)[start:]
    assert logits.shape == exact.shape, f"logits are {tuple(logits.shape)}, not {tuple(exact.shape)}"
    errors = relative_errors(logits, exact)
    usual = relative_errors(reference_logits(folder, token_ids, torch.bfloat16)[start:], exact)
    assert errors.isfinite().all(), f"logits at position {start + errors.argmax()} are not finite"
    assert errors.median() <= MEDIAN_ALLOWANCE * usual.median(), (
        f"the median error is {errors.median():.2e}, and {usual.median():.2e} for transformers in bf16"
    )
    assert errors.max() <= MAXIMUM_ALLOWANCE * usual.max(), (
        f"the error at position {start + errors.argmax()} is {errors.max():.2e}, "
        f"and at most {usual.max():.2e} for transformers in bf16"
    )
