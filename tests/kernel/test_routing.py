"""Which experts the kernel chooses. The other tests force its choices on the reference."""

import pytest
import torch
from kernel.rig import some_tokens
from reference import assert_within_tolerance, reference_router_logits
from tiny_models import EXPERT

from legato.backends.protocol import Row


def run_batch(backend, size):
    """Each row's token, logits and [step, layer, top_k] routes, after one step."""
    inputs = [[token] for token in some_tokens(backend, size)]
    logits = backend.batch_logits([Row(0, [page]) for page in range(size)], inputs)
    return zip(inputs, logits, backend.routes.cpu().long().unbind(2), strict=True)


@pytest.mark.parametrize("name", EXPERT)
def test_no_expert_is_passed_over_for_a_clearly_worse_one(load, tiny_model, name):
    folder = tiny_model(name)
    ((tokens, _, routes),) = run_batch(load(folder), 1)
    routed = routes[0, :, 0] >= 0
    exact, rough = (
        reference_router_logits(folder, tokens, dtype, routes=routes)[0, routed]
        for dtype in (torch.float32, torch.bfloat16)
    )
    chosen = routes[0, routed]
    assert (chosen.diff() > 0).all()
    margins = exact.gather(1, chosen).amin(1) - exact.scatter(1, chosen, -torch.inf).amax(1)
    assert margins.min() >= -2 * (rough - exact).abs().max()


@pytest.mark.parametrize(("name", "size"), [("qwen3-moe", 1), ("mixtral", 2), ("olmoe", 3)])
def test_tied_scores_go_to_the_lowest_experts(load, tiny_model, name, size):
    folder = tiny_model(name, "tied")
    backend = load(folder)
    for tokens, logits, routes in run_batch(backend, size):
        scores = reference_router_logits(folder, tokens, torch.float32, routes=routes)[0]
        for layer_scores, chosen in zip(scores, routes[0].tolist(), strict=True):
            if chosen[0] >= 0:
                tied = torch.isclose(layer_scores, layer_scores.max()).nonzero()[:, 0].tolist()
                assert len(tied) > len(chosen)
                assert chosen == tied[: len(chosen)]
        assert_within_tolerance(logits, folder, tokens, routes=routes)


def test_all_rows_may_choose_the_same_experts(load, tiny_model):
    backend = load(tiny_model("olmoe", "same"))
    experts = backend.spec.experts
    results = list(run_batch(backend, 16))
    assert backend.routes.unique().tolist() == list(range(experts.count - experts.top_k, experts.count))
    for tokens, logits, _ in (results[0], results[-1]):
        assert torch.equal(backend.logits(Row(0, [0]), tokens), logits)
