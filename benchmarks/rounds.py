"""Times a round of each trained draft against a plain step of its model, and holds it to an H100's target.

The drafts have published shapes and random weights, so this says nothing of their acceptance.
"""

import argparse
import gc
import statistics
import time
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from legato import LLM, LegatoError
from legato.backends.protocol import SamplingMetadata, SequenceInput, Trained
from legato.backends.rewinding import rewinding
from legato.bench.passes import drafting_launch, step_seconds
from legato.bench.progress import progress
from legato.bench.runners import greedy
from legato.bench.workload import SHORT_PROMPT, Prompts
from legato.engine.scheduler import Scheduler

HERE = Path(__file__).parent
TOKENS, REPEATS = 32, 3
PROMPT_LENGTHS = SHORT_PROMPT, 1024
FIRST_TOKEN_TARGET, PLAIN_STEP_TARGET = 1.1, 1.03  # with a draft loaded, over those without


class Case(NamedTuple):
    model: str
    draft: str  # a folder of draft_shapes, or "mtp"
    drafts: int
    target: float
    unit: str = "steps"
    quantization: str | None = None  # of the model and its draft


CASES = {
    "dflash": Case("Qwen3-8B", "Qwen3-8B-DFlash", 7, 1.32),
    "dflash-16": Case("Qwen3-8B", "Qwen3-8B-DFlash", 15, 1.45),
    "dspark": Case("Qwen3-8B", "Qwen3-8B-DSpark", 7, 1.32),
    "dspark-int4": Case("Qwen3-8B", "Qwen3-8B-DSpark", 7, 2950, "µs", "int4"),
    "eagle3": Case("Qwen3-8B", "Qwen3-8B-EAGLE3", 3, 1.25),
    "mtp": Case("Qwen3.6-27B", "mtp", 3, 1.28),
}


class Times(NamedTuple):
    """Medians, in seconds."""

    step: float
    round: float
    first_tokens: list[float]  # for each of PROMPT_LENGTHS


def launches(scheduler: Scheduler, prompt: list[int], drafts: int) -> tuple[float, float]:
    """A step and a round, on the engine's thread. Each launch makes the same greedy tokens."""
    backend, steps, rounds = scheduler.backend, [], []
    with scheduler.borrow(len(prompt) + TOKENS + drafts) as scratch:
        backend.prefill(scratch.row(0), prompt[:-1])
        seq = SequenceInput(scratch.row(len(prompt) - 1), prompt, SamplingMetadata(backend.graph.spec.vocab))
        with rewinding(backend, [seq.row]) as rewind:
            for _ in range(REPEATS):
                rewind()
                steps.append(step_seconds(backend, [seq], TOKENS))
                rewind()
                rounds.append(drafting_launch(backend, seq, TOKENS, Trained(drafts)).seconds if drafts else 0)
    return statistics.median(steps), statistics.median(rounds)


def first_token(llm: LLM, prompt: list[int]) -> float:
    sent = time.perf_counter()
    llm.generate({"prompt_token_ids": prompt}, greedy(1), use_tqdm=False)
    return time.perf_counter() - sent


@cache
def measure(
    model: str,
    quantization: str | None,
    device: str,
    draft: str = "",
    drafts: int = 0,
    held: str | None = None,
) -> Times:
    """`held` is the draft's quantization."""
    progress(f"Timing {model} with {draft or 'no draft'}")
    source = {"method": "mtp"} if draft == "mtp" else {"model": HERE / "draft_shapes" / draft}
    config = source | {"num_speculative_tokens": drafts, "quantization": held}
    llm = LLM(
        HERE / "shapes" / model,
        device=device,
        load_format="dummy",
        quantization=quantization,
        max_model_len=2 * PROMPT_LENGTHS[-1],
        max_num_seqs=1,
        speculative_config=config if draft else {"method": "none"},
    )
    try:
        prompts, engine = Prompts(range(100), seed=0), llm._engine
        times = engine.call(partial(launches, engine.scheduler, prompts.fresh(SHORT_PROMPT), drafts)).result()
        waits = [[first_token(llm, prompts.fresh(n)) for _ in range(1 + REPEATS)] for n in PROMPT_LENGTHS]
        return Times(*times, [statistics.median(own[1:]) for own in waits])  # the first may compile
    finally:
        llm.close()


def rows(case: Case, device: str, held: str | None) -> list[tuple[str, float, float]]:
    """What was timed, its target, and its figure."""
    gc.collect()  # the last model's memory
    own = measure(case.model, case.quantization, device, case.draft, case.drafts, held or case.quantization)
    gc.collect()
    plain = measure(case.model, case.quantization, device)
    unit = plain.step if case.unit == "steps" else 1e-6
    waits = zip(PROMPT_LENGTHS, own.first_tokens, plain.first_tokens, strict=True)
    return [
        (f"a round of {own.round * 1e6:,.0f} µs, in {case.unit}", case.target, own.round / unit),
        (f"a plain step, over {plain.step * 1e6:,.0f} µs", PLAIN_STEP_TARGET, own.step / plain.step),
        *(
            (f"first token after {n:,}, over {b * 1e3:.1f} ms", FIRST_TOKEN_TARGET, a / b)
            for n, a, b in waits
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="only this one; may repeat")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--draft-quantization", help="in place of the default, such as none or fp8")
    options, refused = parser.parse_args(), []
    print("| Case | With the draft loaded | Target | Measured | Met |\n|---|---|--:|--:|---|")
    for name in options.case or CASES:
        try:
            for what, target, figure in rows(CASES[name], options.device, options.draft_quantization):
                met = "yes" if figure <= target else "no"
                print(f"| {name} | {what} | {target:,} | {figure:,.3f} | {met} |", flush=True)
        except LegatoError as error:
            refused.append(f"{name}: {error}")
    parser.exit(bool(refused), "".join(f"{line}\n" for line in refused))


if __name__ == "__main__":
    main()
