"""Each activation is transformers' own, in prefill and in the decode kernel."""

import pytest
import torch
from kernel.rig import some_tokens
from reference import assert_within_tolerance
from tiny_models import EXPERT, TINY, save_model, write_config
from transformers.activations import ACT2FN

from legato.backends.protocol import Row
from legato.executor.arithmetic import ACTIVATIONS
from legato.model.spec import Activation


@pytest.mark.parametrize("activation", Activation)
def test_every_spelling_is_the_same_function(activation):
    inputs = torch.linspace(-12, 12, 999)
    for spelling in activation.value:
        torch.testing.assert_close(ACTIVATIONS[activation](inputs), ACT2FN[spelling](inputs))


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_tanh_gelu_matches_transformers_and_silu_would_not(load, tmp_path, name):
    config = TINY[name] | {"hidden_act": "gelu_pytorch_tanh", "experts_implementation": "eager"}
    folder = save_model(config, tmp_path / "gelu", "same" if name in EXPERT else "spread")
    backend = load(folder)
    tokens = some_tokens(backend, 102)
    backend.prefill(
        Row(0, [0, 1]), tokens[:80]
    )  # on a GPU, a long chunk and a short one have their own GEMMs
    backend.prefill(Row(80, [0, 1]), tokens[80:100])
    logits = backend.logits(Row(100, [0, 1]), tokens[100:])
    assert_within_tolerance(logits, folder, tokens, 100)

    with_silu = write_config(config | {"hidden_act": "silu"}, tmp_path / "silu")
    (with_silu / "model.safetensors").symlink_to(folder / "model.safetensors")
    with pytest.raises(AssertionError):
        assert_within_tolerance(logits, with_silu, tokens, 100)
