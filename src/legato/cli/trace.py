"""legato trace."""

from pathlib import Path
from typing import Annotated

from typer import Option

from legato.cli import options
from legato.cli.streaming import note


def trace(
    model: options.Model,
    output: Annotated[
        list[Path] | None,
        Option(
            "--output", "-o", metavar="FILE", help="A .html or .png chart, or .json for Perfetto. May repeat."
        ),
    ] = None,
    position: Annotated[int, Option(help="The tokens that come before the traced step.")] = 128,
    batch: Annotated[int, Option(metavar="N", help="The sequences that share the step, up to 16.")] = 1,
    device: options.Device = "auto",
    load_format: options.LoadFormat = "auto",
    quantization: options.Quantization = None,
    num_sms: options.NumSms = None,
    tensor_parallel_size: options.TensorParallelSize = 1,
    enable_expert_parallel: options.EnableExpertParallel = False,
) -> None:
    """Show where the time of one decode step goes.

    Prints each op's time above the read ceiling, and what tracing itself costs.
    """
    options.follow_under_torchrun(tensor_parallel_size)

    from legato.oracle.trace.outputs import check_output, write_output

    for path in output or ():
        check_output(path)

    from legato.oracle.trace.run import trace_model
    from legato.oracle.trace.summary import summary

    recorded = trace_model(
        model,
        position,
        batch=batch,
        device=device,
        load_format=load_format,
        quantization=quantization,
        num_sms=num_sms,
        tensor_parallel_size=tensor_parallel_size,
        enable_expert_parallel=enable_expert_parallel,
    )
    print(summary(recorded), flush=True)
    for path in output or ():
        write_output(recorded, path)
        note(f"wrote {path}")
