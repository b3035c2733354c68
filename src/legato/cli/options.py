"""The arguments and options that several subcommands take."""

import json
from typing import Annotated, Any

from typer import Argument, Option

from legato.distributed.environment import under_torchrun
from legato.engine import checks
from legato.errors import InputError

Model = Annotated[str, Argument(metavar="MODEL", help="A Hugging Face hub id or a folder.")]
Device = Annotated[str, Option(help="auto, cuda, cuda:N, cpu, or emulator (the CUDA source on the CPU).")]
TensorParallelSize = Annotated[
    int,
    Option(
        "--tensor-parallel-size",
        "-tp",
        help="Split the model over this many ranks, each on a GPU of its own, or as --device lists them.",
    ),
]
EnableExpertParallel = Annotated[
    bool, Option("--enable-expert-parallel", help="Give each rank whole experts, and not columns of each.")
]
LoadFormat = Annotated[str, Option(help="auto, or dummy for random weights from config.json alone.")]
Quantization = Annotated[
    str | None,
    Option(
        help="How the weights are held: none (bf16), lossless (12 bits, the same logits) or fp8 (lossy).",
        show_default="the fastest that changes nothing",
    ),
]
MaxModelLen = Annotated[
    int | None, Option(help="The most tokens of prompt and reply.", show_default="the model's limit")
]
NumSms = Annotated[int | None, Option(help="The most SMs that the kernel takes.", show_default="all")]
EnablePrefixCaching = Annotated[bool, Option(help="Reuse the KV of earlier prompts and replies.")]
MaxLaunchSeconds = Annotated[
    float | None,
    Option(help="How soon the kernel gives way to other work on the GPU.", show_default="no limit"),
]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]

SpeculativeConfig = Annotated[
    str | None,
    Option(metavar="JSON", help='Speculate: {"method": "ngram"} or {"model": DRAFT}, with any settings.'),
]
SpecMethod = Annotated[str | None, Option(help="ngram drafts from the text itself, with no second model.")]
SpecModel = Annotated[str | None, Option(help="Draft with this smaller model, of the same tokenizer.")]
SpecTokens = Annotated[
    int | None, Option(help="The most drafts in a pass, up to 15.", show_default="7; 3 with experts")
]

MaxTokens = Annotated[
    int | None, Option(help="The most tokens in a reply.", show_default="to the end of the context")
]
Temperature = Annotated[float | None, Option(help="0 is greedy.", show_default="the model's")]
TopP = Annotated[
    float | None, Option(help="Keep the likeliest tokens up to this probability.", show_default="the model's")
]
TopK = Annotated[int | None, Option(help="Keep this many tokens; 0 keeps all.", show_default="the model's")]
MinP = Annotated[
    float | None, Option(help="Drop tokens below this share of the likeliest.", show_default="the model's")
]
RepetitionPenalty = Annotated[
    float | None, Option(help="Above 1 discourages tokens already in the text.", show_default="the model's")
]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.", show_default="random")]


def follow_under_torchrun(tensor_parallel_size: int) -> None:
    """Call it before any other work. Under torchrun it returns only on rank 0, whom the others then serve."""
    if tensor_parallel_size > 1 and under_torchrun():
        from legato.backends.loader import SplitModel
        from legato.distributed.torchrun import lead_or_follow

        lead_or_follow(tensor_parallel_size, SplitModel)


def speculation(
    config: str | None, method: str | None, model: str | None, tokens: int | None
) -> dict[str, Any] | None:
    """The `speculative_config` that --speculative-config and the three --spec flags make together."""
    flags = {"method": method, "model": model, "num_speculative_tokens": tokens}
    given = {key: value for key, value in flags.items() if value is not None}
    if config is None:
        return given or None
    try:
        settings = json.loads(config)
    except (ValueError, RecursionError) as error:
        raise InputError(f"--speculative-config is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise checks.must_be("--speculative-config", "a JSON object", config)
    if twice := sorted(given.keys() & settings.keys()):
        raise InputError(f"{twice[0]} is given both in --speculative-config and by a --spec flag")
    return settings | given
