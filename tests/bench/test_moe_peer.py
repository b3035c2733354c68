"""The peer and the routings that `legato.ops.moe` is timed on."""

import torch
from ops.moe_cases import Case, assert_accurate

from legato.bench.moe import EXPERTS, TOP_K, draw_routing, sorted_and_grouped


def test_the_peer_computes_the_same_layer():
    arguments = Case(60, experts=20, routing="skewed").arguments("cpu")
    assert_accurate(sorted_and_grouped(*arguments), *arguments)


def test_only_the_skewed_routing_overloads_an_expert():
    tokens, generator = 1024, torch.Generator().manual_seed(0)
    for skewed, least, most in [(False, 1, 1.6), (True, 10, 16)]:
        expert_ids, _ = draw_routing(tokens, skewed, generator)
        assert expert_ids.sort().values.diff().all()
        assert least < expert_ids.flatten().bincount().max() / (tokens * TOP_K / EXPERTS) < most
