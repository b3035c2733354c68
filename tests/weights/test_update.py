"""An update gives the very bytes that loading the new weights gives, or changes nothing."""

import pytest
import torch
from tiny_models import EXPERT_LAYOUTS, in_layout

from legato.checkpoint import slicing
from legato.checkpoint.checkpoint import open_checkpoint
from legato.checkpoint.transformers_model import transformers_model
from legato.errors import InputError
from legato.plan.layout import WeightLayout
from legato.weights.plain import PlainWeights
from legato.weights.tiled import TiledWeights
from legato.weights.update import checked_update

EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
DOWN = "model.layers.0.block_sparse_moe.experts.down_proj"


class Model:
    def __init__(self, folder, kind=TiledWeights, device="cpu", quantization="none"):
        self.checkpoint = open_checkpoint(folder).with_quantization(quantization)
        self.weights = kind(self.checkpoint, WeightLayout(self.checkpoint.graph), device)
        self.state = transformers_model(open_checkpoint(folder), "cpu").state_dict()
        # Held from the start, as a kernel holds their addresses.
        packed = self.weights.packed.values() if kind is TiledWeights else ()
        self._memory = [self.weights.vectors, *(own.data for own in packed)]

    def update(self, named_tensors):
        self.weights.update(checked_update(self.checkpoint, named_tensors))

    def contents(self):
        return torch.cat([memory.view(torch.bfloat16) for memory in self._memory])


@pytest.fixture
def model(tiny_model):
    """Tied, with experts."""
    return Model(tiny_model("granite-moe"))


@pytest.mark.parametrize(("name", "layout"), [("llama-biases", "fused"), ("qwen3", "fused"), *EXPERT_LAYOUTS])
def test_a_whole_state_dict_replaces_every_weight_in_place(tiny_model, name, layout):
    model = Model(tiny_model(name))
    before = model.contents()
    model.update(in_layout({key: -tensor for key, tensor in model.state.items()}, layout))
    assert torch.equal(model.contents(), -before)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_a_trainers_tensors_are_taken_as_they_come(tiny_model, monkeypatch, dtype, device):
    with torch.inference_mode():
        model = Model(tiny_model("granite-moe"), PlainWeights, device)
    new = torch.randn(18, 99, 128).to(dtype).mT.requires_grad_()
    monkeypatch.setattr(slicing, "SLICE_ELEMENTS", 1_000)
    model.update(iter([(DOWN, new), ("model.rotary_emb.inv_freq", torch.ones(32))]))
    held = model.weights.matrix("layers.0.expert_down").view(18, 128, 128).cpu()
    assert torch.equal(held[..., :99], new.bfloat16())
    assert not held[..., 99:].any()
    assert not held.requires_grad


def test_a_partial_update_touches_nothing_else(tiny_model):
    model = Model(tiny_model("mixtral"))
    before = model.contents()
    model.update({"model.layers.1.block_sparse_moe.experts.3.w3.weight": torch.full((1061, 72), 7.0)})
    assert (model.contents() != before).sum() == 1061 * 72
    ups = model.weights.matrix("layers.1.expert_gate_up").chunk(5)[3][1::2]
    assert (ups[:1061, :72] == 7).all()


@pytest.mark.parametrize("kind", [TiledWeights, PlainWeights])
@pytest.mark.parametrize("quantization", ["lossless", "fp8"])
def test_narrow_weights_take_an_update_as_they_take_a_load(tiny_model, kind, quantization):
    model = Model(tiny_model("mixtral"), kind, quantization=quantization)
    names = model.weights.layout.matrices
    before, bits = [model.weights.matrix(name).clone() for name in names], model.contents().view(torch.int16)
    changed = {key: value for key, value in model.state.items() if "k_proj" in key or "down_proj" in key}
    model.update({key: 2 * value for key, value in changed.items()})
    factors = (model.weights.matrix("layers.1.qkv") / before[[*names].index("layers.1.qkv")]).nanmean(1)
    assert factors.tolist() == [1] * 256 + [2] * 128 + [1] * 128
    model.update(changed)
    assert all(map(torch.equal, map(model.weights.matrix, names), before))
    assert torch.equal(model.contents().view(torch.int16), bits)


@pytest.mark.parametrize("keys", [[HEAD], [EMBEDDING], [HEAD, EMBEDDING]])
def test_either_name_sets_a_tied_pair(model, keys):
    new = torch.randn(563, 128)
    model.update({key: new.clone() for key in keys})
    assert torch.equal(model.weights.matrix("embedding")[:563], new.bfloat16())
    head = model.checkpoint.graph.head.weights["matrix"]
    assert torch.equal(model.weights.matrix(head.name)[:563], new.bfloat16())


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        (("module.model.norm.weight", torch.ones(128)), "no weight named 'module.model.norm.weight'"),
        (("model.layers.3.input_layernorm.weight", torch.ones(128)), "no weight named"),
        ((DOWN, torch.ones(18, 99, 128)), r"shape \(18, 99, 128\), but the model's has \(18, 128, 99\)"),
        ((NORM, torch.ones(1)), r"shape \(1,\)"),
        ((NORM, torch.ones(128).int()), "torch.int32"),
        ((NORM, torch.ones(128).to(torch.float8_e4m3fn)), "float8.*not quantised"),
        ((NORM, torch.ones(128, device="meta")), "holds values"),
        ((NORM, torch.ones(128).to_sparse()), "dense tensor"),
        ((NORM, [1.0] * 128), "must be a torch tensor, not a list"),
        (NORM, "one item is a str"),
        ((EMBEDDING, torch.ones(563, 128)), "given twice$"),
        ((DOWN.replace("experts.down_proj", "output_linear.weight"), torch.ones(18, 128, 99)), "also as"),
        ((HEAD, torch.zeros(563, 128)), "ties lm_head.weight .* differ"),
    ],
)
def test_one_bad_item_leaves_every_weight_unchanged(model, item, cause):
    before = model.contents()
    with pytest.raises(InputError, match=cause):
        model.update([(EMBEDDING, torch.ones(563, 128)), (DOWN, torch.ones(18, 128, 99)), item])
    assert torch.equal(model.contents(), before)


def test_a_model_is_no_state_dict(model):
    with pytest.raises(InputError, match="not a Linear"):
        model.update(torch.nn.Linear(1, 1))


def through_one_buffer(state, fill):
    buffer = torch.empty(max(tensor.numel() for tensor in state.values()))
    for key, tensor in state.items():
        view = buffer[: tensor.numel()].view(tensor.shape)
        fill(view, -tensor.float())
        yield key, view
    buffer.untyped_storage().resize_(0) if fill is torch.Tensor.copy_ else buffer.zero_()


def unseen_by_torch(view, values):
    view.numpy()[:] = values.numpy()


@pytest.mark.parametrize("fill", [torch.Tensor.copy_, unseen_by_torch])
@pytest.mark.parametrize("inference", [False, True])
def test_an_iterator_may_overwrite_or_free_what_it_gave(model, inference, fill):
    before = model.contents()
    with torch.inference_mode(inference):
        model.update(through_one_buffer(model.state, fill))
    assert torch.equal(model.contents(), -before)


@pytest.mark.parametrize("collect", [dict, list])
@pytest.mark.parametrize("inference", [False, True])
def test_a_collection_that_was_filled_through_one_buffer_is_refused(model, inference, collect):
    with torch.inference_mode(inference):
        buffer = torch.empty(128)
        pairs = collect((f"model.layers.{i}.input_layernorm.weight", buffer.fill_(i)) for i in range(2))
        with pytest.raises(InputError, match=r"layers\.0.* and .*layers\.1.* lie in one buffer"):
            model.update(pairs)


@pytest.mark.parametrize("inference", [False, True])
def test_views_of_one_flat_buffer_are_taken_without_a_copy(model, inference):
    before = model.contents()
    with torch.inference_mode(inference):
        flat = torch.cat([tensor.flatten() for tensor in model.state.values()]).neg_()
        parts = flat.split([tensor.numel() for tensor in model.state.values()])
        views = {key: part.view_as(model.state[key]) for key, part in zip(model.state, parts, strict=True)}
        model.update(views)
        held = checked_update(model.checkpoint, views).values()
    assert torch.equal(model.contents(), -before)
    assert {tensor.untyped_storage().data_ptr() for tensor in held} == {flat.data_ptr()}


@pytest.mark.parametrize("shift", [0, 1, 127])
def test_overlap_is_refused_where_torch_has_seen_no_write(model, shift):
    buffer = torch.frombuffer(bytearray(1024), dtype=torch.float32)
    with pytest.raises(InputError, match="lie in one buffer"):
        model.update({NORM: buffer[shift:][:128], "model.layers.0.input_layernorm.weight": buffer[:128]})


def test_views_that_interleave_do_not_overlap(model):
    columns = torch.full([128, 2], 3.0).unbind(1)
    model.update(dict(zip([NORM, "model.layers.0.input_layernorm.weight"], columns, strict=True)))
    assert (model.contents() == 3).sum() == 256


@pytest.mark.parametrize("collect", [list, iter])
@pytest.mark.parametrize("bytes_left", [0, 128 * 4 - 1])
def test_a_tensor_whose_memory_was_freed_changes_nothing(model, collect, bytes_left):
    before, freed = model.contents(), torch.nn.Parameter(torch.ones(128))
    freed.untyped_storage().resize_(bytes_left)
    with pytest.raises(InputError, match=f"memory of {NORM} has been freed"):
        model.update(collect([(EMBEDDING, torch.ones(563, 128)), (NORM, freed)]))
    assert torch.equal(model.contents(), before)


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_an_iterator_that_raises_changes_nothing(model, error):
    def pairs():
        yield NORM, torch.ones(128)
        raise error

    before = model.contents()
    with pytest.raises(error):
        model.update(pairs())
    assert torch.equal(model.contents(), before)
