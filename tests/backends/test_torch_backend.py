import itertools

import pytest
import torch
from reference import assert_within_tolerance
from tiny_models import TINY, save_model
from transformers import AutoTokenizer

from legato.backends.protocol import Draw, Row
from legato.backends.torch_backend import TorchBackend
from legato.checkpoint.checkpoint import open_checkpoint
from legato.errors import KernelError
from legato.ops.sampling import sample
from legato.plan.abi import Op

PAGES = (7, 2, 11, 0, 5, 9, 3, 10, 1)  # scattered over a pool of 12
START = Row(0, PAGES)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def poisoned_backend(folder, device="cpu", workers=1):
    backend = TorchBackend(open_checkpoint(folder), device, pool_pages=12, max_positions=576, workers=workers)
    for layer in backend.kv.data:
        layer.fill_(torch.nan)
    return backend


def random_tokens(backend, count):
    generator = torch.Generator().manual_seed(count)
    return torch.randint(backend.program.spec.vocab, (count,), generator=generator).tolist()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", TINY)
def test_decode_alone(tiny_model, name, device):
    backend = poisoned_backend(tiny_model(name), device)
    tokens = random_tokens(backend, 90)
    assert_within_tolerance(backend.logits(START, tokens), tiny_model(name), tokens)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("cuts", [(0, 510), (0, 1, 70, 71, 390, 510)], ids=["whole", "pieces"])
@pytest.mark.parametrize("name", TINY)
def test_decode_after_a_long_prefill(tiny_model, name, cuts, device):
    backend = poisoned_backend(tiny_model(name), device)
    tokens = random_tokens(backend, 530)
    for start, stop in itertools.pairwise(cuts):
        backend.prefill(Row(start, PAGES), tokens[start:stop])
    logits = backend.logits(Row(510, PAGES), tokens[510:])
    assert_within_tolerance(logits, tiny_model(name), tokens, start=510)


@pytest.mark.parametrize("workers", [2, 7, 132])
@pytest.mark.parametrize("name", ["llama-biases", "qwen3"])
def test_any_number_of_workers(tiny_model, name, workers):
    backend = poisoned_backend(tiny_model(name), workers=workers)
    tokens = random_tokens(backend, 12)
    assert_within_tolerance(backend.logits(START, tokens), tiny_model(name), tokens)


@pytest.mark.parametrize("device", DEVICES)
def test_a_head_dim_that_the_kernel_refuses(tmp_path, device):
    folder = save_model(TINY["qwen3"] | {"head_dim": 22, "num_attention_heads": 6}, tmp_path)
    backend = poisoned_backend(folder, device)
    tokens = random_tokens(backend, 100)
    backend.prefill(START, tokens[:80])
    assert_within_tolerance(backend.logits(Row(80, PAGES), tokens[80:]), folder, tokens, start=80)


@pytest.mark.slow
@pytest.mark.parametrize("prefilled", [0, 40])
def test_trained_weights(smollm2, prefilled):
    text = "The tide comes in twice a day, because the moon pulls the near sea more than the far one. " * 3
    tokens = AutoTokenizer.from_pretrained(smollm2).encode(text)
    backend = poisoned_backend(smollm2)
    backend.prefill(START, tokens[:prefilled])
    logits = backend.logits(Row(prefilled, PAGES), tokens[prefilled:])
    assert_within_tolerance(logits, smollm2, tokens, start=prefilled)


@pytest.mark.parametrize("temperature", [0.0, 1.5])
def test_decode_feeds_back_what_it_samples(tiny_model, temperature):
    backend = poisoned_backend(tiny_model("mistral"), workers=3)
    draw = Draw(vocab_limit=500, temperature=temperature, seed=4)
    backend.prefill(START, [8, 9])
    tokens = list(backend.decode(Row(2, PAGES), 5, 10, draw))
    logits = backend.logits(Row(2, PAGES), [5, *tokens[:-1]])
    assert len(tokens) == 10
    assert tokens == [sample(step, draw, position) for position, step in enumerate(logits, 2)]


def test_decode_ends_after_a_stop_token(tiny_model):
    backend = poisoned_backend(tiny_model("mistral"))
    tokens = list(backend.decode(START, 5, 10, Draw(640, temperature=2.0)))
    stopped = list(backend.decode(START, 5, 10, Draw(640, temperature=2.0, stop_tokens=[tokens[3]])))
    assert stopped == tokens[: tokens.index(tokens[3]) + 1]


def test_decode_reports_logits_that_are_not_finite(tiny_model):
    backend = poisoned_backend(tiny_model("llama"))
    backend.weights.vector("final_norm")[0] = torch.nan
    with pytest.raises(KernelError, match="position 0 are not finite"):
        next(backend.decode(START, 5, 1, Draw(1003)))


def test_the_observer_sees_every_task_and_its_output(tiny_model):
    backend = poisoned_backend(tiny_model("mistral"), workers=3)
    seen = []
    backend.observer = lambda task, output: seen.append((task, None if output is None else output.clone()))
    logits = backend.logits(START, [5])

    def joined(op, layer):
        return torch.cat(
            [out for task, out in seen if (task.op, task.layer) == (op, layer) and out is not None]
        )

    assert [task for task, _ in seen] == [task for stage in backend.program.stages() for task in stage]
    assert torch.equal(joined(Op.EMBED, 0), backend.weights.matrix("embedding")[5])
    assert torch.equal(joined(Op.HEAD, 2), logits[0])
    values = joined(Op.QKV, 1)[-128:].view(2, 64)  # all that the first position can attend to
    assert torch.equal(joined(Op.ATTEND, 1), values.repeat_interleave(5, dim=0).flatten())
