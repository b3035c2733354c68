"""One soak: a server for each scenario, and a last one that runs a sample of their requests alone."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from legato.backends.resolve import resolve_model
from legato.bench.client import Client
from legato.bench.dialects import linked_beside
from legato.bench.hardware import hardware
from legato.bench.progress import progress
from legato.bench.server_process import ServerProcess
from legato.bench.vocabulary import made_up_tokenizer
from legato.config import EngineConfig
from legato.engine.cache.pages import pages_for
from legato.engine.memory import Footprint, pool_costs
from legato.engine.prompts.tokenizer import open_tokenizer
from legato.errors import InputError, LegatoError, checks
from legato.oracle.soak.crowd import Crowd, pay_visit
from legato.oracle.soak.replies import Reply
from legato.oracle.soak.report import MIB, Fault, Outcome, Report
from legato.oracle.soak.traffic import ALPHABET, Traffic, Visit
from legato.plan.abi import PAGE_POSITIONS

# What each must have met, beside cancels and schemas, or it has not tested what it is named for.
SCENARIOS = {"default": "cached_tokens", "drafts": "accepted_tokens", "small-cache": "preemptions"}

# Each round's share of the clients and of the tokens. Rounds with few clients are slow, so they are short.
_WARMING_ROUNDS = ((1, 0.22), (1 / 4, 0.02), (1 / 16, 0.01))
_ROUNDS = ((1, 0.25), (1 / 2, 0.15), (1 / 8, 0.03), (3 / 4, 0.12), (1, 0.2))
_MOST_GROWTH = {"cpu": {"host": 32 * MIB}, "cuda": {"host": 128 * MIB, "GPU": 256 * MIB}}
_BUSY = "legato_num_requests_running", "legato_num_requests_waiting", "legato_kv_cache_usage_ratio"
_POLL_SECONDS = 0.02
_CLIENTS_A_CONTEXT = 20  # in the small cache. They share prefixes, so a few each may never fill it.
_MOST_CLIENTS = 256


@dataclass
class Settings:
    tokens: int
    clients: int
    sample: int  # of each scenario's replies
    patience: float  # the seconds of silence that count as a hang
    traffic_seed: int
    scenarios: Sequence[str] = ()

    def __post_init__(self) -> None:
        checks.integer("tokens", self.tokens, 1)
        checks.integer("clients", self.clients, 2, _MOST_CLIENTS)
        checks.integer("sample", self.sample, 1)
        checks.positive("patience", self.patience, 86_400)
        named = [checks.one_of("a scenario", name, tuple(SCENARIOS)) for name in self.scenarios]
        self.scenarios = [*dict.fromkeys(named or SCENARIOS)]


def soak(config: EngineConfig, settings: Settings) -> Report:
    with TemporaryDirectory() as folder:
        return _Soak(config, settings, Path(folder)).run()


class _Soak:
    def __init__(self, config: EngineConfig, settings: Settings, folder: Path) -> None:
        self._settings, self._name = settings, str(config.model)
        self._choice, self._checkpoint, _ = resolve_model(config)
        self._place, spec = torch.device(self._choice.device), self._checkpoint.spec
        # A prompt takes up to half, and must be able to fill a page for the prefix cache.
        context = min(config.max_model_len or spec.max_positions, spec.max_positions)
        self._context = checks.integer("a soak's max_model_len", context, 3 * PAGE_POSITIONS)
        self._config = replace(config, max_model_len=context)
        if open_tokenizer(self._checkpoint) is None:  # a schema needs one
            if spec.vocab < 2 * ALPHABET or not (model := Path(config.model)).is_dir():
                raise InputError(
                    f"a soak needs a tokenizer, or a folder's model of {2 * ALPHABET} tokens or more"
                )
            tokenizer = made_up_tokenizer(spec.vocab, self._checkpoint.end_tokens, ()).inner
            self._config = replace(self._config, model=linked_beside(tokenizer, model, folder))

    def run(self) -> Report:
        outcomes = {name: Outcome() for name in self._settings.scenarios}
        alone = replace(self._config, speculative_config={"method": "none"}, enable_prefix_caching=False)
        with ExitStack() as stack:
            # They import together, and each takes the device only in its turn.
            *servers, last = (
                stack.enter_context(closing(ServerProcess(config)))
                for config in (*map(self._config_of, outcomes), alone)
            )
            samples = [
                self._run_scenario(name, server, outcome)
                for (name, outcome), server in zip(outcomes.items(), servers, strict=True)
            ]
            progress(f"Running {sum(map(len, samples))} of those requests alone")
            client = last.start()
            for sample, outcome in zip(samples, outcomes.values(), strict=True):
                self._compare(client, sample, outcome)
        passed = not any(outcome.faults for outcome in outcomes.values())
        return Report(self._name, self._choice.name, hardware(self._place), outcomes, passed)

    def _config_of(self, scenario: str) -> EngineConfig:
        if scenario == "default":
            return self._config
        # Left to itself, the engine would stop drafting wherever that does not pay.
        drafts: dict[str, Any] = {"method": "ngram", "prompt_lookup_min": 1}
        drafts = {"adaptive": False, **(self._config.speculative_config or drafts)}
        config = replace(self._config, speculative_config=drafts)
        if scenario == "drafts":
            return config
        pages, costs = pages_for(self._context), pool_costs([Footprint.of(self._choice, self._checkpoint)])
        contexts = max(2, self._settings.clients // _CLIENTS_A_CONTEXT)
        return replace(config, kv_cache_memory_bytes=costs.budget_for([pages] * contexts, pages))

    def _run_scenario(self, name: str, server: ServerProcess, outcome: Outcome) -> list[Reply]:
        """Returns the sample of its replies."""
        settings = self._settings
        progress(f"Starting legato serve for the scenario {name}")
        with closing(server):
            client, start = server.start(), time.perf_counter()
            traffic = Traffic(self._context, settings.traffic_seed + [*SCENARIOS].index(name))
            crowd = Crowd(client, traffic, outcome, settings.sample, settings.patience)
            with _noting_faults(outcome):
                warm, end = (
                    self._run_rounds(own, crowd, client, outcome) for own in (_WARMING_ROUNDS, _ROUNDS)
                )
                if not outcome.faults:
                    self._check_growth(warm, end, outcome)
                    _check_coverage(outcome, SCENARIOS[name])
            outcome.seconds = time.perf_counter() - start
            if "Traceback" in (said := server.unread_log()):
                outcome.faults.append(Fault(f"the server logged an exception:\n{said}"))
        return crowd.sample

    def _run_rounds(
        self, rounds: Sequence[tuple[float, float]], crowd: Crowd, client: Client, outcome: Outcome
    ) -> dict[str, int]:
        """Returns the memory in use after them."""
        settings = self._settings
        for of_clients, of_tokens in rounds:
            clients = max(1, round(of_clients * settings.clients))
            crowd.run(clients, max(1, round(of_tokens * settings.tokens / len(settings.scenarios))))
            if outcome.faults:
                return {}
            metrics = self._wait_until_idle(client)
            outcome.cancelled = int(metrics.get("legato_finished_choices_total:cancelled", 0))
            outcome.cached_tokens = int(metrics["legato_prefix_cache_hits_total"])
            outcome.drafted_tokens = int(metrics["legato_spec_decode_num_draft_tokens_total"])
            outcome.accepted_tokens = int(metrics["legato_spec_decode_num_accepted_tokens_total"])
            outcome.preemptions = int(metrics["legato_num_preemptions_total"])
            progress(f"{outcome.tokens:,} tokens, the last of them for {clients} at once")
        if (resident := metrics.get("process_resident_memory_bytes")) is None:
            raise LegatoError("the server cannot report its memory on this system: a soak needs Linux")
        memory = {"host": int(resident)}
        if self._place.type == "cuda":
            free, total = torch.cuda.mem_get_info(self._place)
            memory["GPU"] = total - free
        return memory

    def _wait_until_idle(self, client: Client) -> dict[str, float]:
        """With every client gone, no sequence may be left, and no page. Returns the server's metrics."""
        deadline = time.monotonic() + (patience := self._settings.patience)
        while True:
            metrics = client.metrics(patience)
            if not (busy := ", ".join(f"{name} is {metrics[name]:g}" for name in _BUSY if metrics[name])):
                return metrics
            if time.monotonic() > deadline:
                raise LegatoError(f"{patience:g} s after the last client left, {busy}")
            time.sleep(_POLL_SECONDS)

    def _check_growth(self, warm: dict[str, int], end: dict[str, int], outcome: Outcome) -> None:
        outcome.growth_bytes = {where: end[where] - warm[where] for where in warm}
        for where, most in _MOST_GROWTH[self._place.type].items():
            if (growth := outcome.growth_bytes[where]) >= most:
                raise LegatoError(
                    f"memory on the {where} grew by {growth / MIB:.0f} MiB, and the limit is {most // MIB}"
                )

    def _compare(self, client: Client, sample: list[Reply], outcome: Outcome) -> None:
        with closing(client.connection(self._settings.patience)) as connection:
            for reply in sample:
                outcome.compared += 1
                try:
                    reply.check_against(pay_visit(client, connection, Visit(reply.body)))
                except LegatoError as error:
                    outcome.faults.append(Fault(str(error), reply.body))
                    return


def _check_coverage(outcome: Outcome, own_count: str) -> None:
    if unmet := [name for name in ("cancelled", "schemas", own_count) if not getattr(outcome, name)]:
        raise LegatoError(
            f"it proves too little, as its count of {unmet[0]} is 0: raise --tokens or --clients"
        )


@contextmanager
def _noting_faults(outcome: Outcome) -> Iterator[None]:
    try:
        yield
    except LegatoError as error:
        outcome.faults.append(Fault(str(error)))
