import pytest
import torch
from tiny_models import TINY
from transformers import AutoModelForCausalLM

from legato.checkpoint.checkpoint import open_checkpoint
from legato.checkpoint.transformers_model import transformers_model


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", TINY)
def test_it_equals_the_model_that_transformers_loads(tiny_model, name, dtype):
    folder, tokens = tiny_model(name), torch.arange(3, 23)[None]
    loaded = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    built = transformers_model(open_checkpoint(folder), "cpu", dtype)
    with torch.no_grad():
        torch.testing.assert_close(built(tokens).logits, loaded(tokens).logits)
