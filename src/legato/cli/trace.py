"""legato trace."""

from typing import Annotated

from typer import Option

from legato.cli import options


def trace(
    model: options.Model,
    position: Annotated[int, Option(help="The tokens that come before the traced step.")] = 128,
    device: options.Device = "auto",
    load_format: options.LoadFormat = "auto",
    num_sms: options.NumSms = None,
) -> None:
    """Show where the time of one decode step goes.

    Prints each op's time above the read ceiling, and what tracing itself costs.
    """
    from legato.oracle.trace.run import trace_model
    from legato.oracle.trace.summary import summary

    recorded = trace_model(model, position, device=device, load_format=load_format, num_sms=num_sms)
    print(summary(recorded), flush=True)
