"""Renders a chat so that the model sees all of it, whatever its template leaves out or refuses."""

import reprlib
from collections.abc import Mapping
from functools import lru_cache, partial
from itertools import count
from typing import Any, NamedTuple

from jinja2 import TemplateSyntaxError
from transformers import PreTrainedTokenizerBase

from legato.engine.prompts import rewrites
from legato.engine.prompts.messages import ROLES, CallWriter, Chat, Message, write_call_list
from legato.errors import CheckpointError, InputError

_GRANITE_OPENER = "<|tool_call|>"


class _Turn(NamedTuple):
    """A message of a probe."""

    role: str
    text: bool = True
    calls: int = 0
    id_length: int = 9


_SYSTEM, _USER, _ASSISTANT, _RESULT = map(_Turn, ROLES)
_EMPTY_REPLY = _Turn("assistant", text=False)
_CALL = _Turn("assistant", text=False, calls=1)

_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": []}
_TOOL = {"type": "function", "function": {"name": "probe_f", "description": "f", "parameters": _PARAMETERS}}
_DOCUMENT = {"title": "t", "doc_id": 1, "text": "probe_document", "content": "probe_document"}


class ChatTemplate:
    """Learns what the template shows by rendering small chats, each of them once."""

    def __init__(self, inner: PreTrainedTokenizerBase) -> None:
        self._inner = inner
        self._opener = _GRANITE_OPENER if _GRANITE_OPENER in inner.get_added_vocab() else ""
        self._shows = lru_cache(256)(self._probe)
        self._probed = inner.chat_template

    def render(self, chat: Chat) -> str:
        if not self._inner.chat_template:
            raise InputError("this model has no chat template, so give it plain text with generate")
        if self._probed is not self._inner.chat_template:  # a caller of get_tokenizer has replaced it
            self._probed = self._inner.chat_template
            self._shows.cache_clear()
        try:
            # A template that fails the plainest probe, as for want of a variable, has told us nothing.
            return self._apply(self._fit(chat) if self._shows(bool(chat.tools), _USER) else chat)
        except InputError:
            raise
        except TemplateSyntaxError as error:
            raise CheckpointError(f"the chat template is broken on line {error.lineno}: {error}") from error
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"the chat template rejected these messages: {error!s:.500}") from error

    def _apply(self, chat: Chat) -> str:
        options: dict[str, Any] = {"tools": chat.tools or None, "tokenize": False}
        return str(self._inner.apply_chat_template(chat.messages, **options, **chat.variables))

    def _fit(self, chat: Chat) -> Chat:
        """The same chat, in the terms that the template shows."""
        messages, tools, variables, write = chat
        write = write or (lambda calls: self._opener + write_call_list(calls))
        if tools and not self._shows(True, _USER, also="probe_f"):
            messages, tools = rewrites.describe_tools(messages, tools, write), []
        if variables.get("documents") and not self._shows(bool(tools), _USER, also="probe_document"):
            messages = rewrites.quote_documents(messages, variables["documents"])
        for role in {message["role"] for message in messages}.difference(ROLES):
            self._check_role(role, bool(tools))
        has_empty_reply = any(map(rewrites.is_empty_reply, messages))
        if has_empty_reply and not self._shows(bool(tools), _USER, _EMPTY_REPLY, _USER):
            messages = rewrites.without_empty_replies(messages)
        messages = self._fit_system(self._fit_calls(messages, bool(tools), write), bool(tools))
        return Chat(messages, tools, variables)

    def _check_role(self, role: str, with_tools: bool) -> None:
        orders = (_USER, _Turn(role)), (_Turn(role), _USER)
        if not any(self._shows(with_tools, *order) for order in orders):
            try:
                self._apply(Chat(_example(orders[0])[0], [_TOOL] * with_tools, {}))
            except Exception as error:
                raise role_error(role, str(error)) from error
            raise role_error(role, "it would leave the message out")

    def _fit_calls(self, messages: list[Message], with_tools: bool, write: CallWriter) -> list[Message]:
        calls = [call for message in messages for call in message.get("tool_calls", ())]
        ids = [call.get("id") for call in calls]
        ids += [message.get("tool_call_id") for message in messages if message["role"] == "tool"]
        if not ids:
            return messages
        shows = partial(self._shows, with_tools, _USER)
        call = _CALL if shows(_CALL) else _ASSISTANT
        if not shows(call, _RESULT):
            messages = rewrites.results_as_user(messages)
        if call is _ASSISTANT:
            return rewrites.calls_as_text(messages, write)
        result = [_RESULT] if shows(call, _RESULT) else []
        if not shows(call._replace(id_length=30 if all(ids) else 0), *result):
            messages = rewrites.with_short_ids(messages)
        if not shows(call._replace(calls=2), *result, *result):
            messages = rewrites.one_call_at_a_time(messages)
        if not shows(call._replace(text=True)):
            alternate = not shows(_ASSISTANT, call, *result, _ASSISTANT, _USER)
            messages = rewrites.text_before_calls(messages, alternate)
        return messages

    def _fit_system(self, messages: list[Message], with_tools: bool) -> list[Message]:
        roles = [message["role"] for message in messages]
        if "system" not in roles:
            return messages
        shows = partial(self._shows, with_tools)
        leading = next((at for at, role in enumerate(roles) if role != "system"), len(roles))
        if leading > 1 and not shows(_SYSTEM, _SYSTEM, _USER):
            messages, leading = rewrites.merge(messages[:leading], "system") + messages[leading:], 1
        start = [_SYSTEM] if sum(message["role"] == "system" for message in messages) > 1 else []
        late = any(message["role"] == "system" for message in messages[leading:])
        if late and not shows(*start, _USER, _ASSISTANT, _SYSTEM, _USER):
            messages = messages[:leading] + rewrites.system_as_user(messages[leading:])
        if leading == len(messages) and not shows(_SYSTEM):
            return rewrites.system_as_user(messages)
        # Some of Mistral's show the system message only if the user has the last word.
        call = _CALL if shows(_USER, _CALL) else _ASSISTANT
        end = {"assistant": [_ASSISTANT], "tool": [call, _RESULT]}.get(messages[-1]["role"], [])
        if leading and not shows(_SYSTEM, _USER, *end) and shows(_USER, *end):
            messages = rewrites.system_as_user(messages)
        return messages

    def _probe(self, with_tools: bool, *turns: _Turn, also: str = "") -> bool:
        """Whether the template takes such a chat, and shows each text and argument in it, and `also`."""
        messages, words = _example(turns)
        variables: dict[str, Any] = {"tools": [_TOOL] if with_tools else None}
        if also == _DOCUMENT["text"]:
            variables["documents"] = [_DOCUMENT]
        text = try_render(self._inner, messages, variables)
        return all(word in text for word in [*words, also])


def try_render(
    tokenizer: PreTrainedTokenizerBase | None, messages: list[Message], variables: Mapping[str, Any]
) -> str:
    """The prompt of an example, or "" if the template refuses it. A real chat that fails is told why."""
    options: dict[str, Any] = {"add_generation_prompt": True, **variables, "tokenize": False}
    try:
        return "" if tokenizer is None else str(tokenizer.apply_chat_template(messages, **options))
    except Exception:  # a template is a program, and may raise anything
        return ""


def role_error(role: str, reason: str) -> InputError:
    rejected = f"the chat template rejected the role {reprlib.repr(role)} ({reason:.200})"
    return InputError(f"{rejected}; use one of {', '.join(ROLES)}")


def _example(turns: tuple[_Turn, ...]) -> tuple[list[Message], list[str]]:
    """Messages of that shape, and the words that they hold."""
    words: list[str] = []
    messages, numbers, unanswered = [], count(1), []

    def word() -> str:
        words.append(f"probe{len(words)}")
        return words[-1]

    for turn in turns:
        message: Message = {"role": turn.role, "content": word() if turn.text else ""}
        for _ in range(turn.calls):
            call: Message = {"type": "function", "function": {"name": "probe_f", "arguments": {"x": word()}}}
            if turn.id_length:
                call["id"] = str(next(numbers)).zfill(turn.id_length)
                unanswered.append(call["id"])
            message.setdefault("tool_calls", []).append(call)
        if turn.role == "tool" and unanswered:
            message["tool_call_id"] = unanswered.pop(0)
        messages.append(message)
    return messages, words
