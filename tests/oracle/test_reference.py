"""The layer-by-layer reference equals plain transformers, and holds little at once."""

import random
import shutil
import weakref

import pytest
import torch
from reference import reference_logits, reference_router_logits
from safetensors.torch import save_file
from tiny_models import EXPERT_LAYOUTS, TINY, in_layout, save_model
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

from legato.checkpoint.checkpoint import Checkpoint, open_checkpoint
from legato.oracle import reference as reference_module
from legato.oracle.reference import Question, Reference
from legato.oracle.reference_weights import ReferenceWeights

CPU = torch.device("cpu")
TOKENS = random.Random(0).choices(range(250), k=90)  # longer than the short windows
ALL = range(len(TOKENS))


def _answers(folder, *question, load_format="auto"):
    reference = Reference(open_checkpoint(folder, load_format), CPU, TOKENS)
    return reference.answer([Question(*question or [ALL])])[0]


@pytest.mark.parametrize("name", TINY)
def test_logits_equal_those_of_the_plain_model(name, tiny_model):
    folder = tiny_model(name)
    for answer, dtype in zip(_answers(folder), (torch.float32, torch.bfloat16), strict=True):
        assert torch.equal(answer.logits, reference_logits(folder, TOKENS, dtype))


@pytest.mark.parametrize("name", ["qwen2", "granite-moe"])
def test_dummy_weights_equal_the_saved_ones(name, tiny_model):
    logits = _answers(tiny_model(name), load_format="dummy").exact.logits
    assert torch.equal(logits, reference_logits(tiny_model(name), TOKENS, torch.float32))


def test_each_question_follows_its_own_routes_in_one_pass_over_the_weights(tiny_model, monkeypatch):
    folder, reads, read = tiny_model("olmoe"), [], ReferenceWeights.__getitem__
    monkeypatch.setattr(ReferenceWeights, "__getitem__", lambda it, key: reads.append(key) or read(it, key))
    routes = torch.rand(2, len(TOKENS), 2, 13).argsort()[..., :3]
    answers = Reference(open_checkpoint(folder), CPU, TOKENS).answer([Question(ALL, own) for own in routes])
    assert len(reads) == len(set(reads))
    for own, (exact, _) in zip(routes, answers, strict=True):
        run = folder, TOKENS, torch.float32, "cpu", own
        assert torch.equal(exact.logits, reference_logits(*run))
        assert torch.equal(exact.router_logits[1], reference_router_logits(*run)[:, 1])


@pytest.mark.parametrize(("name", "layout"), EXPERT_LAYOUTS)
def test_experts_are_read_in_every_layout_without_legatos_loader(
    name, layout, tiny_model, tmp_path, monkeypatch
):
    checkpoint = open_checkpoint(tiny_model(name))
    state = {key: checkpoint.state_tensor(key, CPU) for key in checkpoint.state_keys}
    shutil.copy(checkpoint.folder / "config.json", tmp_path)
    save_file(in_layout(state, layout), tmp_path / "model.safetensors")
    monkeypatch.delattr(Checkpoint, "slices")
    weights = ReferenceWeights(open_checkpoint(tmp_path), CPU)
    assert [key for key in state if not torch.equal(weights[key], state[key])] == []


def test_float32_shards_are_read_unrounded_and_without_legatos_loader(tiny_model, tmp_path, monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(tiny_model("mistral"), dtype=torch.float32)
    for parameter in model.parameters():
        parameter.data *= 1.001
    model.save_pretrained(tmp_path, max_shard_size="500KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    monkeypatch.delattr(Checkpoint, "slices")
    logits = _answers(tmp_path).exact.logits
    assert torch.equal(logits, reference_logits(tmp_path, TOKENS, torch.float32))


def test_activations_are_the_plain_models_hidden_states(tiny_model):
    folder = tiny_model("qwen3")
    found = _answers(folder, range(85, 90), None, True).exact.activations
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    hidden = model(torch.tensor([TOKENS]), output_hidden_states=True).hidden_states
    for place, states in zip(["embed", "layers.0.down", "layers.1.down"], hidden, strict=False):
        assert torch.equal(found[place], states[0, 85:])
    assert list(found) == list(open_checkpoint(folder).graph.nodes)[:-1]


class _WatchProducts(TorchFunctionMode):
    """At each float32 product, notes the precision, and the elements of such matrices still alive."""

    def __init__(self):
        super().__init__()
        self.matrices, self.most_alive, self.precisions = [], 0, set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.nn.functional.linear and args[1].dtype is torch.float32:
            self.matrices.append(weakref.ref(args[1].untyped_storage()))
            alive = sum(storage.nbytes() // 4 for ref in self.matrices if (storage := ref()) is not None)
            self.most_alive = max(self.most_alive, alive)
            self.precisions.add(torch.backends.cuda.matmul.fp32_precision)
        return func(*args, **(kwargs or {}))


def test_one_layer_or_one_slice_of_the_head_is_held_at_a_time(tmp_path, monkeypatch):
    folder = save_model(TINY["llama"] | {"vocab_size": 9001, "num_hidden_layers": 3}, tmp_path)
    graph = open_checkpoint(folder).graph
    shapes = (shape for name, shape in graph.shapes.items() if name.startswith("layers.0."))
    layer = sum(rows * columns[0] for rows, *columns in shapes if columns)
    assert graph.spec.vocab * graph.spec.hidden > 4 * layer
    monkeypatch.setattr(reference_module, "HEAD_SLICE_ELEMENTS", layer // 2)
    with _WatchProducts() as watch:
        logits = _answers(folder).exact.logits
    assert watch.most_alive == layer
    torch.testing.assert_close(logits, reference_logits(folder, TOKENS, torch.float32))


def test_tf32_is_off_inside_and_restored_after(tiny_model):
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        with _WatchProducts() as watch:
            _answers(tiny_model("llama"), range(3))
        assert watch.precisions == {"ieee"}
        assert matmul.fp32_precision == "tf32"
    finally:
        matmul.fp32_precision = before
