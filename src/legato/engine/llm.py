"""The engine's public face."""

import os
import threading
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from legato.backends.kernel_options import KernelOptions
from legato.backends.select import choose_backend, open_backend
from legato.checkpoint.checkpoint import open_checkpoint
from legato.engine import checks
from legato.engine.memory import explain_out_of_memory, fit_context
from legato.engine.messages import Conversation
from legato.engine.outputs import RequestOutput, TextPiece, join_pieces
from legato.engine.pages import pages_for
from legato.engine.params import SamplingParams
from legato.engine.reply import Reply
from legato.engine.request import Prompt, Request, RequestBuilder
from legato.engine.scheduler import Scheduler
from legato.engine.tokenizer import open_tokenizer
from legato.errors import InputError

_Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model loaded for generation. Its methods may be called from any thread.

    Args:
        model: A Hugging Face hub id or a folder.
        device: "auto", "cuda", "cuda:N", "cpu", or "emulator" for the CUDA source on the CPU.
        max_model_len: The most tokens of prompt and reply. None is the model's limit, or what fits.
        load_format: "auto", or "dummy" for seeded random weights.
        num_sms: The most SMs that the kernel takes. None is all of them.
        schedule_seed: Picks the order in which the emulator runs its threads.

    Attributes:
        backend: What runs the model: its `name`, its `device`, and the `reason` for it.
        max_model_len: The context length in force.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str | torch.device = "auto",
        max_model_len: int | None = None,
        load_format: str = "auto",
        num_sms: int | None = None,
        schedule_seed: int = 0,
    ) -> None:
        if max_model_len is not None:
            max_model_len = checks.integer("max_model_len", max_model_len, 2)
        options = KernelOptions(
            num_sms=None if num_sms is None else checks.integer("num_sms", num_sms, 1),
            schedule_seed=checks.integer("schedule_seed", schedule_seed, 0),
        )
        choice = choose_backend(str(device))  # a wrong device should fail before a download
        self._checkpoint = checkpoint = open_checkpoint(model, load_format)
        self.backend = choice.for_model(checkpoint.spec)
        self.max_model_len = fit_context(checkpoint.spec, max_model_len, torch.device(self.backend.device))
        self._tokenizer = open_tokenizer(checkpoint.folder)
        self._requests = RequestBuilder(checkpoint, self._tokenizer, self.max_model_len)
        pool_pages = pages_for(self.max_model_len)
        with explain_out_of_memory("loading the model"):
            self._backend = open_backend(self.backend, checkpoint, pool_pages, self.max_model_len, options)
        self._scheduler = Scheduler(self._backend, pool_pages)
        self._completing = threading.Lock()

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: _Params = None
    ) -> list[RequestOutput]:
        """Continue each prompt: a string, or {"prompt_token_ids": [...]}. All are checked before any runs."""
        batch = prompts if isinstance(prompts, list | tuple) else [prompts]
        requests = [self._requests.from_prompt(*pair) for pair in _pair_up(batch, sampling_params)]
        return [self._complete(request) for request in requests]

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: _Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer a conversation, or each of a list of them, through the model's chat template."""
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        pairs = _pair_up(messages if several else [messages], sampling_params)
        requests = [self._requests.from_chat(*pair, chat_template_kwargs) for pair in pairs]
        return [self._complete(request) for request in requests]

    def stream(
        self,
        prompt: Prompt | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[TextPiece, None, None]:
        """Yield a piece of text for each token of the reply to one prompt or one conversation.

        Bad input raises here, not on the first read. Closing or dropping the stream stops the work.
        """
        if isinstance(prompt, list | tuple):
            request = self._requests.from_chat(prompt, sampling_params, chat_template_kwargs)
        elif chat_template_kwargs:
            raise InputError("chat_template_kwargs needs a list of messages, not a plain prompt")
        else:
            request = self._requests.from_prompt(prompt, sampling_params)
        return Reply(request, self._tokenizer).stream(self._scheduler)

    def logits(self, token_ids: Sequence[int]) -> torch.Tensor:
        """The logits after each of `token_ids`, through the decode path: float32 [len, vocab] on the CPU."""
        return self._scheduler.logits(self._requests.check_prompt(token_ids, reply_tokens=0))

    def get_tokenizer(self) -> PreTrainedTokenizerBase | None:
        """The model's tokenizer from transformers, or None if its folder has none."""
        return self._tokenizer.inner if self._tokenizer else None

    def _complete(self, request: Request) -> RequestOutput:
        # Threads take whole turns, since a switch after each token would relaunch the kernel each time.
        with self._completing, closing(Reply(request, self._tokenizer).stream(self._scheduler)) as pieces:
            return RequestOutput(request.prompt, request.prompt_token_ids, [join_pieces(list(pieces))])


def _pair_up(prompts: Sequence[object], params: Any) -> list[tuple[object, SamplingParams | None]]:
    if not isinstance(params, list | tuple):
        return [(prompt, params) for prompt in prompts]
    if len(params) != len(prompts):
        raise InputError(
            f"got {len(prompts)} prompts and {len(params)} SamplingParams; give one, or one each"
        )
    return list(zip(prompts, params, strict=True))
