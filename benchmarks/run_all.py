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
from contextlib import redirect_stdout
from itertools import pairwise
from pathlib import Path

from legato.bench.progress import progress

SHAPES = Path(__file__).parent / "shapes"
EVERY_MODEL = "--load-format dummy --compare transformers --json"
BATCHES = "--batch 8 --batch 16 --batch 32 --batch 64"
MODELS = {
    "Llama-3.2-1B": f"--position 4096 --position 32768 {BATCHES} --serving all",
    "Qwen3-30B-A3B": "--position 32768 --batch 8 --repeats 3",
    "Qwen3-8B": f"{BATCHES} --serving pause --repeats 3",
    "Llama-3.1-8B": "--repeats 3",
    "OLMoE-1B-7B": "",
    "Qwen3-0.6B": "",
    "Qwen2.5-0.5B": "",
}


def command(model: str, extra: list[str]) -> list[str]:
    return ["bench", os.path.relpath(SHAPES / model), *f"{MODELS[model]} {EVERY_MODEL}".split(), *extra]


def compile_kernels(models: list[str]) -> None:
    """Fill the cache on all cores at once. One after another, the compiles would outlast the timings."""
    import torch

    from legato.backends.select import choose_backend
    from legato.plan.abi import WIDTHS

    jobs = []
    for model in models:
        words = MODELS[model].split()
        batches = [int(size) for option, size in pairwise(words) if option == "--batch"]
        widest = next((width for width in WIDTHS if width >= max(batches, default=1)), WIDTHS[-1])
        jobs += [(model, width) for width in WIDTHS if width <= widest]
    jobs += [(model, None) for model in models]
    # Forked, so that they need not import; and before CUDA starts, which does not survive a fork.
    with multiprocessing.get_context("fork").Pool(min(len(jobs), os.cpu_count() or 1)) as pool:
        if (choice := choose_backend("auto")).name == "cuda":
            progress(f"Compiling {len(jobs)} kernels, unless they are cached")
            sms = torch.cuda.get_device_properties(choice.device).multi_processor_count
            pool.starmap(compile_one, [(*job, sms) for job in jobs], chunksize=1)


def compile_one(model: str, width: int | None, sms: int) -> None:
    """The decode kernel of that batch width, or for None the kernels of prefill."""
    from legato.backends.prefill_kernels import compile_prefill
    from legato.checkpoint.checkpoint import open_checkpoint
    from legato.jit.compiler import compile_kernel
    from legato.jit.header import DECODE_ENTRY, decode_header
    from legato.plan.planner import plan
    from legato.plan.program import Machine

    spec = open_checkpoint(SHAPES / model, "dummy").spec
    if width is None:
        compile_prefill(spec)
    else:
        compile_kernel(DECODE_ENTRY, decode_header(plan(spec, Machine(sms), width=width)))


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
    parser.add_argument("--model", action="append", choices=MODELS, help="only this one; may repeat")
    graph_help = "compare this model with the CUDA graph too, which is slow to compile; may repeat"
    parser.add_argument("--graph", action="append", choices=MODELS, default=[], help=graph_help)
    options, extra = parser.parse_known_args()
    models = options.model or list(MODELS)
    options.folder.mkdir(parents=True, exist_ok=True)

    progress("Importing")
    importlib.import_module("legato.bench.run")
    gc.freeze()  # each model ends in a collection, which need not walk all of torch
    try:
        compile_kernels(models)
    except Exception:  # the command that needs the kernel will try again, and fail alone
        traceback.print_exc()
    failed = []
    for model in models:
        graph = ["--compare", "graph"] * (model in options.graph)
        if not run(command(model, graph + extra), options.folder / f"{model}.json"):
            failed.append(model)
    progress(f"Failed, in whole or in part: {', '.join(failed)}" if failed else "Done")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
