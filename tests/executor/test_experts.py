import math

import pytest
import torch
import torch.nn.functional as F
from executor.prefill_rig import mix_experts
from tiny_models import TINY, write_config

from legato.backends.torch_backend import TorchBackend
from legato.checkpoint.checkpoint import open_checkpoint
from legato.executor.layers.experts import Routing, group_by_expert, route, router_logits
from legato.model.spec import ExpertsSpec

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("renormalize", [False, True])
def test_routing_is_the_plain_rule(renormalize, device):
    logits = torch.randn(50, 16, generator=torch.Generator().manual_seed(0)).round()  # many ties
    logits[:, 13:] = 99  # padding
    routing = route(logits.to(device), ExpertsSpec(13, 3, 32, renormalize))
    for row, experts, weights in zip(logits.tolist(), *(part.tolist() for part in routing), strict=True):
        assert experts == sorted(sorted(range(13), key=lambda expert: -row[expert])[:3])
        total = sum(math.exp(row[expert]) for expert in (experts if renormalize else range(13)))
        assert weights == pytest.approx([math.exp(row[expert]) / total for expert in experts])


@pytest.mark.parametrize("device", DEVICES)
def test_logits_that_are_nan_still_give_distinct_experts(device):
    logits = torch.full((1, 8), torch.nan, device=device)
    assert route(logits, ExpertsSpec(5, 3, 32, True)).experts.tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tokens", [1, 2, 33])
def test_equal_router_rows_tie_exactly(tokens, device):
    generator = torch.Generator().manual_seed(0)
    for experts in range(5, 24):
        rows = torch.randn(tokens + 1, 2048, generator=generator).bfloat16().to(device)
        logits = router_logits(rows[1:], rows[0].repeat(experts, 1))
        assert logits.dtype == torch.float32
        assert (logits == logits[:, :1]).all()


def test_groups_keep_every_choice_but_padding():
    order, bounds = group_by_expert(torch.tensor([[0, 3], [4, 4], [2, 3]]), 4)
    assert (order[:4].tolist(), bounds.tolist()) == ([0, 4, 1, 5], [0, 1, 1, 2, 4])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("choices", [[[0, 1], [2, 3], [1, 4]], [[1, 3]] * 3], ids=["all", "the same"])
def test_mixing_is_each_tokens_weighted_sum(choices, device, tmp_path):
    generator = torch.Generator().manual_seed(0)
    shapes = (3, 32), (5, 128, 32), (5, 32, 64)
    inputs, gate_up, down = (
        torch.randn(shape, generator=generator).bfloat16().to(device) for shape in shapes
    )
    weights = torch.rand(3, 2, generator=generator).to(device)
    folder = write_config(TINY["mixtral"] | {"hidden_size": 32, "intermediate_size": 64}, tmp_path)
    executor = TorchBackend(open_checkpoint(folder, "dummy"), device, 1, 64).executor
    executor.weights.matrix("layers.0.expert_gate_up").copy_(gate_up.flatten(0, 1))
    executor.weights.matrix("layers.0.expert_down").copy_(down.flatten(0, 1))
    mixed = mix_experts(executor, inputs, Routing(torch.tensor(choices, device=device), weights), live=3)
    for token, experts in enumerate(choices):
        expected = 0
        for expert, weight in zip(experts, weights[token], strict=True):
            products = gate_up[expert].float() @ inputs[token].float()
            expected += weight * down[expert].float() @ (F.silu(products[0::2]) * products[1::2])
        assert (mixed[token] - expected).norm() < 0.01 * expected.norm()
