"""What a chat request hands to the chat template."""

import inspect
from typing import Any

from transformers import PreTrainedTokenizerBase

from legato.engine.prompts.messages import CALL_WRITER
from legato.server.chat.markup import Markup
from legato.server.dialects.openai.chat_body import ChatBody
from legato.server.http.errors import ApiError
from legato.server.parsing.tool_formats import BARE_LIST, ToolCall

_OPTIONS = ("add_generation_prompt", "continue_final_message", "documents")

# These steer transformers and not the template. With `chat_template`, a client would run its own program.
_RESERVED = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters.keys() - set(_OPTIONS)


def template_variables(body: ChatBody, markup: Markup) -> dict[str, Any]:
    variables = {name: value for name in _OPTIONS if (value := getattr(body, name)) is not None}
    variables |= body.chat_template_kwargs
    if reserved := sorted(_RESERVED & variables.keys()):
        raise ApiError(f"chat_template_kwargs may not set {reserved[0]}", param="chat_template_kwargs")
    if variables.get("continue_final_message"):
        variables.setdefault("add_generation_prompt", False)
    if markup.thinks and body.reasoning_effort == "none":
        variables.setdefault("enable_thinking", False)
    # Where the template leaves calls out, the model is shown them as it is made to write them.
    tool_format = markup.tool_format or BARE_LIST
    return variables | {CALL_WRITER: lambda calls: tool_format.write([ToolCall(*call) for call in calls])}
