"""A Report, for a person to read."""

from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.table import Table

from legato.bench.report import Decode, DraftedReply, DraftPass, HeldWeights, Report, Seconds, Wait

_Case = TypeVar("_Case")

_RUNNERS = {"legato": "Legato", "http": "over HTTP", "graph": "compiled graph", "int4": "int4 products"}
_DIALECTS = {"responses": "the Responses API", "messages": "the Messages API"}
_SCHEMA_CASES = {
    "alone": "a token",
    "batch": "a step of 8 sequences, of which one has it",
    "pass": "a pass that checks n-gram drafts",
    "drafts": "a token with n-gram speculation",
}
_SAMPLING = {"top_k": "top-k 50", "no_top_k": "no top-k"}


def print_report(report: Report) -> None:
    console = Console(markup=False, highlight=False)
    console.print("\n".join(_heading(report)), soft_wrap=True)
    console.print(_decode_table(report))
    if report.weights and list(report.formats) != ["none"]:
        console.print(_format_table(report))
    if any(own.batches for own in report.formats.values()):
        console.print(_batch_table(report))
    if report.loads:
        console.print(_load_table(report))
        console.print(_load_wait_table(report))
    console.print(_first_token_table(report))
    if report.waits:
        console.print(_wait_table(report.waits))
    if report.speculation and report.speculation.passes:
        console.print(_pass_table(report.speculation.passes))
    held = (_weights_line(own.weights) for own in report.formats.values() if own.weights)
    memory = *held, *_state_lines(report), *_kernel_lines(report)
    for line in (*_speculation_lines(report), *_serving_lines(report), *memory):
        console.print(line, soft_wrap=True)


def _heading(report: Report) -> Iterator[str]:
    yield (
        report.model
        + ", random weights" * (report.load_format == "dummy")
        + ", FP8 KV" * (report.kv_cache_dtype == "fp8")
    )
    if report.weights:
        yield f"{report.backend} backend on {report.hardware}, quantization {report.weights.quantization}"
    else:
        yield report.hardware
    if (ranks := report.split.ranks) > 1:
        kind = ", which divide the experts" * report.split.by_experts
        yield f"{ranks} ranks{kind}; all bytes are those of the {report.ranks_on_device} on one device"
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
    return table_of(rows)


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


def _format_table(report: Report) -> Table:
    rows = [
        {
            "Prompt": f"{decode.position:,}",
            "Format": name,
            "µs/token": f"{decode.per_token['legato'].median * 1e6:,.1f}",
            "Spread": _spread(decode.per_token["legato"]),
            "Speed-up": _times(decode.speed_up),
            "Read, µs": f"{decode.ceiling_seconds * 1e6:,.1f}" if decode.ceiling_seconds else "",
            "Share": f"{decode.share:.1%}" if decode.share else "",
            "bf16 share": f"{decode.bf16_share:.1%}" if decode.bf16_share else "",
        }
        for name, decode in _side_by_side(report, lambda own: {d.position: d for d in own.decode})
    ]
    return table_of(rows)


def _batch_table(report: Report) -> Table:
    rows = [
        {
            "Batch": str(batch.sequences),
            "Format": name if report.other_formats else "",
            "µs/step": f"{batch.step.median * 1e6:,.1f}",
            "Spread": _spread(batch.step),
            "Tokens/s": f"{batch.tokens_per_second:,.1f}",
            "Vs one": _times(batch.ratio),
            "Speed-up": _times(batch.speed_up),
            "Experts": f"{batch.experts_used:.1f}" if batch.experts_used else "",
            "Share": f"{batch.share:.1%}" if batch.share else "",
            "cuBLAS, µs": f"{batch.cublas.median * 1e6:,.1f}" if batch.cublas else "",
        }
        for name, batch in _side_by_side(report, lambda own: {b.sequences: b for b in own.batches})
    ]
    return table_of(rows)


def _load_table(report: Report) -> Table:
    rows = []
    for load in report.loads:
        batch = report.batch_of(load.clients) if load.engine_share else None
        steps = {
            "Engine": batch.step.median if batch else None,
            "Read ceiling": batch.ceiling_seconds if batch else None,
            "cuBLAS": batch.cublas.median if batch and batch.cublas else None,
        }
        rows.append(
            {
                "Clients": str(load.clients),
                "Each": f"{load.tokens_per_second_each:,.1f}",
                "In all": f"{load.tokens_per_second:,.0f}",
                "Spread": _spread(load.step),
                "Of engine": f"{load.engine_share:.1%}" if load.engine_share else "",
                **{name: f"{load.clients / step:,.0f}" if step else "" for name, step in steps.items()},
            }
        )
    return table_of(rows, "Tokens a second through HTTP")


def _load_wait_table(report: Report) -> Table:
    rows = [
        {
            "Clients": str(load.clients),
            "First token, median": f"{load.first_token.median * 1e3:,.2f}",
            "First token, p99": f"{load.first_token.p99 * 1e3:,.2f}",
            "Gap, median": f"{load.gap.median * 1e3:,.2f}",
            "Gap, p99": f"{load.gap.p99 * 1e3:,.2f}",
        }
        for load in report.loads
    ]
    return table_of(rows, "Waits through HTTP, ms")


def _first_token_table(report: Report) -> Table:
    rows = [
        {
            "Prompt": f"{first.prompt_tokens:,}",
            "Runner": _RUNNERS.get(runner, runner),
            "Format": name if report.other_formats and runner == "legato" else "",
            "First token, ms": f"{seconds.median * 1e3:,.2f}",
            "Spread": _spread(seconds),
            "Speed-up": _times(first.speed_up) if runner == "legato" else "",
        }
        for name, first in _side_by_side(report, lambda own: {f.prompt_tokens: f for f in own.first_token})
        for runner, seconds in first.wait.items()
    ]
    return table_of(rows)


def _wait_table(waits: list[Wait]) -> Table:
    rows = [
        {
            "Case": timed.case,
            "Cached": f"{timed.cached_tokens:,}",
            "New": f"{timed.new_tokens:,}",
            "Wait, ms": f"{timed.wait.median * 1e3:,.2f}",
            "Longest": f"{timed.wait.most * 1e3:,.2f}",
        }
        for timed in waits
    ]
    return table_of(rows)


def _pass_table(passes: list[DraftPass]) -> Table:
    rows = [
        {
            "Prompt": f"{timed.position:,}",
            "Drafts": str(timed.drafts),
            "Really checked": f"{timed.drafts_checked:.2f}",
            "µs/pass": f"{timed.per_pass.median * 1e6:,.1f}",
            "Spread": _spread(timed.per_pass),
            "µs/plain step": f"{timed.plain_step.median * 1e6:,.1f}",
            "Ratio": _times(timed.ratio),
        }
        for timed in passes
    ]
    return table_of(rows)


def _speculation_lines(report: Report) -> Iterator[str]:
    if report.speculation and (reply := report.speculation.rejected):
        yield f"Drafts found but rejected: {reply.ratio - 1:+.1%} time per token; {_drafted(reply)}"
    if report.speculation and (reply := report.speculation.upper_bound):
        yield f"Upper bound of speculation, a loop: {1 / reply.ratio:.2f} times as fast; {_drafted(reply)}"


def _drafted(reply: DraftedReply) -> str:
    return (
        f"{reply.per_token.median * 1e6:,.1f} µs against {reply.plain_per_token.median * 1e6:,.1f}. "
        f"A lookup finds drafts at {reply.found:.1%} of positions, and the first is right at "
        f"{reply.first_right:.1%}. With up to {reply.drafts} a pass, "
        f"the engine checked {reply.drafted:.1f} in a reply and accepted {reply.accepted:.1f}"
    ) + (f", for {reply.tokens_per_round:.2f} tokens a round" if reply.tokens_per_round else "")


def _weights_line(weights: HeldWeights) -> str:
    line = f"Weights, {weights.quantization}: {weights.nbytes / 1e6:,.1f} MB"
    if weights.quantization != "none":
        line += f", {weights.nbytes / weights.bf16_bytes:.1%} of bf16"
    if weights.bf16_matrices is not None:
        line += f"; matrices left in bf16: {len(weights.bf16_matrices)}"
    if weights.escape_rate is not None:
        line += f"; escapes per weight: {weights.escape_rate:.2e}; extended tiles: {weights.extended_tiles:,}"
    return line


def _state_lines(report: Report) -> Iterator[str]:
    for decode in report.decode:
        if state := decode.state:
            yield (
                f"KV and state after {decode.position:,} tokens: {state.held / 1e6:,.1f} MB, "
                f"where the model's shapes predict {state.predicted / 1e6:,.1f}"
            )


def _serving_lines(report: Report) -> Iterator[str]:
    for name, label in _SAMPLING.items():
        if seconds := report.sampling.get(name):
            more = seconds.median / report.sampling["greedy"].median - 1
            yield f"Temperature 0.7, top-p 0.9, {label}: {more:+.1%} time per token against greedy"
    for case, cost in report.schema.items():
        times = f"{cost.under_schema.median * 1e6:,.1f} µs against {cost.free.median * 1e6:,.1f}"
        yield f"Under a JSON schema, {_SCHEMA_CASES[case]}: {cost.ratio:.3f} times a free one; {times}"
    per_token, wait = report.decode[0].per_token, report.first_token[0].wait
    if "http" in per_token:
        more = per_token["http"].median / per_token["legato"].median - 1
        later = wait["http"].median - wait["legato"].median
        yield f"Over HTTP: {more:+.1%} time per token, {later * 1e3:+.2f} ms to the first"
    for name, label in _DIALECTS.items():
        if seconds := report.dialects.get(name):
            ratio = seconds.median / report.dialects["chat"].median
            yield f"A streamed token through {label}: {ratio:.3f} times that through chat completions"
    if prefix := report.cached_prefix:
        prompt = f"{prefix.cached_tokens:,} cached and {prefix.fresh_tokens} new tokens"
        yield f"First token after {prompt}: {prefix.wait.median * 1e3:,.2f} ms"
    if pause := report.pause:
        longest = (
            f"{pause.longest.median * 1e3:,.1f} ms, and {pause.longest.most * 1e3:,.1f} in the worst run"
        )
        yield f"Longest pause of a stream while {pause.prompt_tokens:,} prompt tokens arrive: {longest}"
    if cancel := report.cancel:
        yield f"From closing a stream until the engine is idle: {cancel.median * 1e3:,.2f} ms"


def _kernel_lines(report: Report) -> Iterator[str]:
    if kernel := report.kernel:
        first, cached = kernel.first_compile_seconds, kernel.cached_compile_seconds
        yield f"Compile: {first:.1f} s the first time, {cached:.3f} s from the cache"
        extra, pools = kernel.extra_memory_bytes / 1e9, kernel.pool_bytes / 1e9
        yield f"GPU memory beyond weights and KV: {extra:.2f} GB at the peak; the KV pool has {pools:.2f} GB"


def _side_by_side(report: Report, cases: Callable[[Report], dict[int, _Case]]) -> list[tuple[str, _Case]]:
    """Each format's name with each of its `cases`, in the order of their sizes."""
    found = [(size, name, case) for name, own in report.formats.items() for size, case in cases(own).items()]
    return [(name, case) for _, name, case in sorted(found, key=itemgetter(0))]


def _times(ratio: float | None) -> str:
    return f"{ratio:.3f}x" if ratio else ""


def _spread(seconds: Seconds) -> str:
    """From the fastest run to the slowest, relative to the median."""
    return f"{(seconds.most - seconds.least) / seconds.median:.1%}"


def table_of(rows: list[dict[str, str]], title: str | None = None, caption: str | None = None) -> Table:
    """Each row's cells by heading. A column with nothing in it is left out."""
    table = Table(title=title, caption=caption, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    for heading in headings:
        is_name = heading in ("Runner", "Format", "Case")
        table.add_column(heading, justify="left" if is_name else "right", no_wrap=is_name)
    for row in rows:
        table.add_row(*(row[heading] for heading in headings))
    return table
