"""A short fine-tune of a trained model follows the same run with sdpa."""

import inspect
import statistics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import legato.hf  # noqa: F401


def losses(folder, implementation, device, steps, length):
    """Each batch has three rows of text: a whole one, and two with padding."""
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation=implementation
    )
    optimizer = torch.optim.AdamW(model.to(device).train().parameters(), lr=1e-4)
    text = AutoTokenizer.from_pretrained(folder)(inspect.getsource(statistics), return_tensors="pt").input_ids
    batches = text[0].repeat(4)[: steps * 3 * length].view(steps, 3, length).to(device)
    real = torch.arange(length, device=device) < length // torch.tensor([[1], [2], [3]], device=device)
    found = []
    for tokens in batches:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(tokens, attention_mask=real, labels=tokens.where(real, -100), use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return torch.tensor(found)


@pytest.mark.gpu
@pytest.mark.slow
def test_smollm2_learns_as_it_does_with_sdpa(smollm2, caplog, room):
    room(4 * 10**9)
    ours, theirs = (losses(smollm2, name, "cuda", steps=20, length=400) for name in ("legato", "sdpa"))
    print(ours, theirs)
    assert not [record for record in caplog.records if record.name == "legato"], "it fell back"
    torch.testing.assert_close(ours, theirs, rtol=0.03, atol=0.01)
