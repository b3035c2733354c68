"""The decode kernel's memory and its launches, alike for a GPU and for the emulator."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from legato.backends.kernel_options import KernelOptions
from legato.backends.megakernel.builds import KernelBuilds
from legato.backends.megakernel.draft import DraftBuffers
from legato.backends.megakernel.executable import Executable, Stall
from legato.backends.megakernel.masks import MaskWriter, mask_words
from legato.backends.megakernel.rows import KernelRows
from legato.backends.protocol import Awaited, Lookup, SequenceInput
from legato.checkpoint.checkpoint import Checkpoint
from legato.distributed.group import Group, host_words, mirrored
from legato.errors import KernelError
from legato.executor.kv_cache import KvCache
from legato.executor.pools import PoolSizes
from legato.executor.rope import joined_tables
from legato.executor.torch import Executor
from legato.plan import abi

_CYCLES_PER_SECOND = 1.8e9  # near enough for a deadline
# The kernel waits for a mask for so long, and at most for this share of the deadline of its other waits.
# A warp waits for each of its rows in turn, so further rows divide the share.
_MASK_SECONDS, _MASK_SHARE = 0.25, 0.25
_READER_SECONDS = 0.0002  # enough for a sleeping thread to wake, and well within a real model's step

_Result = TypeVar("_Result")


class KernelHost(KernelBuilds):
    """Owns the kernel's memory, launches it, and waits for what it writes.

    For the oracle: `executable` made the last launch, and if `options.record_routes` is set, `routes` then
    holds its experts as [step][layer][row][top_k], with -1 for dense layers. All that is one rank's.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        pool_pages: int | PoolSizes,
        max_positions: int,
        options: KernelOptions,
        group: Group | None = None,
        executor: Callable[..., Executor] = Executor,
    ) -> None:
        super().__init__(checkpoint, device, options, group or Group())
        spec, graph = self.spec, self.graph
        self.kv = KvCache(graph, pool_pages, device)
        self.routes: Tensor | None = None
        self._rope, ropes = joined_tables(graph.ropes, max_positions, device)
        self.executor = executor(self.weights, self.kv, ropes, self.group)
        self._rows = KernelRows(spec, self.program.max_steps, device)
        self._head_rows = KernelRows(spec, 1, device, self._rows)  # both launches can be queued at once
        self._awaited: Awaited | None = None  # while a launch is prepared, until it has been collected
        self._last_logits = torch.empty(abi.MAX_ROWS, spec.vocab_shard, dtype=torch.float32, device=device)
        self._kept_logits: Tensor | None = None
        self._draft = spec.draft and DraftBuffers(spec.draft, device)
        self._masks: Sequence[Tensor] = ()  # for a decode launch, and for the head
        self._stop_flag = host_words(device, 2)
        self._stop = stop = self._stop_flag.numpy()
        self.group.watch(lambda _: stop.fill(1))  # its second word ends the waits for other ranks

    @mirrored
    def resize_slots(self, slots: int) -> None:
        self.executor.recurrent.resize(slots)
        self.executor.forget_addresses()

    @mirrored
    def copy_slot(self, source: int, target: int) -> None:
        self.executor.recurrent.copy(source, target)

    @mirrored
    def last_logits(self, row: int = 0) -> Tensor:
        """Those of the last step that a decode ran."""
        return self.group.join(self._last_logits[row])[: self.spec.vocab].clone()

    @mirrored
    def _take_kept_logits(self) -> Tensor:
        kept, self._kept_logits = self._kept_logits, None
        assert kept is not None
        return self.group.join(kept)[..., : self.spec.vocab]

    @contextmanager
    def _launch(
        self,
        seqs: Sequence[SequenceInput],
        forced: Sequence[Sequence[int]],
        steps: int,
        seconds: float | None = None,
        lookup: Lookup | None = None,
        keep_logits: bool = False,
        head: bool = False,
        passes: int = 0,
    ) -> Iterator[MaskWriter | None]:
        """`forced` is [step][row]. With more rows than sequences, the others are for drafts.

        Each step ends with so many `passes` of a trained draft.
        The first masks are posted before the start, so however slow they are, there is a token.
        Only if one depends on an awaited token do they follow the start.
        """
        if not 1 <= (rows := len(forced[0])) <= self.max_rows and not head:
            kind = "rows" if rows > len(seqs) else "sequences"
            raise ValueError(f"a batch has 1 to {self.max_rows} {kind}, not {rows}")
        if (depth := rows // len(seqs)) > abi.MAX_DEPTH:
            raise ValueError(f"a sequence has up to {abi.MAX_DEPTH} rows of a pass, not {depth}")
        if max(seq.row.position for seq in seqs) + steps > self.executor.max_positions:
            raise ValueError(
                f"a row would pass the {self.executor.max_positions} positions of the RoPE table"
            )
        self.executor.recurrent.check([seq.row for seq in seqs])
        masked, masks = [seq.mask is not None for seq in seqs], None
        masks_follow = any(map(awaits_mask, seqs))
        if any(masked):
            masks = MaskWriter((self._masks or self._share_masks())[head], seqs, depth, lookup)
            if not masks_follow:
                masks.post(0, [()] * len(seqs))
        if self.group.size > 1:
            seqs = [_portable(seq, lookup) for seq in seqs]
        self._awaited = awaited = next((seq.awaited for seq in seqs if seq.awaited), None)
        try:
            # First tokens wait for no launch, and least of all for a compile.
            if awaited and not self._is_built(rows, speculative=rows > len(seqs)):
                self._collect()
            self._collect_if_sampled()
            self._start(seqs, masked, forced, steps, seconds, lookup, keep_logits, head, passes)
            self._collect()
            if masks and masks_follow:
                time.sleep(0)  # lets readers take their first tokens before a mask is made
                masks.post(0, [()] * len(seqs))
            if awaited and not (masks and depth > 1):  # the first step may be waiting for its drafts' masks
                _yield_to_readers()
            yield masks
        finally:
            self._awaited = None
            if not head:  # it has just one step, and the flag is also that of any launch behind it
                self._stop[0] = 1
            if masks:
                masks.abandon()
            self._launched(head).launcher.wait()

    def _collect(self) -> None:
        """Wait for the head's tokens and hand them on, if that is still to do."""
        awaited, self._awaited = self._awaited, None
        if awaited:
            awaited.collect()

    def _collect_if_sampled(self) -> None:
        """Between the parts of a launch's preparation, which can outlast a small model's prefill."""
        if self._awaited and self._head_rows.samples(0):
            self._collect()
            time.sleep(0)  # lets readers take them now, and not once the launch is made

    def _launched(self, head: bool) -> Executable:
        return self._head if head and self._head else self.executable

    @mirrored
    def _share_masks(self) -> Sequence[Tensor]:
        """The kernels of all ranks read the words that rank 0 writes."""
        words = self.group.shared_host_words(2 * mask_words(self._rows.padded_vocab), self.device)
        self._masks = words.chunk(2)
        return self._masks

    @mirrored
    def _start(
        self,
        seqs: Sequence[SequenceInput],
        masked: Sequence[bool],
        forced: Sequence[Sequence[int]],
        steps: int,
        seconds: float | None,
        lookup: Lookup | None,
        keep_logits: bool,
        head: bool,
        passes: int,
    ) -> None:
        """Only rank 0 reads the tokens and asks the kernel to leave. Its vote takes the others along."""
        rows, logits = len(forced[0]), self._last_logits
        if keep_logits:
            self._kept_logits = logits = logits.new_full((steps, rows, logits.shape[1]), math.nan)
        executable = self._head if head else self._executable_for(rows, speculative=rows > len(seqs))
        assert executable
        self.executable = executable
        self._launches += 1
        mask_share = _MASK_SHARE / math.ceil(rows / abi.NARROW_ROWS)
        arguments = abi.Arguments(
            nanoseconds=0 if seconds is None else max(1, round(seconds * 1e9)),
            jitter_seed=hash((self.options.schedule_seed, self._launches)) % 2**32,
            row_count=rows,
            depth=rows // len(seqs),
            steps=steps,
            forced=len(forced),
            draft_passes=passes,
            logits_stride=logits.stride(0) if keep_logits else 0,
            pool_pages=self.kv.pool_pages,
            window_pool_pages=self.kv.window_pool_pages,
            rope_positions=self.executor.max_positions,
            patience=math.ceil(_ticks(self.options.deadline_seconds)),
            mask_patience=math.floor(_ticks(min(_MASK_SECONDS, mask_share * self.options.deadline_seconds))),
        )
        own_rows = self._head_rows if head else self._rows
        if follows := any(seq.awaited for seq in seqs):
            self._launched(head=True).launcher.precede()  # it reads the adjustments, and writes the tokens
        own_rows.load(seqs, forced, lookup, masked, arguments)
        if follows:
            self._collect_if_sampled()
            own_rows.take_awaited(self._head_rows, arguments)
            self._collect_if_sampled()
        buffers = {
            **own_rows.buffers,
            "vectors": (self._head_weights if head else self.weights).vectors,
            "rope": self._rope,
            "kv": self.kv.data,
            "logits": logits,
            "stop_flag": self._stop_flag,
        }
        if self.graph.recurrent_states:
            buffers["recurrent"] = self.executor.recurrent.data
        if self._draft and passes:
            buffers |= self._draft.load(arguments)
        if self._masks:
            buffers["masks"] = self._masks[head]
        if self.options.record_routes and self.spec.experts and not head:
            shape = (steps, len(self.spec.layers), rows, self.spec.experts.top_k)
            buffers["routes"] = self.routes = torch.full(shape, -1, dtype=torch.int32, device=self.device)
        self._stop[0] = 0
        executable.start(arguments, buffers)
        if self.group.rank and not self.group.in_one_launch:
            executable.launcher.wait()

    def _await(
        self,
        read: Callable[[int], _Result | None],
        step: int,
        should_stop: Callable[[], bool] | None = None,
        head: bool = False,
        masks_follow: bool = False,
    ) -> _Result | None:
        """None if the kernel left in good order before this step: before the first, only for a late mask."""
        launcher = self._launched(head).launcher
        while True:
            if should_stop and should_stop():
                self._stop[0] = 1
            if (result := read(step)) or launcher.done():
                break
            time.sleep(0)  # lets other threads have the interpreter
        if result is None:
            launcher.wait()
            result = read(step)
        self.group.check()  # a kernel that has lost a rank goes on without its terms
        if result is None and (stall := self._stall(head)):
            raise KernelError(stall)
        if result is None and step == 0 and not masks_follow:
            raise KernelError("the kernel ended without a token")
        return result

    @mirrored
    def _stall(self, head: bool) -> str | None:
        """Names the earliest task that gave up, if any did: the later ones only waited for it."""
        by_rank = self.group.collect(self._launched(head).stalls(), list[Stall])
        if not (stalls := [stall for own in by_rank for stall in own]):
            return None
        step, _, rank, worker, task = min(stalls)
        place = f"SM {worker}" + f" of rank {rank}" * (self.group.size > 1)
        return f"the kernel stalled in step {step}: {task} on {place} gave up waiting"


def awaits_mask(seq: SequenceInput) -> bool:
    return bool(seq.mask and seq.awaited)


def _portable(seq: SequenceInput, lookup: Lookup | None) -> SequenceInput:
    """What another rank needs of it."""
    token_ids = seq.token_ids if lookup or seq.sampling.penalized else ()
    return replace(seq, token_ids=token_ids, mask=None, fast_forward=None)


def _yield_to_readers() -> None:
    """A thread that wakes during a poll finds the interpreter taken, and has to sleep and wake again.

    One longer sleep would not do: some systems round it up to a millisecond.
    """
    end = time.perf_counter() + _READER_SECONDS
    while time.perf_counter() < end:
        time.sleep(0)


def _ticks(seconds: float) -> float:
    return seconds * _CYCLES_PER_SECOND / abi.TICK_CYCLES
