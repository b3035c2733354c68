"""legato verify."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from legato.cli import options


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
    device: options.Device = "auto",
    load_format: options.LoadFormat = "auto",
    quantization: options.Quantization = None,
    num_sms: options.NumSms = None,
    tensor_parallel_size: options.TensorParallelSize = 1,
    enable_expert_parallel: options.EnableExpertParallel = False,
) -> None:
    """Check a model's decoding against transformers, and for races.

    Exits with 1 if any check fails, naming the first layer and op that departs.
    """
    options.follow_under_torchrun(tensor_parallel_size)

    from legato.oracle import verify as oracle
    from legato.oracle.table import print_report

    report = oracle.verify(
        model,
        device=device,
        load_format=load_format,
        quantization=quantization,
        kernels=kernels,
        num_sms=num_sms,
        tensor_parallel_size=tensor_parallel_size,
        enable_expert_parallel=enable_expert_parallel,
        steps=steps,
        positions=position or (),
        fail_fast=fail_fast,
    )
    if as_json:
        print(report.to_json())
    else:
        print_report(report)
    if not report.passed:
        raise Exit(1)
