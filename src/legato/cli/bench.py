"""legato bench."""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Option

from legato.cli import options


def bench(
    model: options.Model,
    position: Annotated[
        list[int] | None, Option(help="Also time decoding after a prompt of this length. May repeat.")
    ] = None,
    compare: Annotated[
        list[str] | None,
        Option(help="Also time transformers, or graph (torch.compile in a CUDA graph). May repeat."),
    ] = None,
    new_tokens: Annotated[int, Option(help="The tokens that each run generates.")] = 128,
    repeats: Annotated[int, Option(help="The timed runs, after one to warm up.")] = 5,
    as_json: options.Json = False,
    device: options.Device = "auto",
    load_format: options.LoadFormat = "auto",
) -> None:
    """Time a model against the GPU's read ceiling.

    Share is the time of a plain read of the weights and KV that a step needs, over the time per token.
    On a CPU, the comparison is with transformers.
    """
    from legato.bench.run import run_benchmark
    from legato.bench.table import print_report

    report = run_benchmark(
        model,
        device=device,
        load_format=load_format,
        positions=position or (),
        compare=compare or (),
        new_tokens=new_tokens,
        repeats=repeats,
    )
    if as_json:
        print(json.dumps(asdict(report)))
    else:
        print_report(report)
