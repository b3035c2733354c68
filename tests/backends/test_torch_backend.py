import itertools
from dataclasses import replace

import pytest
import torch
from backends.test_sampling import sample_token
from executor.prefill_rig import recorded_routes
from reference import assert_within_tolerance, reference_logits, reference_router_logits
from tiny_models import EXPERT, TINY, save_model
from transformers import AutoTokenizer

from legato.backends.protocol import (
    Lookup,
    PrefillInput,
    Row,
    SamplingMetadata,
    Scoring,
    SequenceInput,
    StepOutput,
    none_allowed,
)
from legato.backends.sampling.sampler import sample
from legato.backends.torch_backend import TorchBackend
from legato.checkpoint.checkpoint import open_checkpoint
from legato.errors import KernelError

PAGES = (7, 2, 11, 0, 5, 9, 3, 10, 1)  # scattered over a pool of 12
START = Row(0, PAGES)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def poisoned_backend(folder, device="cpu"):
    backend = TorchBackend(open_checkpoint(folder), device, pool_pages=12, max_positions=576)
    for layer in backend.kv.parts:
        layer.fill_(torch.nan)
    return backend


def scores_of(backend, row, token_ids, *scoring):
    return backend.prefill_batch([PrefillInput(row, token_ids, scoring=Scoring(*scoring))])[0].scores


def random_tokens(backend, count):
    generator = torch.Generator().manual_seed(count)
    return torch.randint(backend.graph.spec.vocab, (count,), generator=generator).tolist()


def judge(folder, length, cuts=(0,), device="cpu", tokens=None):
    """Prefill from cut to cut, decode the rest, and hold its logits and all routing to the reference."""
    backend = poisoned_backend(folder, device)
    spec, tokens = backend.graph.spec, tokens or random_tokens(backend, length)
    with recorded_routes(backend.executor, spec, length) as routes:
        for start, stop in itertools.pairwise(cuts):
            backend.prefill(Row(start, PAGES), tokens[start:stop])
        logits = backend.logits(Row(cuts[-1], PAGES), tokens[cuts[-1] :])
    if not spec.experts:
        assert_within_tolerance(logits, folder, tokens, cuts[-1])
        return routes
    forced = routes.clone()
    forced[: cuts[-1], -1] = torch.arange(spec.experts.top_k)  # prefill skips these, and nothing reads them
    assert_within_tolerance(logits, folder, tokens, cuts[-1], forced)

    exact, rounded = (
        reference_router_logits(folder, tokens, dtype, routes=forced)[routes[..., 0] >= 0]
        for dtype in (torch.float32, torch.bfloat16)
    )
    chosen = routes[routes[..., 0] >= 0]
    assert (chosen.diff() > 0).all()
    shortfall = exact.topk(spec.experts.top_k).values[:, -1:] - exact.gather(1, chosen)
    assert shortfall.max() <= 2 * (rounded - exact).abs().max(), "only a near-tie may change the experts"
    return routes


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", TINY)
def test_decode_alone(tiny_model, name, device):
    judge(tiny_model(name), 90, device=device)


@pytest.mark.parametrize("name", ["llama3", "qwen2"])
def test_decode_after_one_long_chunk(tiny_model, name):
    judge(tiny_model(name), 530, (0, 510))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", TINY)
def test_decode_after_a_long_prefill(tiny_model, name, device):
    judge(tiny_model(name), 530, (0, 1, 70, 71, 390, 510), device)


def test_a_prompt_that_uses_every_expert(tiny_model):
    assert judge(tiny_model("olmoe"), 100, (0, 80))[:80, 0].unique().tolist() == [*range(13)]


def test_every_token_on_the_same_experts(tiny_model):
    assert judge(tiny_model("mixtral", "same"), 60, (0, 40))[:, 0].unique().tolist() == [3, 4]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", EXPERT)
def test_tied_scores_go_to_the_lowest_experts(tiny_model, name, device):
    folder = tiny_model(name, "tied")
    routes = judge(folder, 40, (0, 25), device)[:, 0]
    router = poisoned_backend(folder).weights.matrix("layers.0.router")
    for experts in routes:
        alike = (router == router[experts[0]]).all(1).nonzero()[:, 0]
        assert len(alike) > len(experts)
        assert torch.equal(experts, alike[: len(experts)])


@pytest.mark.parametrize("device", DEVICES)
def test_a_head_dim_that_the_kernel_refuses(tmp_path, device):
    folder = save_model(TINY["qwen3"] | {"head_dim": 22, "num_attention_heads": 6}, tmp_path)
    judge(folder, 100, (0, 80), device)


@pytest.mark.slow
@pytest.mark.parametrize("prefilled", [0, 40])
def test_trained_weights(smollm2, prefilled):
    text = "The tide comes in twice a day, because the moon pulls the near sea more than the far one. " * 3
    tokens = AutoTokenizer.from_pretrained(smollm2).encode(text)
    backend = poisoned_backend(smollm2)
    backend.prefill(START, tokens[:prefilled])
    logits = backend.logits(Row(prefilled, PAGES), tokens[prefilled:])
    assert_within_tolerance(logits, smollm2, tokens, start=prefilled)


@pytest.mark.slow
def test_trained_experts(granite):
    text = "The tide comes in twice a day, because the moon pulls the near sea."
    tokens = AutoTokenizer.from_pretrained(granite).encode(text)
    judge(granite, len(tokens), (0, len(tokens) - 8), tokens=tokens)


@pytest.mark.parametrize("temperature", [0.0, 1.5])
def test_decode_feeds_back_what_it_samples(tiny_model, temperature):
    backend = poisoned_backend(tiny_model("mistral"))
    sampling = SamplingMetadata(vocab_limit=500, temperature=temperature, seed=4)
    backend.prefill(START, [8, 9])
    tokens = list(backend.decode(Row(2, PAGES), 5, 10, sampling))
    logits = backend.logits(Row(2, PAGES), [5, *tokens[:-1]])
    assert len(tokens) == 10
    assert tokens == [sample_token(step, sampling, position) for position, step in enumerate(logits, 2)]


def test_decode_ends_after_a_stop_token(tiny_model):
    backend = poisoned_backend(tiny_model("mistral"))
    tokens = list(backend.decode(START, 5, 10, SamplingMetadata(640, temperature=2.0)))
    stopped = list(
        backend.decode(START, 5, 10, SamplingMetadata(640, temperature=2.0, stop_tokens=[tokens[3]]))
    )
    assert stopped == tokens[: tokens.index(tokens[3]) + 1]


def test_decode_reports_logits_that_are_not_finite(tiny_model):
    backend = poisoned_backend(tiny_model("llama"))
    backend.weights.vector("final_norm")[0] = torch.nan
    with pytest.raises(KernelError, match="position 0 are not finite"):
        next(backend.decode(START, 5, 1, SamplingMetadata(1003)))


def test_the_observer_sees_every_node_and_its_output(tiny_model):
    backend = poisoned_backend(tiny_model("mistral"))
    seen = []
    backend.executor.observer = lambda node, label, output: seen.append((node.name, output[0].clone()))
    logits = backend.logits(START, [5])
    outputs = dict(seen)
    assert [name for name, _ in seen] == [*backend.graph.nodes]
    assert torch.equal(outputs["embed"], backend.weights.matrix("embedding")[5].float())
    assert torch.equal(outputs["head"], logits[0])
    values = outputs["layers.1.qkv"][-128:].view(2, 64)  # all that the first position can attend to
    assert torch.equal(outputs["layers.1.attend"], values.repeat_interleave(5, dim=0).flatten())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["mistral", "granite-moe"])
def test_logits_are_the_same_alone_and_in_any_slot(tiny_model, name, device):
    backend = TorchBackend(open_checkpoint(tiny_model(name)), device, pool_pages=16, max_positions=64)
    rows = [Row(3 * page, [page]) for page in range(backend.max_rows)]
    inputs = [[page, 7, 9 * page] for page in range(backend.max_rows)]
    for row in rows:
        backend.prefill(Row(0, row.pages), random_tokens(backend, row.position))
    alone = torch.stack([*map(backend.logits, rows, inputs)])
    assert torch.equal(backend.batch_logits(rows, inputs), alone)
    assert torch.equal(backend.batch_logits(rows[4::-1], inputs[4::-1]), alone[:5].flip(0))


def test_each_sequence_has_its_own_sampling_and_history(tiny_model):
    backend = poisoned_backend(tiny_model("mistral"))
    samplings = [
        SamplingMetadata(640, frequency_penalty=-0.3, logprobs=2),
        SamplingMetadata(600, 1.0, 3, top_p=0.7, repetition_penalty=3),
    ]
    seqs = [
        SequenceInput(Row(page, [page]), [4, 5][: page + 1], samplings[page], page + 1) for page in (0, 1)
    ]
    backend.prefill(Row(0, [1]), [4])
    by_step = list(backend.decode_batch(seqs, 12))
    assert len(by_step) == 12
    for seq, samples in zip(seqs, zip(*by_step, strict=True), strict=True):
        history = list(seq.token_ids)
        for position, sampled in enumerate(samples, seq.row.position):
            logits = backend.logits(Row(position, seq.row.pages), history[-1:])[0]
            assert sampled == sample(logits, replace(seq, token_ids=history), position)
            history.append(sampled.token)


def test_what_ends_a_batch(tiny_model):
    backend = poisoned_backend(tiny_model("llama"))
    plain, other = (SequenceInput(Row(0, [page]), [5], SamplingMetadata(1003)) for page in (0, 1))
    (first,) = next(backend.decode_batch([plain], 5))

    def run(**changes):
        return list(backend.decode_batch([replace(other, **changes), plain], 5))

    assert len(run()) == 5
    assert run(sampling=SamplingMetadata(1003, stop_tokens=[first.token])) == [[first, first]]
    assert run(sampling=SamplingMetadata(1, stop_tokens=[0], min_position=9)) == [[none_allowed(0), first]]
    masked = run(mask=lambda tokens: torch.tensor([1 << 6 + len(tokens)], dtype=torch.int32))
    assert [sampled.token for sampled, _ in masked] == [6, 7, 8, 9, 10]
    assert list(backend.decode_batch([plain], 5, should_stop=lambda: True)) == [[first]]
    assert list(backend.decode_batch([plain], 5, seconds=0)) == [[first]]
    with pytest.raises(ValueError, match="1 to 16 sequences, not 17"):
        next(backend.decode_batch([plain] * 17, 1))


def test_a_pass_accepts_drafts_up_to_a_wrong_one_a_stop_token_or_the_last_token(tiny_model):
    backend = poisoned_backend(tiny_model("llama"))
    seq = SequenceInput(Row(0, [0]), [5], SamplingMetadata(1003, temperature=5, logprobs=1))
    samples = [sampled for (sampled,) in backend.decode_batch([seq], 4)]
    right = [sampled.token for sampled in samples[:3]]
    stopping = replace(seq, row=Row(0, [1]), sampling=replace(seq.sampling, stop_tokens=right[1:2]))
    steps = []
    backend.executor.observer = lambda node, label, _: steps.append(label == "EMBED")
    assert list(backend.speculate([seq], [[right[0], 0, right[2]]], 9)) == [[StepOutput(samples[:2], 3)]]
    assert sum(steps) == 2
    assert list(backend.speculate([seq, stopping], [right, right], 9)) == [[(samples, 3), (samples[:2], 3)]]
    assert list(backend.speculate([seq, stopping], [right, []], 2)) == [[(samples[:2], 1), (samples[:1], 0)]]
    with pytest.raises(ValueError, match="2 sequences of 9 rows each do not fit 16"):
        next(backend.speculate([seq, stopping], Lookup(8, 1, 1), 9))


def test_a_lookup_runs_pass_after_pass(tiny_model):
    backend = poisoned_backend(tiny_model("llama"))
    seq = SequenceInput(Row(0, [0]), [5], SamplingMetadata(vocab_limit=1))
    runs = [(len(run.samples), run.drafted) for (run,) in backend.speculate([seq], Lookup(3, 1, 2), 12)]
    assert runs == [(1, 0), (1, 0), (4, 3), (4, 3), (2, 1)]
    assert len(list(backend.speculate([seq], Lookup(3, 1, 2), 12, should_stop=lambda: True))) == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["qwen3", "granite-moe"])
def test_scored_prefill(tiny_model, name, device):
    backend = poisoned_backend(tiny_model(name), device)
    spec, tokens, limit = backend.graph.spec, random_tokens(backend, 71), 500
    backend.executor.chunk_positions = 64
    following = [token % limit for token in tokens[1:]]
    with recorded_routes(backend.executor, spec, 71) as routes:
        samples = scores_of(backend, START, tokens[:3], following[:3], 3, limit)
        samples += scores_of(backend, Row(3, PAGES), tokens[3:70], following[3:], 3, limit)
        logits = backend.logits(Row(70, PAGES), tokens[70:])
    routes = routes if spec.experts else None
    assert_within_tolerance(logits, tiny_model(name), tokens, 70, routes)

    exact, rounded = (
        reference_logits(tiny_model(name), tokens, dtype, routes=routes)[:70, :limit].log_softmax(1)
        for dtype in (torch.float32, torch.bfloat16)
    )
    noise = (rounded - exact).abs().max()
    assert [sampled.token for sampled in samples] == following
    for sampled, logprobs in zip(samples, exact, strict=True):
        for token, logprob in [sampled[:2], *sampled.top_logprobs]:
            assert abs(logprob - logprobs[token]) <= noise
        assert (torch.tensor(sampled.top_logprobs)[:, 1] - logprobs.topk(3).values).abs().max() <= noise


@pytest.mark.parametrize("device", DEVICES)
def test_logits_are_not_rounded_to_bf16(tiny_model, device):
    backend = poisoned_backend(tiny_model("llama"), device)
    tokens, vocab = random_tokens(backend, 4), backend.graph.spec.vocab
    logits = backend.logits(START, tokens)
    assert (logits != logits.bfloat16()).float().mean() > 0.9
    # bf16 logits would leave gaps of whole 1/1024ths between the likeliest.
    scored = scores_of(backend, START, tokens, tokens, 20, vocab)
    gaps = (
        torch.tensor([[logprob for _, logprob in sampled.top_logprobs] for sampled in scored]).diff() * 1024
    )
    assert ((gaps - gaps.round()).abs() > 0.01).float().mean() > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("filters", [{"top_k": 1}, {"top_p": 1e-9}])
def test_a_filter_that_leaves_one_token_gives_the_greedy_one(smollm2, filters):
    """In bf16, the two best logits after this prompt tie."""
    backend, tokens = (
        poisoned_backend(smollm2),
        AutoTokenizer.from_pretrained(smollm2).encode("The sea is a vast, mysterious"),
    )
    backend.prefill(START, tokens[:-1])
    (logits,) = backend.logits(Row(len(tokens) - 1, PAGES), tokens[-1:])
    assert len({*logits.topk(2).values.tolist()}) == 2
    assert {
        sample_token(logits, SamplingMetadata(len(logits), 1.0, seed, **filters), 0) for seed in range(20)
    } == {int(logits.argmax())}
