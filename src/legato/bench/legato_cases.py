"""Everything that is timed while Legato holds the model."""

from contextlib import closing

from legato.backends.cuda import CudaBackend
from legato.bench import serving
from legato.bench.batch import time_batch
from legato.bench.ceiling import ceiling_seconds
from legato.bench.costs import held_weights, kernel_costs
from legato.bench.first_token import FirstTokenCases, Sizes
from legato.bench.progress import progress
from legato.bench.report import Decode, Report, Seconds, StepReads
from legato.bench.routes import experts_used
from legato.bench.runners import legato_batch_runner, legato_runner
from legato.bench.schema import time_schema
from legato.bench.speculation import time_speculation
from legato.bench.state import state_bytes
from legato.bench.timing import Runners, Stopwatch
from legato.bench.traffic import element_bytes, step_kv_bytes
from legato.bench.workload import Prompts, Workload
from legato.engine.llm import LLM
from legato.model.cost import step_weight_bytes


class LegatoCases:
    """Nothing that it writes in the report refers to the model, so dropping it frees the model."""

    def __init__(self, llm: LLM, workload: Workload, report: Report, prompts: Prompts) -> None:
        self._llm = llm
        self._spec = llm._backend.graph.spec
        self._workload = workload
        self._report = report
        self._prompts = prompts
        self._timed: list[tuple[StepReads, Seconds, list[range]]] = []  # with each sequence's positions

    def measure(self, beside: Runners) -> None:
        """Time all that the workload asks, and close the engine. `beside` take turns with Legato."""
        with closing(self._llm):
            self._report.weights = held_weights(
                self._llm._backend, self._llm.quantization, self._report.ranks_on_device
            )
            self._time_one_sequence(beside)
            for sequences in self._workload.batches:
                with self._report.attempt(f"batch {sequences}"):
                    self._time_batch(sequences)
            self._time_serving()
            if self._workload.first_token:
                with self._report.attempt("first tokens"):
                    sizes = Sizes.of(self._spec.max_positions, self._llm._backend.device.type == "cuda")
                    self._report.waits += FirstTokenCases(
                        self._llm, self._prompts, sizes, self._workload.repeats
                    )
            if self._workload.speculation:
                time_speculation(self._llm, self._workload, self._report, self._prompts)
            engine = self._llm._engine
            engine.call(engine.scheduler.replies.pending.clear).result()  # the ceilings need the card
            if isinstance(self._llm._backend, CudaBackend):  # now, as the ceiling's buffers would count
                self._report.kernel = kernel_costs(self._llm._backend, self._report.ranks_on_device)
                progress("Timing the read ceilings")
            for timed in self._timed:
                self._weigh(*timed)

    def _time_one_sequence(self, beside: Runners) -> None:
        legato, runs = {"legato": legato_runner(self._llm)}, self._workload.runs
        stopwatch = Stopwatch(self._report, self._prompts)
        stopwatch.short_prompt({**legato, **beside}, runs)
        stopwatch.first_tokens(self._workload.prompts, legato, runs.repeats)
        for position in self._workload.positions[1:]:
            with self._report.attempt(f"position {position:,}"):
                prompt = stopwatch.decode_at(position, legato, runs)
                self._report.decode[-1].state = state_bytes(self._llm, prompt, self._report.ranks_on_device)
        for decode in self._report.decode:
            decode.experts_used = self._spec.experts.top_k if self._spec.experts else None
            # The step that makes the first token is not among the timed ones.
            positions = range(decode.position, decode.position + runs.new_tokens - 1)
            self._timed.append((decode, decode.per_token["legato"], [positions]))

    def _time_batch(self, sequences: int) -> None:
        step, run = time_batch(legato_batch_runner(self._llm), self._prompts, sequences, self._workload.runs)
        batch = self._report.add_batch(sequences, step)
        if self._spec.experts:
            batch.experts_used = experts_used(self._llm, run)
        # A reply's first token comes of the input at its prompt's last position.
        lasts = (len(stream.prompt) - 1 for stream in run.streams)
        positions = [
            range(last + span.start, last + span.stop) for last, span in zip(lasts, run.timed, strict=True)
        ]
        self._timed.append((batch, step, positions))

    def _time_serving(self) -> None:
        report, cases, runs = self._report, self._workload.serving, self._workload.runs
        if "sampling" in cases:
            with report.attempt("sampling"):
                report.sampling = serving.time_sampling(self._llm, self._prompts, runs)
        if "schema" in cases:
            with report.attempt("schema"):
                report.schema = time_schema(self._llm, runs)
        if "prefix" in cases:
            with report.attempt("prefix"):
                report.cached_prefix = serving.time_cached_prefix(self._llm, self._prompts, runs.repeats)
        if "pause" in cases:
            with report.attempt("pause"):
                report.pause = serving.time_pause(self._llm, self._prompts, runs.repeats)
        if "cancel" in cases:
            with report.attempt("cancel"):
                report.cancel = serving.time_cancel(self._llm, self._prompts, runs.repeats)

    def _weigh(self, reads: StepReads, step: Seconds, positions: list[range]) -> None:
        backend, ranks = self._llm._backend, self._report.ranks_on_device
        experts, used = self._spec.experts, reads.experts_used
        weight_bytes = ranks * step_weight_bytes(
            backend.graph, used / experts.holders if used and experts else None, element_bytes(backend)
        )
        kv_bytes = ranks * sum(step_kv_bytes(backend.graph, own) for own in positions)
        reads.step_bytes = weight_bytes + kv_bytes
        if not isinstance(backend, CudaBackend):
            return
        with self._report.attempt("a read ceiling"):
            reads.ceiling_seconds = ceiling = ceiling_seconds(backend.device, weight_bytes, kv_bytes)
            reads.share = ceiling / step.median
            if isinstance(reads, Decode):
                if (bf16_bytes := ranks * step_weight_bytes(backend.graph)) != weight_bytes:
                    ceiling = ceiling_seconds(backend.device, bf16_bytes, kv_bytes)
                reads.bf16_ceiling_seconds, reads.bf16_share = ceiling, ceiling / step.median
