"""An option is declared once, and reaches Python callers, the commands and the docs from there."""

import inspect
import pydoc
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import typer
from typer.testing import CliRunner

from legato import LLM, AsyncLLM, InputError, SamplingParams
from legato.backends.kernel_options import KernelOptions
from legato.bench.server_process import ServerProcess
from legato.cli.engine_flags import engine_flags
from legato.cli.main import app
from legato.config import EngineConfig, ModelConfig, option
from legato.errors import checks
from legato.oracle.verify import verify

# Other than its default, for each option that a flag spells plainly.
CHANGED = {
    "device": "cpu",
    "tensor_parallel_size": 2,
    "enable_expert_parallel": True,
    "load_format": "dummy",
    "quantization": "fp8",
    "num_sms": 3,
    "max_model_len": 64,
    "max_num_seqs": 4,
    "max_waiting_seqs": 0,
    "gpu_memory_utilization": 0.5,
    "kv_cache_memory_bytes": 10**6,
    "enable_prefix_caching": False,
    "max_launch_seconds": 0.25,
    "schedule_seed": 7,
}


def served(*arguments):
    with patch("legato.cli.serve._serve_here") as here:
        CliRunner().invoke(app, arguments, catch_exceptions=False)
    return here.call_args.args[0]


@pytest.mark.parametrize("name", [name for name in EngineConfig.options() if name != "device"])
def test_a_wrong_value_is_refused_by_its_name_before_the_model_is_sought(name):
    with pytest.raises(InputError, match=f"^{name} must be"):
        LLM("./absent", **{name: [1]})


def test_none_is_taken_only_where_it_is_the_default():
    assert EngineConfig("m", max_model_len=None) == EngineConfig("m")
    with pytest.raises(InputError, match="max_num_seqs must be an integer, not None"):
        EngineConfig("m", max_num_seqs=None)


def test_values_are_held_in_their_plain_form():
    config = EngineConfig("m", device=torch.device("cuda", 1), num_sms=np.int64(3))
    assert (config.device, type(config.num_sms)) == ("cuda:1", int)


@pytest.mark.parametrize("front", [LLM, AsyncLLM])
def test_an_unknown_option_is_named_with_the_nearest(front):
    with pytest.raises(TypeError, match=r"no option 'max_len' \(did you mean 'max_model_len'\?\); .*num_sms"):
        front("./absent", max_len=9)


def test_verify_refuses_an_option_that_it_would_not_use():
    with pytest.raises(TypeError, match="no option 'enable_prefix_caching'"):
        verify("./absent", enable_prefix_caching=False)


@pytest.mark.parametrize("front", [LLM, AsyncLLM])
def test_help_shows_each_option_with_its_default(front):
    parameters, page = inspect.signature(front).parameters, pydoc.render_doc(front)
    assert [*parameters] == ["model", *EngineConfig.options()]
    for name, each in EngineConfig.options().items():
        assert parameters[name].default == each.default
        assert f"{name}: {each.metadata['help']}" in page


def test_the_manual_has_a_row_for_each_option():
    manual = (Path(__file__).parents[1] / "docs/usage.md").read_text()
    assert [name for name in EngineConfig.options() if f"\n| `{name}` |" not in manual] == []


def test_the_kernel_takes_the_options_that_it_names():
    assert KernelOptions.of(EngineConfig("m")) == KernelOptions()
    assert KernelOptions.of(EngineConfig("m", **CHANGED)) == KernelOptions(num_sms=3, schedule_seed=7)
    assert KernelOptions.of(ModelConfig("m", num_sms=3), trace=True) == KernelOptions(num_sms=3, trace=True)


def test_a_config_survives_the_way_through_the_flags_of_serve():
    config = EngineConfig("-m", **CHANGED)
    with patch("subprocess.Popen") as started:
        ServerProcess(config)
    command = started.call_args.args[0]
    assert served(*command[command.index("serve") :]) == config


def test_only_a_server_bounds_its_queue_by_default():
    assert served("serve", "m", "--port=0") == EngineConfig("m", max_waiting_seqs=1024)


def test_llm_bounds_its_queue_if_asked(tiny_model):
    llm = LLM(model=tiny_model("llama"), device="cpu", max_model_len=8, max_num_seqs=1, max_waiting_seqs=1)
    prompt = {"prompt_token_ids": [5]}
    assert len(llm.generate(prompt, SamplingParams(n=2, max_tokens=1))[0].outputs) == 2
    with pytest.raises(InputError, match="holds at most 2 sequences"):
        llm.generate(prompt, SamplingParams(n=3, max_tokens=1))


def test_a_new_field_is_a_flag():
    @dataclass(frozen=True, kw_only=True)
    class Extended(EngineConfig):
        spare_pages: int | None = option(None, checks.integer, "Pages to keep free.", none="a tenth")

    command, seen = typer.Typer(rich_markup_mode=None), []

    @command.command()
    @engine_flags(Extended)
    def run(model: str, **settings):
        seen.append(Extended(model, **settings))

    CliRunner().invoke(command, ["m", "--spare-pages", "3", "-tp", "2"])
    assert seen == [Extended("m", spare_pages=3, tensor_parallel_size=2)]
    assert "Pages to keep free. [default: (a tenth)]" in " ".join(
        CliRunner().invoke(command, ["--help"]).stdout.split()
    )


@pytest.mark.parametrize("flag", ["-tp", "--num-sms"])
def test_bench_refuses_an_option_that_it_would_not_use(flag):
    result = CliRunner().invoke(app, ["bench", "--ops", flag, "2"])
    assert (result.exit_code, "is for a model that is loaded here" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    "command",
    [["generate", "m", "Hi"], ["chat", "m"], ["serve", "m"], ["bench", "m"], ["verify", "m"], ["trace", "m"]],
)
def test_each_command_joins_the_ranks_of_torchrun_first(command):
    environment = {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "4"}
    result = CliRunner().invoke(app, [*command, "-tp", "2"], env=environment, catch_exceptions=False)
    assert "tensor_parallel_size is 2, but torchrun has started 4" in result.stderr
