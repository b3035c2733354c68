"""Trained drafts through LLM."""

import pytest
import torch
from speculating import SHAPES, priced_as_real
from tiny_models import write_config
from toy_text import write_model
from trained_drafts.recordings import PROMPT, recording, tensor, tensors, write

from legato import LLM, CheckpointError, InputError, SamplingParams, StructuredOutputsParams
from legato.backends.choice import BackendChoice
from legato.backends.sampling.trained import TrainedDrafts
from legato.checkpoint.checkpoint import open_checkpoint
from legato.checkpoint.four_bit import INT4
from legato.checkpoint.fp8 import Scaling, quantize
from legato.config import ModelConfig
from legato.engine.spec_decode import loading
from legato.engine.spec_decode.config import SpeculativeConfig
from legato.model.drafts import HEAD_COPY

FIXED = {"adaptive": False}
MTP = {"method": "mtp"}
OPTIONS = {"device": "cpu", "max_model_len": 256}
FEW_TOKENS = {8: 100, 10: 98, 12: 96}  # so that a random draft is often right
SAMPLINGS = [
    SamplingParams(max_tokens=14, logit_bias=FEW_TOKENS, temperature=0, frequency_penalty=0.7, logprobs=2),
    SamplingParams(max_tokens=9, logit_bias=FEW_TOKENS, seed=1, n=2, top_p=0.95, logprobs=0),
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The target's folder, and a `speculative_config` for it."""

    def build(name, edit=lambda state: state, **changes):
        (_, target, draft), folder = recording(name), tmp_path_factory.mktemp(name)
        if draft is None:
            return write(folder, target["config"] | changes, edit(tensors(target))), MTP
        own = write(folder / "draft", draft["config"] | changes, edit(tensors(draft, "draft")))
        return write(folder, target["config"], tensors(target)), {"model": own}

    return build


@pytest.fixture
def logits(monkeypatch):
    """Those of every round."""
    found, draft = [], TrainedDrafts.draft

    def recording_draft(*arguments):
        found.append((result := draft(*arguments))[1])
        return result

    monkeypatch.setattr(TrainedDrafts, "draft", recording_draft)
    return found


def reply(llm, params=SAMPLINGS[0], prompt=PROMPT):
    return llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)[0]


@pytest.mark.parametrize(
    ("name", "options", "own"),
    [
        ("mtp", {"kv_cache_dtype": "fp8"}, {}),
        ("mtp-experts", {}, {"num_speculative_tokens": 2}),
        ("dflash-sliding", {"max_model_len": 4096, "max_num_seqs": 3}, {"method": "dflash"}),
        ("speculators-dspark", {"quantization": "int4"}, {"quantization": "int4"}),
        ("speculators-eagle3-norms", {"load_format": "dummy"}, {"method": "eagle3"}),
        ("dflash2", {"load_format": "dummy"}, {}),
        ("assistant", {"kv_cache_dtype": "fp8"}, {"method": "mtp", "quantization": "fp8"}),
    ],
)
def test_replies_and_logprobs_are_those_of_plain_decoding(files, name, options, own):
    folder, config = files(name)
    llm = LLM(folder, speculative_config=config | FIXED | own, **OPTIONS | options)
    plain, prompts = LLM(folder, **OPTIONS | options), [{"prompt_token_ids": PROMPT[:n]} for n in (60, 1)]
    assert llm.generate(prompts, SAMPLINGS, use_tqdm=False) == plain.generate(
        prompts, SAMPLINGS, use_tqdm=False
    )
    stats = llm.stats()
    assert 0 < stats.accepted_tokens_total < stats.drafted_tokens_total
    assert llm.memory.weights > plain.memory.weights
    assert any(name.startswith("draft.") for name in llm._checkpoint.schemes) == ("quantization" in own)


@pytest.mark.parametrize("name", ["mtp", "speculators-dspark", "dflash2", "assistant"])
def test_the_drafts_context_outlasts_a_prefix_hit_a_pause_and_sleep(files, logits, name):
    folder, config = files(name)
    llm, runs = LLM(folder, speculative_config=config | FIXED, **OPTIONS), []

    def run(cached):
        logits.clear()
        assert reply(llm).num_cached_tokens == cached
        runs.append(torch.cat(logits))

    run(cached=0)
    run(cached=64)
    llm.sleep(level=2)
    llm.wake_up()
    run(cached=0)
    assert all(torch.equal(each, runs[0]) for each in runs)

    scheduler, first = llm._engine.scheduler, len(logits[0])
    decode = scheduler._decode

    def pausing(batch, steps, *rest):  # after one token, so the first round reads what a replay wrote
        scheduler._decode = decode
        decode(batch, 1, *rest)
        scheduler.reset_cache()

    def unpaused(batch, steps, *rest):
        scheduler._decode = decode
        decode(batch, 1, *rest)

    for scheduler._decode in (unpaused, pausing):
        run(cached=64)
    assert llm.stats().preemptions_total == 1
    assert torch.equal(runs[-1][:first], runs[-2][:first])


@pytest.mark.parametrize(
    "device", [pytest.param("emulator", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_the_engine_drafts_in_the_kernel_by_its_policy_and_through_a_pause(files, device):
    folder, config = files("dflash", rms_norm_eps=1e-5)
    options = OPTIONS | {"device": device, "max_num_seqs": 2}
    with priced_as_real():
        llm = LLM(folder, speculative_config=config, **options)
    scheduler = llm._engine.scheduler

    def pausing(batch, steps, *rest):
        del scheduler._decode
        scheduler._decode(batch, 4, *rest)
        scheduler.reset_cache()

    scheduler._decode = pausing
    result = reply(llm)
    assert result == reply(LLM(folder, **options))
    assert (result.outputs[0].acceptance.accepted > 0, llm.stats().preemptions_total) == (True, 1)


@pytest.mark.slow
def test_the_kernel_drafts_in_fp8_for_a_four_bit_model_with_fp8_kv(files):
    folder, config = files("speculators-dspark")
    options = OPTIONS | {"device": "emulator", "quantization": "int4", "kv_cache_dtype": "fp8"}
    llm = LLM(folder, speculative_config=config | FIXED | {"quantization": "fp8"}, **options)
    assert HEAD_COPY in llm._checkpoint.schemes
    assert (result := reply(llm)) == reply(LLM(folder, **options))
    assert result.outputs[0].acceptance.accepted > 0


def test_a_schema_gives_the_same_reply_and_its_forced_text_is_drafted(tmp_path):
    folder, draft = write_model(tmp_path / "model"), recording("dflash").draft["config"]
    sizes = {"hidden_size": 192, "vocab_size": 1003, "num_target_layers": 2, "target_layer_ids": [-1, 0]}
    config, options = {"model": write_config(draft | sizes, tmp_path)}, OPTIONS | {"load_format": "dummy"}
    fields = {"the first of the fields": {"enum": [1, 20]}, "and then another one": {"type": "boolean"}}
    schema = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
    params = SamplingParams(seed=0, max_tokens=24, structured_outputs=StructuredOutputsParams(json=schema))
    with priced_as_real():
        adaptive = LLM(folder, speculative_config=config, **options)
    engines = LLM(folder, **options), LLM(folder, speculative_config=config | FIXED, **options), adaptive
    plain, fixed, chosen = (reply(llm, params, [5, 6]).outputs[0] for llm in engines)
    assert plain == fixed == chosen
    assert fixed.acceptance.drafted > 0
    assert chosen.acceptance.accepted > fixed.acceptance.accepted + 3


def test_an_update_reaches_mtp_and_no_other_draft(files, logits):
    folder, config = files("mtp")
    llm = LLM(folder, speculative_config=config | FIXED, **OPTIONS)
    llm.warm_up()
    before = reply(llm).outputs
    llm.update_weights({"mtp.norm.weight": torch.full([96], -1.0)})
    assert reply(llm).outputs == before
    assert logits[0].any()
    assert not logits[-1].any()
    folder, config = files("dflash")
    with pytest.raises(InputError, match=r"no weight named 'draft\.fc\.weight'"):
        LLM(folder, speculative_config=config, **OPTIONS).update_weights({"draft.fc.weight": torch.ones(1)})


def test_a_quantised_draft_has_a_copy_of_a_wider_head_that_follows_updates(files, logits):
    folder, config = files("mtp")
    exact, narrow, shared = (
        LLM(folder, speculative_config=config | FIXED | {"quantization": own}, quantization=models, **OPTIONS)
        for models, own in [(None, None), (None, "fp8"), ("fp8", "fp8")]
    )
    assert [HEAD_COPY in llm._checkpoint.schemes for llm in (exact, narrow, shared)] == [False, True, False]

    def first_logits(llm):
        logits.clear()
        return reply(llm), logits[0]

    for _ in range(2):
        (wanted_reply, wanted), (found_reply, found) = first_logits(exact), first_logits(narrow)
        assert found_reply == wanted_reply
        assert 0 < (found - wanted).norm() < 0.1 * wanted.norm()
        head = next(reversed(exact._checkpoint.graph.head.weights["matrix"].parts))
        for llm in exact, narrow:
            llm.update_weights({head.key: tensor("another head", head.shape)})


@pytest.mark.parametrize(
    ("shape", "held", "draft", "own", "formats"),
    [
        ("Qwen3-8B", "lossless", "Qwen3-8B-DSpark", None, {Scaling.ROWS}),
        ("Qwen3-8B", "int4", "Qwen3-8B-DFlash", None, {Scaling.ROWS}),
        ("Qwen3-8B", "int4", "Qwen3-8B-DFlash", "int4", {INT4}),
        ("Qwen3-8B", "lossless", "Qwen3-8B-DSpark", "none", set()),
        ("Qwen3-8B", "none", "Qwen3-8B-DSpark", None, set()),
        ("Qwen3-8B", "lossless", "Qwen3-8B-EAGLE3", None, set()),
    ],
)
def test_on_a_gpu_a_block_draft_is_narrowed_by_default(shape, held, draft, own, formats):
    target = open_checkpoint(SHAPES / shape, "dummy").with_quantization(held)
    config = SpeculativeConfig(None, SHAPES.with_name("draft_shapes") / draft, own)
    both, _ = loading.open_drafts(
        config, ModelConfig(shape), BackendChoice("cuda", "cuda:0", ""), target, None
    )
    assert {scheme for name, scheme in both.schemes.items() if name.startswith("draft.")} == formats
    assert (HEAD_COPY in both.schemes) == (Scaling.ROWS in formats)
    assert {name: both.schemes.get(name) for name in target.schemes} == target.schemes
    assert "head" not in both.schemes


def test_mtp_may_be_quantised_and_nested_and_have_its_experts_apart(files):
    def edit(state):
        module = "mtp.layers.0.mlp.experts"
        gates, ups = state.pop(f"{module}.gate_up_proj").chunk(2, dim=1)
        for role, matrices in {"gate": gates, "up": ups, "down": state.pop(f"{module}.down_proj")}.items():
            for expert, matrix in enumerate(matrices):
                key = f"{module}.{expert}.{role}_proj.weight"
                codes, scales = quantize(matrix, Scaling.ROWS)
                state |= {key: codes.view(torch.float8_e4m3fn), f"{key}_scale": scales.view(-1, 1)}
        return {key.replace("model.", "model.language_model."): own for key, own in state.items()}

    apart, fused = (
        LLM(files("mtp-experts", *edits)[0], speculative_config=MTP, **OPTIONS)._checkpoint
        for edits in ([edit], [])
    )
    name = "draft.layers.0.experts.4.up"
    ours, exact = (each.tensor(name, torch.device("cpu")).float() for each in (apart, fused))
    assert name in apart.schemes
    assert 0 < (ours - exact).norm() < 0.04 * exact.norm()


def without(start):
    return lambda state: {key: own for key, own in state.items() if not key.startswith(start)}


@pytest.mark.parametrize(
    ("name", "changes", "own", "complaint"),
    [
        ("mtp", {"edit": without("mtp.")}, {}, r"has no mtp\.\* tensors"),
        ("mtp", {"edit": without("mtp.fc")}, {}, r"lacks tensors .*mtp\.fc\.weight"),
        ("mtp", {"mtp_num_hidden_layers": 2}, {}, "mtp_num_hidden_layers=2"),
        ("dflash", {}, {"method": "mtp", "model": None}, "is a Llama model"),
        ("dflash", {}, {"method": "eagle3"}, "is for the method 'dflash', not 'eagle3'"),
        ("dflash", {}, {"num_speculative_tokens": 4}, "holds 3 drafts, not 4"),
        (
            "dflash",
            {"hidden_size": 128},
            {},
            "for another model: its hidden_size is 128, and this one's is 96",
        ),
        ("dflash", {"num_target_layers": 36}, {}, "its num_target_layers is 36"),
        ("dflash", {"model_type": []}, {}, "layers may be of type"),
        ("dflash", {"target_layer_ids": [1, 6]}, {}, r"from -1 to 5, not \[1, 6\]"),
        ("dflash", {"target_layer_ids": [1]}, {}, r"fc\.weight with shape \(96, 192\)"),
        ("dflash", {"dflash_config": {}}, {}, "mask_token_id must be one of"),
        ("dflash", {"layer_types": ["linear_attention"] * 2}, {}, "layer_types must list 2"),
        ("dflash", {"architectures": ["MedusaModel"]}, {}, "kind MedusaModel are not supported"),
        ("dflash2", {"dflash_config": {"mask_token_id": 1, "conv_group_size": 7}}, {}, "must divide hidden"),
        ("assistant", {"backbone_hidden_size": 64}, {}, "its backbone_hidden_size is 64"),
        ("assistant-best", {"edit": without("masked_embedding.token")}, {}, "needs 132 integers"),
        ("speculators-dspark", {"markov_head_type": "rnn"}, {}, "markov_head_type='rnn' is not supported"),
        ("speculators-dspark", {"markov_rank": 0}, {}, "does not explain: .*markov"),
        ("speculators-eagle3", {"speculators_model_type": "peagle"}, {}, "kind peagle are not supported"),
        ("speculators-eagle3", {"edit": without("d2t")}, {}, "needs 66 integers as d2t"),
        ("speculators-eagle3", {"edit": lambda own: own | {"d2t": own["d2t"] * 2}}, {}, "ids below 132"),
    ],
)
def test_a_draft_that_does_not_fit_is_refused_with_the_reason(files, name, changes, own, complaint):
    folder, config = files(name, **changes)
    with pytest.raises(CheckpointError, match=complaint):
        LLM(folder, speculative_config=config | own, **OPTIONS)


def test_a_split_model_takes_no_trained_draft(files):
    with pytest.raises(InputError, match="needs the model on one GPU"):
        LLM(files("mtp")[0], speculative_config=MTP, tensor_parallel_size=2, **OPTIONS)


def test_the_default_is_mtp_where_it_can_run_and_else_ngrams(files, tmp_path, monkeypatch, caplog):
    gpu, cpu = BackendChoice("cuda", "cuda:0", ""), BackendChoice("torch", "cpu", "")
    whole, bare = (open_checkpoint(files("mtp", *edits)[0]) for edits in ([], [without("mtp.")]))
    dummy = open_checkpoint(write_config(recording("mtp").target["config"], tmp_path), "dummy")
    monkeypatch.setattr(loading, "ON_BY_DEFAULT", True)
    monkeypatch.setattr(BackendChoice, "refusal", lambda *_: None)
    assert [loading.default_config(gpu, each).method for each in (whole, dummy, bare)] == [
        "mtp",
        "mtp",
        "ngram",
    ]
    assert loading.default_config(cpu, whole) is None
    monkeypatch.setattr(BackendChoice, "refusal", lambda *_: "its heads are odd")
    assert loading.default_config(gpu, whole).method == "ngram"
    assert (
        "not with the model's MTP: MTP cannot draft on the cuda backend on cuda:0: its heads" in caplog.text
    )


def test_the_policy_drafts_by_itself_and_changes_no_reply(files):
    folder, config = files("speculators-dspark")
    with priced_as_real():
        llm = LLM(folder, speculative_config=config, **OPTIONS)
    result = reply(llm)
    assert result == reply(LLM(folder, **OPTIONS))
    assert result.outputs[0].acceptance.tokens_per_round > 1
