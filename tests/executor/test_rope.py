import pytest
import torch
from transformers import AutoModel

from legato.checkpoint.checkpoint import open_checkpoint
from legato.executor.rope import rope_table


@pytest.mark.parametrize("name", ["llama", "llama-biases", "llama3", "qwen3"])
def test_the_table_matches_transformers_at_far_positions(tiny_model, name):
    rope = open_checkpoint(tiny_model(name)).spec.layers[0][0].rope
    positions = torch.arange(0, 32_768, 97)
    rotary = AutoModel.from_pretrained(tiny_model(name), dtype=torch.float32).rotary_emb
    cosines, sines = rotary(torch.zeros(1), positions[None])
    expected = torch.stack((cosines[0], sines[0]), dim=1)[..., : len(rope.inv_freq)]
    torch.testing.assert_close(rope_table(rope, 32_768, "cpu")[positions], expected, rtol=0, atol=1e-6)
