"""FP8 KV as a user meets it, and the table of families against features once more with it."""

from functools import partial
from itertools import product

import pytest
import test_family_features as features
from planted_faults import MODELS, Fault, plant
from test_family_features import (  # noqa: F401 (they run here on this module's `load`)
    device,
    name,
    plain,
    test_a_batch_and_n_change_no_bit,
    test_a_pause_changes_no_bit,
    test_an_update_gives_the_model_that_those_weights_would,
    test_drafts_change_no_bit,
    test_the_prefix_cache_changes_no_bit,
)
from tiny_models import NEWER, TINY, write_config

from legato import LLM, SamplingParams
from legato.errors import InputError
from legato.executor.layers.attention import TorchAttention
from legato.oracle.verify import verify

FP8 = {"kv_cache_dtype": "fp8"}
RANDOM_SCALES = FP8 | {"load_format": "dummy"}

pytestmark = [pytest.mark.apart("name"), pytest.mark.gpu_sample("name", ["qwen3.5-moe", "gemma4"])]


@pytest.fixture(scope="module")
def load(tiny_model, name, device):  # noqa: F811
    return partial(LLM, tiny_model(name), device=device, max_model_len=256, max_num_seqs=4, **FP8)


def test_the_same_memory_holds_twice_the_tokens(tiny_model):
    load = partial(LLM, tiny_model("llama"), device="cpu", max_model_len=64, kv_cache_memory_bytes=3 << 20)
    llms = [load(kv_cache_dtype=dtype) for dtype in (None, "bfloat16", "fp8", "fp8_e4m3")]
    pages = [llm.stats().kv_pages for llm in llms]
    assert pages == [pages[0]] * 2 + [2 * pages[0]] * 2
    assert len({llm.memory.cache for llm in llms}) == 1
    with pytest.raises(InputError, match=r"kv_cache_dtype must be one of .*fp8_e4m3"):
        load(kv_cache_dtype="fp8_e5m2")


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_keeps_the_scales(tiny_model, device, level):  # noqa: F811
    llm = LLM(tiny_model("llama"), device=device, max_model_len=64, **RANDOM_SCALES)
    expected = features.replies(llm, [features.prompt(9)])
    llm.sleep(level)
    llm.wake_up()
    assert features.replies(llm, [features.prompt(9)]) == expected


@pytest.mark.parametrize(("family", "ranks"), [("qwen3", 2), *product(NEWER, [1])])
def test_verify_passes_on_torch(tmp_path, family, ranks):
    folder, brief = write_config((TINY | NEWER)[family], tmp_path), {"steps": 3, "positions": [80]}
    report = verify(folder, device="cpu", tensor_parallel_size=ranks, **RANDOM_SCALES, **brief)
    assert report.passed, report.failures
    assert report.checks["divergence from bf16"].figures["mean"] > 0


def test_verify_fails_on_swapped_scales(tmp_path, monkeypatch):
    """The products stay right, and only the rounding differs from the reference's."""
    scales = TorchAttention._scales
    monkeypatch.setattr(TorchAttention, "_scales", lambda self, role, *rest: scales(self, 1 - role, *rest))
    report = verify(
        write_config(TINY["llama"], tmp_path),
        device="cpu",
        steps=2,
        positions=[8],
        **RANDOM_SCALES,
    )
    assert "KV codes" in report.failures


FAULTS = {
    "codes half a step too small": Fault(
        "ops/attention/heads.cuh", "scaled(v, $inverse$)", "inverse * 0.97f"
    ),
    "values under the keys' scale": Fault(
        "ops/attend.cuh", "scales.value()", "scales.key()", (0, "ATTEND"), "decode alone"
    ),
    "values in the keys' order": Fault(
        "../common/kv_format.cuh", "0x3120", "0x3210", (0, "ATTEND"), "decode alone"
    ),
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_fault_planted_in_the_kernel_is_caught(tmp_path, fault):
    folder, brief = (
        write_config(MODELS["dense"], tmp_path / "model"),
        {"num_sms": 2, "steps": 3, "positions": [8]},
    )
    report = verify(
        folder, device="emulator", kernels=plant(fault, tmp_path), fail_fast=True, **RANDOM_SCALES, **brief
    )
    ((check, outcome),) = report.failures.items()
    assert check.startswith(fault.caught_by)
    assert not fault.departs or (outcome.departure.layer, *outcome.departure.ops) == fault.departs


@pytest.mark.parametrize(
    ("family", "quantization", "ranks"),
    [("qwen3", "lossless", 2), ("qwen3.5-moe", "fp8", 1), ("gemma4", "none", 1), ("gpt-oss", "mxfp4", 1)],
)
@pytest.mark.parametrize("kernel", features.KERNELS)
@pytest.mark.gpu_sample("family", ["qwen3", "gpt-oss"])
def test_verify_passes_on_the_kernel(tmp_path, one_width, kernel, family, quantization, ranks):
    options = {"quantization": quantization, "tensor_parallel_size": ranks, **RANDOM_SCALES}
    brief = {"steps": 2, "positions": [80], "num_sms": 2} if kernel == "emulator" else {}
    folder = write_config((TINY | NEWER)[family], tmp_path)
    report = verify(folder, device="cuda:0" if kernel == "cuda" else kernel, **options, **brief)
    assert (report.backend, report.failures) == (kernel, {})


@pytest.mark.slow
def test_a_trained_model_answers(smollm2, device):  # noqa: F811
    llm = LLM(smollm2, device=device, max_model_len=128, max_num_seqs=1, **FP8)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    (result,) = llm.chat(question, SamplingParams(temperature=0, max_tokens=8), use_tqdm=False)
    assert "Paris" in result.outputs[0].text
