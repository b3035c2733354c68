"""Four-bit files through the whole engine, in the decode kernel."""

from contextlib import closing

import pytest
import torch
from four_bit_models import save_folded, save_four_bit
from reference import assert_within_tolerance
from speculating import priced_as_real

from legato import LLM, SamplingParams
from legato.checkpoint.checkpoint import open_checkpoint
from legato.oracle.trace.breakdown import breakdown
from legato.oracle.trace.reads import bytes_by_op
from legato.oracle.trace.run import trace_model
from legato.oracle.verify import verify

DEVICES = [pytest.param("emulator", marks=pytest.mark.slow), pytest.param("cuda:0", marks=pytest.mark.gpu)]
TOKENS = [5, 42, 79, 116]
DOWN = "model.layers.0.mlp.down_proj.weight"


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "kind", "ranks"), [("mixtral", "AWQ", 2), ("granite-moe", "NVFP4", 1)])
def test_verify_passes(tiny_model, tmp_path, one_width, name, kind, ranks):
    report = verify(
        save_four_bit(tiny_model(name), tmp_path, kind), device="cuda:0", tensor_parallel_size=ranks
    )
    assert (report.backend, report.failures) == ("cuda", {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("llama-biases", "AWQ", {}),
        ("qwen3.5-moe", "ModelOpt NVFP4", {"tensor_parallel_size": 2, "kv_cache_dtype": "fp8"}),
        ("gemma4", "GPTQ with zeros", {"tensor_parallel_size": 2}),
        ("gemma4-moe", "MXFP4", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_op_passes_verify_in_the_emulator(tiny_model, tmp_path, name, kind, options):
    """Even the head, the routers and the gates are quantised, and the rest is in float16."""
    source = save_folded(tiny_model(name), tmp_path / "folded") if kind == "AWQ" else tiny_model(name)
    kept = r".*(embed_tokens\w*|conv1d)"
    folder = save_four_bit(source, tmp_path / "own", kind, kept=kept, dtype=torch.float16)
    report = verify(folder, device="emulator", steps=2, positions=[80], num_sms=2, **options)
    assert (report.backend, report.failures) == ("emulator", {})


@pytest.mark.slow
def test_a_trace_counts_the_bytes_of_the_tiles_and_of_fp8_kv(tiny_model):
    trace = trace_model(
        str(tiny_model("mistral")),
        3,
        device="emulator",
        num_sms=2,
        quantization="nvfp4",
        kv_cache_dtype="fp8",
    )
    wide = bytes_by_op(open_checkpoint(tiny_model("mistral")).graph, [3], {}, {})
    assert {row.label for row in breakdown(trace)} >= wide.keys()
    assert trace.op_bytes["ATTEND"] == pytest.approx(wide["ATTEND"] / 2, rel=0.01)  # and the scales
    assert 4.5 / 16 < trace.op_bytes["DOWN"] / wide["DOWN"] < 8 / 16  # a short tile has a whole header


@pytest.mark.parametrize(("name", "kind", "ranks"), [("llama-biases", "AWQ", 2), ("qwen3.5", "NVFP4", 1)])
@pytest.mark.parametrize("device", DEVICES)
def test_logits_are_those_of_the_dequantised_model(tiny_model, tmp_path, device, name, kind, ranks):
    options = {"exact_folder": tmp_path / "exact", "dtype": torch.float16}
    folder = save_four_bit(tiny_model(name), tmp_path / "own", kind, **options)
    with closing(
        LLM(folder, device=device, tensor_parallel_size=ranks, max_model_len=64, max_num_seqs=1)
    ) as llm:
        assert_within_tolerance(llm.logits(TOKENS), tmp_path / "exact", TOKENS)


@pytest.mark.parametrize("device", DEVICES)
def test_drafts_and_sleep_change_no_bit_and_an_update_is_rounded_in_the_files_scheme(
    tiny_model, tmp_path, device
):
    folder = save_four_bit(tiny_model("llama"), tmp_path, "GPTQ with zeros")
    prompt, options = {"prompt_token_ids": [7, 8, 9, 10] * 3}, {"max_model_len": 64, "max_num_seqs": 1}
    params = SamplingParams(max_tokens=12, temperature=0, logprobs=1, logit_bias={7: 100, 8: 98})
    with closing(LLM(folder, device=device, **options)) as plain:
        expected = plain.generate(prompt, params)
    with priced_as_real():
        llm = LLM(folder, device=device, speculative_config={"model": folder}, **options)
    with closing(llm):
        assert llm.generate(prompt, params) == expected
        assert llm.stats().accepted_tokens_total
        llm.sleep(2)
        llm.wake_up()
        assert llm.generate(prompt, params) == expected
        new = open_checkpoint(tiny_model("llama")).state_tensor(DOWN, torch.device("cpu")).flip(0)
        llm.update_weights({DOWN: new})
        rounded = llm._checkpoint.schemes["layers.0.down"].quantize(new).dequantize().bfloat16()
        assert torch.equal(llm._backend.weights.matrix("layers.0.down")[:, : new.shape[1]].cpu(), rounded)
        assert llm.generate(prompt, params) != expected


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", ["int4", "nvfp4", "mxfp4"])
@pytest.mark.apart
def test_a_trained_model_still_answers(smollm2, quantization):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with closing(LLM(smollm2, device="cuda:0", quantization=quantization, max_model_len=128)) as llm:
        assert "Paris" in llm.chat(question, SamplingParams(temperature=0, max_tokens=20))[0].outputs[0].text
