"""The engine for programs that wait for their results."""

import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
from tqdm.auto import tqdm

from legato.engine.base import BaseLLM
from legato.engine.events import ErrorEvent, FinishEvent, PromptEvent, TokenEvent
from legato.engine.memory import explain_out_of_memory
from legato.engine.outputs import CompletionOutput, RequestOutput, TextPiece
from legato.engine.params import SamplingParams
from legato.engine.prompts.messages import Conversation, Tools
from legato.engine.request import Prompt, Request
from legato.engine.scheduler import Scheduler
from legato.engine.sequence_group import KeyedEvent, SequenceGroup
from legato.errors import InputError, checks
from legato.weights.update import NamedTensors, check_finite, checked_update

_Params = SamplingParams | Sequence[SamplingParams] | None
_Priority = int | Sequence[int] | None
_UseTqdm = bool | Callable[..., Any]

_TOKENIZATION = ("truncate_prompt_tokens", "truncation_side", "add_special_tokens")
_LOGITS_AT_ONCE = 64  # bounds their memory on the device, and the wait after Ctrl-C


class LLM(BaseLLM):
    """A model loaded for generation. Any thread may call it, and concurrent calls share batches."""

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: _Params = None,
        *,
        use_tqdm: _UseTqdm = True,
        priority: _Priority = 0,
        lora_request: None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Continue each prompt: a string, {"prompt": text} or {"prompt_token_ids": [...]}.

        A dict may also hold a "cache_salt". All prompts are checked before any runs. A lower `priority`
        goes first: give one, or a list with one for each prompt.
        """
        _refuse_lora(lora_request)
        batch = prompts if isinstance(prompts, list | tuple) else [prompts]
        requests = [
            self._requests.from_prompt(*pair)
            for pair in _pair_up(batch, sampling_params, tokenization_kwargs)
        ]
        return self._complete(_prioritized(requests, priority), use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: _Params = None,
        *,
        use_tqdm: _UseTqdm = True,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        priority: _Priority = 0,
        lora_request: None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template: None = None,
    ) -> list[RequestOutput]:
        """Answer a conversation, or each of a list of them, through the model's chat template."""
        _refuse_lora(lora_request)
        if chat_template is not None:
            raise InputError("an engine has one chat template, so give chat_template to LLM itself")
        if add_generation_prompt is not None or continue_final_message:
            ending = {
                "add_generation_prompt": bool(add_generation_prompt),
                "continue_final_message": continue_final_message,
            }
            chat_template_kwargs = {**ending, **(chat_template_kwargs or {})}
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        pairs = _pair_up(messages if several else [messages], sampling_params, tokenization_kwargs)
        requests = [self._requests.from_chat(*pair, tools, chat_template_kwargs) for pair in pairs]
        return self._complete(_prioritized(requests, priority), use_tqdm)

    def stream(
        self,
        prompt: Prompt | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
    ) -> Generator[TextPiece, None, None]:
        """Yield a piece of text for each token of the reply to one prompt or one conversation.

        Bad input raises here, not on the first read. Closing or dropping the stream stops the work.
        """
        if isinstance(prompt, list | tuple):
            request = self._requests.from_chat(prompt, sampling_params, tools, chat_template_kwargs)
        elif tools or chat_template_kwargs:
            raise InputError("tools and chat_template_kwargs need a list of messages, not a plain prompt")
        else:
            request = self._requests.from_prompt(prompt, sampling_params)
        if request.params.n > 1 or request.params.prompt_logprobs is not None:
            raise InputError("a stream is one reply: for n or prompt_logprobs, use generate or AsyncLLM")
        return self._pieces(request.with_priority(priority))

    def logits(self, token_ids: Sequence[int]) -> torch.Tensor:
        """The logits after each of `token_ids`, through the decode path: float32 [len, vocab] on the CPU."""
        ids, abandoned = self._requests.check_prompt(token_ids, reply_tokens=0).tolist(), threading.Event()
        try:
            parts = self._engine.call(
                partial(_teacher_force, self._engine.scheduler, ids, abandoned)
            ).result()
        finally:
            abandoned.set()
        return torch.cat(parts)

    def update_weights(self, named_tensors: NamedTensors) -> None:
        """Overwrite weights, by their names in the checkpoint, and clear the prefix cache.

        It happens between two tokens. Unfinished requests go on, from KV computed anew. If a write fails,
        it raises DeviceError, and nothing is served until updates have rewritten all that this one named.
        """
        self._engine.check_process()
        with explain_out_of_memory("collecting the new weights"):
            update, abandoned = checked_update(self._checkpoint, named_tensors), threading.Event()
            check_finite(self._checkpoint, update)
        if self._backend.device.type == "cuda":
            torch.cuda.current_stream(self._backend.device).synchronize()  # the engine's stream is another
        try:
            done = self._engine.update_weights(update, abandoned)
            try:
                done.result()
            finally:
                wait([done])  # on Ctrl-C too, or the caller might free the tensors while they are read
        finally:
            abandoned.set()

    def sleep(self, level: int = 1, mode: str = "abort") -> None:
        """Give the device's memory back, and refuse requests until `wake_up`.

        Level 1 keeps the weights on the host, level 2 discards them, and level 0 frees nothing. Unfinished
        requests end with an error; with the mode "wait" they finish first, and with "keep" afterwards.
        """
        self._engine.sleep(level, mode).result()

    def wake_up(self, tags: Sequence[str] | None = None) -> bool:
        """Take the memory of "weights", of "kv_cache" or by default of both. True once nothing sleeps.

        After level 2 it reads the checkpoint again, but weights that had been updated must be updated anew.
        """
        return self._engine.wake_up(tags).result()

    def is_sleeping(self) -> bool:
        return self.stats().sleeping

    def reset_prefix_cache(self) -> bool:
        """True, as in vLLM when it succeeds."""
        self._engine.reset_prefix_cache().result()
        return True

    def _events(self, requests: Sequence[Request]) -> Generator[KeyedEvent, None, None]:
        """Run the requests, and yield each event with its request's index. An error ends them all."""
        queue: SimpleQueue[list[KeyedEvent]] = SimpleQueue()
        groups = [SequenceGroup(request, queue.put, index) for index, request in enumerate(requests)]
        choices_left = sum(request.params.n for request in requests)
        try:
            self._engine.submit(groups)
            while choices_left:
                for index, event in queue.get():
                    if isinstance(event, ErrorEvent):
                        raise event.error
                    choices_left -= isinstance(event, FinishEvent)
                    yield index, event
                    self._engine.check_process()  # the reader may have forked meanwhile
        finally:
            self._engine.cancel(groups)

    def _pieces(self, request: Request) -> Generator[TextPiece, None, None]:
        with closing(self._events([request])) as events:
            for _, event in events:
                if isinstance(event, TokenEvent):
                    piece = TextPiece(event.text, [event.token_id], logprobs=event.logprobs)
                    if not event.last:
                        yield piece
                elif isinstance(event, FinishEvent):
                    piece.finish_reason, piece.stop_reason = event.finish_reason, event.stop_reason
                    piece.acceptance = event.acceptance
                    yield piece

    def _complete(self, requests: Sequence[Request], use_tqdm: _UseTqdm) -> list[RequestOutput]:
        results = [_blank_result(request, str(next(self._request_ids))) for request in requests]
        total = sum(request.params.n for request in requests)
        # Even a disabled bar would delay the first token.
        progress = use_tqdm if callable(use_tqdm) else tqdm if use_tqdm and total > 1 else None
        with (
            progress(total=total, desc="Generating", unit="reply") if progress else nullcontext() as bar,
            closing(self._events(requests)) as events,
        ):
            for index, event in events:
                result = results[index]
                result.prompt_token_ids = requests[index].prompt_token_ids  # made now, while the device works
                if isinstance(event, TokenEvent):
                    _extend(result.outputs[event.choice], event)
                elif isinstance(event, FinishEvent):
                    output = result.outputs[event.choice]
                    output.finish_reason, output.stop_reason = event.finish_reason, event.stop_reason
                    output.acceptance = event.acceptance
                    result.num_cached_tokens = event.usage.cached_tokens
                    if bar is not None:
                        bar.update()
                elif isinstance(event, PromptEvent):
                    result.prompt_logprobs = event.logprobs
        return results


def _pair_up(
    prompts: Sequence[object], params: Any, tokenization: Mapping[str, Any] | None
) -> list[tuple[object, SamplingParams | None]]:
    if not isinstance(params, list | tuple):
        params = [params] * len(prompts)
    if len(params) != len(prompts):
        raise InputError(
            f"got {len(prompts)} prompts and {len(params)} SamplingParams; give one, or one each"
        )
    if tokenization:
        for key in tokenization:
            checks.one_of("a key of tokenization_kwargs", key, _TOKENIZATION)
        params = [replace(each or SamplingParams(), **tokenization) for each in params]
    return list(zip(prompts, params, strict=True))


def _refuse_lora(lora_request: object) -> None:
    if lora_request is not None:
        raise InputError(
            "lora_request must be None: an adapter is merged as it loads, so give its folder to LLM"
        )


def _prioritized(requests: list[Request], priority: Any) -> list[Request]:
    priorities = (
        priority
        if isinstance(priority, list | tuple)
        else [0 if priority is None else priority] * len(requests)
    )
    if len(priorities) != len(requests):
        raise InputError(
            f"got {len(requests)} prompts and {len(priorities)} priorities; give one, or one each"
        )
    return [*map(Request.with_priority, requests, priorities)]


def _blank_result(request: Request, request_id: str) -> RequestOutput:
    outputs = [CompletionOutput(index, "", [], None, None) for index in range(request.params.n)]
    return RequestOutput(request.prompt, [], outputs, request_id=request_id)


def _extend(output: CompletionOutput, event: TokenEvent) -> None:
    output.text += event.text
    output.token_ids.append(event.token_id)
    if logprobs := event.logprobs:
        output.logprobs = output.logprobs or []
        output.logprobs.append(logprobs)
        output.cumulative_logprob = (output.cumulative_logprob or 0) + logprobs[event.token_id].logprob


def _teacher_force(
    scheduler: Scheduler, token_ids: list[int], abandoned: threading.Event
) -> list[torch.Tensor]:
    logits = []
    with scheduler.borrow(len(token_ids), at_once=1) as scratch:
        for start in range(0, len(token_ids), _LOGITS_AT_ONCE):
            if abandoned.is_set():
                break
            scheduler.make_room(scratch, len(inputs := token_ids[start : start + _LOGITS_AT_ONCE]))
            logits.append(scheduler.backend.logits(scratch.row(start), inputs).cpu())
            scheduler.cache.advance(scratch, start + len(inputs))
    return logits
