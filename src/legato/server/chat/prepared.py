"""A chat becomes a request for the engine, and the engine's events become the chat's."""

import inspect
from dataclasses import replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from legato.engine.async_llm import AsyncLLM
from legato.engine.events import FinishEvent, TokenEvent
from legato.engine.prompts.messages import CALL_WRITER
from legato.engine.prompts.reply_start import thinking_after
from legato.server.chat.events import ChatEvent
from legato.server.chat.markup import Markup
from legato.server.chat.reader import ReplyReader
from legato.server.chat.reply_form import ReplyForm
from legato.server.chat.request import ChatRequest
from legato.server.errors import FieldError
from legato.server.parsing.tool_formats import BARE_LIST

# These steer transformers and not the template. With `chat_template`, a client would run its own program.
_RESERVED = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters.keys() - {
    "add_generation_prompt",
    "continue_final_message",
    "documents",
}


class PreparedChat:
    """Submit its `request` to the engine, and give `read` each event that comes back.

    Making one raises InputError for a bad chat, and with tools or a schema it can take seconds.
    """

    def __init__(self, chat: ChatRequest, llm: AsyncLLM, markup: Markup, cache_salt: str = "") -> None:
        tokenizer, params = llm.get_tokenizer(), chat.sampling
        variables = _template_variables(chat, llm, markup)
        form = ReplyForm(chat, markup.tool_format)
        if structure := form.structure(tokenizer):
            params = replace(params, structured_outputs=structure)
        most = params.max_tokens
        if cut := chat.cut_max_tokens and params.truncate_prompt_tokens is None:
            params = replace(params, max_tokens=None)
        tools = chat.shown_tools() or None
        request = llm.chat_request(
            chat.messages, params, tools=tools, chat_template_kwargs=variables, cache_salt=cache_salt
        )
        if cut and most:
            request = replace(request, max_tokens=min(most, request.max_tokens))
        if thinking := markup.thinking:
            thinking = replace(thinking, budget=params.thinking_token_budget)
            prompt = request.prompt or ""
            thinking = form.thinking(thinking_after(thinking, tokenizer, prompt, chat.messages, variables))
        self.request = replace(
            request, thinking=thinking, markers=markup.markers(with_tools=bool(form.tools))
        )
        self.blocks = bool(form.enforced)  # `read` may wait for a check, and so must not run on the loop
        self._readers = [ReplyReader(at, form, thinking, chat.include_reasoning) for at in range(params.n)]

    def read(self, event: TokenEvent | FinishEvent) -> list[ChatEvent]:
        """Raises SchemaMissError in place of a call or an end that breaks its schema."""
        reader = self._readers[event.choice]
        return reader.add(event) if isinstance(event, TokenEvent) else reader.finish(event)


def tokenize_chat(chat: ChatRequest, llm: AsyncLLM, markup: Markup) -> list[int]:
    """Its prompt, even if the context cannot hold it."""
    variables, special = _template_variables(chat, llm, markup), bool(chat.sampling.add_special_tokens)
    return llm.token_counter.encode_chat(chat.messages, chat.shown_tools(), variables, special)


def _template_variables(chat: ChatRequest, llm: AsyncLLM, markup: Markup) -> dict[str, Any]:
    variables = dict(chat.chat_template_kwargs)
    if reserved := sorted(_RESERVED & variables.keys()):
        raise FieldError("chat_template_kwargs", f"chat_template_kwargs may not set {reserved[0]}")
    if variables.get("continue_final_message"):
        variables.setdefault("add_generation_prompt", False)
    thinking, effort = chat.thinking, chat.reasoning_effort
    if effort is not None:
        variables.setdefault("reasoning_effort", effort)
        thinking = effort != "none" if thinking is None else thinking
    if markup.thinking and thinking is not None:
        variables.setdefault("enable_thinking", thinking)
    # Where the template leaves calls out, the model is shown them as it is made to write them.
    return (
        llm.default_chat_template_kwargs | variables | {CALL_WRITER: (markup.tool_format or BARE_LIST).write}
    )
