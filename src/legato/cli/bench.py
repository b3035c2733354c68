"""legato bench."""

import json
from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Option

from legato.cli import options
from legato.cli.engine_flags import engine_flags, follow_under_torchrun
from legato.config import ModelConfig
from legato.errors import InputError, LegatoError


@engine_flags(ModelConfig, without=["quantization"])
def bench(
    model: Annotated[
        str | None, Argument(metavar="MODEL", help="A Hugging Face hub id or a folder.", show_default=False)
    ] = None,
    ops: Annotated[
        bool, Option("--ops", help="Time legato.ops beside cuDNN and torch, in place of a model.")
    ] = False,
    position: Annotated[
        list[int] | None, Option(help="Also time decoding after a prompt of this length. May repeat.")
    ] = None,
    prompt_tokens: Annotated[
        list[int] | None, Option(help="Also time the first token after a prompt of this length. May repeat.")
    ] = None,
    batch: Annotated[
        list[int] | None, Option(help="Also time this many sequences at once, up to 64. May repeat.")
    ] = None,
    clients: Annotated[
        list[int] | None,
        Option(
            help="Also time this many clients that stream from legato serve at once, up to 64, beside the "
            "same batch with no server. May repeat."
        ),
    ] = None,
    serving: Annotated[
        list[str] | None,
        Option(
            help="Also time sampling (against greedy), schema (a JSON schema against free text), "
            "prefix (a first token from the cache), pause (of a "
            "stream while a long prompt arrives), cancel (until a closed stream's work stops), http (through "
            "legato serve), dialects (its other APIs against chat completions), or all. May repeat."
        ),
    ] = None,
    compare: Annotated[
        list[str] | None,
        Option(
            help="Also time transformers, graph (torch.compile in a CUDA graph), int4 (a step's "
            "matrix products alone, by torch's int4 kernel), or cublas (those of each batch, in bf16). "
            "May repeat."
        ),
    ] = None,
    quantization: Annotated[
        list[str] | None,
        Option(
            help="none, lossless, fp8, int4, nvfp4 or mxfp4. May repeat: each is loaded and timed in turn.",
            show_default="the model's, and after lossless, none",
        ),
    ] = None,
    speculation: Annotated[
        bool,
        Option(
            "--speculation",
            help="Also time passes that check drafts, and replies whose drafts are all wrong or all right.",
        ),
    ] = False,
    first_token: Annotated[
        bool,
        Option(
            "--first-token",
            help="Also time first tokens: by prompt length, after a long cached prefix, of 64 at once, "
            "during a long prefill, and of a chat's next turn.",
        ),
    ] = False,
    url: Annotated[
        str | None,
        Option(
            help="Time MODEL on this OpenAI-compatible server instead. Its key is read from LEGATO_API_KEY."
        ),
    ] = None,
    new_tokens: Annotated[int, Option(help="The tokens that each run generates.")] = 128,
    repeats: Annotated[int, Option(help="The timed runs of each case.")] = 5,
    as_json: options.Json = False,
    **settings: Any,
) -> None:
    """Time a model against the GPU's read ceiling.

    Share is the time of a plain read of the weights and KV that a step needs, over the time per token.
    On a CPU, the comparison is with transformers.
    """
    config = ModelConfig(model or "", **settings)
    if (ops or url) and (unused := sorted(config.non_defaults().keys() - {"device", "load_format"})):
        raise InputError(f"{unused[0]} is for a model that is loaded here, so not with --ops or --url")
    follow_under_torchrun(config)
    if ops:
        if (
            model
            or url
            or position
            or prompt_tokens
            or batch
            or clients
            or serving
            or compare
            or quantization
            or speculation
            or first_token
        ):
            raise InputError("--ops times no model, and takes only --repeats, --device and --json")
        _bench_ops(repeats, config.device, as_json)
        return
    if model is None:
        raise InputError("name a MODEL to time, or pass --ops")

    from legato.bench.table import print_report
    from legato.bench.workload import Workload

    cases = position or (), batch or (), serving or (), compare or ()
    workload = Workload(
        *cases,
        new_tokens,
        repeats,
        quantization or (),
        speculation,
        first_token,
        clients or (),
        prompt_tokens or (),
    )
    if url is None:
        from legato.bench.run import run_benchmark

        report = run_benchmark(config, workload)
    else:
        from legato.bench.remote import run_remote_benchmark

        report = run_remote_benchmark(model, url, workload)
    if as_json:
        print(json.dumps(asdict(report)))
    else:
        print_report(report)
    if report.failures:
        raise LegatoError("; ".join(f"{part} failed: {why}" for part, why in report.failures.items()))


def _bench_ops(repeats: int, device: str, as_json: bool) -> None:
    from legato.bench.ops import print_ops_report, run_ops_benchmark

    report = run_ops_benchmark(repeats, device)
    if as_json:
        print(json.dumps(asdict(report)))
    else:
        print_ops_report(report)
