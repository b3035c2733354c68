import pytest
import torch
from tiny_models import DENSE

from legato.bench.graph import StaticDecoder, compiled_layer, layer
from legato.checkpoint.checkpoint import open_checkpoint
from legato.checkpoint.transformers_model import transformers_model
from legato.errors import InputError

CPU = torch.device("cpu")


def assert_matches_transformers(checkpoint, decoder, steps):
    """Decode greedily, then judge the logits by the error of transformers' own bf16 run on those tokens."""
    tokens, logits = [], []
    for _ in range(steps):
        tokens.append(int(decoder.token))
        logits.append(decoder.step().cpu())
    assert tokens[1:] == [int(row.argmax()) for row in logits[:-1]]
    exact, plain = (
        transformers_model(checkpoint, CPU, dtype)(torch.tensor([tokens])).logits[0]
        for dtype in (torch.float32, torch.bfloat16)
    )
    ours, theirs = ((rows - exact).norm(dim=-1) / exact.norm(dim=-1) for rows in (torch.stack(logits), plain))
    assert ours.median() <= 2 * theirs.median()
    assert ours.max() <= 3 * theirs.max()


@pytest.mark.parametrize("name", DENSE)
def test_it_decodes_every_dense_family(tiny_model, name):
    checkpoint = open_checkpoint(tiny_model(name))
    assert_matches_transformers(checkpoint, StaticDecoder(checkpoint, CPU, 96), steps=90)  # past two windows


def test_a_layer_of_another_kind_is_refused(tiny_model):
    with pytest.raises(InputError, match="unlike layer 0"):
        StaticDecoder(open_checkpoint(tiny_model("mixtral")), CPU, 8)


def test_a_layer_traces_as_one_graph(tiny_model):
    checkpoint = open_checkpoint(tiny_model("qwen3-wide"))
    traced = torch.compile(layer, fullgraph=True, dynamic=False, backend="aot_eager")
    assert_matches_transformers(checkpoint, StaticDecoder(checkpoint, CPU, 8, traced), steps=8)


@pytest.mark.gpu
@pytest.mark.slow
def test_compiled_layers_decode_alike(tiny_model):
    checkpoint = open_checkpoint(tiny_model("qwen3-wide"))
    decoder = StaticDecoder(checkpoint, torch.device("cuda"), 32, compiled_layer())
    assert_matches_transformers(checkpoint, decoder, steps=32)
