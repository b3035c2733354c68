"""The arguments and options that several subcommands take, other than the engine's."""

from typing import Annotated

from typer import Argument, Option

Model = Annotated[str, Argument(metavar="MODEL", help="A Hugging Face hub id or a folder.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]

MaxTokens = Annotated[
    int | None, Option(help="The most tokens in a reply.", show_default="to the end of the context")
]
Temperature = Annotated[float | None, Option(help="0 is greedy.", show_default="the model's")]
TopP = Annotated[
    float | None,
    Option(help="Keep the most probable tokens up to this probability.", show_default="the model's"),
]
TopK = Annotated[int | None, Option(help="Keep this many tokens; 0 keeps all.", show_default="the model's")]
MinP = Annotated[
    float | None,
    Option(help="Drop tokens below this share of the top probability.", show_default="the model's"),
]
RepetitionPenalty = Annotated[
    float | None, Option(help="Above 1 discourages tokens already in the text.", show_default="the model's")
]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.", show_default="random")]
