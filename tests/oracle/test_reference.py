"""The layer-by-layer reference equals plain transformers, and holds little at once."""

import random
import weakref

import pytest
import torch
from reference import reference_logits
from tiny_models import TINY, save_model
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

from legato.checkpoint.checkpoint import Checkpoint, open_checkpoint
from legato.oracle import reference as reference_module
from legato.oracle.reference import Reference
from legato.plan.abi import Op

CPU = torch.device("cpu")
TOKENS = random.Random(0).choices(range(250), k=90)  # longer than the short windows
ALL = range(len(TOKENS))


def _reference(folder, load_format="auto"):
    return Reference(open_checkpoint(folder, load_format), CPU, TOKENS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", TINY)
def test_logits_equal_those_of_the_plain_model(name, dtype, tiny_model):
    folder = tiny_model(name)
    assert torch.equal(_reference(folder).logits(ALL, dtype), reference_logits(folder, TOKENS, dtype))


def test_dummy_weights_equal_the_saved_ones(tiny_model):
    folder = tiny_model("qwen2")
    logits = _reference(folder, "dummy").logits(ALL, torch.float32)
    assert torch.equal(logits, reference_logits(folder, TOKENS, torch.float32))


def test_float32_shards_are_read_unrounded_and_without_legatos_loader(tiny_model, tmp_path, monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(tiny_model("mistral"), dtype=torch.float32)
    for parameter in model.parameters():
        parameter.data *= 1.001
    model.save_pretrained(tmp_path, max_shard_size="500KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    monkeypatch.delattr(Checkpoint, "tensor")
    monkeypatch.delattr(Checkpoint, "stored_name")
    logits = _reference(tmp_path).logits(ALL, torch.float32)
    assert torch.equal(logits, reference_logits(tmp_path, TOKENS, torch.float32))


def test_activations_are_the_plain_models_hidden_states(tiny_model):
    folder = tiny_model("qwen3")
    found = _reference(folder).activations([5, 89], torch.float32)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    hidden = model(torch.tensor([TOKENS]), output_hidden_states=True).hidden_states
    for place, states in zip([(0, Op.EMBED), (0, Op.DOWN), (1, Op.DOWN)], hidden, strict=False):
        assert torch.equal(found[place], states[0, [5, 89]])
    assert list(found) == sorted(found)


class _WatchProducts(TorchFunctionMode):
    """At each product, notes the precision, and the elements of all the matrices that are still alive."""

    def __init__(self):
        super().__init__()
        self.matrices, self.most_alive, self.precisions = [], 0, set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.nn.functional.linear:
            self.matrices.append(weakref.ref(args[1].untyped_storage()))
            alive = sum(storage.nbytes() // 4 for ref in self.matrices if (storage := ref()) is not None)
            self.most_alive = max(self.most_alive, alive)
            self.precisions.add(torch.backends.cuda.matmul.fp32_precision)
        return func(*args, **(kwargs or {}))


def test_one_layer_or_one_slice_of_the_head_is_held_at_a_time(tmp_path, monkeypatch):
    folder = save_model(TINY["llama"] | {"vocab_size": 9001, "num_hidden_layers": 3}, tmp_path)
    spec = open_checkpoint(folder).spec
    shapes = spec.layers[0].tensor_shapes(spec.hidden).values()
    layer = sum(rows * columns[0] for rows, *columns in shapes if columns)
    assert spec.vocab * spec.hidden > 4 * layer
    monkeypatch.setattr(reference_module, "HEAD_SLICE_ELEMENTS", layer // 2)
    with _WatchProducts() as watch:
        logits = _reference(folder).logits(ALL, torch.float32)
    assert watch.most_alive == layer
    torch.testing.assert_close(logits, reference_logits(folder, TOKENS, torch.float32))


def test_tf32_is_off_inside_and_restored_after(tiny_model):
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        with _WatchProducts() as watch:
            _reference(tiny_model("llama")).logits([3], torch.float32)
        assert watch.precisions == {"ieee"}
        assert matmul.fp32_precision == "tf32"
    finally:
        matmul.fp32_precision = before
