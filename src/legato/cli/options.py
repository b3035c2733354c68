"""The arguments and options that several subcommands take."""

from typing import Annotated

from typer import Argument, Option

Model = Annotated[str, Argument(metavar="MODEL", help="A Hugging Face hub id or a folder.")]
Device = Annotated[str, Option(help="auto, cuda, cuda:N, cpu, or emulator (the CUDA source on the CPU).")]
LoadFormat = Annotated[str, Option(help="auto, or dummy for random weights from config.json alone.")]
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
