"""A Report, for a person to read."""

from rich import box
from rich.console import Console
from rich.table import Table

from legato.bench.report import Decode, Report, Seconds

_RUNNERS = {"legato": "Legato", "graph": "compiled graph", "transformers": "transformers"}


def print_report(report: Report) -> None:
    console = Console(markup=False, highlight=False)
    weights = ", random weights" if report.load_format == "dummy" else ""
    lines = (
        f"{report.model}{weights}",
        f"{report.backend} backend on {report.hardware}",
        ", ".join(f"{name} {version}" for name, version in report.versions.items()),
        f"bf16, batch 1, greedy, {report.new_tokens} new tokens; medians of {report.repeats} runs",
    )
    console.print("\n".join(lines), soft_wrap=True)
    console.print(_decode_table(report))
    console.print(_first_token_table(report))
    if kernel := report.kernel:
        first, cached = kernel.first_compile_seconds, kernel.cached_compile_seconds
        console.print(f"Compile: {first:.1f} s the first time, {cached:.3f} s from the cache")
        console.print(
            f"GPU memory beyond weights and KV: {kernel.extra_memory_bytes / 1e9:.2f} GB at the peak"
        )


def _decode_table(report: Report) -> Table:
    has_ceiling = report.decode[0].ceiling_seconds is not None
    table = _table("µs/token", "Spread", "Tokens/s", "Time vs Legato", *["Share"] * has_ceiling)
    for decode in report.decode:
        for runner, seconds in decode.per_token.items():
            figures = _figures(decode, seconds.median, _spread(seconds))
            table.add_row(f"{decode.position:,}", _RUNNERS[runner], *figures)
        if ceiling := decode.ceiling_seconds:
            label = f"read, {decode.step_bytes / ceiling / 1e12:.2f} TB/s"
            table.add_row(f"{decode.position:,}", label, *_figures(decode, ceiling, ""))
    return table


def _figures(decode: Decode, seconds: float, spread: str) -> list[str]:
    ratio = seconds / decode.per_token["legato"].median
    share = [f"{decode.ceiling_seconds / seconds:.1%}"] if decode.ceiling_seconds else []
    return [f"{seconds * 1e6:,.1f}", spread, f"{1 / seconds:,.1f}", f"{ratio:.2f}x", *share]


def _first_token_table(report: Report) -> Table:
    table = _table("First token, ms", "Spread")
    for first in report.first_token:
        for runner, seconds in first.wait.items():
            figures = f"{seconds.median * 1e3:,.2f}", _spread(seconds)
            table.add_row(f"{first.prompt_tokens:,}", _RUNNERS[runner], *figures)
    return table


def _spread(seconds: Seconds) -> str:
    """From the fastest run to the slowest, relative to the median."""
    return f"{(seconds.most - seconds.least) / seconds.median:.1%}"


def _table(*figures: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("Prompt", justify="right")
    table.add_column("Runner", no_wrap=True)
    for heading in figures:
        table.add_column(heading, justify="right")
    return table
