"""legato trace."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from legato.cli import options
from legato.cli.engine_flags import engine_flags, follow_under_torchrun
from legato.cli.streaming import note
from legato.config import EngineConfig, ModelConfig

_ENGINES_OWN = EngineConfig.options().keys() - ModelConfig.options().keys() - {"speculative_config"}


@engine_flags(EngineConfig, without=_ENGINES_OWN)
def trace(
    model: options.Model,
    output: Annotated[
        list[Path] | None,
        Option(
            "--output", "-o", metavar="FILE", help="A .html or .png chart, or .json for Perfetto. May repeat."
        ),
    ] = None,
    position: Annotated[int, Option(help="The tokens that come before the traced step.")] = 128,
    batch: Annotated[int, Option(metavar="N", help="The sequences that share the step, up to 64.")] = 1,
    **settings: Any,
) -> None:
    """Show where the time of one decode step goes, or of one round of a trained draft.

    Prints each op's time above the read ceiling, and what tracing itself costs.
    """
    speculation = settings.pop("speculative_config")
    follow_under_torchrun(ModelConfig(model, **settings))

    from legato.oracle.trace.outputs import check_output, write_output

    for path in output or ():
        check_output(path)

    from legato.oracle.trace.run import trace_model
    from legato.oracle.trace.summary import summary

    recorded = trace_model(model, position, batch=batch, speculative_config=speculation, **settings)
    print(summary(recorded), flush=True)
    for path in output or ():
        write_output(recorded, path)
        note(f"wrote {path}")
