"""How many drafts a trained model accepts, and what the engine's policy would make of them on an H100.

Speculation never changes a token, so each reply is generated once, greedily, on any device. The engine's own
scheduler then replays it, with the model priced as `--shape`. No figure depends on this machine's speed.
"""

import argparse
import json
import tomllib
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import groupby
from pathlib import Path

import numpy as np
import torch

from legato import LLM, SamplingParams
from legato.backends.protocol import (
    Backend,
    Lookup,
    PrefillOutput,
    SampledToken,
    SamplingMetadata,
    StepOutput,
)
from legato.backends.sampling.lookup import find_drafts
from legato.checkpoint.checkpoint import open_checkpoint
from legato.config import EngineConfig
from legato.engine.cache.manager import CacheManager
from legato.engine.cache.pages import pages_for
from legato.engine.decoder import Decoder
from legato.engine.memory import Footprint
from legato.engine.prefill_budget import PrefillBudget
from legato.engine.request import Request
from legato.engine.scheduler import Scheduler
from legato.engine.sequence_group import SequenceGroup
from legato.engine.spec_decode.config import SpeculativeConfig
from legato.engine.spec_decode.costs import Costs
from legato.engine.spec_decode.draft_model import DraftModelDecoder
from legato.engine.spec_decode.drafter import Drafter
from legato.engine.spec_decode.length_policy import DraftLengthPolicy
from legato.engine.spec_decode.ngram import NgramDecoder
from legato.model.build import build_graph
from legato.plan.abi import MAX_ROWS
from legato.plan.layout import WeightLayout

HERE = Path(__file__).parent
NEW_TOKENS = 100
CONTEXT = 1024
RAW_DRAFTS = 7
STOP_LAG = 2  # the passes that the kernel may still run once it is asked to stop


@dataclass
class Transcript:
    task: str
    prompt: list[int]
    reply: list[int]
    guesses: list[int] | None = None  # the draft model's, for each token of the reply


@dataclass
class Work:
    plain_steps: int = 0
    launches: int = 0
    prefills: int = 0
    passes: Counter[tuple[int, int]] = field(default_factory=Counter)  # by depth, and by the drafts found
    accepted: int = 0

    @property
    def drafted(self) -> int:
        return sum(drafts * count for (_, drafts), count in self.passes.items())


def record(model: str, draft: str | None) -> list[Transcript]:
    tasks = tomllib.loads((HERE / "acceptance_prompts.toml").read_text())
    llm, params = LLM(model, max_model_len=CONTEXT), SamplingParams(temperature=0, max_tokens=NEW_TOKENS)
    transcripts = []
    for task, prompts in tasks.items():
        for result in llm.chat([[{"role": "user", "content": prompt}] for prompt in prompts], params):
            transcripts.append(Transcript(task, result.prompt_token_ids, result.outputs[0].token_ids))
    if draft:
        # A draft counts only if all before it were right, so the draft model need only read the true text.
        llm, params = LLM(draft, max_model_len=CONTEXT), SamplingParams(max_tokens=1, prompt_logprobs=1)
        for each in transcripts:
            (result,) = llm.generate({"prompt_token_ids": each.prompt + each.reply}, params)
            scores = result.prompt_logprobs[len(each.prompt) :]
            each.guesses = [next(token for token in entry if entry[token].rank == 1) for entry in scores]
    return transcripts


class Replay(Backend):
    """Says `text` to a lone sequence, and counts the work that the kernel would do."""

    device = torch.device("cpu")
    max_rows = MAX_ROWS

    def __init__(self) -> None:
        self.text: list[int] = []
        self.work = Work()

    def prefill_batch(self, inputs, should_stop=None) -> list[PrefillOutput]:
        self.work.prefills += 1
        following = (each.sample and self.text[each.sample.row.position + 1] for each in inputs)
        return [PrefillOutput(None if token is None else SampledToken(token), []) for token in following]

    def decode_batch(self, seqs, steps, should_stop=None, seconds=None) -> Iterator[list[SampledToken]]:
        for (run,) in self.passes(seqs[0].row.position + 1, steps, 0, lambda _: [], should_stop):
            yield run.samples

    def speculate(self, seqs, drafting, tokens, should_stop=None, seconds=None) -> Iterator[list[StepOutput]]:
        start = seqs[0].row.position + 1
        if isinstance(drafting, Lookup):
            yield from self.passes(start, tokens, drafting.drafts, self.looking_up(drafting), should_stop)
        else:
            yield next(self.passes(start, tokens, len(drafting[0]), lambda _: drafting[0], None))

    def looking_up(self, lookup: Lookup) -> Callable[[int], list[int]]:
        return lambda at: find_drafts(self.text[:at], lookup)

    def passes(self, at, tokens, depth, drafts_at, should_stop) -> Iterator[list[StepOutput]]:
        end, lag = at + tokens, 0
        self.work.launches += 1
        while at < end and lag <= STOP_LAG:
            drafts = drafts_at(at)[: end - at - 1]
            accepted = next((i for i, draft in enumerate(drafts) if draft != self.text[at + i]), len(drafts))
            if depth:
                self.work.passes[depth, len(drafts)] += 1
                self.work.accepted += accepted
            else:
                self.work.plain_steps += 1
            yield [
                StepOutput([SampledToken(token) for token in self.text[at : at + accepted + 1]], len(drafts))
            ]
            at += accepted + 1
            lag += bool(should_stop and should_stop())


def always_drafting(transcripts: Sequence[Transcript], lookup: Lookup | None) -> Work:
    replay = Replay()
    for each in transcripts:
        replay.text, guesses = each.prompt + each.reply, each.prompt + (each.guesses or [])
        drafts_at = (
            replay.looking_up(lookup) if lookup else lambda at, text=guesses: text[at : at + RAW_DRAFTS]
        )
        list(replay.passes(len(each.prompt), len(each.reply), RAW_DRAFTS, drafts_at, None))
    return replay.work


def by_the_policy(
    transcripts: Sequence[Transcript], target: Footprint, draft: Footprint | None
) -> tuple[Work, Work]:
    """The work of the model and of its draft, for one request after another, with the default settings."""
    backend, draft_backend, config = Replay(), Replay(), SpeculativeConfig()
    engine = EngineConfig("replay", max_num_seqs=1, enable_prefix_caching=False)
    cache = CacheManager(build_graph(target.spec).states, pages_for(CONTEXT), engine)
    budget = PrefillBudget.of(target.spec, torch.device("cuda"))
    decoder: Decoder = NgramDecoder(backend, config.lookup(target.spec), Costs(target))
    if draft:
        drafter = Drafter(draft_backend, cache, draft.spec.vocab, CONTEXT)
        policy = DraftLengthPolicy(Costs(target), Costs(draft))
        decoder = DraftModelDecoder(backend, drafter, config.most_drafts(target.spec), policy, budget)
    scheduler = Scheduler(decoder, cache, budget, engine)
    for each in transcripts:
        backend.text, draft_backend.text = each.prompt + each.reply, each.prompt + (each.guesses or [])
        sampling = SamplingMetadata(target.spec.vocab)
        prompt = array("I", each.prompt)
        request = Request(None, prompt, len(each.reply), SamplingParams(), sampling, None, None)
        scheduler.add([SequenceGroup(request, callback=lambda events: None)])
        while scheduler.busy:
            scheduler.step(lambda: False)
    return backend.work, draft_backend.work


def derived_speed_up(work: Work, draft: Work, replies: int, times: argparse.Namespace) -> float:
    """Of the decoding, which plainly takes one launch a reply. The target's prefill is left out of both."""
    drafts, microseconds = zip(*sorted(times.pass_us), strict=True)
    spent = work.plain_steps * times.step_us + (work.launches + draft.launches) * times.launch_us
    spent += sum(count * np.interp(found, drafts, microseconds) for (_, found), count in work.passes.items())
    spent += draft.plain_steps * times.draft_step_us + draft.prefills * times.draft_prefill_us
    tokens = work.plain_steps + work.passes.total() + work.accepted
    return (tokens * times.step_us + replies * times.launch_us) / spent


def table(transcripts: Sequence[Transcript], arguments: argparse.Namespace) -> Iterator[list[object]]:
    target = footprint(arguments.shape)
    draft = footprint(arguments.draft_shape) if arguments.draft else None
    default = SpeculativeConfig().lookup(target.spec)
    lookup = None if draft else Lookup(RAW_DRAFTS, default.shortest, default.longest)
    heading = ["Task", "Tokens", "Raw: accepted", "Raw: tokens a pass", "Accepted", "Tokens a pass"]
    heading += ["Plain steps", "Passes by depth", "Launches"]
    heading += ["Draft steps", "Draft launches", "Draft prefills"] * bool(draft)
    yield heading + ["Derived speed-up"] * bool(arguments.step_us)
    for task, group in groupby(transcripts, key=lambda each: each.task):
        replies = list(group)
        tokens, raw = sum(len(each.reply) for each in replies), always_drafting(replies, lookup)
        work, drafting = by_the_policy(replies, target, draft)
        depths = Counter(depth for depth, _ in work.passes.elements())
        row: list[object] = [task, tokens]
        for each in (raw, work):
            row.append(f"{each.accepted / each.drafted:.0%}" if each.drafted else "-")
            row.append(f"{tokens / (each.plain_steps + each.passes.total()):.2f}")
        by_depth = ", ".join(f"{count} of {depth}" for depth, count in sorted(depths.items()))
        row += [work.plain_steps, by_depth or "none", work.launches]
        row += [drafting.plain_steps, drafting.launches, drafting.prefills] * bool(draft)
        if arguments.step_us:
            row.append(f"{derived_speed_up(work, drafting, len(replies), arguments):.2f}")
        yield row


def footprint(shape: str) -> Footprint:
    spec = open_checkpoint(HERE / "shapes" / shape, "dummy").spec
    return Footprint(spec, WeightLayout(build_graph(spec)).nbytes)


def parse_arguments() -> argparse.Namespace:
    def pass_time(text: str) -> tuple[int, float]:
        drafts, microseconds = text.split("=")
        return int(drafts), float(microseconds)

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--draft", help="a draft model; without one, drafts are n-grams")
    parser.add_argument(
        "--transcripts", type=Path, help="a JSON file to read the replies from, or keep them in"
    )
    parser.add_argument("--shape", default="Qwen3-8B", help="the folder in shapes/ to price the model as")
    parser.add_argument("--draft-shape", default="Qwen3-0.6B", help="and the draft model")
    times = parser.add_argument_group("microseconds on a GPU, from which a speed-up is derived")
    times.add_argument("--step-us", type=float, help="a plain step")
    times.add_argument("--pass-us", type=pass_time, nargs="+", metavar="DRAFTS=US", help="interpolated")
    times.add_argument("--launch-us", type=float, default=Costs.launch())
    times.add_argument("--draft-step-us", type=float, default=0)
    times.add_argument("--draft-prefill-us", type=float, default=0)
    arguments = parser.parse_args()
    if bool(arguments.step_us) != bool(arguments.pass_us):
        parser.error("--step-us and --pass-us go together")
    if arguments.step_us and arguments.draft and not (arguments.draft_step_us and arguments.draft_prefill_us):
        parser.error("a speed-up with --draft needs --draft-step-us and --draft-prefill-us")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    saved, models = arguments.transcripts, [arguments.model, arguments.draft]
    if saved and saved.exists():
        content = json.loads(saved.read_text())
        if content["models"] != models and [content["models"][0], None] != models:
            raise SystemExit(f"{saved} holds the replies of {content['models']}, not of {models}")
        transcripts = [Transcript(**each) for each in content["transcripts"]]
    else:
        transcripts = record(*models)
        if saved:
            saved.write_text(json.dumps({"models": models, "transcripts": list(map(asdict, transcripts))}))
    heading, *rows = table(transcripts, arguments)
    for row in (heading, ["---"] * len(heading), *rows):
        print("|", " | ".join(map(str, row)), "|")


if __name__ == "__main__":
    main()
