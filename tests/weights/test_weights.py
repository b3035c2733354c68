import pytest
import torch
import torch.nn.functional as F
from tiny_models import TINY

from legato.checkpoint.checkpoint import open_checkpoint
from legato.plan.layout import WeightLayout
from legato.weights import loading
from legato.weights.plain import PlainWeights
from legato.weights.tiled import TiledWeights

CPU = torch.device("cpu")


def load(kind, folder, device=CPU):
    checkpoint = open_checkpoint(folder)
    layout = WeightLayout(checkpoint.spec)
    return checkpoint, layout, kind(checkpoint, layout, device)


def joined(checkpoint, entry):
    parts = [checkpoint.tensor(part, CPU) for part in entry.parts]
    return torch.stack(parts, dim=1).flatten(0, 1) if entry.interleaved else torch.cat(parts)


@pytest.mark.parametrize("kind", [TiledWeights, PlainWeights])
@pytest.mark.parametrize("name", TINY)
def test_every_tensor_is_fused_and_padded_with_zeros(tiny_model, name, kind):
    checkpoint, layout, weights = load(kind, tiny_model(name))
    for key, matrix in layout.matrices.items():
        source = joined(checkpoint, matrix)
        padding = (0, matrix.columns - source.shape[1], 0, matrix.rows - len(source))
        assert torch.equal(weights.matrix(key), F.pad(source, padding)), key
    for key, vector in layout.vectors.items():
        source = joined(checkpoint, vector)
        assert torch.equal(weights.vector(key), F.pad(source, (0, vector.length - len(source)))), key
    assert weights.vector("head_bias") is None
    tokens = torch.tensor([0, 9, checkpoint.spec.vocab - 1, 9])
    assert torch.equal(weights.embed(tokens), weights.matrix("embedding")[tokens])


@pytest.mark.parametrize("name", ["llama", "llama-biases"])
def test_tiles_and_vectors_lie_at_the_layouts_offsets(tiny_model, name):
    _, layout, weights = load(TiledWeights, tiny_model(name))
    assert weights.tiles.nbytes + weights.vectors.nbytes == layout.nbytes
    for key, matrix in layout.matrices.items():
        fragments = weights.matrix(key).view(matrix.rows // 8, 8, -1, 32).permute(0, 2, 1, 3).flatten()
        assert torch.equal(weights.tiles[matrix.offset * 256 :][: len(fragments)], fragments), key
    for key, vector in layout.vectors.items():
        assert torch.equal(weights.vectors[vector.offset :][: vector.length], weights.vector(key)), key


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_large_tensors_cross_in_slices(tiny_model, monkeypatch, device):
    *_, whole = load(TiledWeights, tiny_model("llama-biases"))
    monkeypatch.setattr(loading, "_WHOLE_TENSOR_BYTES", 100_000)
    monkeypatch.setattr(loading, "_SLICE_BYTES", 5_000)
    *_, sliced = load(TiledWeights, tiny_model("llama-biases"), device)
    assert torch.equal(sliced.tiles.cpu(), whole.tiles)


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_only_on_a_terminal(tiny_model, monkeypatch, capsys, terminal):
    folder = tiny_model("llama")
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm")
    capsys.readouterr()
    load(PlainWeights, folder)
    out, err = capsys.readouterr()
    assert not out
    assert "Loading weights" in err if terminal else not err
