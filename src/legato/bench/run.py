"""One benchmark of one model: Legato, its read ceiling, its server and its peers, in the same run."""

from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from legato.backends.choice import BackendChoice, choose_backend
from legato.backends.resolve import resolve_model
from legato.bench import dialects, passes, schema, serving, speculation
from legato.bench.client import Client
from legato.bench.clients import time_clients
from legato.bench.costs import release_memory
from legato.bench.cublas_products import time_cublas_products
from legato.bench.first_token import Sizes
from legato.bench.hardware import hardware, versions
from legato.bench.int4_products import time_int4_products
from legato.bench.legato_cases import LegatoCases
from legato.bench.progress import progress
from legato.bench.report import Report, Runs
from legato.bench.runners import graph_runner, transformers_runner
from legato.bench.server_process import ServerProcess
from legato.bench.timing import Runners, Stopwatch
from legato.bench.workload import (
    FEWEST_TOKENS,
    LONG_PROMPT,
    LONGEST_BATCH_PROMPT,
    MAX_BATCH,
    SHORT_PROMPT,
    Prompts,
    Workload,
)
from legato.config import EngineConfig, ModelConfig
from legato.engine.cache.pages import pages_for
from legato.engine.llm import LLM
from legato.engine.memory import Footprint, explain_out_of_memory, fit_context, pool_costs
from legato.engine.prompts.tokenizer import open_tokenizer
from legato.errors import DeviceError, InputError
from legato.model.cost import BF16_BYTES, parameter_count

_TRANSFORMERS_RUNS = Runs(new_tokens=16, repeats=3)  # on a GPU, where each of its tokens takes many of ours
_SPARE_PAGES = 2  # for each sequence, so that none ever waits or is preempted for want of one
_NO_DRAFTS: dict[str, Any] = {"speculative_config": {"method": "none"}}  # a token is to be a step
_LIBRARY_BYTES = 500 * 10**6  # cuBLAS and its like keep workspaces that outlive a model


def run_benchmark(config: ModelConfig, workload: Workload) -> Report:
    benchmark = _Benchmark(config, workload)
    with explain_out_of_memory("benchmarking"):
        benchmark.run()
    return benchmark.report


class _Benchmark:
    """On a GPU, one copy of the weights is loaded at a time, since a second may not fit."""

    def __init__(self, config: ModelConfig, workload: Workload) -> None:
        workload = replace(workload, batches=[*workload.batches, *workload.clients])  # to stand beside them
        self._config, self._workload = config, workload
        asked = [replace(config, quantization=name) for name in workload.quantizations]  # which checks each
        choice, first, self._checkpoint = resolve_model(asked[0] if asked else config)
        default = [first.quantization, "none"] if first.quantization == "lossless" else [first.quantization]
        self._choice, self._quantizations = choice, workload.quantizations or default
        self._spec = spec = self._checkpoint.spec
        self._place = place = torch.device(choice.device)
        self._on_gpu = place.type == "cuda"
        if self._on_gpu and spec.max_positions >= LONG_PROMPT + FEWEST_TOKENS:  # a CPU would take minutes
            self._workload = replace(workload, prompts=[*workload.prompts, LONG_PROMPT])
        self._check_peers(choice)
        self._context = self._longest_context()
        setting = (str(config.model), config.load_format, choice.name, hardware(place), versions(place))
        self._new_report = partial(
            Report,
            *setting,
            workload.new_tokens,
            workload.repeats,
            kv_cache_dtype=config.kv_cache_dtype,
            split=choice.split,
            ranks_on_device=choice.ranks_on_device,
        )
        self.report = self._new_report()
        self._stopwatch = Stopwatch(self.report, Prompts(range(spec.vocab), seed=0))

    def run(self) -> None:
        workload, servers = self._workload, {}
        timers = {"http": self._time_http, "dialects": self._time_dialects, "clients": self._time_clients}
        served = [case for case in timers if case in workload.serving] + ["clients"] * bool(workload.clients)
        with ExitStack() as stack:
            if self._on_gpu:
                stack.enter_context(torch.cuda.device(self._place))
                for case in served:
                    servers[case] = self._server(case, stack)  # it imports while we work; a CPU has no room
            self._time_legato(self._quantizations[0], workload, self.report, with_peers=True)
            self._time_other_formats()
            for case in served:
                progress("Starting legato serve")
                with (
                    self.report.attempt(case),
                    closing(servers.get(case) or self._server(case, stack)) as server,
                ):
                    timers[case](server.start())
            peers = {
                "int4": self._time_int4,
                "cublas": self._time_cublas,
                "transformers": self._time_transformers,
                "graph": self._time_graph,
            }
            for peer, time_peer in peers.items():
                if self._on_gpu and peer in workload.compare:
                    with self.report.attempt(peer):
                        time_peer()
                    release_memory(self._place)

    def _check_peers(self, choice: BackendChoice) -> None:
        peers = set(self._workload.compare)
        if "cublas" in peers and not self._workload.batches:
            raise InputError("cuBLAS is timed beside each batch: pass --batch or --clients")
        if peers & {"graph", "cublas"} and self._spec.experts:
            raise InputError(f"the CUDA graph runs dense models only, and {self._config.model} has experts")
        if not self._on_gpu and peers & {"graph", "int4", "cublas"}:
            raise InputError(f"a CUDA graph needs a GPU, and {choice.reason}")

    def _longest_context(self) -> int:
        workload, limit = self._workload, self._spec.max_positions
        position = max(*workload.positions, LONGEST_BATCH_PROMPT if workload.batches else 0)
        tokens = workload.new_tokens
        if workload.speculation:
            position, tokens = max(position, speculation.REPLY_PROMPT), tokens + max(passes.DRAFTS)
        replies = [(position, tokens), *((length, FEWEST_TOKENS) for length in workload.prompts)]
        for start, count in replies:
            if start + count > limit:
                raise InputError(
                    f"{count} tokens after position {start:,} pass the model's limit of {limit:,}"
                )
        # These cases shorten their prompts for a model that has no room for them.
        wishes = {
            "schema": schema.PROMPT + tokens,
            "prefix": serving.PREFIX_CONTEXT,
            "pause": serving.ARRIVING_PROMPT + 1,
            "cancel": serving.PAUSED_CONTEXT,
        }
        contexts = [min(wish, limit) for case, wish in wishes.items() if case in workload.serving]
        if workload.first_token:
            contexts.append(Sizes.of(limit, self._on_gpu).context)
        return max([*map(sum, replies), *contexts])

    def _kv_bytes(self) -> int:
        """What the largest case needs, where the engine by itself would take most of the card."""
        workload = self._workload
        cases = [
            [self._context, serving.PAUSED_CONTEXT * ("pause" in workload.serving)],
            [self._context, *[SHORT_PROMPT] * MAX_BATCH] * workload.first_token,
            [LONGEST_BATCH_PROMPT + workload.new_tokens] * max(workload.batches, default=0),
            [schema.PROMPT + workload.new_tokens] * schema.BATCH * ("schema" in workload.serving),
        ]
        costs = pool_costs([Footprint.of(self._choice, self._checkpoint)])
        pages = ([pages_for(length) + _SPARE_PAGES for length in lengths] for lengths in cases if lengths)
        return max(costs.budget_for(own, pages_for(self._context)) for own in pages)

    def _time_other_formats(self) -> None:
        workload = replace(self._workload, serving=(), speculation=False, first_token=False)
        for quantization in self._quantizations[1:]:
            report = self._new_report()
            with self.report.attempt(f"quantization {quantization}"):
                self._time_legato(quantization, workload, report, with_peers=False)
                self.report.other_formats.append(report)
            self.report.failures |= {f"{part} ({quantization})": why for part, why in report.failures.items()}
        self.report.compare_formats()

    def _time_legato(self, quantization: str, workload: Workload, report: Report, with_peers: bool) -> None:
        held = release_memory(self._place)
        prompts = Prompts(range(self._spec.vocab), seed=0)
        cases = LegatoCases(self._load(quantization), workload, report, prompts)
        # A CPU has no ceiling to stand beside, and its speed drifts: transformers runs turn about.
        beside = self._transformers() if with_peers and not self._on_gpu else {}
        cases.measure(beside)
        del cases
        left = release_memory(self._place) - held
        progress("Freed the model" + f", but for {left / 1e9:.2f} GB of GPU memory" * self._on_gpu)
        with report.attempt("freeing the model"):
            if left > max(_LIBRARY_BYTES, BF16_BYTES * parameter_count(self._checkpoint.graph) // 4):
                raise DeviceError(f"{left / 1e9:.2f} GB of GPU memory outlived it")

    def _load(self, quantization: str) -> LLM:
        progress(f"Loading {self._config.model} with quantization {quantization}")
        options = vars(replace(self._config, quantization=quantization)) | _NO_DRAFTS
        return LLM(**options, max_model_len=self._context, kv_cache_memory_bytes=self._kv_bytes())

    def _time_http(self, client: Client) -> None:
        self._stopwatch.short_prompt({"http": client.run}, self._workload.runs)

    def _time_dialects(self, client: Client) -> None:
        self.report.dialects = dialects.time_dialects(client, self._workload.runs)

    def _time_clients(self, client: Client) -> None:
        prompts = Prompts(range(self._spec.vocab), seed=0)
        time_clients(client.run_batch, prompts, self._workload.clients, self.report)

    def _server(self, case: str, stack: ExitStack) -> ServerProcess:
        """It is sized for its case, so it need not compile other batches or warm up long prompts."""
        options = vars(replace(self._config, quantization=self._quantizations[0]))
        context, streams = SHORT_PROMPT + self._workload.new_tokens, 1
        if case == "clients":
            context, streams = LONGEST_BATCH_PROMPT + self._workload.new_tokens, max(self._workload.clients)
        if case == "dialects":
            context = min(context + dialects.CHAT_PROMPT, self._spec.max_positions)
        model = Path(self._config.model)
        if case != "http" and model.is_dir() and open_tokenizer(self._checkpoint) is None:
            folder = Path(stack.enter_context(TemporaryDirectory()))
            options["model"] = dialects.with_tokenizer(model, self._spec.vocab, folder)
        config = EngineConfig(**options, **_NO_DRAFTS, max_model_len=context, max_num_seqs=streams)
        return stack.enter_context(closing(ServerProcess(config)))

    def _transformers(self) -> Runners:
        progress("Loading the model into transformers")
        if not self._on_gpu:  # where running out of memory kills the process
            fit_context(choose_backend("cpu"), self._checkpoint, self._context)
        return {"transformers": transformers_runner(self._checkpoint, self._place)}

    def _time_transformers(self) -> None:
        asked, most = self._workload.runs, _TRANSFORMERS_RUNS
        runs = Runs(min(asked.new_tokens, most.new_tokens), min(asked.repeats, most.repeats))
        self.report.transformers_runs = runs
        peer = self._transformers()
        self._stopwatch.short_prompt(peer, runs)
        self._stopwatch.first_tokens(self._workload.prompts, peer, runs.repeats)

    def _time_int4(self) -> None:
        progress("Timing torch's int4 products")
        seconds = time_int4_products(self._checkpoint.graph, self._place, self._workload.repeats)
        self.report.add_decode(SHORT_PROMPT, {"int4": seconds})

    def _time_cublas(self) -> None:
        progress("Timing cuBLAS's products")
        batches = self.report.batches
        sizes = [batch.sequences for batch in batches]
        times = time_cublas_products(self._checkpoint.graph, self._place, sizes, self._workload.repeats)
        for batch, seconds in zip(batches, times, strict=True):
            batch.cublas = seconds

    def _time_graph(self) -> None:
        progress("Compiling and tuning the CUDA graph")
        graph = graph_runner(self._checkpoint, self._place, SHORT_PROMPT + self._workload.new_tokens)
        self._stopwatch.decode_at(SHORT_PROMPT, {"graph": graph}, self._workload.runs)
