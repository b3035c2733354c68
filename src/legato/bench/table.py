"""A Report, for a person to read."""

from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Table

from legato.bench.report import Decode, Report, Seconds

_RUNNERS = {"legato": "Legato", "http": "over HTTP", "graph": "compiled graph"}
_SAMPLING = {"top_k": "top-k 50", "no_top_k": "no top-k"}


def print_report(report: Report) -> None:
    console = Console(markup=False, highlight=False)
    console.print("\n".join(_heading(report)), soft_wrap=True)
    console.print(_decode_table(report))
    if report.batches:
        console.print(_batch_table(report))
    console.print(_first_token_table(report))
    for line in (*_serving_lines(report), *_kernel_lines(report)):
        console.print(line, soft_wrap=True)


def _heading(report: Report) -> Iterator[str]:
    yield report.model + ", random weights" * (report.load_format == "dummy")
    yield f"{report.backend} backend on {report.hardware}, bf16" if report.load_format else report.hardware
    yield ", ".join(f"{name} {version}" for name, version in report.versions.items())
    yield f"Greedy, {report.new_tokens} new tokens; medians of {report.repeats} runs"
    if runs := report.transformers_runs:
        yield f"transformers: {runs.new_tokens} new tokens; medians of {runs.repeats} runs"
    if experts := report.decode[0].experts_used:
        yield f"Only the experts in use count as read: for one sequence, {experts:g} in a layer"


def _decode_table(report: Report) -> Table:
    rows = []
    for decode in report.decode:
        for runner, seconds in decode.per_token.items():
            rows.append(_decode_row(decode, _RUNNERS.get(runner, runner), seconds.median, _spread(seconds)))
        if decode.step_bytes and (ceiling := decode.ceiling_seconds):
            rows.append(
                _decode_row(decode, f"read, {decode.step_bytes / ceiling / 1e12:.2f} TB/s", ceiling, "")
            )
    return _table(rows)


def _decode_row(decode: Decode, runner: str, seconds: float, spread: str) -> dict[str, str]:
    ours = decode.per_token.get("legato")
    return {
        "Prompt": f"{decode.position:,}",
        "Runner": runner,
        "µs/token": f"{seconds * 1e6:,.1f}",
        "Spread": spread,
        "Tokens/s": f"{1 / seconds:,.1f}",
        "Time vs Legato": f"{seconds / ours.median:.2f}x" if ours else "",
        "Share": f"{decode.ceiling_seconds / seconds:.1%}" if decode.ceiling_seconds else "",
    }


def _batch_table(report: Report) -> Table:
    rows = [
        {
            "Batch": str(batch.sequences),
            "µs/step": f"{batch.step.median * 1e6:,.1f}",
            "Spread": _spread(batch.step),
            "Tokens/s": f"{batch.tokens_per_second:,.1f}",
            "Step vs batch 1": f"{batch.ratio:.3f}x",
            "Experts a layer": f"{batch.experts_used:.1f}" if batch.experts_used else "",
            "Share": f"{batch.share:.1%}" if batch.share else "",
        }
        for batch in report.batches
    ]
    return _table(rows)


def _first_token_table(report: Report) -> Table:
    rows = [
        {
            "Prompt": f"{first.prompt_tokens:,}",
            "Runner": _RUNNERS.get(runner, runner),
            "First token, ms": f"{seconds.median * 1e3:,.2f}",
            "Spread": _spread(seconds),
        }
        for first in report.first_token
        for runner, seconds in first.wait.items()
    ]
    return _table(rows)


def _serving_lines(report: Report) -> Iterator[str]:
    for name, label in _SAMPLING.items():
        if seconds := report.sampling.get(name):
            more = seconds.median / report.sampling["greedy"].median - 1
            yield f"Temperature 0.7, top-p 0.9, {label}: {more:+.1%} time per token against greedy"
    per_token, wait = report.decode[0].per_token, report.first_token[0].wait
    if "http" in per_token:
        more = per_token["http"].median / per_token["legato"].median - 1
        later = wait["http"].median - wait["legato"].median
        yield f"Over HTTP: {more:+.1%} time per token, {later * 1e3:+.2f} ms to the first"
    if prefix := report.cached_prefix:
        prompt = f"{prefix.cached_tokens:,} cached and {prefix.fresh_tokens} new tokens"
        yield f"First token after {prompt}: {prefix.wait.median * 1e3:,.2f} ms"
    if pause := report.pause:
        longest = (
            f"{pause.longest.median * 1e3:,.1f} ms, and {pause.longest.most * 1e3:,.1f} in the worst run"
        )
        yield f"Longest pause of a stream while {pause.prompt_tokens:,} prompt tokens arrive: {longest}"


def _kernel_lines(report: Report) -> Iterator[str]:
    if kernel := report.kernel:
        first, cached = kernel.first_compile_seconds, kernel.cached_compile_seconds
        yield f"Compile: {first:.1f} s the first time, {cached:.3f} s from the cache"
        yield f"GPU memory beyond weights and KV: {kernel.extra_memory_bytes / 1e9:.2f} GB at the peak"


def _spread(seconds: Seconds) -> str:
    """From the fastest run to the slowest, relative to the median."""
    return f"{(seconds.most - seconds.least) / seconds.median:.1%}"


def _table(rows: list[dict[str, str]]) -> Table:
    """Each row's cells by heading. A column with nothing in it is left out."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    for heading in headings:
        table.add_column(
            heading, justify="left" if heading == "Runner" else "right", no_wrap=heading == "Runner"
        )
    for row in rows:
        table.add_row(*(row[heading] for heading in headings))
    return table
