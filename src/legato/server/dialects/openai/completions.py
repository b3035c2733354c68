"""/v1/completions."""

from typing import Any

from legato.engine.cancellation import check_wanted
from legato.engine.events import FinishEvent, PromptEvent, TokenEvent
from legato.engine.request import Prompt, Request
from legato.errors import checks
from legato.server.dialects.encoding import compact, join
from legato.server.dialects.fields import whole_number
from legato.server.dialects.openai.fields import CompletionBody
from legato.server.dialects.openai.logprobs import completion_logprobs
from legato.server.dialects.openai.offsets import ReplyOffsets, echo
from legato.server.dialects.openai.translation import OpenAiTranslation, listed_of_prompt
from legato.server.errors import FieldError
from legato.server.http.body import Json
from legato.server.http.limits import MAX_CHOICES
from legato.server.service import Service

_ECHO_CHARACTERS = 16  # that count as a token, where a prompt's tokens are longer than that


class CompletionTranslation(OpenAiTranslation):
    id_prefix = "cmpl"
    whole_kind = chunk_kind = "text_completion"

    def __init__(self, service: Service, data: Json, caller: str) -> None:
        self._body = body = CompletionBody.parse(data)
        model = service.model_name(body.model)
        prompts = _prompts(body, body.salt(caller))
        if not (body.max_tokens or body.echo or body.prompt_logprobs is not None):
            raise FieldError("max_tokens", "max_tokens may be 0 only with echo or prompt_logprobs")
        if body.logprob_token_ids and not body.max_tokens:
            raise FieldError("logprob_token_ids", "logprob_token_ids needs a token to be generated")
        wanted = (body.prompt_logprobs, body.logprobs if body.echo else None)
        params = body.params(
            max_tokens=body.max_tokens or None,
            logprobs=body.logprobs,
            prompt_logprobs=max((count for count in wanted if count is not None), default=None),
        )
        requests, echoes, entries = [], [], 0
        for prompt in prompts:
            check_wanted()
            request = service.llm.prompt_request(prompt, params, score_only=not body.max_tokens)
            requests.append(request)
            text, offsets = echo(request, body.logprobs is not None) if body.echo else ("", [])
            echoes.append((text, offsets))
            entries += max(listed_of_prompt(request, body, body.echo), len(text) // _ECHO_CHARACTERS)
        super().__init__(body, model, requests, entries)
        self._offsets: list[ReplyOffsets] = []
        for index, (request, (text, offsets)) in enumerate(zip(requests, echoes, strict=True)):
            if opening := self._first_part(request, text, offsets):
                self._openings[index].append(compact(opening))
            if body.logprobs is not None:
                self._offsets += (ReplyOffsets(request, len(text)) for _ in range(body.n))

    def _first_part(self, request: Request, text: str, offsets: list[int]) -> Json:
        """What a choice says about its prompt before any logprob is known. The first token has none."""
        body, token_ids = self._body, request.packed_prompt
        part: Json = {"text": text} if body.echo else {}
        if body.echo and body.logprobs is not None:
            first = completion_logprobs(token_ids[0], None, None, self._names)
            part["logprobs"] = first | {"text_offset": offsets}
        return part | self._about_prompt(request)

    def _prompt_part(self, prompt: int, event: PromptEvent) -> Json:
        body, part = self._body, super()._prompt_part(prompt, event)
        if body.echo and body.logprobs is not None:
            positions = [(packed.token_ids[0], packed.unpack()) for packed in event.packed]
            part["logprobs"] = join(
                [completion_logprobs(*each, body.logprobs, self._names) for each in positions]
            )
        return part

    def _part(self, index: int, event: TokenEvent | FinishEvent) -> Json:
        if isinstance(event, FinishEvent):
            return {"text": "", "finish_reason": event.finish_reason}
        part = {"text": event.text, **self._token_ids(event)}
        if self._offsets:
            top = None if self._body.logprob_token_ids else self._body.logprobs
            position = completion_logprobs(event.token_id, event.logprobs, top, self._names)
            part["logprobs"] = join(
                self._offsets[index].add(event.token_id, position, event.text, event.last)
            )
        return part


def _prompts(body: CompletionBody, salt: str) -> list[Prompt]:
    match body.prompt:
        case str() | [int() | float(), *_]:
            prompts = [body.prompt]
        case [str() | list(), *_]:
            prompts = body.prompt
        case _:
            raise checks.must_be("prompt", "a string, a list of token ids, or a list of either", body.prompt)
    if len(prompts) * body.n > MAX_CHOICES:
        message = f"{len(prompts)} prompts with n = {body.n} make more than {MAX_CHOICES} choices"
        raise FieldError("prompt", message)
    return [_prompt(prompt, salt) for prompt in prompts]


def _prompt(prompt: Any, salt: str) -> Prompt:
    if isinstance(prompt, str):
        return {"prompt": prompt, "cache_salt": salt}
    if isinstance(prompt, list) and float in map(type, prompt):
        prompt = list(map(whole_number, prompt))
    return {"prompt_token_ids": prompt, "cache_salt": salt}
