"""What LLM and AsyncLLM share: a loaded model, and the life of its engine."""

import inspect
import itertools
import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Concatenate, ParamSpec

import torch
from transformers import PreTrainedTokenizerBase

from legato.backends.kernel_options import KernelOptions
from legato.backends.loader import open_backend
from legato.backends.resolve import resolve_model
from legato.backends.storages import memory_use
from legato.config import EngineConfig
from legato.engine.cache.manager import CacheManager
from legato.engine.decoder import Decoder
from legato.engine.events import Stats
from legato.engine.loop import EngineLoop
from legato.engine.memory import Footprint, explain_out_of_memory, size_pool
from legato.engine.model_defaults import set_chat_template, with_generation_config
from legato.engine.prefill_budget import PrefillBudget
from legato.engine.prompts.tokenizer import open_tokenizer
from legato.engine.request import RequestBuilder
from legato.engine.scheduler import Scheduler
from legato.engine.spec_decode.config import read_config
from legato.engine.spec_decode.loading import default_config, open_decoder, open_drafts
from legato.weights.update import state_keys_of

_Arguments = ParamSpec("_Arguments")


def _takes_options(
    _: Callable[_Arguments, EngineConfig],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, _Arguments], None]]:
    """Shows the config's fields as a constructor's own arguments, to type checkers and to help()."""

    def decorate(init: Any) -> Any:
        init.__signature__ = inspect.signature(EngineConfig.__init__)
        init.__doc__ = "`model` is a Hugging Face hub id or a folder, of a model or a LoRA adapter.\n"
        for name, option in EngineConfig.options().items():
            none = option.metadata["none"] and f" None: {option.metadata['none']}."
            init.__doc__ += f"\n{name}: {option.metadata['help']}{none}"
        return init

    return decorate


class BaseLLM:
    """A model loaded for generation. Dropping it stops its engine and frees its memory.

    Attributes:
        backend: What runs the model: its `name`, its `device`, and the `reason` for it.
        config: Its options.
        drafts: Where its drafts come from, in words, or None.
        memory: The bytes of `weights`, `cache` and `other` buffers that it has loaded; with ranks, on rank 0.
        max_model_len: The context length in force.
        quantization: The one in force.
    """

    @_takes_options(EngineConfig)
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self.config = config = EngineConfig.read(model, options)
        speculation = None if config.speculative_config is None else read_config(config.speculative_config)
        choice, checkpoint, _ = resolve_model(config)
        checkpoint, most_tokens = with_generation_config(checkpoint, config)
        self.backend, self.quantization = choice, checkpoint.quantization
        self._tokenizer = open_tokenizer(checkpoint)
        if config.chat_template:
            set_chat_template(self._tokenizer, config.chat_template)
        self._request_ids = itertools.count()
        self.default_chat_template_kwargs = dict(config.default_chat_template_kwargs or {})
        if config.speculative_config is None:
            speculation = default_config(choice, checkpoint)
        whole, draft = choice.unsplit(), None  # a draft model runs beside rank 0
        if speculation:
            checkpoint, draft = open_drafts(speculation, config, choice, checkpoint, self._tokenizer)
        self._checkpoint, self.drafts = checkpoint, speculation.source if speculation else None
        models = [Footprint.of(choice, checkpoint), *([Footprint.of(whole, draft)] if draft else [])]
        place, kernel = torch.device(choice.device), KernelOptions.of(config)
        self.max_model_len, pages = size_pool(models, config, place)
        self._builder = RequestBuilder(checkpoint, self._tokenizer, self.max_model_len, config, most_tokens)
        cache = CacheManager(checkpoint.graph.states, pages, config)
        with ExitStack() as unless_loaded:
            # Tensors made in the caller's inference mode could not be written on the engine's thread.
            with explain_out_of_memory("loading the model"), torch.inference_mode(False):
                self._backend = backend = open_backend(choice, checkpoint, pages, self.max_model_len, kernel)
                unless_loaded.callback(backend.group.close)
                decoder = Decoder(backend)
                if speculation:
                    placement = whole, cache, self.max_model_len, kernel
                    decoder = open_decoder(speculation, backend, models[0], draft, *placement)
            self.memory = memory_use(*decoder.backends)
            budget = PrefillBudget.of(models[0].spec, place, config.max_num_batched_tokens)
            self._engine = EngineLoop(
                Scheduler(decoder, cache, budget, config), partial(state_keys_of, checkpoint)
            )
            unless_loaded.callback(self._engine.close)
            self._engine.call(decoder.capture_graphs).result()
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
