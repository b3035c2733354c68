"""/v1/completions."""

from legato.engine import checks
from legato.engine.events import FinishEvent, TokenEvent
from legato.engine.request import Prompt
from legato.server.errors import ApiError
from legato.server.limits import MAX_CHOICES, MAX_REPEATED_TOKENS
from legato.server.openai_api.logprobs import CompletionLogprobs, ranked_logprobs
from legato.server.openai_api.schema import CompletionBody
from legato.server.openai_api.translation import Json, OpenAiTranslation, join
from legato.server.service import Service


class CompletionTranslation(OpenAiTranslation):
    id_prefix = "cmpl"
    whole_kind = chunk_kind = "text_completion"

    def __init__(self, service: Service, data: Json) -> None:
        self._body = body = CompletionBody.parse(data)
        model = service.model_name(body.model)
        prompts = _prompts(body)
        if not (body.max_tokens or body.echo or body.prompt_logprobs is not None):
            raise ApiError("max_tokens may be 0 only with echo or prompt_logprobs", param="max_tokens")
        wanted = (body.prompt_logprobs, body.logprobs if body.echo else None)
        params = body.sampling_params(
            body.response_format.answer_schema(),
            max_tokens=body.max_tokens or 1,  # the engine always makes a token, which is then left out
            logprobs=body.logprobs,
            prompt_logprobs=max((count for count in wanted if count is not None), default=None),
        )
        super().__init__(body, model, [service.llm.prompt_request(prompt, params) for prompt in prompts])
        if body.echo or body.return_token_ids or body.prompt_logprobs is not None:
            _check_repeats(self._prompt_tokens * body.n * (1 + (params.prompt_logprobs or 0)))
        token_bytes = service.llm.token_bytes
        self._echoes = [
            request.prompt or b"".join(map(token_bytes, request.prompt_token_ids)).decode(errors="replace")
            for request in (self.requests if body.echo else ())
        ]
        self._logprobs = [CompletionLogprobs(body.logprobs or 0, token_bytes) for _ in range(self.choices)]
        self._begun: set[int] = set()

    def _token_part(self, index: int, event: TokenEvent) -> Json:
        opening = None if index in self._begun else self._opening(index)
        part: Json = {"text": ""}
        if self._body.max_tokens:
            part = {"text": event.text, **self._count(event)}
            if event.logprobs is not None:
                part["logprobs"] = self._logprobs[index].of_token(event.token_id, event.logprobs)
        return join([opening, part]) if opening else part

    def _finish_part(self, index: int, event: FinishEvent) -> Json:
        return {"text": "", "finish_reason": event.finish_reason if self._body.max_tokens else "length"}

    def _opening(self, index: int) -> Json:
        """What a choice says about its prompt."""
        self._begun.add(index)
        body, prompt = self._body, index // self._n
        token_ids = self.requests[prompt].prompt_token_ids
        part: Json = {}
        if body.echo:
            part["text"] = text = self._echoes[prompt]
            if body.logprobs is not None:
                logprobs = self._prompt_logprobs[prompt].logprobs
                part["logprobs"] = join(self._logprobs[index].of_prompt(text, token_ids, logprobs))
        if body.prompt_logprobs is not None:
            part["prompt_logprobs"] = list(map(ranked_logprobs, self._prompt_logprobs[prompt].logprobs))
        if body.return_token_ids:
            part["prompt_token_ids"] = token_ids
        return part


def _check_repeats(count: int) -> None:
    """Repeating a prompt costs the engine next to nothing, so only this bounds the reply's size."""
    if count > MAX_REPEATED_TOKENS:
        message = f"the reply would list {count:,} tokens for its prompts, of at most {MAX_REPEATED_TOKENS:,}"
        raise ApiError(message, param="prompt")


def _prompts(body: CompletionBody) -> list[Prompt]:
    match body.prompt:
        case str() | [int(), *_]:
            prompts = [body.prompt]
        case [str() | list(), *_]:
            prompts = body.prompt
        case _:
            raise checks.must_be("prompt", "a string, a list of token ids, or a list of either", body.prompt)
    if len(prompts) * body.n > MAX_CHOICES:
        message = f"{len(prompts)} prompts with n = {body.n} make more than {MAX_CHOICES} choices"
        raise ApiError(message, param="prompt")
    return [prompt if isinstance(prompt, str) else {"prompt_token_ids": prompt} for prompt in prompts]
