"""One benchmark of one model: Legato, the read ceiling and the peers, all in the same process."""

import gc
import sys
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext

import torch
from rich.console import Console

from legato.backends.cuda import CudaBackend
from legato.backends.select import choose_backend
from legato.bench.ceiling import ceiling_seconds
from legato.bench.costs import kernel_costs
from legato.bench.hardware import hardware, versions
from legato.bench.report import Decode, FirstToken, Report, Seconds
from legato.bench.runners import graph_runner, legato_runner, transformers_runner
from legato.bench.timing import Runner, Timings, time_runners
from legato.bench.traffic import step_kv_bytes, step_weight_bytes
from legato.checkpoint.checkpoint import Checkpoint, open_checkpoint
from legato.engine import checks
from legato.engine.llm import LLM
from legato.engine.memory import explain_out_of_memory
from legato.errors import InputError

PEERS = ("transformers", "graph")
SHORT_PROMPT = 32
LONG_PROMPT = 4096

_FEWEST_TOKENS = 2  # a time per token needs a first and a last


def run_benchmark(
    model: str,
    *,
    device: str = "auto",
    load_format: str = "auto",
    positions: Sequence[int] = (),
    compare: Collection[str] = (),
    new_tokens: int = 128,
    repeats: int = 5,
) -> Report:
    """Time decoding after a short prompt and after each of `positions`. Peers decode after the short one."""
    checks.integer("new_tokens", new_tokens, _FEWEST_TOKENS)
    checks.integer("repeats", repeats, 1)
    positions = sorted({SHORT_PROMPT, *(checks.integer("a position", p, 1) for p in positions)})
    for peer in compare:
        if peer not in PEERS:
            raise InputError(f"the peer to compare with must be {' or '.join(PEERS)}, not {peer!r}")
    choice = choose_backend(device)
    place = torch.device(choice.device)
    on_gpu = place.type == "cuda"
    if "graph" in compare and not on_gpu:
        raise InputError(f"a CUDA graph needs a GPU, and {choice.reason}")

    checkpoint = open_checkpoint(model, load_format)
    context, limit = positions[-1] + new_tokens, checkpoint.spec.max_positions
    if context > limit:
        raise InputError(
            f"{new_tokens} tokens after position {positions[-1]:,} pass the model's limit of {limit:,}"
        )
    long_prompt = on_gpu and limit >= LONG_PROMPT + _FEWEST_TOKENS  # a CPU would take minutes
    if long_prompt:
        context = max(context, LONG_PROMPT + _FEWEST_TOKENS)
    llm = LLM(model, device=device, load_format=load_format, max_model_len=context)

    with torch.cuda.device(place) if on_gpu else nullcontext(), explain_out_of_memory("benchmarking"):
        benchmark = _Benchmark(llm, checkpoint, new_tokens, repeats, long_prompt)
        benchmark.time_legato(positions)
        # Peers come last, since their memory would count against Legato's.
        costs = kernel_costs(llm._backend) if isinstance(llm._backend, CudaBackend) else None
        benchmark.time_ceilings()
        if on_gpu:
            benchmark.time_peers(compare)
    return Report(
        model=model,
        load_format=load_format,
        backend=llm.backend.name,
        hardware=hardware(place),
        versions=versions(place),
        new_tokens=new_tokens,
        repeats=repeats,
        decode=[benchmark.decode(position) for position in positions],
        first_token=[FirstToken(*item) for item in sorted(benchmark.first_token.items())],
        kernel=costs,
    )


class _Benchmark:
    """Gathers timings, each kind keyed by the prompt's length."""

    def __init__(
        self, llm: LLM, checkpoint: Checkpoint, new_tokens: int, repeats: int, long_prompt: bool
    ) -> None:
        self._llm = llm
        self._checkpoint = checkpoint
        self._device = torch.device(llm.backend.device)
        self._new_tokens = new_tokens
        self._repeats = repeats
        self._long_prompt = long_prompt
        self.first_token: defaultdict[int, dict[str, Seconds]] = defaultdict(dict)
        self._per_token: defaultdict[int, dict[str, Seconds]] = defaultdict(dict)
        self._ceilings: dict[int, float] = {}

    def time_legato(self, positions: Sequence[int]) -> None:
        legato = {"legato": legato_runner(self._llm)}
        # A CPU has no ceiling to stand beside, and its speed drifts: transformers runs turn about.
        beside = self._transformers() if self._device.type == "cpu" else {}
        self._time_prompts(legato | beside)
        for position in positions:
            if position != SHORT_PROMPT:
                self._per_token[position] |= self._time(legato, position, self._new_tokens).per_token

    def time_ceilings(self) -> None:
        if isinstance(backend := self._llm._backend, CudaBackend):
            for position in self._per_token:
                self._ceilings[position] = ceiling_seconds(backend.weights.tiles, *self._bytes(position))

    def time_peers(self, peers: Collection[str]) -> None:
        """One at a time, as each holds its own copy of the weights."""
        if "transformers" in peers:
            self._time_prompts(self._transformers())
            gc.collect()
        if "graph" in peers:
            with Console(stderr=True).status("Compiling and tuning the CUDA graph"):
                graph = graph_runner(self._checkpoint, self._device, SHORT_PROMPT + self._new_tokens)
            timings = self._time({"graph": graph}, SHORT_PROMPT, self._new_tokens)
            self._per_token[SHORT_PROMPT] |= timings.per_token

    def decode(self, position: int) -> Decode:
        per_token, ceiling = self._per_token[position], self._ceilings.get(position)
        share = ceiling and ceiling / per_token["legato"].median
        return Decode(position, sum(self._bytes(position)), per_token, ceiling, share)

    def _bytes(self, position: int) -> tuple[int, int]:
        """Of weights and of KV. The step that makes the first token is not among the timed ones."""
        spec, timed = self._checkpoint.spec, range(position, position + self._new_tokens - 1)
        return step_weight_bytes(spec), step_kv_bytes(spec, timed)

    def _transformers(self) -> dict[str, Runner]:
        with Console(stderr=True).status("Loading the model into transformers"):
            return {"transformers": transformers_runner(self._checkpoint, self._device)}

    def _time_prompts(self, runners: Mapping[str, Runner]) -> None:
        timings = self._time(runners, SHORT_PROMPT, self._new_tokens)
        self._per_token[SHORT_PROMPT] |= timings.per_token
        self.first_token[SHORT_PROMPT] |= timings.first_token
        if self._long_prompt:
            self.first_token[LONG_PROMPT] |= self._time(runners, LONG_PROMPT, _FEWEST_TOKENS).first_token

    def _time(self, runners: Mapping[str, Runner], prompt_tokens: int, new_tokens: int) -> Timings:
        # A plain line: a spinner's thread would take the interpreter from the one being timed.
        print(f"Timing {' and '.join(runners)} after {prompt_tokens:,} prompt tokens", file=sys.stderr)
        return time_runners(runners, self._checkpoint.spec.vocab, prompt_tokens, new_tokens, self._repeats)
