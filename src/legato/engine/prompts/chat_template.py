"""Renders a chat so that the model sees all of it, whatever its template leaves out or refuses."""

import reprlib
from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial
from itertools import count
from typing import Any, NamedTuple

from jinja2 import TemplateSyntaxError
from transformers import PreTrainedTokenizerBase

from legato.engine.prompts import rewrites
from legato.engine.prompts.conventions import HARMONY, HARMONY_EFFORTS, thinking_of
from legato.engine.prompts.messages import ROLES, CallWriter, Chat, Message, write_call_list
from legato.engine.prompts.tool_schemas import hidden_keywords, with_schemas_quoted
from legato.errors import CheckpointError, InputError

_GRANITE_OPENER = "<|tool_call|>"
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class _Turn(NamedTuple):
    """A message of a probe."""

    role: str
    text: bool = True
    calls: int = 0
    id_length: int = 9
    reasoning: tuple[str, ...] = ()  # the fields that hold it


_SYSTEM, _USER, _ASSISTANT, _RESULT = map(_Turn, ROLES)
_EMPTY_REPLY = _Turn("assistant", text=False)
_CALL = _Turn("assistant", text=False, calls=1)

_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": []}
_TOOL = {"type": "function", "function": {"name": "probe_f", "description": "f", "parameters": _PARAMETERS}}
_BARE_TOOL = {  # with no description, and a default that is no string
    "type": "function",
    "function": {
        "name": "f",
        "parameters": {"type": "object", "properties": {"x": {"enum": [1], "default": 1}}},
    },
}
_DOCUMENT = {"title": "t", "doc_id": 1, "text": "probe_document", "content": "probe_document"}


class ChatTemplate:
    """Learns what the template shows by rendering small chats, each of them once."""

    def __init__(self, inner: PreTrainedTokenizerBase) -> None:
        self._inner = inner
        self._opener = _GRANITE_OPENER if _GRANITE_OPENER in inner.get_added_vocab() else ""
        self._forget()

    def _forget(self) -> None:
        self._probed = self._inner.chat_template
        self._thinking = thinking_of(self._probed)
        self._shows = lru_cache(256)(self._probe)
        self._prompt = lru_cache(64)(self._probe_prompt)
        self._hidden_keywords = cache(partial(hidden_keywords, self._prompt_with_tool))

    def render(self, chat: Chat) -> str:
        if not self._inner.chat_template:
            raise InputError("this model has no chat template, so give it plain text with generate")
        if self._probed is not self._inner.chat_template:  # a caller of get_tokenizer has replaced it
            self._forget()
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
        text = str(self._inner.apply_chat_template(chat.messages, **options, **chat.variables))
        return text.replace(rewrites.VEIL, "")

    def _fit(self, chat: Chat) -> Chat:
        """The same chat, in the terms that the template shows."""
        write = chat.write_calls or (lambda calls: self._opener + write_call_list(calls))
        messages, tools, variables, _ = self._fit_tools(chat, write) if chat.tools else chat
        messages, variables = self._fit_thinking(messages, bool(tools)), self._fit_effort(variables)
        if variables.get("documents") and not self._shows(bool(tools), _USER, also="probe_document"):
            messages = rewrites.quote_documents(messages, variables["documents"])
        for role in {message["role"] for message in messages}.difference(ROLES):
            self._check_role(role, bool(tools))
        has_empty_reply = any(map(rewrites.is_empty_reply, messages))
        if has_empty_reply and not self._shows(bool(tools), _USER, _EMPTY_REPLY, _USER):
            messages = rewrites.without_empty_replies(messages)
        messages = self._fit_system(self._fit_calls(messages, bool(tools), write), bool(tools))
        return Chat(messages, tools, variables)

    def _fit_tools(self, chat: Chat, write: CallWriter) -> Chat:
        if self._shows(True, _USER, also="probe_f"):
            if hidden := self._hidden_keywords():
                chat = chat._replace(tools=[with_schemas_quoted(tool, hidden) for tool in chat.tools])
            takes_any = self._prompt(_with_bare_tool)
            return chat if takes_any else chat._replace(tools=rewrites.with_plain_tools(chat.tools))
        for place in rewrites.tools_as_variable, rewrites.tools_in_system:
            if "probe_f" in self._prompt(place):
                return place(chat)
        return chat._replace(messages=rewrites.describe_tools(chat.messages, chat.tools, write), tools=[])

    def _fit_thinking(self, messages: list[Message], with_tools: bool) -> list[Message]:
        if (thinking := self._thinking) is None:
            return messages
        opens = self._prompt(_without_tools).rstrip().endswith(thinking.opener)
        messages = [
            rewrites.with_tags_veiled(each, thinking, opens) if each["role"] == "assistant" else each
            for each in messages
        ]
        usual, other = (_CALL._replace(reasoning=(field,)) for field in ("reasoning_content", "thinking"))
        if not self._shows(with_tools, _USER, usual) and self._shows(with_tools, _USER, other):
            return list(map(rewrites.with_thinking_field, messages))
        return messages

    def _fit_effort(self, variables: dict[str, Any]) -> dict[str, Any]:
        """An effort is a hint, so one that the template refuses becomes the nearest that it takes."""

        def taken(effort: str) -> bool:
            if self._thinking is HARMONY:
                return effort in HARMONY_EFFORTS
            return bool(self._prompt(_without_tools, reasoning_effort=effort[:64]))

        if not isinstance(asked := variables.get("reasoning_effort"), str) or taken(asked):
            return variables
        others = {name: value for name, value in variables.items() if name != "reasoning_effort"}
        if asked in _EFFORTS and (efforts := [*filter(taken, reversed(_EFFORTS))]):
            nearest = min(efforts, key=lambda effort: abs(_EFFORTS.index(effort) - _EFFORTS.index(asked)))
            return others | {"reasoning_effort": nearest}
        return others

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
        elif not shows(_RESULT):
            messages = rewrites.stray_results_as_user(messages)
        if call is _ASSISTANT:
            return rewrites.calls_as_text(messages, write)
        result = [_RESULT] if shows(call, _RESULT) else []
        if not shows(call._replace(id_length=30 if all(ids) else 0), *result):
            messages = rewrites.with_short_ids(messages)
        if not shows(call._replace(calls=2), *result, *result):
            messages = rewrites.one_call_at_a_time(messages)
        # gpt-oss's drops such text once an answer follows, and Gemma 4's puts it after the result.
        said = call._replace(text=True)
        later = (*result, _ASSISTANT, _USER)
        if not shows(said) or (shows(call, *later) and not shows(said, *later, in_order=True)):
            alternate = not shows(_ASSISTANT, call, *result, _ASSISTANT, _USER)
            thought = _ASSISTANT._replace(reasoning=("reasoning_content", "thinking"))
            messages = rewrites.text_before_calls(messages, alternate, not shows(thought, call, *result))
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

    def _probe(self, with_tools: bool, *turns: _Turn, also: str = "", in_order: bool = False) -> bool:
        """Whether the template takes such a chat, and shows each text and argument in it, and `also`."""
        messages, words = _example(turns)
        variables: dict[str, Any] = {"tools": [_TOOL] if with_tools else None}
        if also == _DOCUMENT["text"]:
            variables["documents"] = [_DOCUMENT]
        text = try_render(self._inner, messages, variables)
        if in_order and words != sorted(words, key=text.find):
            return False
        return all(word in text for word in [*words, also])

    def _probe_prompt(self, rewrite: Callable[[Chat], Chat], **variables: str) -> str:
        """That of a question with a tool, once it is rewritten."""
        chat = rewrite(Chat(_example((_USER,))[0], [_TOOL], variables))
        return try_render(self._inner, chat.messages, {"tools": chat.tools or None, **chat.variables})

    def _prompt_with_tool(self, tool: dict[str, Any]) -> str:
        return try_render(self._inner, _example((_USER,))[0], {"tools": [tool]})


def _without_tools(chat: Chat) -> Chat:
    return chat._replace(tools=[])


def _with_bare_tool(chat: Chat) -> Chat:
    return chat._replace(tools=[_BARE_TOOL])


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
        if turn.reasoning:
            message |= dict.fromkeys(turn.reasoning, word())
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
