"""The tools with which other tests judge experts: forced routes, and models with extreme routing."""

import pytest
import torch
from reference import reference_logits, reference_router_logits, reference_routes
from tiny_models import EXPERT, TINY, write_config

from legato.checkpoint.checkpoint import open_checkpoint
from legato.checkpoint.transformers_model import transformers_model
from legato.oracle.routing import forced_routing, recorded_routing

TOKENS = list(range(3, 99))


def built(folder, load_format="auto"):
    return transformers_model(open_checkpoint(folder, load_format), "cpu", torch.float32)


@pytest.mark.parametrize("name", ["granite", *EXPERT])
def test_a_model_built_from_a_config_alone_equals_the_saved_one(tiny_model, tmp_path, name):
    model = built(write_config(TINY[name], tmp_path), "dummy")
    logits = model(torch.tensor([TOKENS])).logits[0]
    torch.testing.assert_close(logits, reference_logits(tiny_model(name), TOKENS, torch.float32))


@pytest.mark.parametrize("name", EXPERT)
def test_forcing_a_models_own_routes_in_any_order_changes_nothing(tiny_model, name):
    run = tiny_model(name), TOKENS, torch.float32
    routes = reference_routes(*run)
    assert torch.equal(reference_logits(*run, routes=routes), reference_logits(*run))
    torch.testing.assert_close(reference_logits(*run, routes=routes.flip(-1)), reference_logits(*run))


@pytest.mark.parametrize("name", EXPERT)
def test_a_forced_layer_weighs_the_given_experts_by_its_own_formula(tiny_model, name):
    spec = open_checkpoint(tiny_model(name)).spec
    layer = built(tiny_model(name)).model.layers[-1]
    block = layer.block_sparse_moe if name == "granite-moe" else layer.mlp
    inputs = torch.randn(7, spec.hidden)
    routes = torch.rand(7, len(spec.layers), spec.experts.count).argsort()[..., : spec.experts.top_k]
    free = block(inputs[None])
    with forced_routing(layer, routes), recorded_routing(layer) as records:
        forced = block(inputs[None])[0]
    weights = records[len(spec.layers) - 1].logits.softmax(-1).gather(1, routes[:, -1])
    if spec.experts.renormalize:
        weights /= weights.sum(-1, keepdim=True)
    torch.testing.assert_close(forced, block.experts(inputs, routes[:, -1], weights))
    assert torch.equal(block(inputs[None]), free)


def test_routes_mark_dense_layers_and_must_fit(tiny_model):
    run = tiny_model("qwen3-moe"), TOKENS, torch.float32
    routes = reference_routes(*run)
    assert routes[:, 1].unique().tolist() == [-1]
    assert routes[:, 0].unique().tolist() == list(range(75))
    with pytest.raises(ValueError, match=r"\(95, 8\), not \(96, 8\)"):
        reference_logits(*run, routes=routes[1:])
    with pytest.raises(ValueError, match="from 0 to 74"):
        reference_logits(*run, routes=routes.roll(1, dims=1))


@pytest.mark.parametrize("name", EXPERT)
def test_all_tokens_can_go_to_the_same_experts(tiny_model, name):
    experts = open_checkpoint(tiny_model(name)).spec.experts
    routes = reference_routes(tiny_model(name, "same"), TOKENS, torch.bfloat16)
    assert routes[routes >= 0].unique().tolist() == list(range(experts.count))[-experts.top_k :]


@pytest.mark.parametrize("name", EXPERT)
def test_router_scores_can_tie_at_the_edge_of_the_choice(tiny_model, name):
    scores = reference_router_logits(tiny_model(name, "tied"), TOKENS, torch.bfloat16)[:, -1]
    best = scores.topk(TINY[name]["num_experts_per_tok"] + 1).values
    assert torch.equal(best[:, 0], best[:, -1])
    assert best.any()
