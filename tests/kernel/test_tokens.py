"""How the kernel picks tokens, and when it leaves."""

import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from legato.backends.protocol import Draw, Row
from legato.errors import KernelError
from legato.ops.sampling import sample

START = Row(0, [3, 1, 2, 0])
FIRST = 17
VOCAB = 1003
HOT = Draw(VOCAB, temperature=3.0, seed=2**63 + 5)


@pytest.fixture
def backend(load, tiny_model):
    return load(tiny_model("llama"))


@pytest.fixture
def load_edited(load, tiny_model, tmp_path):
    """A backend for the same model, after `edit(tensor)` on one of its weights."""

    def load_edited(name, edit):
        path = shutil.copytree(tiny_model("llama"), tmp_path / "model") / "model.safetensors"
        weights = {key: tensor.clone() for key, tensor in load_file(path).items()}
        edit(weights[name])
        save_file(weights, path, {"format": "pt"})
        return load(path.parent)

    return load_edited


@pytest.mark.parametrize(
    "draw",
    [Draw(VOCAB), HOT, Draw(VOCAB, 0.7, seed=1), Draw(5), Draw(5, 3.0)],
    ids=["greedy", "hot", "cool", "greedy-limited", "hot-limited"],
)
def test_tokens_are_those_that_torch_draws_from_the_same_logits(backend, draw):
    tokens = list(backend.decode(START, FIRST, 4, draw))
    logits = backend.logits(START, [FIRST, *tokens[:-1]])
    assert tokens == [sample(row, draw, position) for position, row in enumerate(logits)]


def test_relaunches_continue_the_same_stream(backend, load, tiny_model):
    relaunching = load(tiny_model("llama"), max_launch_steps=2)
    assert list(relaunching.decode(START, FIRST, 5, HOT)) == list(backend.decode(START, FIRST, 5, HOT))
    assert torch.equal(relaunching.last_logits(), backend.last_logits())


def test_a_stop_token_ends_the_launch(backend):
    tokens = list(backend.decode(START, FIRST, 3, HOT))
    logits = backend.last_logits()
    # More than a warp's lanes, and the one that matters comes last.
    stop_tokens = [*[token for token in range(50) if token not in tokens], tokens[-1]]
    assert (
        list(backend.decode(START, FIRST, 200, Draw(VOCAB, HOT.temperature, HOT.seed, stop_tokens))) == tokens
    )
    assert torch.equal(backend.last_logits(), logits), "the kernel ran on past the stop token"


def test_a_dropped_stream_leaves_the_backend_usable(backend):
    stream = backend.decode(START, FIRST, 200, HOT)
    tokens = [next(stream), next(stream)]
    stream.close()
    assert list(backend.decode(START, FIRST, 2, HOT)) == tokens


def test_ties_go_to_the_lowest_id(load_edited):
    def tie(table):
        """The head is this table: one of two sets of equal rows wins, and each spans the SMs."""
        row = table[FIRST].clone()
        table.zero_()
        table[FIRST] = row / 2
        table[[301, 302, 311, 700, 1002]] = row
        table[[300, 303, 900]] = -row

    backend = load_edited("model.embed_tokens.weight", tie)
    (token,) = backend.decode(START, FIRST, 1, Draw(VOCAB))
    logits = backend.last_logits()
    winners = (logits == logits.max()).nonzero().flatten().tolist()
    assert len(winners) >= 3
    assert token == winners[0]


@pytest.mark.parametrize("name", ["model.layers.0.self_attn.k_proj.weight", "model.embed_tokens.weight"])
def test_a_nan_weight_is_an_error(load_edited, name):
    backend = load_edited(name, lambda weight: weight[-1, -1].fill_(math.nan))
    with pytest.raises(KernelError, match="logits at position 0 are not finite"):
        list(backend.decode(START, FIRST, 3, Draw(VOCAB)))


def test_a_nan_beyond_the_vocab_limit_is_ignored(load_edited, backend):
    damaged = load_edited("model.embed_tokens.weight", lambda table: table[-1].fill_(math.nan))
    draw = Draw(VOCAB - 1)
    assert list(damaged.decode(START, FIRST, 2, draw)) == list(backend.decode(START, FIRST, 2, draw))
