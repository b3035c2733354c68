"""What a chat request hands to the chat template."""

import inspect
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from legato.server.errors import ApiError
from legato.server.openai_api.chat_body import ChatBody
from legato.server.parsing.markup import Markup

_OPTIONS = ("add_generation_prompt", "continue_final_message", "documents")

# These steer transformers and not the template. With `chat_template`, a client would run its own program.
_RESERVED = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters.keys() - set(_OPTIONS)


def template_messages(body: ChatBody, markup: Markup) -> list[Mapping[str, Any]]:
    return [markup.keep_calls(_in_template_terms(message)) for message in body.messages]


def template_variables(body: ChatBody, markup: Markup, structured: bool) -> dict[str, Any]:
    variables = {name: value for name in _OPTIONS if (value := getattr(body, name)) is not None}
    variables |= body.chat_template_kwargs
    if reserved := sorted(_RESERVED & variables.keys()):
        raise ApiError(f"chat_template_kwargs may not set {reserved[0]}", param="chat_template_kwargs")
    if variables.get("continue_final_message"):
        variables.setdefault("add_generation_prompt", False)
    if markup.thinks and structured and variables.get("enable_thinking"):
        message = "enable_thinking cannot go with response_format or a required tool call"
        raise ApiError(message, param="chat_template_kwargs", code="unsupported_parameter")
    if markup.thinks and (structured or body.reasoning_effort == "none"):
        variables.setdefault("enable_thinking", False)
    return variables


def _in_template_terms(message: dict[str, Any]) -> dict[str, Any]:
    message = dict(message)
    if message.get("role") == "developer":
        message["role"] = "system"
    if message.get("reasoning") and not message.get("reasoning_content"):
        message["reasoning_content"] = message["reasoning"]
    return message
