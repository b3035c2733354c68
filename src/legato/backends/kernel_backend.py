"""The host's side of the decode kernel, alike for a GPU and for the emulator."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from legato.backends.kernel_options import KernelOptions
from legato.backends.kernel_rows import KernelRows, host_words
from legato.backends.kernel_variant import Launcher, Variant
from legato.backends.prefill import Prefill
from legato.backends.protocol import Backend, Draw, Member, Pick, Row
from legato.checkpoint.checkpoint import Checkpoint
from legato.errors import CheckpointError, KernelError
from legato.ops.experts import RouteObserver
from legato.ops.kv_cache import KvCache
from legato.ops.rope import rope_table
from legato.plan import abi
from legato.plan.limits import kernel_refusal, widest
from legato.plan.planner import plan
from legato.plan.program import Machine, Program
from legato.weights.tiled import TiledWeights

_CYCLES_PER_SECOND = 1.8e9  # near enough for a deadline


class KernelBackend(Backend):
    """Owns the kernel's memory, launches it, and reads its tokens as they appear.

    For the oracle: `variant` made the last launch, and if `options.record_routes` is set, `routes` then
    holds its experts as [step][layer][row][chosen], with -1 for dense layers.
    """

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
        self.weights = TiledWeights(checkpoint, self.program.layout, device)
        self.kv = KvCache(spec, pool_pages, device)
        self.routes: Tensor | None = None
        self._rope = rope_table(spec.layers[0].mixer.rope, max_positions, device)
        self._prefill = prefill(spec, self.weights, self.kv, self._rope)
        self._rows = KernelRows(spec.vocab, self.program.max_steps, device)
        self._last_logits = torch.empty(abi.MAX_ROWS, spec.vocab, dtype=torch.float32, device=device)
        self._stop_flag = host_words(device, 1)
        self._stop = self._stop_flag.numpy()

    def _machine(self, options: KernelOptions) -> Machine:
        raise NotImplementedError

    def _compile(self, program: Program, options: KernelOptions) -> Launcher:
        raise NotImplementedError

    @property
    def route_observer(self) -> RouteObserver | None:
        """Hears of the experts that prefill chooses. With one set, prefill uses no CUDA graph."""
        return self._prefill.route_observer

    @route_observer.setter
    def route_observer(self, observer: RouteObserver | None) -> None:
        self._prefill.route_observer = observer

    def configure(self, options: KernelOptions) -> None:
        """Plan and compile anew, keeping the weights and the KV."""
        self.variant = self._build(options, width=1)
        self._variants = {1: self.variant}
        self.program, self.options = self.variant.program, options
        self.max_rows = widest(self.spec, self.program.machine)
        self._launch_steps = min(options.max_launch_steps or abi.MAX_TAG, self.program.max_steps)
        self._launches = 0

    def prepare(self, rows: int) -> None:
        for count in range(1, min(rows, self.max_rows) + 1):
            self._variant_for(count)
        self._prefill.warm_up()

    def prefill(self, row: Row, token_ids: Sequence[int]) -> None:
        self._prefill(row, token_ids)

    def prefill_scored(
        self, row: Row, token_ids: Sequence[int], next_token_ids: Sequence[int], ranks: int, vocab_limit: int
    ) -> list[Pick]:
        return self._prefill.scored(row, token_ids, next_token_ids, ranks, vocab_limit)

    def decode_batch(
        self,
        members: Sequence[Member],
        steps: int,
        should_stop: Callable[[], bool] | None = None,
        seconds: float | None = None,
    ) -> Generator[list[Pick], None, None]:
        steps = 1 if any(member.mask for member in members) else min(steps, self._launch_steps)
        if any(member.draw.logprobs is not None for member in members):
            steps = min(steps, KernelRows.LOGPROB_STEPS)
        forced = [[member.token_ids[-1] for member in members]]
        with self._launch(members, forced, steps, self._last_logits, seconds):
            self._rows.post_masks()
            for step in range(steps):
                picks = self._await_picks(step, should_stop)
                if picks is None:
                    return
                yield picks
                for pick, member in zip(picks, members, strict=True):
                    if pick.fault or pick.token in member.draw.stop_tokens:
                        return

    def batch_logits(self, rows: Sequence[Row], token_ids: Sequence[Sequence[int]]) -> Tensor:
        by_step = [*zip(*token_ids, strict=True)]
        logits = self._last_logits.new_full((len(by_step), len(rows), self.spec.vocab), math.nan)
        for done in range(0, len(by_step), self._launch_steps):
            forced = by_step[done : done + self._launch_steps]
            members = [Member(Row(row.position + done, row.pages), (), Draw(self.spec.vocab)) for row in rows]
            with self._launch(members, forced, len(forced), logits[done : done + len(forced)]):
                if self._await_picks(len(forced) - 1) is None:
                    raise KernelError("the kernel ended before it had run all its steps")
        return logits.transpose(0, 1)

    def last_logits(self, row: int = 0) -> Tensor:
        """Those of the last step that a decode ran."""
        return self._last_logits[row].clone()

    def read_mailbox(self, name: str, row: int = 0) -> Tensor:
        return self.variant.read_mailbox(name, row)

    def _build(self, options: KernelOptions, width: int) -> Variant:
        program = plan(self.spec, self._machine(options), options.keep_activations, width)
        return Variant(program, self._compile(program, options), options.trace, self.device)

    def _variant_for(self, rows: int) -> Variant:
        if not 1 <= rows <= self.max_rows:
            raise ValueError(f"a batch has 1 to {self.max_rows} members, not {rows}")
        width = next(width for width in abi.WIDTHS if width >= rows)
        if width not in self._variants:
            self._variants[width] = self._build(self.options, width)
        return self._variants[width]

    @contextmanager
    def _launch(
        self,
        members: Sequence[Member],
        forced: Sequence[Sequence[int]],
        steps: int,
        logits: Tensor,
        seconds: float | None = None,
    ) -> Iterator[None]:
        if max(member.row.position for member in members) + steps > len(self._rope):
            raise ValueError(f"a row would pass the {len(self._rope)} positions of the RoPE table")
        self.variant = variant = self._variant_for(len(members))
        self._launches += 1
        arguments = abi.Arguments(
            nanoseconds=0 if seconds is None else max(1, round(seconds * 1e9)),
            jitter_seed=hash((self.options.schedule_seed, self._launches)) % 2**32,
            row_count=len(members),
            steps=steps,
            forced=len(forced),
            logits_stride=logits.stride(0) if logits.dim() == 3 else 0,
            pool_pages=self.kv.data.shape[1],
            patience=math.ceil(self.options.deadline_seconds * _CYCLES_PER_SECOND / abi.TICK_CYCLES),
        )
        self._rows.load(members, forced, steps, arguments)
        buffers = {
            **self._rows.buffers,
            "tiles": self.weights.tiles,
            "vectors": self.weights.vectors,
            "rope": self._rope,
            "kv": self.kv.data,
            "logits": logits,
            "stop_flag": self._stop_flag,
        }
        if self.options.record_routes and self.spec.experts:
            shape = (steps, len(self.spec.layers), len(members), self.spec.experts.chosen)
            buffers["routes"] = self.routes = torch.full(shape, -1, dtype=torch.int32, device=self.device)
        self._stop[0] = 0
        try:
            variant.start(arguments, buffers)
            yield
        finally:
            self._stop[0] = 1
            variant.launcher.wait()

    def _await_picks(self, step: int, should_stop: Callable[[], bool] | None = None) -> list[Pick] | None:
        """None if the kernel left in good order before this step."""
        while True:
            if should_stop and should_stop():
                self._stop[0] = 1
            if picks := self._rows.picks(step):
                return picks
            if self.variant.launcher.done():
                break
            time.sleep(0)  # lets other threads have the interpreter
        self.variant.launcher.wait()
        picks = self._rows.picks(step)
        if picks is None and (stall := self.variant.stall()):
            raise KernelError(stall)
        if picks is None and step == 0:
            raise KernelError("the kernel ended without a token")
        return picks
