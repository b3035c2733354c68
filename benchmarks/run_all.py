"""Run the `legato bench` commands behind the published figures, and write a JSON file for each model.

They share one process, since importing torch and transformers takes longer than timing a small model.
"""

import argparse
import gc
import importlib
import io
import multiprocessing
import os
import shlex
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from itertools import pairwise
from operator import methodcaller
from pathlib import Path
from typing import TYPE_CHECKING

from legato.bench.progress import progress
from legato.config import QUANTIZATIONS

if TYPE_CHECKING:
    from legato.checkpoint.checkpoint import Checkpoint
    from legato.jit.build import Build

SHAPES = Path(__file__).parent / "shapes"
EVERY_MODEL = "--load-format dummy --repeats 3 --json"
FORMATS = ("lossless", "none", "fp8")  # speculation, serving and the peers go with the first
SMALL, DENSE, EXPERTS = "Llama-3.2-1B", "Qwen3-8B", "Qwen3-30B-A3B"
TINY = "Qwen3-0.6B", "granite-3.1-1b-a400m"
HYBRID, HYBRID_EXPERTS, WINDOWED_EXPERTS = "Qwen3.5-9B", "Qwen3.6-35B-A3B", "gemma-4-26B-A4B"
NEWER = HYBRID, HYBRID_EXPERTS, WINDOWED_EXPERTS, "Qwen3.5-0.8B", "Qwen3.6-27B", "gemma-3-27b", "gemma-4-E4B"
MODELS = {
    **dict.fromkeys((SMALL, DENSE, EXPERTS), FORMATS),
    **dict.fromkeys(("Llama-3.1-8B", "OLMoE-1B-7B", "Qwen2.5-0.5B", *TINY), FORMATS[:2]),
    "Mixtral-8x7B": ("fp8",),
    **dict.fromkeys((*NEWER, "gemma-4-31B", "gpt-oss-20b"), FORMATS[:1]),
}
# The options that each part adds, by model. Every command times one sequence, and the first token.
PARTS = {
    "formats": {},
    "batches": dict.fromkeys((SMALL, DENSE, HYBRID), "--batch 8 --batch 16"),
    "context": dict.fromkeys((SMALL, DENSE, EXPERTS, *TINY), "--position 4096"),
    "speculation": dict.fromkeys((SMALL, DENSE, HYBRID), "--speculation"),
    "first-token": dict.fromkeys((DENSE, HYBRID, HYBRID_EXPERTS, WINDOWED_EXPERTS), "--first-token"),
    "expert-batches": {EXPERTS: "--batch 8 --batch 16"},
    "large-batches": dict.fromkeys((SMALL, DENSE), "--batch 32 --batch 64"),
    "clients": {DENSE: " ".join(f"--clients {2**power}" for power in range(7)) + " --compare cublas"},
    "long-context": dict.fromkeys((SMALL, EXPERTS), "--position 32768"),
    "longest-context": dict.fromkeys((HYBRID, WINDOWED_EXPERTS), "--position 131072"),
    "serving": {SMALL: "--serving all", DENSE: "--serving pause --serving schema"},
    "transformers": {model: "--compare transformers" for model in MODELS if "none" in MODELS[model]},
}
DEFAULT_PARTS = ("formats", "batches", "context", "speculation", "first-token")
# Every command has 32 and 4,096 too.
PROMPTS = " ".join(f"--prompt-tokens {length}" for length in (1, 64, 128, 256, 512, 1024, 2048, 8192))
# These parts have commands of their own, as formats and options by model. targets.py reads their reports.
APART = {
    "four-bit": {
        DENSE: (("int4", "nvfp4", "lossless"), f"--compare int4 --batch 8 {PROMPTS}"),
        **dict.fromkeys(("Qwen3.6-27B", "Llama-3.1-70B", EXPERTS), (("int4",), "--compare int4")),
        **dict.fromkeys(("gpt-oss-20b", "gpt-oss-120b"), (("mxfp4",), "--compare int4")),
    },
    "fp8-kv": {DENSE: (("lossless",), "--kv-cache-dtype fp8 --position 32000")},
}

Model = tuple[str, bool]  # a folder, and whether its KV is FP8


def command(model: str, formats: list[str], parts: Sequence[str]) -> list[str]:
    options = [f"--quantization {name}" for name in formats] + [PARTS[part].get(model, "") for part in parts]
    return ["bench", os.path.relpath(SHAPES / model), *" ".join([*options, EVERY_MODEL]).split()]


def commands_of(
    parts: Sequence[str], models: list[str] | None, only: list[str] | None
) -> dict[str, list[str]]:
    """By the name of each one's report. With `models` or `only`, just those models or formats."""
    shared, commands = [part for part in parts if part in PARTS], {}
    tables = {"": {model: (formats, "") for model, formats in MODELS.items()}} if shared else {}
    for ending, table in (tables | {f"-{part}": APART[part] for part in parts if part in APART}).items():
        for model in (model for model in models or table if model in table):
            usual, options = table[model]
            if formats := [name for name in only or usual if name in usual]:
                commands[model + ending] = command(model, formats, [] if ending else shared) + options.split()
    return commands


def builds(words: list[str]) -> list[tuple[Model, str, int | None, bool]]:
    """What a command needs compiled, as the first arguments of `compile_one`."""
    from legato.plan.abi import MAX_DEPTH, WIDTHS

    formats = [name for option, name in pairwise(words) if option == "--quantization"]
    batches = [int(size) for option, size in pairwise(words) if option in ("--batch", "--clients")]
    widest = next((width for width in WIDTHS if width >= max(batches, default=1)), WIDTHS[-1])
    widths = [*(width for width in WIDTHS if width <= widest), None, 0]
    model = words[1], ("--kv-cache-dtype", "fp8") in pairwise(words)
    plain = [(model, name, width, False) for name in formats for width in widths]
    drafting = [width for width in WIDTHS[1:] if width <= MAX_DEPTH and "--speculation" in words]
    return plain + [(model, formats[0], width, True) for width in drafting]


def compile_kernels(commands: list[list[str]]) -> None:
    """Fill the cache on all cores at once. One after another, the compiles would outlast the timings."""
    import torch

    from legato.backends.choice import choose_backend

    jobs = [job for words in commands for job in builds(words)]
    # Forked, so that they need not import; and before CUDA starts, which does not survive a fork.
    with multiprocessing.get_context("fork").Pool() as pool:
        if (choice := choose_backend("auto")).name == "cuda":
            progress("Compiling the kernels, unless they are cached")
            sms = torch.cuda.get_device_properties(choice.device).multi_processor_count
            decoding = pool.starmap_async(compile_one, [(*job, sms) for job in jobs], chunksize=1)
            shared = {build for job in {job[:2] for job in jobs} for build in op_builds(*job, sms)}
            pool.map(methodcaller("compile"), shared, chunksize=1)
            decoding.get()


def open_dummy(model: Model, quantization: str) -> "Checkpoint":
    from legato.checkpoint.checkpoint import OpenOptions, open_checkpoint

    folder, fp8_kv = model
    return open_checkpoint(folder, "dummy", OpenOptions(fp8_kv=fp8_kv)).with_quantization(quantization)


def op_builds(model: Model, quantization: str, sms: int) -> Iterator["Build"]:
    """The tensor-core kernels of a prompt of any length. Most of them serve several models."""
    from legato.executor.kernels import LENGTHS
    from legato.model.graph import Epilogue, Linear
    from legato.model.spec import AttentionSpec
    from legato.ops import gemm_variant, moe_variant
    from legato.ops.attention_chunk import chunk_build
    from legato.plan.layout import WeightLayout
    from legato.weights.codecs import build_codecs, wanted_codecs

    checkpoint = open_dummy(model, quantization)
    graph, codecs = checkpoint.graph, build_codecs(checkpoint)
    wanted = wanted_codecs(checkpoint, layout := WeightLayout(graph))
    for heads in (node.op for node in graph.of(AttentionSpec)):
        yield chunk_build(heads.head_dim, heads.kv_heads, heads.heads // heads.kv_heads, graph.spec.fp8_kv)
    for node in graph.of(Linear):
        if node.epilogue is Epilogue.EXPERT_GATED:
            yield moe_variant.Variant(codecs, node.op.activation, biased="bias" in node.weights)
        elif node.epilogue not in (Epilogue.EXPERT_RESIDUAL, Epilogue.LOGITS):
            name, gate = node.weights["matrix"].name, node.epilogue is Epilogue.GATED
            shape = layout.matrices[name].rows, wanted[name], node.op.activation if gate else None
            yield from (gemm_variant.best_variant(tokens, *shape, sms) for tokens in LENGTHS)


def compile_one(model: Model, quantization: str, width: int | None, speculative: bool, sms: int) -> None:
    """The decode kernel of that batch width, or for None the kernels of prefill, or for 0 the head alone."""
    from legato.backends.megakernel.build import DecodeBuild, fitted
    from legato.backends.megakernel.head import head_spec
    from legato.executor.build import PrefillBuild
    from legato.plan.abi import NARROW_ROWS
    from legato.plan.planner import plan_unchecked
    from legato.plan.program import Machine
    from legato.weights.codecs import build_codecs

    checkpoint = open_dummy(model, quantization)
    codecs = build_codecs(checkpoint)
    if width is None:
        PrefillBuild(checkpoint.graph, codecs).compile()
    else:  # the command checks the program before it runs
        spec = checkpoint.spec if width else head_spec(checkpoint.spec)
        machine = fitted(Machine(sms), codecs)
        program = plan_unchecked(spec, machine, width=width or NARROW_ROWS, speculative=speculative)
        DecodeBuild(program, codecs).compile()


def run(arguments: list[str], output: Path) -> bool:
    """Whether all of it worked. A report that lacks a part is written too, and names that part."""
    from legato.cli.main import app

    progress(shlex.join(["legato", *arguments]))
    output.unlink(missing_ok=True)  # or an earlier run's figures would pass for this one's
    with redirect_stdout(io.StringIO()) as printed:
        try:
            status = app(arguments, standalone_mode=False)
        except Exception:
            traceback.print_exc()
            status = 1
    if status == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    if report := printed.getvalue().strip():
        output.write_text(report.splitlines()[-1] + "\n")  # a library may have printed before it
    return not status


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to every command.")
    parser.add_argument("folder", type=Path, help="where the JSON files go")
    models = [*MODELS | APART["four-bit"]]
    parser.add_argument("--model", action="append", choices=models, help="only this one; may repeat")
    parser.add_argument(
        "--quantization", action="append", choices=QUANTIZATIONS, help="only this one; may repeat"
    )
    part_help = f"may repeat; by default {', '.join(DEFAULT_PARTS)}"
    parser.add_argument("--part", action="append", choices=[*PARTS, *APART], help=part_help)
    graph_help = "compare this model with the CUDA graph too, which is slow to compile; may repeat"
    parser.add_argument("--graph", action="append", choices=MODELS, default=[], help=graph_help)
    options, extra = parser.parse_known_args()
    commands = commands_of(options.part or DEFAULT_PARTS, options.model, options.quantization)
    for name, words in commands.items():
        words += ["--compare", "graph"] * (name in options.graph) + extra
    if not commands:
        parser.error("none of these models is timed in these formats")
    options.folder.mkdir(parents=True, exist_ok=True)

    progress("Importing")
    importlib.import_module("legato.bench.run")
    gc.freeze()  # each model ends in a collection, which need not walk all of torch
    try:
        compile_kernels([*commands.values()])
    except Exception:  # the command that needs the kernel will try again, and fail alone
        traceback.print_exc()
    failed = [name for name, words in commands.items() if not run(words, options.folder / f"{name}.json")]
    progress(f"Failed, in whole or in part: {', '.join(failed)}" if failed else "Done")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
