"""The host's side of the decode kernel, alike for a GPU and for the emulator."""

import math
import os
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from legato.backends.kernel_options import KernelOptions
from legato.backends.prefill import Prefill
from legato.backends.protocol import Draw, Row
from legato.checkpoint.checkpoint import Checkpoint
from legato.errors import CheckpointError, KernelError
from legato.ops.kv_cache import KvCache
from legato.ops.rope import rope_table
from legato.plan import abi
from legato.plan.layout import WeightLayout
from legato.plan.limits import kernel_refusal
from legato.plan.planner import plan
from legato.plan.program import Machine, Program
from legato.weights.tiled import TiledWeights

_CYCLES_PER_SECOND = 1.8e9  # near enough for a deadline


class Launcher(Protocol):
    """One Program's compiled kernel."""

    def start(self, arguments: abi.Arguments, buffers: Mapping[str, Tensor]) -> None:
        """Launch after all torch work queued so far. `buffers` are what the arguments point to, by name."""

    def done(self) -> bool: ...

    def wait(self) -> None: ...


class KernelBackend:
    """Owns the kernel's memory, launches it, and reads its tokens as they appear."""

    name: str

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        pool_pages: int,
        max_positions: int,
        options: KernelOptions,
        prefill: Callable[..., Prefill] = Prefill,
    ) -> None:
        self.spec = spec = checkpoint.spec
        if refusal := kernel_refusal(spec):
            raise CheckpointError(refusal)
        self.device = device
        self.configure(options)
        self.weights = TiledWeights(checkpoint, WeightLayout(spec), device)
        self.kv = KvCache(spec, pool_pages, device)
        self._rope = rope_table(spec.layers[0].mixer.rope, max_positions, device)
        self._prefill = prefill(spec, self.weights, self.kv, self._rope)
        self._last_logits = torch.empty(spec.vocab, dtype=torch.float32, device=device)
        self._stop_flag = self._host_words(1)
        self._tokens_out = self._host_words(self.program.max_steps)
        self._stop_view, self._tokens_view = self._stop_flag.numpy(), self._tokens_out.numpy()

    def _machine(self, options: KernelOptions) -> Machine:
        raise NotImplementedError

    def _compile(self, program: Program, options: KernelOptions) -> Launcher:
        raise NotImplementedError

    def _host_words(self, count: int) -> Tensor:
        """Integers that both the host and the running kernel can see."""
        return torch.zeros(count, dtype=torch.int32, pin_memory=self.device.type == "cuda")

    def configure(self, options: KernelOptions) -> None:
        """Plan and compile anew, keeping the weights and the KV."""
        program = plan(self.spec, self._machine(options), options.keep_activations)
        self._launcher = self._compile(program, options)
        self.program, self.options = program, options
        self._launch_steps = min(options.max_launch_steps or program.max_steps, program.max_steps)
        self._launches = 0
        workers, tasks = program.machine.workers, program.queue_starts()[-1]
        # One allocation, so that one fill clears both.
        self._cleared = torch.zeros(program.mail_words + workers, dtype=torch.int32, device=self.device)
        self.buffers = {
            "tasks": torch.frombuffer(program.table(), dtype=torch.int32).to(self.device, copy=True),
            "queue_starts": self._upload(program.queue_starts()),
            "mail": self._cleared[: program.mail_words],
            "stalls": self._cleared[program.mail_words :],
        }
        if options.trace:
            self.buffers["trace"] = self._cleared.new_zeros(tasks, abi.CONSUMER_WARPS, 4)
            self.buffers["trace_clocks"] = self._cleared.new_zeros(workers, 2, 2, dtype=torch.int64)

    def prefill(self, row: Row, token_ids: Sequence[int]) -> None:
        self._prefill(row, token_ids)

    def decode(self, row: Row, token: int, steps: int, draw: Draw) -> Generator[int, None, None]:
        for done in range(0, steps, self._launch_steps):
            count = min(self._launch_steps, steps - done)
            try:
                self._start(Row(row.position + done, row.pages), [token], count, draw, self._last_logits)
                for step in range(count):
                    token = self._await_token(step)
                    if token == abi.TOKEN_NOT_FINITE:
                        position = row.position + done + step
                        raise KernelError(
                            f"the logits at position {position} are not finite: check the weights"
                        )
                    yield token
                    if token in draw.stop_tokens:
                        return
            finally:
                self._stop()

    def logits(self, row: Row, token_ids: Sequence[int]) -> Tensor:
        logits = self._last_logits.new_full((len(token_ids), self.spec.vocab), math.nan)
        for done in range(0, len(token_ids), self._launch_steps):
            forced = token_ids[done : done + self._launch_steps]
            try:
                place = Row(row.position + done, row.pages)
                self._start(
                    place, forced, len(forced), Draw(self.spec.vocab), logits[done : done + len(forced)]
                )
                self._await_token(len(forced) - 1)
            finally:
                self._stop()
        return logits

    def last_logits(self) -> Tensor:
        """Those of the last step that `decode` ran."""
        return self._last_logits.clone()

    def read_mailbox(self, name: str) -> Tensor:
        """The activations that the last step left in a mailbox, padding included, as float32."""
        box = self.program.mailboxes[name]
        words = self.buffers["mail"][box.offset : box.offset + box.words]
        return (words & ~abi.MAX_TAG).view(torch.float32)

    def _upload(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32).to(self.device, non_blocking=True)

    def _start(self, row: Row, forced: Sequence[int], steps: int, draw: Draw, logits: Tensor) -> None:
        end = row.position + steps
        pages = row.pages[: -(-end // abi.PAGE_POSITIONS)]
        if end > min(len(self._rope), len(pages) * abi.PAGE_POSITIONS):
            raise ValueError(f"position {end - 1} lies beyond the row's pages or the RoPE table")
        inputs = self._upload([*pages, *forced, *draw.stop_tokens])
        inputs_by_name = inputs.split_with_sizes([len(pages), len(forced), len(draw.stop_tokens)])
        # Kept until the next launch, since the kernel outlives this call.
        self._in_use = {
            **self.buffers,
            **dict(zip(("pages", "tokens_in", "stop_tokens"), inputs_by_name, strict=True)),
            "tiles": self.weights.tiles,
            "vectors": self.weights.vectors,
            "rope": self._rope,
            "kv": self.kv.data,
            "logits": logits,
            "tokens_out": self._tokens_out,
            "stop_flag": self._stop_flag,
        }
        self._launches += 1
        arguments = abi.Arguments(
            **{name: buffer.data_ptr() for name, buffer in self._in_use.items()},
            seed=draw.seed,
            jitter_seed=hash((self.options.schedule_seed, self._launches)) % 2**32,
            inverse_temperature=1 / draw.temperature if draw.temperature else 0.0,
            position=row.position,
            steps=steps,
            forced=len(forced),
            stop_token_count=len(draw.stop_tokens),
            vocab_limit=min(draw.vocab_limit, self.spec.vocab),
            logits_stride=self.spec.vocab if logits.dim() == 2 else 0,
            pool_pages=self.kv.data.shape[1],
            patience=math.ceil(self.options.deadline_seconds * _CYCLES_PER_SECOND / abi.TICK_CYCLES),
        )
        self._cleared.zero_()
        self._stop_view[0] = 0
        self._tokens_view[:steps] = abi.TOKEN_PENDING
        self._launcher.start(arguments, self._in_use)

    def _await_token(self, step: int) -> int:
        tokens = self._tokens_view
        while tokens[step] == abi.TOKEN_PENDING:
            if self._launcher.done() and tokens[step] == abi.TOKEN_PENDING:
                self._launcher.wait()
                raise KernelError(self._describe_stall())
            os.sched_yield()
        return int(tokens[step])

    def _stop(self) -> None:
        self._stop_view[0] = 1
        self._launcher.wait()

    def _describe_stall(self) -> str:
        """Names the earliest task that gave up: the later ones only waited for it."""
        stalls = []
        for worker, word in enumerate(self.buffers["stalls"].tolist()):
            if word:
                step, index = divmod(~word % 2**32, 1 << abi.PLACE_BITS)
                stalls.append((step, self.program.queues[worker][index], worker))
        if not stalls:
            return "the kernel ended before it made all its tokens"
        step, task, worker = min(stalls, key=lambda stall: (stall[0], stall[1].layer, stall[1].op))
        return f"the kernel stalled in step {step}: {task} on SM {worker} gave up waiting"
