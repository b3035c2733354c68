"""What LLM and AsyncLLM share: a loaded model, and the life of its engine."""

import os
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from legato.backends.kernel_options import KernelOptions
from legato.backends.loader import (
    check_quantization,
    choose_quantization,
    open_backend,
)
from legato.backends.placement import place_ranks
from legato.checkpoint.checkpoint import open_checkpoint
from legato.engine import checks
from legato.engine.cache.pages import PagePool
from legato.engine.decoder import Decoder
from legato.engine.events import Stats
from legato.engine.loop import EngineLoop
from legato.engine.memory import Footprint, MemoryLimits, explain_out_of_memory, size_pool
from legato.engine.pacing import Pacing
from legato.engine.prompts.tokenizer import open_tokenizer
from legato.engine.request import RequestBuilder
from legato.engine.scheduler import MAX_NUM_SEQS, Scheduler
from legato.engine.spec_decode.config import read_config
from legato.engine.spec_decode.loading import open_decoder, open_draft


class BaseLLM:
    """A model loaded for generation. Dropping it stops its engine and frees its memory.

    Args:
        model: A Hugging Face hub id or a folder, of a model or a LoRA adapter.
        device: "auto", "cuda", "cuda:N", "cpu", or "emulator" for the CUDA source on the CPU.
            With several ranks, also a list such as "cuda:2,cuda:3".
        tensor_parallel_size: The ranks that the model is split over, each with a GPU of its own.
        enable_expert_parallel: Whether they take whole experts, in place of some columns of each.
        max_model_len: The most tokens of prompt and reply. None is the model's limit, or what fits.
        load_format: "auto", or "dummy" for seeded random weights.
        quantization: How the weights are held: "none" is bf16, "lossless" is 12 bits with the same logits,
            and "fp8" is lossy. None is the fastest that leaves the checkpoint's values as they are.
        speculative_config: {"method": "ngram"} or {"model": DRAFT}, with vLLM's keys. It changes no token.
        max_num_seqs: The most sequences that run together, up to 64. The rest queue.
        gpu_memory_utilization: The share of the device's memory for the weights, workspace and KV.
        kv_cache_memory_bytes: The size of the KV pool. With neither, it is sized from free memory.
        enable_prefix_caching: Whether a prompt reuses the KV of earlier prompts and replies.
        num_sms: The most SMs that the kernel takes. None is all of them.
        max_launch_seconds: How soon a launch of the kernel gives way to other work on the GPU.
        schedule_seed: Picks the order in which the emulator runs its threads.

    Attributes:
        backend: What runs the model: its `name`, its `device`, and the `reason` for it.
        max_model_len: The context length in force.
        quantization: The one in force.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str | torch.device = "auto",
        tensor_parallel_size: int = 1,
        enable_expert_parallel: bool = False,
        max_model_len: int | None = None,
        load_format: str = "auto",
        quantization: str | None = None,
        speculative_config: Mapping[str, Any] | None = None,
        max_num_seqs: int = MAX_NUM_SEQS,
        gpu_memory_utilization: float | None = None,
        kv_cache_memory_bytes: int | None = None,
        enable_prefix_caching: bool = True,
        num_sms: int | None = None,
        max_launch_seconds: float | None = None,
        schedule_seed: int = 0,
    ) -> None:
        max_num_seqs = checks.integer("max_num_seqs", max_num_seqs, 1, MAX_NUM_SEQS)
        limits = MemoryLimits(max_model_len, max_num_seqs, gpu_memory_utilization, kv_cache_memory_bytes)
        checks.flag("enable_prefix_caching", enable_prefix_caching)
        if max_launch_seconds is not None:
            max_launch_seconds = checks.positive("max_launch_seconds", max_launch_seconds, 3600)
        options = KernelOptions(
            num_sms=None if num_sms is None else checks.integer("num_sms", num_sms, 1),
            schedule_seed=checks.integer("schedule_seed", schedule_seed, 0),
        )
        check_quantization(quantization)
        speculation = None if speculative_config is None else read_config(speculative_config)
        split = checks.split(tensor_parallel_size, enable_expert_parallel)
        choice = place_ranks(str(device), split)  # a wrong device should fail before a download
        checkpoint = open_checkpoint(model, load_format)
        self.backend = choice = choice.for_model(checkpoint, quantization)
        self._checkpoint = checkpoint = choose_quantization(choice, checkpoint, quantization)
        self.quantization = checkpoint.quantization
        self._tokenizer = open_tokenizer(checkpoint)
        draft = (
            open_draft(speculation, load_format, choice.unsplit(), self._tokenizer) if speculation else None
        )
        models = [
            Footprint.of(choice, checkpoint),
            *([Footprint.of(choice.unsplit(), draft)] if draft else []),
        ]
        place = torch.device(choice.device)
        self.max_model_len, pages = size_pool(models, limits, place)
        self._builder = RequestBuilder(checkpoint, self._tokenizer, self.max_model_len)
        pool, pacing = PagePool(pages, enable_prefix_caching), Pacing.of(models[0].spec, place)
        with ExitStack() as unless_loaded:
            # Tensors made in the caller's inference mode could not be written on the engine's thread.
            with explain_out_of_memory("loading the model"), torch.inference_mode(False):
                self._backend = backend = open_backend(choice, checkpoint, pages, self.max_model_len, options)
                unless_loaded.callback(backend.group.close)
                decoder = Decoder(backend)
                if speculation:
                    placement = choice.unsplit(), pool, self.max_model_len, options
                    decoder = open_decoder(speculation, backend, models[0], draft, *placement)
            self._engine = EngineLoop(Scheduler(decoder, pool, pacing, max_num_seqs, max_launch_seconds))
            unless_loaded.pop_all()
        weakref.finalize(self, self._engine.close)  # at exit too

    def get_tokenizer(self) -> PreTrainedTokenizerBase | None:
        """The model's tokenizer from transformers, or None if its folder has none."""
        return self._tokenizer.inner if self._tokenizer else None

    def warm_up(self) -> None:
        """Compile every kernel variant and run a first token, so that no request waits for it. It blocks."""
        self._engine.call(self._engine.warm_up).result()

    def stats(self) -> Stats:
        return self._engine.stats()

    @property
    def _requests(self) -> RequestBuilder:
        self._engine.check_process()  # in a forked child, even making a request may wait on a lost thread
        return self._builder

    @property
    def _rank_failure(self) -> str | None:
        """Why the ranks of a split model have ended, if one of them failed. The engine cannot recover."""
        return self._backend.group.failure

    def close(self) -> None:
        """Stop the engine and any other ranks. Unfinished requests end with an EngineClosedError."""
        self._engine.close()
