"""legato verify."""

from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from legato.cli import options
from legato.cli.engine_flags import engine_flags, follow_under_torchrun
from legato.config import ModelConfig


@engine_flags(ModelConfig)
def verify(
    model: options.Model,
    kernels: Annotated[
        Path | None, Option(metavar="DIR", help="Judge this changed copy of the kernels folder.")
    ] = None,
    steps: Annotated[
        int | None, Option(help="The tokens that each run decodes.", show_default="by backend")
    ] = None,
    position: Annotated[
        list[int] | None,
        Option(help="Decode across this position, after a prefill. May repeat.", show_default="256"),
    ] = None,
    fail_fast: Annotated[bool, Option("--fail-fast", help="Stop at the first failed check.")] = False,
    as_json: options.Json = False,
    **settings: Any,
) -> None:
    """Check a model's decoding against transformers, and for races.

    Exits with 1 if any check fails, naming the first layer and op that differs.
    """
    follow_under_torchrun(ModelConfig(model, **settings))

    from legato.oracle import verify as oracle
    from legato.oracle.table import print_report

    report = oracle.verify(
        model, kernels=kernels, steps=steps, positions=position or (), fail_fast=fail_fast, **settings
    )
    if as_json:
        print(report.to_json())
    else:
        print_report(report)
    if not report.passed:
        raise Exit(1)
