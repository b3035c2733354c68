"""The table of families against features. The torch backend runs every row here, and a GPU does too."""

import json
import random
from functools import partial
from statistics import median

import pytest
import torch
from reference import assert_within_tolerance, reference_logits
from speculating import priced_as_real
from tiny_models import NEWER, write_config
from toy_text import write_model
from transformers import AutoModelForCausalLM

from legato import LLM, SamplingParams, StructuredOutputsParams
from legato.backends.choice import BackendChoice
from legato.backends.kernel_options import KernelOptions
from legato.backends.loader import open_backend
from legato.backends.protocol import Row
from legato.checkpoint.checkpoint import open_checkpoint
from legato.engine.scheduler import Scheduler
from legato.model.spec import Split
from legato.oracle.trace.breakdown import breakdown
from legato.oracle.trace.run import trace_model
from legato.oracle.verify import verify
from legato.plan.planner import plan
from legato.plan.program import Machine

# Between them they have every op, so they stand for the others where each family costs builds of the kernel.
SAMPLE = ("qwen3.5-moe", "gemma4", "gemma4-moe", "gpt-oss")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
KERNELS = ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)]
FEW_TOKENS = {7: 100, 8: 98, 9: 96}  # so that a random model repeats itself, and drafts are often right

pytestmark = [pytest.mark.apart("name"), pytest.mark.gpu_sample("name", SAMPLE)]


def prompt(length, seed=0):
    return {"prompt_token_ids": random.Random(seed).choices(range(4, 250), k=length)}


def replies(llm, prompts, **params):
    """Each prompt's tokens and logprobs, to the bit."""
    params = SamplingParams(**{"max_tokens": 4, "seed": 1, "logprobs": 2, "ignore_eos": True} | params)
    results = llm.generate(prompts, params, use_tqdm=False)
    return [[(output.token_ids, output.logprobs) for output in result.outputs] for result in results]


@pytest.fixture(scope="module", params=NEWER)
def name(request):
    return request.param


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def load(tiny_model, tmp_path_factory, name, device):
    """`load(**options)` is an LLM of the family, with a toy tokenizer."""
    folder = write_model(tmp_path_factory.mktemp(name))
    for file in ("config.json", "model.safetensors"):
        (folder / file).write_bytes((tiny_model(name) / file).read_bytes())
    return lambda **options: LLM(
        folder, **{"device": device, "max_model_len": 256, "max_num_seqs": 4} | options
    )


@pytest.fixture(scope="module")
def plain(load):
    return load(enable_prefix_caching=False)


def test_a_batch_and_n_change_no_bit(plain):
    prompts = [prompt(70), prompt(5, seed=1)]
    together = replies(plain, prompts, n=2)
    assert together == [*replies(plain, prompts[:1], n=2), *replies(plain, prompts[1:], n=2)]
    assert [each[:1] for each in together] == replies(plain, prompts)


def test_the_prefix_cache_changes_no_bit(load, plain):
    llm, first = load(), prompt(135)
    second = {"prompt_token_ids": first["prompt_token_ids"][:131] + [9] * 9}
    assert [*replies(llm, [first]), *replies(llm, [second])] == replies(plain, [first, second])
    assert llm.stats().cached_tokens_total == 128


def test_a_pause_changes_no_bit(plain, device, monkeypatch):
    call = partial(replies, plain, [prompt(70)], max_tokens=8 if device == "cpu" else 180)
    expected, step, before = call(), Scheduler.step, plain.stats()

    def step_and_pause(scheduler, _):
        step(scheduler, lambda: True)
        generated = scheduler.totals.generated_tokens - before.generated_tokens_total
        if generated > 2 and scheduler.running and scheduler.totals.preemptions == before.preemptions_total:
            scheduler._preempt_last()

    monkeypatch.setattr(Scheduler, "step", step_and_pause)
    # A launch behind the head might make the whole reply before a busy host has asked it to leave.
    monkeypatch.setattr("legato.engine.scheduler._LAUNCH_STEPS", 64)
    assert call() == expected
    assert plain.stats().preemptions_total == before.preemptions_total + 1


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_prompts_logprobs_are_those_of_transformers(plain, tiny_model, name):
    (result,) = plain.generate(prompt(70), SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    token_ids, known = result.prompt_token_ids, len(plain.get_tokenizer())
    logits = reference_logits(tiny_model(name), token_ids, torch.float32)[:-1, :known]
    scored = zip(result.prompt_logprobs[1:], logits.log_softmax(1), token_ids[1:], strict=True)
    assert median(abs(own[token].logprob - exact[token]) for own, exact, token in scored) < 0.05


def test_a_reply_keeps_to_its_schema(plain):
    schema = StructuredOutputsParams(json={"enum": ["ab", "cat"]})
    (result,) = plain.generate(
        prompt(5), SamplingParams(structured_outputs=schema, max_tokens=12), use_tqdm=False
    )
    assert json.loads(result.outputs[0].text) in ("ab", "cat")


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_drafts_change_no_bit(load, plain, tiny_model, name, device, method):
    # A launch on a GPU may finish 256 tokens before the host has judged any.
    tokens = 30 if device == "cpu" else 240
    config = {"method": method} | ({"model": tiny_model(name)} if method == "draft_model" else {})
    with priced_as_real():
        llm = load(speculative_config=config)
    repeating = [{"prompt_token_ids": [7, 8, 9, 10] * 3}]
    params = {"max_tokens": tokens, "temperature": 0, "frequency_penalty": 0.2, "logit_bias": FEW_TOKENS}
    assert replies(llm, repeating, **params) == replies(plain, repeating, **params)
    assert llm.stats().accepted_tokens_total or (device, method) == ("cuda", "ngram")


def test_an_update_gives_the_model_that_those_weights_would(load, plain, tiny_model, name):
    state = AutoModelForCausalLM.from_pretrained(tiny_model(name), dtype=torch.bfloat16).state_dict()
    llm, prompts = load(), [prompt(70)]
    llm.update_weights({key: tensor.flip(0) * 0.5 for key, tensor in state.items()})
    assert replies(llm, prompts) != replies(plain, prompts)
    llm.update_weights(state)
    assert replies(llm, prompts) == replies(plain, prompts)


@pytest.mark.parametrize("family", NEWER)
def test_verify_passes_on_torch(tiny_model, family):
    report = verify(tiny_model(family), device="cpu", steps=2, positions=[80])
    assert report.passed, report.failures


@pytest.mark.parametrize("family", NEWER)
def test_the_checker_proves_every_width_and_split(tiny_model, family):
    spec = open_checkpoint(tiny_model(family)).spec
    splits = [Split(), Split(2), *[Split(2, by_experts=True)] * bool(spec.experts)]
    for split in splits:
        for workers, width in (40, 1), (3, 16):
            assert plan(spec.shard(split), Machine(workers), width=width, speculative=width > 1).stages


@pytest.mark.parametrize("name", SAMPLE)
def test_the_emulated_kernel_matches_transformers_and_keeps_to_its_effects(tiny_model, name):
    options = KernelOptions(num_sms=2, record_routes=True, check_effects=True)
    choice = BackendChoice("emulator", "cpu", "under test")
    backend, tokens = open_backend(choice, open_checkpoint(tiny_model(name)), 1, 64, options), [5, 250, 77]
    logits = backend.logits(Row(0, [0]), tokens)
    routes = backend.routes[:, :, 0] if backend.spec.experts else None
    assert_within_tolerance(logits, tiny_model(name), tokens, routes=routes)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gemma3", "ministral3", "phi3", "smollm3"])
def test_the_other_families_match_transformers_on_a_gpu(tiny_model, family):
    tokens, folder = prompt(100)["prompt_token_ids"], tiny_model(family)
    choice = BackendChoice("cuda", "cuda:0", "under test")
    backend = open_backend(choice, open_checkpoint(folder), 2, 128, KernelOptions())
    backend.prefill(Row(0, [1, 0]), tokens[:76])
    assert_within_tolerance(backend.logits(Row(76, [1, 0]), tokens[76:]), folder, tokens, 76)


@pytest.mark.parametrize(
    ("family", "quantization", "ranks", "by_experts"),
    [
        *((family, "lossless", 1, False) for family in NEWER),
        *((family, "fp8", 2, False) for family in ("gemma3", "ministral3", "phi3", "smollm3")),
        ("qwen3.5", "fp8", 1, False),
        ("gemma4-moe", "fp8", 1, False),
        ("qwen3.5-moe", "fp8", 2, True),
        ("qwen3.5", "none", 2, False),
        ("gemma4", "fp8", 2, False),
        ("gemma4-moe", "none", 2, True),
        ("gpt-oss", "fp8", 2, False),
        ("gpt-oss", "none", 4, True),
    ],
)
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.gpu_sample(
    ("family", "ranks"), [("qwen3.5-moe", 2), ("gemma4", 2), ("gemma4-moe", 2), ("gpt-oss", 4)]
)
def test_verify_passes_on_the_kernel(tiny_model, one_width, kernel, family, quantization, ranks, by_experts):
    """It has batches, repeats, drafts and the checker, and on the emulator races and the declared effects."""
    options = {
        "quantization": quantization,
        "tensor_parallel_size": ranks,
        "enable_expert_parallel": by_experts,
    }
    brief = {"steps": 2, "positions": [80], "num_sms": 2} if kernel == "emulator" else {}
    report = verify(tiny_model(family), device="cuda:0" if kernel == "cuda" else kernel, **options, **brief)
    assert (report.backend, report.failures) == (kernel, {})


@pytest.mark.parametrize("kernel", ["cpu", *KERNELS])
def test_verify_passes_on_an_fp8_release_of_qwen(tmp_path, one_width, kernel):
    """Its DeltaNet gates stay in bf16, so they are a matrix of their own."""
    kept = [f"model.language_model.layers.{i}.linear_attn.in_proj_{gate}" for i in (0, 2) for gate in "ab"]
    declared = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": kept}
    config = {"model_type": "qwen3_5", "text_config": NEWER["qwen3.5"], "quantization_config": declared}
    names = open_checkpoint(write_config(config, tmp_path), "dummy").schemes.keys()
    assert names & {"layers.0.delta_z", "layers.0.delta_a"} == {"layers.0.delta_z"}
    options = {"load_format": "dummy", "steps": 2, "positions": [80]}
    options |= {"num_sms": 2, "tensor_parallel_size": 2} if kernel == "emulator" else {}
    assert verify(tmp_path, device="cuda:0" if kernel == "cuda" else kernel, **options).failures == {}


@pytest.mark.gpu_sample("name", ["qwen3.5-moe", "gemma4-moe"])
def test_a_trace_has_every_op(tiny_model, name, device):
    graph = open_checkpoint(tiny_model(name)).graph
    trace = trace_model(str(tiny_model(name)), 3, device=device)
    assert {row.label for row in breakdown(trace)} >= {node.label for node in graph.nodes.values()}
